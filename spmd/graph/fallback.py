"""A NumPy function with no rule runs on gathered operands, on every rank."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import Error, NoRuleWarning, user_line
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.block import Array
from spmd.rules.op import Op
from spmd.rules.signature import Rule, names, spell
from spmd.rules.symbols import Symbolic, is_symbolic
from spmd.rules.value import RECORDER, TensorType, Value

_SHAPE_FROM_VALUES = (
    np.nonzero, np.flatnonzero, np.argwhere, np.where, np.unique, np.unique_values, np.unique_counts,
    np.unique_inverse, np.unique_all, np.compress, np.extract, np.trim_zeros, np.setdiff1d, np.setxor1d,
    np.intersect1d, np.union1d, np.bincount,
)  # fmt: skip
_WRITERS = (np.put, np.place, np.putmask, np.fill_diagonal, np.copyto, np.put_along_axis)


@dataclass(frozen=True)
class Operand:
    """Stands among a call's arguments for one of the op's operands."""

    number: int


class NumpyCall(NamedTuple):
    """`arguments` are the positional ones and the keywords."""

    function: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def run(self, *arrays: Array) -> Any:
        def filled(_: str, leaf: Any) -> Any:
            return _read_only(arrays[leaf.number]) if isinstance(leaf, Operand) else leaf

        args, kwargs = map_leaves(filled, self.arguments)
        token = RECORDER.set(None)
        try:
            return self.function(*args, **kwargs)
        finally:
            RECORDER.reset(token)


@dataclass(eq=False, repr=False)
class GatheredOp(Op):
    """It knows the call that it makes, so that a plan which has it can be saved."""

    numpy_call: NumpyCall = field(kw_only=True)


def call_without_rule(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], strict: bool) -> Any:
    name, given = numpy_name(function), leaves((tuple(args), dict(kwargs)))
    traced = {path: leaf for path, leaf in given.items() if isinstance(leaf, Value)}
    places = {path: Operand(number) for number, path in enumerate(traced)}
    call = NumpyCall(function, map_leaves(places.get, (tuple(args), dict(kwargs))))
    if function in _WRITERS or (function is np.nan_to_num and kwargs.get("copy", args[1:2] != (False,)) is False):
        raise Error(f"{name} writes in place and has no rule. Assign with x[index] = value instead.")
    if any(isinstance(leaf, Symbolic) for leaf in given.values()) or any(is_symbolic(x.shape) for x in traced.values()):
        raise Error(f"{name} has no rule, so its result's shape is unknown for symbolic sizes. Give numbers.")
    if all(value.is_constant for value in traced.values()):
        return call.run(*(np.array(value.concrete("be folded")) for value in traced.values()))
    if function in _SHAPE_FROM_VALUES:
        raise _shape_depends_on_values(name)
    if strict:
        raise Error(f"{name} has no sharding rule. Declare one with spmd.op, or plan without strict=True.")
    sample = _sample(name, call.run, list(traced.values()))
    op = gathered_op(call, [x.ndim for x in traced.values()], _types(sample))
    source, size = user_line(), sum(value.nbytes for value in traced.values())
    message = f"{name} has no sharding rule, so each rank runs it on whole operands ({size} bytes)."
    file, line = source or ("<unknown>", 0)
    warnings.warn_explicit(f"{source}: {message}" if source else message, NoRuleWarning, file, line)
    results = op(*traced.values())
    by_path = dict(zip(leaves(sample), results if isinstance(results, tuple) else [results]))
    for value in by_path.values():
        value.in_c_order = value.ndim < 2
    return map_leaves(lambda path, _: by_path[path], sample)


def _read_only(array: Array) -> Array:
    """A write to an operand would not show in the trace, so it must fail."""
    view = array.view()
    view.flags.writeable = False
    return view


def numpy_name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    prefix = f"numpy.{owner.__name__}" if isinstance(owner, np.ufunc) else getattr(function, "__module__", "numpy")
    return f"{'numpy' if prefix.startswith('spmd') else prefix}.{function.__name__}"


def _shape_depends_on_values(name: str) -> Error:
    return Error(
        f"The shape of the result of {name} depends on the values, so it cannot be planned. "
        "Keep a fixed shape with a mask, as in np.where(mask, x, 0), or call it outside the function."
    )


def _types(results: Any) -> list[TensorType]:
    return [TensorType(x.shape, x.dtype) for x in map(np.asarray, leaves(results).values())]


def _sample(name: str, run: Any, values: list[Value]) -> Any:
    """The function's result on made-up operands, which tells its shapes and dtypes."""

    def made_up(value: Value) -> Array:
        if value.is_constant:
            return np.array(value.concrete("be folded"))
        if value.dtype.kind in "biu":
            return np.zeros(value.shape, value.dtype)
        x = np.random.default_rng(0).uniform(0.1, 0.9, value.shape)
        if value.ndim > 1 and value.shape[-1] == value.shape[-2]:
            # Symmetric and dominated by its diagonal, so that any factorisation accepts it.
            x = x + x.mT + 2 * value.shape[-1] * np.eye(value.shape[-1])
        return (np.sort(x) if value.ndim == 1 else np.asarray(x)).astype(value.dtype)

    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            sample = run(*map(made_up, values))
    except Exception as error:
        raise Error(f"{name} has no rule, and failed on sample operands: {error}. Declare it with spmd.op.") from error
    if not leaves(sample):
        raise Error(f"{name} returns no array, so it has no place in a plan. Call it outside the function.")
    return sample


def gathered_op(call: NumpyCall, ndims: Sequence[int], results: list[TensorType]) -> Op:
    name = numpy_name(call.function)

    def kernel(*arrays: Array) -> tuple[Array, ...]:
        returned = call.run(*arrays)
        if _types(returned) != results:
            raise _shape_depends_on_values(name)
        return tuple(leaves(returned).values())

    inputs = [names(ndim, f"a{index}_") for index, ndim in enumerate(ndims)]
    outputs = [names(len(x.shape), f"r{index}_") for index, x in enumerate(results)]
    sizes = {dim: size for dims, x in zip(outputs, results) for dim, size in zip(dims, x.shape)}
    rule = Rule(spell(inputs, *outputs), sizes=sizes, whole=list(sizes))
    return GatheredOp(name, kernel, rule, dtypes=lambda *_: tuple(x.dtype for x in results), numpy_call=call)
