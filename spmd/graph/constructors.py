"""Lets `np.zeros(n)` and its kin make traced values while a function is traced.

NumPy hands a call over only when an argument is traced, and these have no such argument. Without this,
`total = np.zeros(k); np.add.at(total, ids, x)` and `np.eye(k)[labels]` could not be planned. NumPy itself is
not changed: for the time of the trace, the user's own modules get a stand-in under the name they gave it.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from spmd.errors import is_user_file
from spmd.rules.value import RECORDER, call_numpy

_MAKERS = (np.zeros, np.ones, np.empty, np.full, np.arange, np.eye, np.identity, np.tri, np.array, np.take)
_CONVERTERS = (np.asarray, np.asanyarray, np.ascontiguousarray)


def _wrapped(original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> Any:
        if (current := RECORDER.get()) is None:
            return original(*args, **kwargs)
        kwargs.pop("like", None)
        if current.holds_traced((args, kwargs)):
            return call_numpy(original, args, kwargs)
        if original in _CONVERTERS or not _makes_numbers(original, args, kwargs):
            return original(*args, **kwargs)
        made = call_numpy(original, args, kwargs)
        return call_numpy(np.array, (made,), {}) if isinstance(made, np.ndarray) else made

    return construct


def _makes_numbers(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Arrays of strings, objects and records stay NumPy's."""
    if original in (np.array, np.take):
        return np.asarray(original(*args, **kwargs)).dtype.kind in "biufc"
    if original is np.full and len(args) > 1 and np.asarray(args[1]).dtype.kind not in "biufc":
        return False
    dtypes = (
        x for x in (kwargs.get("dtype"), *args[1 + (original is np.full) :]) if not np.isscalar(x) or type(x) is str
    )
    return all(np.dtype(x).kind in "biufc" for x in dtypes if not (type(x) is str and x in ("C", "F", "A", "K")))


class _Numpy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        found = getattr(np, name)
        return _STAND_INS.get(id(found), found)


_STAND_INS: dict[int, Any] = {id(x): _wrapped(x) for x in _MAKERS + _CONVERTERS} | {id(np): _Numpy("numpy")}
_lock, _tracers = threading.Lock(), 0
_replaced: list[tuple[dict[str, Any], str, Any]] = []


def _namespaces(function: Any) -> Iterator[dict[str, Any]]:
    """The globals of the traced function, and of every module that is the user's own."""
    own = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    if not own.get("__name__", "").startswith(("spmd.", "numpy")):
        yield own
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute would load it.
        names = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        file = names.get("__file__")
        if is_user_file(file) if isinstance(file, str) else name == "__main__":
            yield names


@contextmanager
def traced_constructors(function: Any) -> Iterator[None]:
    global _tracers
    with _lock:
        _tracers += 1
        for names in _namespaces(function):
            for name, value in list(names.items()):
                if id(value) in _STAND_INS:
                    _replaced.append((names, name, value))
                    names[name] = _STAND_INS[id(value)]
    try:
        yield
    finally:
        with _lock:
            _tracers -= 1
            while _replaced and not _tracers:
                names, name, value = _replaced.pop()
                if names.get(name) is _STAND_INS[id(value)]:
                    names[name] = value
