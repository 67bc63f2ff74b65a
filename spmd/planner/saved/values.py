"""Attributes, constants and nested arguments as JSON, and the NumPy functions that a saved plan may call.

Reading makes only data. None of the functions reads or writes a file, or calls an argument.
"""

from __future__ import annotations

import base64
import math
from collections import namedtuple
from functools import cache
from typing import Any

import numpy as np

import spmd.frontend.numpy.api  # noqa: F401  (registers NumPy's functions)
from spmd.errors import Error, suggest
from spmd.frontend.numpy.api.indexing import at_on_a_copy
from spmd.frontend.numpy.fallback import numpy_name
from spmd.frontend.numpy.loops import Operand
from spmd.mesh.block import Array
from spmd.mesh.reductions import DType, dtype_named
from spmd.rules import ops
from spmd.rules.ops.creation import Literal
from spmd.rules.recorder import NUMPY

DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "bfloat16", "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip


def dtype_name(dtype: DType) -> str:
    if dtype.name not in DTYPES:
        raise Error(f"The dtype {dtype} cannot be saved. Use one of {', '.join(DTYPES)}.")
    return dtype.name


def dtype_of(name: str) -> DType:
    if name not in DTYPES:
        raise Error(f"{name!r} is no dtype. {suggest(str(name), DTYPES)}")
    return dtype_named(name)


def encode(thing: Any) -> Any:
    """JSON's own values stand for themselves and a list for a tuple. All else is `{kind: contents}`."""
    match thing:
        case np.generic() | np.ndarray() if thing.dtype.kind not in "OSU":
            return {"array" if isinstance(thing, np.ndarray) else "number": _packed(np.asarray(thing))}
        case None | bool() | int() | str():
            return thing
        case float():
            # As text, since JSON has no infinity, and some editors would save 1.0 as 1.
            return {"float": repr(thing)}
        case complex():
            return {"complex": repr(thing)}
        case Literal():
            return {"constant": _packed(thing.array)}
        case np.dtype():
            return {"dtype": dtype_name(thing)}
        case type() if issubclass(thing, np.generic) or thing in (bool, int, float, complex):
            return {"type": dtype_name(np.dtype(thing))}
        case Operand():
            return {"operand": thing.number}
        case slice():
            return {"slice": encode((thing.start, thing.stop, thing.step))}
        case tuple() if hasattr(thing, "_fields"):
            kind = "record" if _records().get(type(thing).__name__) is type(thing) else "namedtuple"
            return {kind: [type(thing).__name__, *encode(tuple(zip(thing._fields, thing)))]}
        case tuple():
            return [encode(item) for item in thing]
        case list():
            return {"list": encode(tuple(thing))}
        case dict():
            return {"dict": encode(tuple(thing.items()))}
        case _ if thing is ...:
            return {"ellipsis": None}
    raise Error(f"A {type(thing).__name__} cannot be saved; numbers, text, dtypes, arrays and containers of them can.")


def decode(thing: Any) -> Any:
    if isinstance(thing, list):
        return tuple([decode(item) for item in thing])
    if not isinstance(thing, dict):
        return thing
    match list(thing.items()):
        case [("array", packed)]:
            return _unpacked(*packed)
        case [("number", packed)]:
            return _unpacked(*packed)[()]
        case [("constant", packed)]:
            return Literal(_unpacked(*packed))
        case [("float", str(text))]:
            return float(text)
        case [("complex", str(text))]:
            return complex(text)
        case [("dtype", str(name))]:
            return dtype_of(name)
        case [("type", str(name))]:
            return dtype_of(name).type
        case [("operand", int(number))]:
            return Operand(number)
        case [("slice", list(bounds))]:
            return slice(*decode(bounds))
        case [("record", [str(name), *fields])] if name in _records():
            return _records()[name](**dict(decode(fields)))
        case [("namedtuple", [str(name), *fields])]:
            named = dict(decode(fields))
            return _namedtuple(name, tuple(named))(*named.values())
        case [("list", list(items))]:
            return list(decode(items))
        case [("dict", list(pairs))]:
            return dict(decode(pairs))
        case [("ellipsis", None)]:
            return ...
    raise Error(f"{str(thing)[:60]} is no value that this spmd knows.")


def _packed(array: Array) -> list[Any]:
    data = array.astype(array.dtype.newbyteorder("<")) if array.dtype.kind != "V" else array
    return [dtype_name(array.dtype), list(array.shape), base64.b64encode(data.tobytes()).decode()]


def _unpacked(name: str, shape: list[int], text: str) -> Array:
    dtype, data = dtype_of(name), base64.b64decode(text, validate=True)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise Error(f"A constant of {name}{shape} has {len(data)} bytes.")
    return np.frombuffer(data, dtype.newbyteorder("<") if dtype.kind != "V" else dtype).astype(dtype).reshape(shape)


@cache
def _records() -> dict[str, Any]:
    """The named tuples that built-in ops take as attributes."""
    modules = [getattr(ops, name) for name in ops.__all__]
    return {
        name: kind
        for module in modules
        for name, kind in vars(module).items()
        if isinstance(kind, type) and hasattr(kind, "_fields") and kind.__module__ == module.__name__
    }


@cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    """A stand-in for the user's class, which is not imported. Only identifiers are accepted."""
    return namedtuple(name, fields)


# Besides these: ufuncs, numpy.linalg, numpy.fft, and the functions whose rules cover only some of their arguments.
_WITHOUT_RULE = """
    angle argpartition array_equal array_equiv asfortranarray atleast_3d block choose convolve corrcoef correlate cov
    cross cumprod cumulative_prod cumulative_sum delete diagflat digitize dsplit dstack ediff1d fix geomspace gradient
    histogram histogram2d histogram_bin_edges histogramdd i0 imag insert interp iscomplex isin isreal ix_ kron lexsort
    linspace logspace median nanargmax nanargmin nancumprod nancumsum nanmax nanmedian nanmin nanpercentile nanprod
    nanquantile nanstd nanvar packbits partition percentile poly polyadd polyder polydiv polyfit polyint polymul polysub
    polyval quantile ravel_multi_index resize rollaxis roots rot90 searchsorted select sinc sort_complex trapezoid
    unpackbits unravel_index unwrap vander
"""


@cache
def callable_functions() -> dict[str, Any]:
    """By the names that their ops have."""
    ufuncs = [x for x in vars(np).values() if isinstance(x, np.ufunc)]
    found = [
        *ufuncs,
        *(getattr(ufunc, method) for ufunc in ufuncs for method in ("reduce", "accumulate", "reduceat", "outer")),
        *map(at_on_a_copy, ufuncs),
        *(function for function in NUMPY if getattr(np, function.__name__, None) is function),
        *(getattr(np, name) for name in _WITHOUT_RULE.split()),
        *(getattr(module, name) for module in (np.linalg, np.fft) for name in module.__all__ if name.islower()),
    ]
    return {numpy_name(function): function for function in found}


def is_callable(function: Any) -> bool:
    """Another library's ufunc may have the name of one of NumPy's."""
    name = numpy_name(function)
    return name in callable_functions() and (name.endswith(".at") or callable_functions()[name] == function)
