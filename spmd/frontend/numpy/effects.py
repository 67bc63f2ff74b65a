"""What a traced function does besides computing its results, and how a plan's call does the same."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import RAISED, Error, Source
from spmd.frontend.numpy.constructors import replace_globals, run_traced, traced_constructors
from spmd.frontend.numpy.handles import Traced
from spmd.frontend.numpy.observer import Observer, undo
from spmd.frontend.numpy.places import Cache, Place, Route, is_same
from spmd.frontend.numpy.tracer import Tracer
from spmd.graph.tree import children, nodes, rebuilt, refill

STORED = "stored:"


class Output(NamedTuple):
    """A traced value that the function stored. It stands for an object of this `kind`."""

    name: str
    kind: type

    def value(self, results: Mapping[str, Any], gathered: dict[str, Any]) -> Any:
        if self.name not in gathered:
            array = np.array(results[self.name])
            is_python = not issubclass(self.kind, np.ndarray | np.generic)
            gathered[self.name] = array if self.kind is np.ndarray else array.item() if is_python else array[()]
        return gathered[self.name]


class Argument(NamedTuple):
    """The caller's own object at this path."""

    path: str


class Outputs:
    """The graph's outputs by name. A value that the function gives twice is one output."""

    def __init__(self, values: Mapping[str, Traced], arguments: Iterable[Traced] = ()) -> None:
        self.values, self._arguments = dict(values), [*arguments]
        self._names = {id(x): name for name, x in self.values.items()}
        self._roots = {id(x.root): x for x in self._arguments}

    def add(self, name: str, x: Traced, source: Source | None) -> Output:
        if self._roots.setdefault(id(x.root), x) is not x and not x.is_scalar:
            raise Error(f"The function stores a view in {name}, which a plan would turn into a copy. Store a .copy().",
                        source)  # fmt: skip
        if id(x) not in self._names:
            name = STORED + name + (f"#{len(self.values)}" if STORED + name in self.values else "")
            self._names[id(x)], self.values[name] = name, x
        return Output(self._names[id(x)], x.stands_for)


class Edits:
    """The changes that the function made to the dicts, lists and dataclasses among its arguments."""

    def __init__(self, before: Sequence[tuple[str, Any, Mapping[Any, Any] | None]], outputs: Outputs) -> None:
        """`before` has each node of the arguments with its path, and its children before the call."""
        self.contents: dict[str, dict[Any, Any]] = {}
        self._paths = {id(node): path for path, node, items in before if items is not None}
        self._fixed = {id(node) for _, node, items in before if items is None}
        for path, node, old in before:
            new = children(node)
            if old is None or new is None or ([*old] == [*new] and all(map(is_same, old.values(), new.values()))):
                continue
            self.contents[path] = {
                key: Argument(f"{path}.{key}")
                if key in old and is_same(old[key], x)
                else self._template(f"{path}.{key}", x, outputs)
                for key, x in new.items()
            }
        self._paths, self._fixed = {}, set()

    def _template(self, path: str, x: Any, outputs: Outputs) -> Any:
        if isinstance(x, Traced):
            return outputs.add(path, x, None)
        if id(x) in self._paths:
            return Argument(self._paths[id(x)])
        if (items := children(x)) is not None:
            return rebuilt(x, {key: self._template(f"{path}.{key}", item, outputs) for key, item in items.items()})
        if isinstance(x, np.ndarray):
            return x.copy()
        if id(x) not in self._fixed and not isinstance(x, int | float | complex | str | bytes | np.generic | None):
            raise Error(f"The function stores a {type(x).__name__} in {path}. Store arrays, numbers or text there.")
        return x

    def apply(self, arguments: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        """An array stays sharded where it replaces one that was."""
        given, gathered = dict(nodes(dict(arguments))), dict[str, Any]()

        def filled(x: Any, old: Any) -> Any:
            if isinstance(x, Output):
                return results[x.name] if isinstance(old, type(results[x.name])) else x.value(results, gathered)
            if isinstance(x, Argument):
                return given[x.path]
            if (items := children(x)) is None:
                return x.copy() if isinstance(x, np.ndarray) else x
            olds = children(old) or {}
            return rebuilt(x, {key: filled(item, olds.get(key)) for key, item in items.items()})

        new = {path: filled(items, given[path]) for path, items in self.contents.items()}
        for path, items in new.items():
            refill(given[path], items)


class Effects:
    """One call of a function under a tracer, with what it changed outside its arguments.

    Those changes stand until they are undone, or committed with the values that the plan has computed.
    """

    def __init__(self, function: Callable[..., Any], is_only_call: bool = False) -> None:
        self.observer = Observer(function, replace_globals, is_only_call)
        self.changes: list[Place] = []
        self.routes: list[Route] = []
        self._lasting: Route | None = None
        self._stored: dict[int, Output | Argument] = {}
        self._holders: list[Place] = []

    def call(self, tracer: Tracer, args: Sequence[Any], roots: Mapping[str, Any]) -> Any:
        """`roots` are the objects among the arguments, whose state the function can reach."""
        observer, token = self.observer, RAISED.set(raised := list[Error]())
        try:
            with traced_constructors(), observer.observing(roots):
                returned = run_traced(observer.function, *args)
        finally:
            RAISED.reset(token)
            self.changes = observer.outside.changes()
            self.routes = [place.changed() for place in self.changes]
            lasting = (x for x, place in zip(self.routes, self.changes) if x.own and not isinstance(place, Cache))
            self._lasting = next(lasting, None)
            self._holders = [place for place in self.changes if self._traced_in(place)]
        for error in raised[:1]:
            raise Error(f"{error.message} The function caught this error, but would not have met it on real arrays.",
                        error.source)  # fmt: skip
        for place in (place for outside in tracer.callbacks for place in outside.changes()):
            raise Error(
                f"A function that was passed to NumPy reads {place.changed().name}, which changes before the plan "
                "calls it. Bind the value with functools.partial.",
                place.changed().source,
            )
        return returned

    @property
    def cause(self) -> Route | None:
        """Why the function must be called anew each time, if it must."""
        if self.observer.effect:
            return self.observer.effect._replace(name=f"calls {self.observer.effect.name}")
        for route in self.routes[:1]:
            return route._replace(name=f"changes {route.name}")
        unguarded = self.observer.outside.unguarded
        return unguarded and unguarded._replace(name=f"reads {unguarded.name}")

    @property
    def lasting(self) -> Route | None:
        """What it does that its results do not show, but for printing and filling caches."""
        if call := self.observer.irreproducible:
            return call._replace(name=f"calls {call.name}")
        return self._lasting and self._lasting._replace(name=f"changes {self._lasting.name}")

    def _substitute(self, place: Place, function: Callable[[Any], Any], visited: dict[int, Any]) -> None:
        place.replace(lambda x: self.observer.outside.substituted(x, function, visited))

    def _traced_in(self, place: Place) -> list[Traced]:
        found: list[Traced] = []
        self._substitute(place, lambda x: found.append(x) or x, {})  # type: ignore[func-returns-value]
        return found

    def add_stored(self, outputs: Outputs, arguments: Mapping[int, str]) -> None:
        """`arguments` are the paths of the traced arguments that are plain arrays, by their identity."""
        for place in self._holders:
            route = place.changed()
            for x in self._traced_in(place):
                is_argument = id(x) in arguments
                self._stored[id(x)] = (
                    Argument(arguments[id(x)]) if is_argument else outputs.add(route.name, x, route.source)
                )

    def commit(self, results: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        gathered, visited = dict[str, Any](), dict[int, Any]()

        def value(x: Traced) -> Any:
            stored = self._stored[id(x)]
            return given[stored.path] if isinstance(stored, Argument) else stored.value(results, gathered)

        for place in self._holders:
            self._substitute(place, value, visited)
        self.changes, self._holders = [], []

    def undo(self) -> None:
        changes, holders = self.changes, self._holders
        self.changes, self._holders = [], []
        undo(changes, holders.__contains__)
