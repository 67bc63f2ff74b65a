"""The state outside its arguments that a traced function can reach, as it was before the function touched it.

Python code reads and writes only the globals, cells and attributes that it names. So before a piece of code first
runs, we note the values of those names, and of all that they hold. That snapshot tells what the function changed,
can undo it, and guards the trace: while it holds, calling the function again would record the same ops.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import gc
import io
import itertools
import logging
import operator
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from spmd.errors import Error, Source, is_user_file
from spmd.frontend.numpy.introspection import (
    has_effect,
    is_standard,
    is_standard_class,
    names_in,
    package_of,
    storage_of,
)
from spmd.frontend.numpy.places import (
    MISSING,
    PLAIN,
    Cache,
    Contents,
    Elements,
    Namespace,
    Place,
    Route,
    Slot,
    StandIn,
    State,
    decimal_state,
    generator_state,
    stream_state,
)
from spmd.graph.tree import children, rebuilt
from spmd.mesh.block import Array
from spmd.rules.symbols import Symbolic
from spmd.rules.value import Value

# Arrays are compared with a copy before each call. Past this many bytes in all, tracing again costs less.
MAX_COPIED_BYTES = 32 << 20


# These never change, or else only through calls that the observer sees.
_INERT = (
    *PLAIN, slice, np.ufunc, Value, Symbolic, types.CodeType, types.EllipsisType, types.GenericAlias,
    types.UnionType, types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType,
    types.WrapperDescriptorType, StandIn, operator.itemgetter, type(np.sum),
)  # fmt: skip
_INERT_MODULES = (
    "typing", "enum", "datetime", "decimal", "fractions", "pathlib", "re", "abc", "_abc", "_thread", "threading",
    "_struct", "_collections", "dataclasses", "uuid", "ml_dtypes", "__future__",
)  # fmt: skip
# What C objects hold for Python, by the attributes that show it.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_CACHE = type(functools.cache(len))


class Outside:
    """A snapshot that grows as code is `entered`. If `unguarded` says why, it does not cover all that was read."""

    def __init__(self, may_consume: bool = False) -> None:
        self.may_consume = may_consume
        self.places: list[Place] = []
        self.unguarded: Route | None = None
        # The identities of the code under `functools.cache`, whose results outlive the trace.
        self.cached: set[int] = set()
        self.large: list[Array] = []
        # Where code first asks whether two objects are the same one.
        self.identity_test: Route | None = None
        self._protected: list[Array] = []
        self._seen: dict[int, Any] = {}
        self._pending: list[tuple[Any, Route]] = []
        self._spaces: dict[int, Namespace] = {}
        self._objects: list[tuple[Any, Route]] = []
        self._attributes: dict[str, Route] = {}
        self._reflection: Route | None = None
        self._functions: dict[types.CodeType, list[types.FunctionType]] = {}
        self._entered: dict[types.CodeType, bool] = {}
        self._inner: set[types.CodeType] = set()
        self._copied = 0
        self._shared: dict[str, Place] = {
            "np.seterr": State(Route("np.seterr", None, True), np.geterr, lambda state: np.seterr(**state))
        }

    def has(self, x: Any) -> bool:
        return id(x) in self._seen

    @property
    def arrays(self) -> list[Array]:
        return [place.array for place in self.places if isinstance(place, Elements)] + self.large

    def is_large(self, x: Array) -> bool:
        """Whether it lies in an array that was too large to copy, and so cannot change before the plan has run."""
        return not x.flags.writeable and any(np.may_share_memory(x, large) for large in self.large)

    def reach(self, x: Any, route: Route) -> None:
        self._pending.append((x, route))
        self._walk()

    def note_module(self, name: str, by: Route) -> None:
        for found in {name, package_of(name)}:
            self.reach(sys.modules.get(found), by.to(found))

    def note_shared_generators(self, source: Source | None) -> None:
        """Those behind `np.random.normal` and `random.random`. They are no guards, since all code draws from them."""
        for name, draw in (("numpy.random", "normal"), ("random", "random")):
            method = getattr(sys.modules.get(name), draw, None)
            if name not in self._shared and (owner := getattr(method, "__self__", None)) is not None:
                self._seen[id(owner)] = owner
                if state := generator_state(owner, Route(name, source, True)):
                    self._shared[name] = state

    def enter(self, code: types.CodeType, space: dict[str, Any], own: bool) -> None:
        """Notes all that this code can reach, before it first runs."""
        names, is_known = names_in(code), code in self._functions or code in self._inner
        self._entered[code] = own
        self._inner.update(x for x in code.co_consts if isinstance(x, types.CodeType))

        def at(line: int) -> Route:
            return Route("", Source(code.co_filename, line) if is_user_file(code.co_filename) else None, own)

        module, fallback = (self._namespace(x, Route("", None, True)) for x in (space, vars(builtins)))
        for name, line in names.globals.items():
            self._pending += module.note(name, at(line))
            self._pending += () if name in space else fallback.note(name, at(line))
        if names.compares_identity and own:
            self.identity_test = self.identity_test or at(code.co_firstlineno)
        if "globals" in names.globals or "eval" in names.globals:
            self._pending += module.note_all(at(code.co_firstlineno))
        for name, line in names.imports.items():
            # The import may be relative to any of the enclosing packages.
            packages = itertools.accumulate(str(space.get("__package__")).split("."), "{}.{}".format)
            for found in (name, *(f"{package}.{name}".rstrip(".") for package in packages)):
                self.note_module(found, at(line))
        for function in self._functions.get(code, ()):
            self._open(function)
        if {*code.co_freevars} - {"__class__"} and not is_known:
            self.unguarded = self.unguarded or at(code.co_firstlineno).to(f"the closure of {code.co_name}")
        if "datetime64" in code.co_names and {"now", "today"} & {x for x in code.co_consts if isinstance(x, str)}:
            self.unguarded = self.unguarded or at(code.co_firstlineno).to("the clock")
        new = {name: at(line) for name, line in names.attributes.items()}
        new = {x: by for x, by in new.items() if x not in self._attributes or (own and not self._attributes[x].own)}
        self._attributes |= new
        for holder, route in [*self._objects]:
            self._note_attributes(holder, route, new)
        if names.reflects:
            self.reflect(at(code.co_firstlineno))
        self._walk()

    def reflect(self, by: Route) -> None:
        """From now on any attribute of an object may be read."""
        if self._reflection is None:
            self._reflection = by
            for holder, route in [*self._objects]:
                self._note_attributes(holder, route, {})
            self._walk()

    def release(self) -> None:
        """The function has returned. Large arrays were read-only meanwhile, since no copy could undo a write."""
        for array in sorted(self._protected, key=lambda x: x.base is not None):
            array.flags.writeable = True
        self._protected = []

    def changes(self) -> list[Place]:
        return [place for place in (*self.places, *self._shared.values()) if not place.holds()]

    def substituted(self, x: Any, function: Callable[[Value], Any], visited: dict[int, Any]) -> Any:
        """`x` with `function(value)` for each traced value in it, and in the objects that the function made."""
        if isinstance(x, Value):
            return function(x)
        if self.has(x) or isinstance(x, (*_INERT, io.IOBase, type, types.ModuleType)):
            return x
        if id(x) in visited:
            return visited[id(x)]
        visited[id(x)] = x
        if isinstance(x, tuple) and (items := children(x)):
            new = {key: self.substituted(item, function, visited) for key, item in items.items()}
            visited[id(x)] = rebuilt(x, new) if any(map(operator.is_not, new.values(), x)) else x
        route = Route("", None, True)
        inside: list[Place] = [Slot(route, x, name) for name in storage_of(type(x))[0]]
        inside += [Slot(route, cell, "cell_contents") for cell in getattr(x, "__closure__", None) or ()]
        containers = (x, getattr(x, "__dict__", None))
        for place in [Contents(route, c) for c in containers if isinstance(c, list | dict | collections.deque)]:
            place.old = []
            inside.append(place)
        for found in inside:
            found.replace(lambda item: self.substituted(item, function, visited))
        return visited[id(x)]

    def _walk(self) -> None:
        while self._pending:
            x, route = self._pending.pop()
            if id(x) not in self._seen and not issubclass(type(x), _INERT) and x is not MISSING:
                self._seen[id(x)] = x
                self._visit(x, type(x), route)

    def _hold(self, items: Iterable[Any], route: Route, keys: Iterable[Any] | None = None) -> None:
        items = [*items]
        if not all(issubclass(kind, _INERT) for kind in {*map(type, items)}):
            steps = (f"[{key!r}]" if isinstance(key, PLAIN) else "[...]" for key in keys or range(len(items)))
            self._pending += [(x, route.to(step)) for x, step in zip(items, steps)]

    def _visit(self, x: Any, kind: type, route: Route) -> None:
        if "decimal" in (kind.__module__, callable(x) and kind in (type, type(len)) and x.__module__):
            self._visit_decimal(x, route)
        elif issubclass(kind, types.FunctionType):
            self._visit_function(x, route)
        elif issubclass(kind, types.ModuleType):
            if package_of(x.__name__) not in ("numpy", "spmd", "ml_dtypes"):
                self._add_object(x, route)
        elif issubclass(kind, type):
            if not is_standard_class(x) and package_of(x.__module__) != "spmd":
                self._add_object(x, route)
                members = x.__members__.values() if issubclass(x, enum.Enum) else ()
                self._hold([*x.__bases__, kind, *members], route)
        elif issubclass(kind, io.IOBase):
            self._visit_stream(x, route)
        elif wrapper := next((base for base in kind.__mro__ if base in _WRAPPERS), None):
            parts = [getattr(x, name) for name in _WRAPPERS[wrapper]]
            self._pending += [(part, route) for part in parts if not isinstance(part, types.ModuleType)]
            if wrapper is functools.partial and isinstance(x.func, types.BuiltinFunctionType) and has_effect(x.func):
                self.unguarded = self.unguarded or route
        elif kind is _CACHE:
            self._visit_cache(x, route)
        elif state := generator_state(x, route):
            self.places.append(state)
        elif isinstance(x, logging.Logger):
            self.places.append(State(route, lambda: (x.getEffectiveLevel(), x.disabled, x.manager.disable)))
        elif kind.__name__ != "cython_function_or_method" and package_of(kind.__module__) not in _INERT_MODULES:
            self._visit_object(x, kind, route)
        elif kind.__name__ == "_local" or kind.__name__ == "Event":
            self.unguarded = self.unguarded or route

    def _visit_decimal(self, x: Any, route: Route) -> None:
        decimal = sys.modules["decimal"]
        if isinstance(x, decimal.Context):
            self.places.append(decimal_state(lambda: x, route))
        if not self.has(decimal.getcontext) or x is decimal.getcontext:
            self._seen[id(decimal.getcontext)] = decimal.getcontext
            self.places.append(decimal_state(decimal.getcontext, route._replace(name="the decimal context")))

    def _visit_stream(self, stream: Any, route: Route) -> None:
        """What is only written to needs no guard: the observer sees each write."""
        if stream is sys.stdout or stream is sys.stderr or stream.closed or not stream.readable():
            return
        if state := stream_state(stream, route):
            self.places.append(state)
        else:
            self._refuse_iterator(route)
            self.unguarded = self.unguarded or route

    def _refuse_iterator(self, route: Route) -> None:
        if route.own and not self.may_consume:
            raise Error(
                f"The function takes items from {route.name}, an iterator from outside it, so planning would use one "
                "up. Take the item outside the function, and pass it as an argument.",
                route.source,
            )

    def _visit_function(self, function: types.FunctionType, route: Route) -> None:
        code, space = function.__code__, function.__globals__
        if package_of(space.get("__name__")) == "spmd" or is_standard(space):
            # Their code is not observed, but it may call what they wrap.
            self._pending += [(Slot(route, cell, "cell_contents").old, route) for cell in function.__closure__ or ()]
            if function in (os.getenv, os.getenvb):
                self._pending.append((os.environ, route))
            return
        self._functions.setdefault(code, []).append(function)
        self.places.append(Slot(route, function, "__code__"))
        self._add_object(function, route)
        if code in self._entered:
            self._open(function)

    def _open(self, function: types.FunctionType) -> None:
        code, lines = function.__code__, names_in(function.__code__).cells

        def route(name: str) -> Route:
            line = lines.get(name, code.co_firstlineno)
            source = Source(code.co_filename, line) if is_user_file(code.co_filename) else None
            return Route(name, source, self._entered[code])

        cells = zip(code.co_freevars, function.__closure__ or ())
        slots = [Slot(route(name), cell, "cell_contents") for name, cell in cells if not self.has(cell)]
        self._seen |= {id(slot.holder): slot.holder for slot in slots}
        defaults = (name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name))
        slots += [Slot(route(f"a default of {code.co_name}"), function, name) for name in defaults]
        self.places += slots
        self._pending += [(slot.old, slot.route) for slot in slots]

    def _visit_cache(self, cached: Any, route: Route) -> None:
        inner = cached
        while inner := getattr(inner, "__wrapped__", None):
            self.cached.add(id(getattr(inner, "__code__", inner)))
        self._pending.append((cached.__wrapped__, route))
        self.places.append(place := Cache(route, cached))
        self._pending += [(x, route.to("(...)")) for x in place.old.values()]

    def _visit_object(self, x: Any, kind: type, route: Route) -> None:
        is_opaque = False
        if issubclass(kind, np.ndarray):
            self._visit_array(x, route)
        elif issubclass(kind, list | dict | set | collections.deque | bytearray):
            self.places.append(place := Contents(route, x))
            self._hold(place.old, route, [*x, *x] if isinstance(x, dict) else None)
        elif issubclass(kind, tuple | frozenset):
            self._hold(x, route)
        elif kind is types.MappingProxyType:
            self._hold(gc.get_referents(x), route)
        else:
            is_opaque = storage_of(kind)[1] and kind is not types.SimpleNamespace
            if is_opaque and isinstance(x, Iterator):
                self._refuse_iterator(route)
        if package_of(kind.__module__) == "spmd":
            # Only optimizers and their like are settings that a user may change. Arrays and plans change unseen.
            is_opaque = hasattr(kind, "layout") or hasattr(kind, "layouts")
            if kind.__module__.startswith(("spmd.train", "spmd.frontend.numpy.layers", "spmd.api.custom_ops")):
                self._add_object(x, route)
        elif kind.__dictoffset__ or storage_of(kind)[0]:
            self._add_object(x, route)
            self._pending.append((kind, route))
        if is_opaque:
            self.unguarded = self.unguarded or route.to(f", a {kind.__name__}")

    def _visit_array(self, x: Array, route: Route) -> None:
        plain = np.ndarray.view(x, np.ndarray) if type(x) is not np.ndarray else x
        if self._copied + plain.nbytes <= MAX_COPIED_BYTES:
            self._copied += plain.nbytes
            self.places.append(Elements(route, plain))
            self._hold(plain.flat if plain.dtype == object else (), route)
            return
        self.large.append(plain)
        self.unguarded = self.unguarded or route.to(", which is too large to compare with a copy")
        if x.flags.writeable and (not isinstance(x.base, np.ndarray) or x.base.flags.writeable):
            x.flags.writeable = False
            self._protected.append(x)

    def _namespace(self, space: Mapping[str, Any], route: Route, owner: Any = None) -> Namespace:
        key = id(owner if isinstance(owner, type) else space)
        if key not in self._spaces:
            self._spaces[key] = Namespace(route, space, owner)
            self.places.append(self._spaces[key])
        return self._spaces[key]

    def _add_object(self, x: Any, route: Route) -> None:
        self._objects.append((x, route))
        self._note_attributes(x, route, self._attributes)

    def _note_attributes(self, x: Any, route: Route, named: Mapping[str, Route]) -> None:
        kind, every = type(x), self._reflection
        if isinstance(x, types.ModuleType):
            every = every if is_user_file(str(vars(x).get("__file__", os.__file__))) else None
        elif isinstance(x, type):
            # Operators and calls reach methods that no code names.
            methods = (
                name
                for base in x.__mro__[:-1]
                for name, y in vars(base).items()
                if name.startswith("__") and callable(y)
            )
            named = {**dict.fromkeys(methods, route), **named}
        elif not isinstance(x, types.FunctionType) and any(map(_is_unobserved, kind.__mro__[:-1])):
            every = route
        if isinstance(x, type) or kind.__dictoffset__:
            space = self._namespace(vars(x), route, x)
            for name, by in named.items():
                self._pending += space.note(name, by)
            self._pending += space.note_all(every) if every else ()
        for name in () if isinstance(x, type) else storage_of(kind)[0]:
            if (naming := named.get(name) or every) and (key := hash((id(x), name))) not in self._seen:
                self._seen[key] = slot = Slot(route.to(f".{name}", naming), x, name)
                self.places.append(slot)
                self._pending.append((slot.old, slot.route))


def _is_unobserved(kind: type) -> bool:
    """Whether a class has methods that read attributes without the observer seeing their names."""
    if package_of(kind.__module__) in ("spmd", "enum"):
        return True
    has_methods = any(isinstance(x, types.FunctionType) for x in vars(kind).values())
    return has_methods and is_standard_class(kind) and package_of(kind.__module__) not in _INERT_MODULES
