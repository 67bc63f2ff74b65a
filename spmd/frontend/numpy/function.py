"""Traces a user's function: names its arguments and results, and notes what else it reads and does."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from spmd.errors import Error, Source, is_user_file
from spmd.frontend.numpy.constructors import traced_constructors
from spmd.frontend.numpy.effects import Edits, Effects, Outputs
from spmd.frontend.numpy.guards import Guards, aliases_in, is_in_c_order
from spmd.frontend.numpy.handles import Traced
from spmd.frontend.numpy.places import Route
from spmd.frontend.numpy.tracer import Tracer, check_class, raising
from spmd.graph.ir import RESULT, WRITTEN, Graph, Layers
from spmd.graph.patterns import Pattern
from spmd.graph.rewrites import rewrite
from spmd.graph.tree import children, is_record, is_shape_and_dtype, leaves, map_leaves, nodes
from spmd.mesh.reductions import dtype_named
from spmd.rules.symbols import symbol
from spmd.rules.value import TensorType

Function = TypeVar("Function", bound=Callable[..., Any])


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
class LayerSpec(ArraySpec):
    """Stands for one such array in each of the `layers`."""

    layers: Layers | None = None


@dataclass(frozen=True)
class Static:
    """A field of a returned dataclass that holds no array."""

    value: Any


@dataclass(frozen=True)
class TracedFunction:
    """`fixed` are the arguments that are part of the trace. `results` holds an output's name at each leaf.

    `ignored` are the kinds of floating-point error that it does not warn of. What follows that is None for a function
    that was loaded, or is known to be pure.
    """

    graph: Graph
    fixed: Mapping[str, Any]
    results: Any
    ignored: frozenset[str] = frozenset()
    guards: Guards | None = None
    effects: Effects | None = None
    edits: Edits | None = None


def pure(function: Function) -> Function:
    """Marks a function of ours that depends on its arguments alone, so that its plans need no guards."""
    function.is_pure = True  # type: ignore[attr-defined]
    return function


def type_of(leaf: Any) -> TensorType | None:
    """The type that an argument is traced with, or None if its value is fixed, as a Python integer's is."""
    if isinstance(leaf, float) and not isinstance(leaf, np.generic):
        return TensorType((), np.dtype(np.float64))
    if is_shape_and_dtype(leaf):
        leaf = ArraySpec(*leaf)
    if isinstance(leaf, type) or not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return None
    check_class(leaf)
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
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    strict: bool = False,
    patterns: Sequence[Pattern] = (),
    order: Iterable[str] = (),
    is_call: bool = False,
) -> TracedFunction:
    """What the function changes outside its arguments is undone, unless this `is_call` of it.

    The inputs come in this `order`, so that equal functions of reordered dicts give equal graphs.
    """
    # A fused kernel does not raise for a floating-point error.
    tracer = Tracer(strict, () if raising(np.geterr()) else patterns)
    given = leaves(dict(arguments))
    kinds = {path: type_of(given[path]) for path in (*order, *given) if path in given}
    fixed = {path: given[path] for path, kind in kinds.items() if kind is None}
    handles = {path: _input(tracer, path, kind, given[path]) for path, kind in kinds.items() if kind}
    # While planning, one array often stands in for several of its shape.
    aliases = aliases_in(given) if is_call else {}
    traced = map_leaves(lambda path, leaf: handles.get(aliases.get(path, path), leaf), dict(arguments))
    effects = None if getattr(function, "is_pure", False) else Effects(function)
    before = [(path, x, None if (items := children(x)) is None else dict(items)) for path, x in nodes(traced)]
    try:
        with tracer.recording():
            returned = _call(function, tracer, effects, traced, fixed)
            template, results = _results(returned, tracer)
            outputs = Outputs(results, handles.values())
            edits = Edits(before[1:], outputs)
            if effects:
                plain = {id(x): path for path, x in handles.items() if isinstance(given[path], np.ndarray)}
                effects.add_stored(outputs, plain)
            written = {WRITTEN + path: x for path, x in handles.items() if x.variable != tracer.inputs[path]}
            rewrite(tracer, 0, [x.variable for x in (outputs.values | written).values()])
            graph = tracer.graph(outputs.values | written)
    except BaseException:
        is_call = False
        raise
    finally:
        if effects and not is_call:
            effects.undo()
    guards = Guards(arguments, fixed, aliases, tracer, effects.observer.outside) if effects else None
    ignored = frozenset(tracer.ignored)
    return TracedFunction(graph, fixed, template, ignored, guards, effects, edits if edits.contents else None)


def _input(tracer: Tracer, path: str, kind: TensorType, leaf: Any) -> Traced:
    value = tracer.input(path, kind, leaf.layers if isinstance(leaf, LayerSpec) else None)
    value.is_scalar, value.in_c_order = isinstance(leaf, float | np.generic), is_in_c_order(leaf)
    if isinstance(leaf, float) and not isinstance(leaf, np.generic):
        value.weak, value.number = True, tracer.numbers.argument(path, leaf)
    return value


def _call(
    function: Callable[..., Any], tracer: Tracer, effects: Effects | None, arguments: Any, fixed: Mapping[str, Any]
) -> Any:
    try:
        if not effects:
            with traced_constructors():
                return function(*arguments.values())
        containers = {path: x for path, x in nodes(arguments) if type(x) not in (dict, list, tuple) and children(x)}
        for path, x in containers.items():
            if not is_record(x) and (attributes := getattr(x, "__dict__", None)) and attributes is not x:
                effects.observer.outside.unguarded = Route(f"the attributes of {path}", None, True)
        classes = {f"the class of {path}": type(x) for path, x in containers.items()}
        return effects.call(tracer, [*arguments.values()], {**fixed, **classes})
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise located(error) from error


def _results(returned: Any, tracer: Tracer) -> tuple[Any, dict[str, Traced]]:
    """How they are nested, and each by its name."""
    records = tuple(f"{path}." for path, x in nodes(returned, RESULT) if is_record(x))
    results = {}
    for path, leaf in leaves(returned, RESULT).items():
        is_array = isinstance(leaf, Traced | np.generic | float) or hasattr(leaf, "__array_ufunc__")
        if is_array or (isinstance(leaf, int | complex) and not path.startswith(records)):
            results[path] = tracer.lift(leaf)
        elif not path.startswith(records):
            raise Error(
                f"Result {path} is a {type(leaf).__name__}. Return arrays, in dicts, lists, tuples or dataclasses."
            )
    return map_leaves(lambda path, leaf: path if path in results else Static(leaf), returned, RESULT), results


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
