"""Follows a function's calls through Python's profiling hook, to learn what it depends on and what else it does."""

from __future__ import annotations

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

from spmd.errors import Error, is_user_file, user_line
from spmd.frontend.numpy.handles import Traced
from spmd.frontend.numpy.introspection import has_effect, is_standard, names_in, package_of
from spmd.frontend.numpy.outside import Outside
from spmd.frontend.numpy.places import Cache, Place, Route

OURS, STANDARD, LIBRARY, USERS = range(4)
# These read the attributes of the objects that they are given.
_REFLECTING = ("dataclasses", "copy", "copyreg", "pickle", "json")
_NUMPY_SETTINGS = ("seterr", "seterrcall", "set_printoptions")

OBSERVER: ContextVar[Observer | None] = ContextVar("observer", default=None)


class Observer:
    """`effect` is the first call that prints, reads a clock or a file, or the like; `irreproducible` passes
    over prints.

    `on_entry` is told of each piece of code before it first runs, with its globals. Nothing need be undone after a
    function's only call.
    """

    def __init__(
        self,
        function: Any,
        on_entry: Callable[[CodeType, dict[str, Any]], None] | None = None,
        is_only_call: bool = False,
    ) -> None:
        self.function, self._on_entry = function, on_entry
        self.outside = Outside(may_consume=is_only_call)
        self.effect: Route | None = None
        self.irreproducible: Route | None = None
        self.outer = OBSERVER.get()
        # A program that was installed is still the user's.
        home = getattr(inspect.unwrap(getattr(function, "func", function)), "__module__", None)
        self._package: str = self.outer._package if self.outer else package_of(home)
        # By the identity of their globals, and of the code. Holding on to both keeps those identities unique.
        self._kinds: dict[int, tuple[int, Any]] = {}
        self._ours: set[int] = set()
        self._entered: dict[int, CodeType] = {}
        self._import: FrameType | None = None
        self._catching: set[int] = set()

    @contextmanager
    def observing(self, roots: Mapping[str, Any] | None = None) -> Iterator[None]:
        self.outside.note_shared_generators(user_line())
        previous, token, had_tracer = sys.getprofile(), OBSERVER.set(self), sys.gettrace() is not None
        try:
            for name, root in {"": self.function, **(roots or {})}.items():
                self.outside.reach(root, Route(name, user_line(), True))
            sys.setprofile(self._hook)
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):
                # cProfile, whose hook is not a Python function.
                previous.enable()  # type: ignore[union-attr]
            if not had_tracer and sys.gettrace() is _trace_nothing:
                sys.settrace(None)
            OBSERVER.reset(token)
            self.outside.release()

    def kind_of(self, space: dict[str, Any]) -> int:
        if id(space) not in self._kinds:
            package, file = package_of(space.get("__name__")), space.get("__file__")
            if package in ("spmd", "llvmlite"):
                kind = OURS
                self._ours.add(id(space))
            elif is_standard(space) or package.startswith("namedtuple_"):
                kind = STANDARD
            else:
                kind = USERS if package == self._package or not isinstance(file, str) or is_user_file(file) else LIBRARY
            self._kinds[id(space)] = kind, space
        return self._kinds[id(space)][0]

    def is_cached(self, code: CodeType) -> bool:
        return id(code) in self.outside.cached or bool(self.outer and self.outer.is_cached(code))

    def _hook(self, frame: FrameType, event: str, argument: Any) -> None:
        if id(frame.f_globals) not in self._ours:
            self._note(frame, event, argument)

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        if self.outer:
            self.outer._note(frame, event, argument)
        if self._import:
            # A module is imported once, so what that does is not the function's doing.
            if event == "return" and frame is self._import:
                self._import = None
                self.outside.note_shared_generators(user_line())
                if self._is_called_by_function(frame):
                    self.outside.note_module(frame.f_locals["name"], Route("", user_line(), True))
        elif event == "call":
            if id(frame.f_code) not in self._entered:
                self._enter(frame, frame.f_code)
            # A debugger keeps its own hook.
            if id(frame.f_code) in self._catching and sys.gettrace() in (None, _trace_nothing):
                sys.settrace(_trace_nothing)
                frame.f_trace, frame.f_trace_lines = _note_rejection, False
        elif event == "c_call" and has_effect(argument) and self._is_called_by_function(frame):
            self._note_effect(argument.__qualname__)

    def _enter(self, frame: FrameType, code: CodeType) -> None:
        kind, module = self.kind_of(frame.f_globals), frame.f_globals.get("__name__")
        if kind != STANDARD:
            self._entered[id(code)] = code
            if kind != OURS:
                self.outside.enter(code, frame.f_globals, kind == USERS)
                if kind == USERS and names_in(code).catches:
                    self._catching.add(id(code))
                if self._on_entry:
                    self._on_entry(code, frame.f_globals)
        elif code.co_name == "_find_and_load":
            self._import = frame
        elif (module, code.co_name) == ("random", "seed"):
            if frame.f_locals.get("a") is None and self._is_called_by_function(frame):
                self._note_effect("random.Random without a seed")
        elif code.co_name in _NUMPY_SETTINGS and package_of(module) == "numpy":
            if frame.f_back and self.kind_of(frame.f_back.f_globals) in (LIBRARY, USERS):
                self._note_effect(f"np.{code.co_name}")
        elif package_of(module) in _REFLECTING and names_in(code).reflects and self._is_called_by_function(frame):
            self.outside.reflect(Route("", user_line(), True))

    def _is_called_by_function(self, frame: FrameType | None) -> bool:
        """Whether it runs for the function's sake, and not for that of tracing."""
        while frame and (kind := self.kind_of(frame.f_globals)) == STANDARD:
            frame = frame.f_back
        return frame is not None and kind != OURS

    def _note_effect(self, name: str) -> None:
        route = Route(name, user_line(), True)
        self.effect = self.effect or route
        if name != "print":
            self.irreproducible = self.irreproducible or route


def _trace_nothing(*_: Any) -> None:
    """Python calls a frame's own trace function only while there is a global one."""


def _note_rejection(frame: FrameType, event: str, argument: Any) -> Any:
    """Compiled code tells a traced value from an array by its real class. The function may not catch that error."""
    if event == "exception" and isinstance(error := argument[1], TypeError):
        innermost = [*traceback.walk_tb(argument[2])][-1][0]
        in_json = innermost.f_globals.get("__name__") == "json.encoder" and type(innermost.f_locals.get("o")) is Traced
        if in_json or re.search(rf"\b{Traced.__name__}\b", str(error)):
            # An error notes itself for the tracer when it is made.
            Error(f"This needs a real array or number, not a traced one ({error}). Do it outside the function.")
    return _note_rejection


def undo(changes: list[Place], has_traced: Callable[[Place], bool] = lambda _: False) -> None:
    """A library's own notes, such as its caches, stay, unless they hold traced values."""
    for place in changes:
        if place.changed().own or has_traced(place):
            place.restore()


@contextmanager
def undone(function: Any, roots: Mapping[str, Any]) -> Iterator[Observer]:
    """Whatever `function` changes outside itself in this block is put back after it."""
    observer = Observer(function, is_only_call=True)
    try:
        with observer.observing(roots):
            yield observer
    finally:
        undo(observer.outside.changes())


@contextmanager
def refusing_effects(function: Any, why: str) -> Iterator[Outside | None]:
    """For a function that a plan runs another number of times than tracing does. It gives what that reads."""
    if OBSERVER.get() is None:
        yield None
        return
    with (observer := Observer(function)).observing():
        yield observer.outside
    # Objects of ours, such as a `Random`, know of loops.
    changes = [x for x in observer.outside.changes() if package_of(type(getattr(x, "owner", 0)).__module__) != "spmd"]
    routes = [place.changed() for place in changes if not isinstance(place, Cache)]
    routes = [route for route in routes if route.own]
    for route in [*routes, *filter(None, [observer.effect])][:1]:
        raise Error(
            f"{why}, so it cannot {'change' if routes else 'call'} {route.name}. Do that outside it. "
            "For random numbers, use spmd.nn.Random.",
            route.source,
        )
