"""The kinds of mutable state outside a traced function: how each is compared with its past, and put back."""

from __future__ import annotations

import functools
import gc
import io
import operator
import random
import sys
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import Error, Source
from spmd.mesh.block import Array

MISSING: Any = object()
PLAIN = (bool, int, float, complex, str, bytes, range, type(None), np.number, np.bool, np.datetime64, np.dtype)


class StandIn:
    """What tracing puts among a module's globals while it lasts. That is no change of the user's."""


def is_same(a: Any, b: Any) -> bool:
    """The same object, or numbers or texts that nothing can tell apart."""
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and repr(a) == repr(b))


def _are_same(a: Collection[Any], b: Collection[Any]) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same, a, b)))


class Route(NamedTuple):
    """How a value was reached. It is `own` if the user's code names each step, and a library's business otherwise."""

    name: str
    source: Source | None
    own: bool

    def to(self, step: str, by: Route | None = None) -> Route:
        name = f"{self.name}{step}".lstrip(".")
        return Route(name, by.source or self.source, self.own and by.own) if by else self._replace(name=name)


class Place(ABC):
    """Something that can change, with what it held when it was first reached."""

    def __init__(self, route: Route) -> None:
        self.route = route

    @abstractmethod
    def holds(self) -> bool: ...

    def restore(self) -> None:
        """Puts back what it held."""
        raise Error(f"The function changes {self.route.name}, which cannot be undone after planning. Pass it as an "
                    "argument, and return the new value.", self.route.source)  # fmt: skip

    def replace(self, function: Callable[[Any], Any]) -> None:
        """Puts `function(x)` in place of each `x` that was stored here since."""
        return None

    def changed(self) -> Route:
        return self.route


class Namespace(Place):
    """The names that code uses in a module, a class or an object. They are added as more code runs."""

    def __init__(self, route: Route, space: Mapping[str, Any], owner: Any = None) -> None:
        super().__init__(route)
        self.space, self.owner = space, owner
        self.old: dict[str, Any] = {}
        self.routes: dict[str, Route] = {}
        self.absent: set[str] = set()
        # Set once every name counts, to those that there were.
        self.whole: set[str] | None = None

    def note(self, name: str, by: Route) -> Iterator[tuple[Any, Route]]:
        if name not in self.routes or (by.own and not self.routes[name].own):
            self.routes[name] = self.route.to(f".{name}", by)
        if name in self.old or name in self.absent:
            return
        if name in self.space and (self.whole is None or name in self.whole):
            yield self.old.setdefault(name, self.space[name]), self.routes[name]
        else:
            self.absent.add(name)

    def note_all(self, by: Route) -> Iterator[tuple[Any, Route]]:
        if self.whole is None:
            self.whole = {*self.space} - self.absent
            for name in self.whole:
                if isinstance(name, str) and not name.startswith("__"):
                    yield from self.note(name, by)

    def _differing(self) -> list[str]:
        space = self.space
        names = [name for name, old in self.old.items() if not is_same(space.get(name, MISSING), old)]
        # `copy` and `warnings` leave notes of their own, and importing a module gives its package an attribute.
        unnamed = set() if self.whole is None else {x for x in space.keys() - self.whole if not str(x).startswith("__")}
        names += [x for x in space.keys() & self.absent | unnamed if not isinstance(space[x], types.ModuleType)]
        return [x for x in names if not any(isinstance(side.get(x), StandIn) for side in (space, self.old))]

    def holds(self) -> bool:
        space, old = self.space, self.old
        is_closed = space.keys().isdisjoint(self.absent) if self.whole is None else len(space) == len(self.whole)
        try:
            if is_closed and all(map(operator.is_, map(space.__getitem__, old), old.values())):
                return True
        except KeyError:
            return False
        return not self._differing()

    def _put(self, name: str, value: Any) -> None:
        if isinstance(self.owner, type):
            delattr(self.owner, name) if value is MISSING else setattr(self.owner, name, value)
        elif value is MISSING:
            del self.space[name]  # type: ignore[attr-defined]
        else:
            self.space[name] = value  # type: ignore[index]

    def restore(self) -> None:
        for name in self._differing():
            self._put(name, self.old.get(name, MISSING))

    def replace(self, function: Callable[[Any], Any]) -> None:
        for name in self._differing():
            if name in self.space and (new := function(self.space[name])) is not self.space[name]:
                self._put(name, new)

    def changed(self) -> Route:
        name = min(self._differing(), default="")
        return self.routes.get(name) or self.route.to(f".{name}")


class Slot(Place):
    """An attribute that lies in no dict: a slot, a closure's cell, a function's defaults."""

    def __init__(self, route: Route, holder: Any, name: str) -> None:
        super().__init__(route)
        self.holder, self.name = holder, name
        self.old = self._read()

    def _read(self) -> Any:
        try:
            return object.__getattribute__(self.holder, self.name)
        except (AttributeError, ValueError):
            return MISSING

    def holds(self) -> bool:
        return (now := self._read()) is self.old or is_same(now, self.old)

    def restore(self) -> None:
        if self.old is MISSING:
            object.__delattr__(self.holder, self.name)
        else:
            object.__setattr__(self.holder, self.name, self.old)

    def replace(self, function: Callable[[Any], Any]) -> None:
        if (now := self._read()) is not MISSING:
            object.__setattr__(self.holder, self.name, function(now))


class Contents(Place):
    """A list, a dict, a set, a deque or a bytearray."""

    def __init__(self, route: Route, container: Any) -> None:
        super().__init__(route)
        self.container, self.old = container, self._read(container)

    @staticmethod
    def _read(container: Any) -> list[Any]:
        if isinstance(container, dict):
            return [*container, *dict.values(container)]
        return [*list.__iter__(container)] if isinstance(container, list) else [*container]

    def holds(self) -> bool:
        return _are_same(self._read(self.container), self.old)

    def _write(self, items: list[Any]) -> None:
        container = self.container
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(items, items[len(items) // 2 :]):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(items)

    def restore(self) -> None:
        self._write(self.old)

    def replace(self, function: Callable[[Any], Any]) -> None:
        now, known = self._read(self.container), {*map(id, self.old)}
        if any(map(operator.is_not, new := [x if id(x) in known else function(x) for x in now], now)):
            self._write(new)


class Elements(Place):
    """An array."""

    def __init__(self, route: Route, array: Array) -> None:
        super().__init__(route)
        self.array, self.old = array, (array.shape, array.dtype, array.tobytes())

    def holds(self) -> bool:
        return (self.array.shape, self.array.dtype, self.array.tobytes()) == self.old

    def restore(self) -> None:
        shape, dtype, data = self.old
        if (self.array.shape, self.array.dtype) != (shape, dtype) or dtype.hasobject:
            super().restore()
        self.array[...] = np.frombuffer(data, dtype).reshape(shape)


class State(Place):
    """An object whose state a function gives, and perhaps another one sets."""

    def __init__(self, route: Route, read: Callable[[], Any], write: Callable[[Any], Any] | None = None) -> None:
        super().__init__(route)
        self.read, self.write, self.old = read, write, read()

    def holds(self) -> bool:
        return _plain(self.read()) == _plain(self.old)

    def restore(self) -> None:
        self.write(self.old) if self.write else super().restore()


class Cache(Place):
    """The entries of a `functools.cache`."""

    def __init__(self, route: Route, cached: Any) -> None:
        super().__init__(route)
        self.cached = cached
        self.old = self._read()

    def _read(self) -> dict[int, Any]:
        # It has no interface that lists them, but must show them to the garbage collector.
        parts = [x for x in gc.get_referents(self.cached) if x is not vars(self.cached)]
        entries = [x for part in parts for x in (part.values() if type(part) is dict else [part])]
        return {id(x): x for x in entries if type(x).__module__ != "functools"}

    def holds(self) -> bool:
        return self._read().keys() == self.old.keys()

    def restore(self) -> None:
        """A new entry is what a call would have put there."""


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(x) for key, x in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state


def stream_state(stream: Any, route: Route) -> Place | None:
    """That of a stream which can be read. None if there is no way back to where it is now."""
    if isinstance(stream, io.StringIO | io.BytesIO):

        def write(state: tuple[Any, int]) -> None:
            stream.seek(0)
            stream.truncate()
            stream.write(state[0])
            stream.seek(state[1])

        return State(route, lambda: stream.closed or (stream.getvalue(), stream.tell()), write)

    def position() -> Any:
        try:
            return stream.tell()
        except (OSError, ValueError):
            # It is closed, or a text file between two calls of `next`.
            return None

    return State(route, position, stream.seek) if stream.seekable() and position() is not None else None


def decimal_state(context: Callable[[], Any], route: Route) -> Place:
    """Its flags only tell what has happened, and change no result."""

    def read() -> dict[str, Any]:
        names = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
        return {name: getattr(context(), name) for name in names} | {"traps": dict(context().traps)}

    def write(state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(context(), name, value)

    return State(route, read, write)


def generator_state(x: Any, route: Route) -> Place | None:
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return State(route, x.getstate, x.setstate)
    if "numpy.random" not in sys.modules:
        return None
    if isinstance(x, np.random.RandomState):
        return State(route, functools.partial(x.get_state, legacy=False), x.set_state)
    if isinstance(x, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(x, "bit_generator", x)

        def read() -> dict[str, Any]:
            return {"bits": bits.state, "spawned": getattr(bits.seed_seq, "n_children_spawned", 0)}

        return State(route, read, lambda state: setattr(bits, "state", state["bits"]))
    return State(route, lambda: x.state, lambda _: None) if isinstance(x, np.random.SeedSequence) else None
