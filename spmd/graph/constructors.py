"""Lets `np.zeros(n)` and its kin make traced values while a function is traced.

NumPy hands a call over only when an argument is traced, and these have no such argument. Without this,
`total = np.zeros(k); np.add.at(total, ids, x)` and `np.eye(k)[labels]` could not be planned. Calls from
libraries and from other threads get NumPy's own result.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from spmd.errors import is_user_file
from spmd.rules.value import RECORDER, call_numpy

_MAKERS = ("zeros", "ones", "empty", "full", "arange", "eye", "identity", "tri", "array", "take")
_CONVERTERS = ("asarray", "asanyarray", "ascontiguousarray")
_ORIGINALS = {name: getattr(np, name) for name in _MAKERS + _CONVERTERS}
_lock, _users = threading.Lock(), 0


def _wrapped(name: str) -> Callable[..., Any]:
    original = _ORIGINALS[name]

    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> Any:
        current = RECORDER.get()
        if current is None or not is_user_file(sys._getframe(1).f_code.co_filename):
            return original(*args, **kwargs)
        kwargs.pop("like", None)
        if current.holds_traced((args, kwargs)):
            return call_numpy(original, args, kwargs)
        if name in _CONVERTERS or not _is_numeric(name, args, kwargs):
            return original(*args, **kwargs)
        made = call_numpy(original, args, kwargs)
        return current.lift(made).reshape(made.shape).copy() if isinstance(made, np.ndarray) else made

    return construct


def _is_numeric(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Arrays of strings, objects and records stay NumPy's."""
    if name == "array":
        return _ORIGINALS[name](*args, **kwargs).dtype.kind in "biufc"
    given = [kwargs.get("dtype"), *args[1:]]
    return all(np.dtype(x).kind in "biufc" for x in given if isinstance(x, type | np.dtype)) and not any(
        isinstance(x, str | list) and not (isinstance(x, str) and x.startswith(("float", "int", "uint", "bool")))
        for x in given
    )


@contextmanager
def traced_constructors() -> Iterator[None]:
    global _users
    with _lock:
        _users += 1
        vars(np).update({name: _wrapped(name) for name in _ORIGINALS})
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                vars(np).update(_ORIGINALS)
