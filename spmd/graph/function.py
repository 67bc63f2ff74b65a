"""Traces a user's function: names its arguments and results, and notes which arguments it writes to."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spmd.errors import Error, Source, is_user_file
from spmd.graph.constructors import traced_constructors
from spmd.graph.handles import Traced
from spmd.graph.ir import Graph
from spmd.graph.patterns import Pattern
from spmd.graph.rewrites import rewrite
from spmd.graph.tracer import Tracer
from spmd.graph.tree import is_shape_and_dtype, leaves, map_leaves
from spmd.mesh.reductions import dtype_named
from spmd.rules.symbols import symbol
from spmd.rules.value import TensorType

RESULT, WRITTEN = "out", "written:"


@dataclass(frozen=True)
class ArraySpec:
    """An array's shape and dtype, to plan without allocating it. A size may be a name, such as "batch"."""

    shape: Sequence[int | str]
    dtype: Any = "float32"

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "shape", tuple(self.shape))
            object.__setattr__(self, "dtype", dtype_named(self.dtype))
        except TypeError as error:
            raise Error(f"{error}. Give a tuple of sizes and a dtype, as in ArraySpec((8, 4), 'float32').") from None
        for size in self.shape:
            if not (size.isidentifier() if isinstance(size, str) else isinstance(size, int | np.integer) and size >= 0):
                raise Error(f"{size!r} in shape {self.shape} is no size. Give a whole number or a name.")


@dataclass(frozen=True)
class TracedFunction:
    """`fixed` are the arguments that are part of the trace. `results` holds an output's name at each leaf."""

    graph: Graph
    fixed: Mapping[str, Any]
    results: Any


def type_of(leaf: Any) -> TensorType | None:
    """The type that an argument is traced with, or None if its value is fixed, as a Python integer's is."""
    if isinstance(leaf, float) and not isinstance(leaf, np.generic):
        return TensorType((), np.dtype(np.float64))
    if is_shape_and_dtype(leaf):
        leaf = ArraySpec(*leaf)
    if isinstance(leaf, type) or not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return None
    if isinstance(leaf, np.ma.MaskedArray | np.matrix):
        raise Error(f"A {type(leaf).__name__} would lose its meaning in a plan. Pass plain arrays.")
    try:
        dtype = np.dtype(leaf.dtype).newbyteorder("=") if not np.dtype(leaf.dtype).isnative else np.dtype(leaf.dtype)
    except TypeError:
        raise Error(f"A {type(leaf).__name__} of {leaf.dtype} is no NumPy array. Convert it first.") from None
    return TensorType(tuple(symbol(n) if isinstance(n, str) else int(n) for n in leaf.shape), dtype)


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return [f"arg{index}" for index in range(count)]
    try:
        bound = signature.bind(*range(count))
    except TypeError as error:
        raise Error(f"{count} arguments do not fit {name_of(function)}{signature}: {error}.") from None
    return list(leaves(dict(bound.arguments)))


def name_of(function: Callable[..., Any]) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def trace(
    function: Callable[..., Any], arguments: Mapping[str, Any], strict: bool = False, patterns: Sequence[Pattern] = ()
) -> TracedFunction:
    tracer, fixed = Tracer(strict, patterns), {}
    handles: dict[str, Traced] = {}

    def argument(path: str, leaf: Any) -> Any:
        if (kind := type_of(leaf)) is None:
            fixed[path] = leaf
            return leaf
        value = handles[path] = tracer.input(path, kind)
        value.weak, value.is_scalar = type(leaf) is float, isinstance(leaf, float | np.generic)
        value.in_c_order = not isinstance(leaf, np.ndarray) or leaf.flags.c_contiguous
        return value

    leaves(dict(arguments))
    with tracer.recording(), traced_constructors(function):
        try:
            returned = function(*map_leaves(argument, dict(arguments)).values())
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise located(error) from error
        outputs = leaves(returned, RESULT)
        for path, leaf in outputs.items():
            if not isinstance(leaf, Traced | int | float | complex | np.generic) and not hasattr(
                leaf, "__array_ufunc__"
            ):
                raise Error(f"Result {path} is a {type(leaf).__name__}. Return arrays, in dicts, lists or tuples.")
        outputs |= {WRITTEN + path: x for path, x in handles.items() if x.variable != tracer.inputs[path]}
        outputs = {path: tracer.lift(x) for path, x in outputs.items()}
        rewrite(tracer, 0, [x.variable for x in outputs.values()])
        graph = tracer.graph(outputs)
    return TracedFunction(graph, fixed, map_leaves(lambda path, _: path, returned, RESULT))


def located(error: Exception) -> Error:
    """The error at the innermost line of the user's that it passed through."""
    if isinstance(error.__cause__, Error):
        return error.__cause__
    source, frame = None, error.__traceback__
    while frame:
        if is_user_file(file := frame.tb_frame.f_code.co_filename):
            source = Source(file, frame.tb_lineno)
        frame = frame.tb_next
    return Error(f"{type(error).__name__}: {error}", source)
