"""Lets `np.zeros(n)` and its kin make traced values while a function is traced.

NumPy hands a call over only when an argument is traced, and these have no such argument. Without this,
`total = np.zeros(k); np.add.at(total, ids, x)` and `np.eye(k)[labels]` could not be planned. For the time of the
trace, code that names one of them gets a stand-in. NumPy's own code, compiled code and other threads do not.
"""

from __future__ import annotations

import dis
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from spmd.errors import Error, is_user_file
from spmd.frontend.numpy.api.creation import as_dtype, common_dtype
from spmd.frontend.numpy.introspection import names_in
from spmd.frontend.numpy.observer import LIBRARY, OBSERVER, USERS
from spmd.frontend.numpy.places import MISSING, StandIn
from spmd.graph.tree import children
from spmd.mesh.reductions import is_float
from spmd.rules.recorder import RECORDER, lift, recorder
from spmd.rules.value import Value, call_numpy

_LIKES = (np.zeros_like, np.ones_like, np.empty_like, np.full_like)
_MAKERS: tuple[Any, ...] = (
    np.zeros,
    np.ones,
    np.empty,
    np.full,
    np.arange,
    np.eye,
    np.identity,
    np.tri,
    np.array,
    np.take,
    *_LIKES,
)
_CONVERTERS = (np.asarray, np.asanyarray, np.ascontiguousarray)
# NumPy hands these over for a traced array, but not for a list of them.
_OF_LISTS: tuple[Any, ...] = (
    np.sum, np.prod, np.mean, np.average, np.var, np.std, np.max, np.min, np.amax, np.amin, np.any, np.all, np.argmax,
    np.argmin, np.cumsum, np.cumprod, np.median, np.sort,
)  # fmt: skip
_SCALAR_TYPES = tuple({np.dtype(code).type for code in "?bhilBHILefdFD"})
_BEFORE_CALLS = ("PUSH_NULL", "KW_NAMES")
_LOADS = {dis.opmap[name] for name in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") if name in dis.opmap}


def run_traced(function: Callable[..., Any], *args: Any) -> Any:
    """Its frame marks where the traced code begins on the stack."""
    return function(*args)


class _Constructor(StandIn):
    def __init__(self, original: Any) -> None:
        self.original = original
        functools.update_wrapper(self, original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original, current = self.original, RECORDER.get()
        if current is None or not _wants_traced(sys._getframe(1)):
            return original(*args, **kwargs)
        kwargs.pop("like", None)
        if current.holds_traced((args, kwargs)):
            if original not in _OF_LISTS:
                return call_numpy(original, args, kwargs)
            args = (lift(args[0]), *args[1:]) if args and isinstance(args[0], list | tuple) else args
        if original in _CONVERTERS + _OF_LISTS or kwargs.get("copy", True) is not True or kwargs.get("out") is not None:
            return original(*args, **kwargs)
        if original in (np.array, np.take, *_LIKES):
            made = original(*args, **kwargs)
        else:
            made = (call_numpy if _makes_numbers(original, args, kwargs) else _call)(original, args, kwargs)
        return call_numpy(np.array, (made,), {}) if type(made) is np.ndarray and _is_number(made.dtype) else made


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.kind in "biufc" or is_float(dtype))


def _makes_numbers(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Arrays of strings, dates, objects and records stay NumPy's."""
    values = args if original is np.arange else args[1:2] * (original is np.full) + (kwargs.get("fill_value", 0),)
    if not all(isinstance(x, type | np.dtype) or x is None or _is_number(np.asarray(x).dtype) for x in values):
        return False
    rest = (kwargs.get("dtype"), *args[1 + (original is np.full) :])
    dtypes = (x for x in rest if not np.isscalar(x) or (type(x) is str and x not in ("C", "F", "A", "K")))
    return all(_is_number(np.dtype(x)) for x in dtypes)


def _wants_traced(frame: FrameType | None) -> bool:
    """The user's code does, and a library's while it works on the function's arrays, unless the result is to be kept.

    A cache keeps its results, and a module that is being imported its globals.
    """
    if (observer := OBSERVER.get()) is None:
        return True
    kinds, works_on_arguments = [], False
    while frame and frame.f_code is not run_traced.__code__:
        if frame.f_code.co_name == "<module>" or observer.is_cached(frame.f_code):
            return False
        kinds.append(observer.kind_of(frame.f_globals))
        if kinds[-1] == LIBRARY and USERS not in kinds:
            works_on_arguments = works_on_arguments or _has_argument(frame.f_locals.values())
        frame = frame.f_back
    return works_on_arguments or kinds[:1] != [LIBRARY]


def _has_argument(values: Any, depth: int = 2) -> bool:
    """Whether any of these depends on the function's arguments."""
    return any(
        not x.is_constant if isinstance(x, Value) else depth and _has_argument((children(x) or {}).values(), depth - 1)
        for x in values
    )


def _converter(kind: Any) -> Callable[..., Any]:
    """What `np.float32` and its kin do when they are called."""

    def convert(*args: Any) -> Any:
        if not recorder().holds_traced(args):
            return kind(*args)
        result = lift(*args).astype(kind)
        result.is_scalar = not result.ndim
        return result

    return convert


class _Joiner(StandIn):
    """`np.r_` or `np.c_`."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not RECORDER.get() or not recorder().holds_traced(items):
            return self.original[key]
        if isinstance(items[0], str):
            raise Error("A string in np.r_ or np.c_ cannot be traced. Use np.concatenate or np.stack.")
        parts = [np.r_[x] if isinstance(x, slice) else x if np.isscalar(x) else lift(x) for x in items]
        arrays = [np.atleast_1d(as_dtype(x, common_dtype(*parts))) for x in parts]
        return (
            np.concatenate(arrays)
            if self.original is vars(np)["r_"]
            else np.concatenate([x if x.ndim > 1 else x[:, None] for x in arrays], -1)
        )


class _Type(StandIn):
    """`type`, for which a traced value has the class of what it stands for."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return args[0].stands_for if len(args) == 1 and isinstance(args[0], Value) else type(*args, **kwargs)

    def __instancecheck__(self, x: Any) -> bool:
        return isinstance(x, type)

    def __subclasscheck__(self, x: Any) -> bool:
        return issubclass(x, type)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (type,)

    def __getitem__(self, x: Any) -> Any:
        return type[x]

    def __eq__(self, other: object) -> bool:
        return other is self or other is type

    def __hash__(self) -> int:
        return hash(type)


_STAND_INS: dict[int, StandIn] = {id(x): _Constructor(x) for x in _MAKERS + _CONVERTERS + _OF_LISTS}
_STAND_INS |= {id(x): _Joiner(x) for x in (np.r_, np.c_)}
_TYPE = _Type()


@functools.lru_cache(maxsize=1 << 10)
def _is_called(code: CodeType, offset: int) -> bool:
    """Whether what this instruction loads is the function of a call: that begins where it does, and nothing else."""
    own, *later = (x for x in dis.get_instructions(code) if x.offset >= offset)

    def start(x: dis.Instruction) -> Any:
        return x.positions and (x.positions.lineno, x.positions.col_offset)

    return next(("CALL" in x.opname for x in later if start(x) == start(own) and x.opname not in _BEFORE_CALLS), False)


def _attribute(name: str) -> property:
    def get(module: ModuleType) -> Any:
        found, frame = vars(module)[name], sys._getframe(1)
        if RECORDER.get() is None or frame.f_code.co_code[frame.f_lasti] not in _LOADS:
            return found
        observer, code = OBSERVER.get(), frame.f_code
        is_observed = observer and observer.kind_of(frame.f_globals) in (LIBRARY, USERS)
        is_named = (is_observed or is_user_file(code.co_filename)) and name in code.co_names
        is_named = is_named and code.co_name != "<module>"
        if isinstance(found, type):
            # Anywhere but in a call it must stay the class that it is.
            return _converter(found) if is_named and _is_called(code, frame.f_lasti) else found
        return _STAND_INS.get(id(found), found) if is_named else found

    return property(get, lambda module, value: vars(module).__setitem__(name, value))


# A module's class may be changed, and its properties come before its globals.
_NAMES = [name for name, x in vars(np).items() if id(x) in _STAND_INS or any(x is kind for kind in _SCALAR_TYPES)]
_Numpy = type("module", (ModuleType,), {name: _attribute(name) for name in _NAMES})
_lock, _tracers = threading.Lock(), 0
_replaced: list[tuple[dict[str, Any], str, Any]] = []


def replace_globals(code: CodeType, space: dict[str, Any]) -> None:
    """For code that has `from numpy import zeros` above it, or asks for an array's `type`."""
    with _lock:
        for name in names_in(code).globals:
            value = space.get(name, MISSING)
            is_type = value is type or (name == "type" and value is MISSING)
            if stand_in := _TYPE if is_type else _STAND_INS.get(id(value)):
                _replaced.append((space, name, value))
                space[name] = stand_in


@contextmanager
def traced_constructors() -> Iterator[None]:
    global _tracers
    with _lock:
        _tracers += 1
        np.__class__ = _Numpy
    try:
        yield
    finally:
        with _lock:
            _tracers -= 1
            if not _tracers:
                np.__class__ = ModuleType
            while _replaced and not _tracers:
                space, name, value = _replaced.pop()
                if isinstance(space.get(name), StandIn):
                    space.pop(name) if value is MISSING else space.update({name: value})
