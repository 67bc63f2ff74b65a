"""A NumPy function with no rule is split along the dims that it only loops over. The others are gathered."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import Error, NoRuleWarning, user_line
from spmd.frontend.numpy.handles import Traced
from spmd.frontend.numpy.loops import Loops, Operand, loops_of
from spmd.frontend.numpy.observer import refusing_effects
from spmd.frontend.numpy.outside import Outside
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import is_float
from spmd.rules.op import Op, Site
from spmd.rules.recorder import RECORDER, Tensor, lift
from spmd.rules.signature import Rule, names, spell
from spmd.rules.symbols import Symbolic, is_symbolic
from spmd.rules.value import TensorType, Value

_SHAPE_FROM_VALUES = (
    np.nonzero, np.flatnonzero, np.argwhere, np.where, np.unique, np.unique_values, np.unique_counts,
    np.unique_inverse, np.unique_all, np.compress, np.extract, np.trim_zeros, np.setdiff1d, np.setxor1d,
    np.intersect1d, np.union1d, np.bincount,
)  # fmt: skip
WRITERS = (np.put, np.place, np.putmask, np.fill_diagonal, np.copyto, np.put_along_axis)
_ABOUT_MEMORY = (np.shares_memory, np.may_share_memory)
_SAVERS = (np.save, np.savez, np.savez_compressed, np.savetxt)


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


def call_without_rule(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    strict: bool,
    callbacks: list[Outside],
    is_small: bool,
) -> Any:
    """What the functions among the arguments read is added to `callbacks`."""
    name, given = numpy_name(function), leaves((tuple(args), dict(kwargs)))
    traced = {path: leaf for path, leaf in given.items() if isinstance(leaf, Value)}
    _refuse_unplannable(name, function, args, kwargs)
    if any(isinstance(leaf, Symbolic) for leaf in given.values()) or any(is_symbolic(x.shape) for x in traced.values()):
        raise Error(f"{name} has no rule, so its result's shape is unknown for symbolic sizes. Give numbers.")
    if all(value.is_constant or value.weak for value in traced.values()):
        plain = {path: x.item() if x.weak else np.asarray(x) for path, x in traced.items()}
        return NumpyCall(function, map_leaves(plain.get, (tuple(args), dict(kwargs)))).run()
    if function in _SHAPE_FROM_VALUES:
        raise _shape_depends_on_values(name)
    # A plain array may have changed by the time that the plan runs, and a float may decide the result's dtype.
    traced |= {path: lift(x) for path, x in given.items() if isinstance(x, np.ndarray) and x.dtype.kind not in "OSU"}
    is_narrow = any(x.dtype.kind not in "biu" and x.real.itemsize < 8 for x in map(_empty_like, traced.values()))
    places = {path: x.item() for path, x in traced.items() if x.weak and is_narrow}
    traced = {path: x for path, x in traced.items() if path not in places}
    places |= {path: Operand(number) for number, path in enumerate(traced)}
    call, operands = NumpyCall(function, map_leaves(places.get, (tuple(args), dict(kwargs)))), [*traced.values()]
    shapes = [x.shape for x in operands]
    loops = loops_of(function, *call.arguments, shapes)
    if (is_gathered := not loops and not is_small) and strict:
        raise Error(f"{name} has no sharding rule. Declare one with spmd.op, or plan without strict=True.")
    with refusing_effects(call.arguments, f"Each rank runs what is given to {name}") as outside:
        sample, samples = _sample(name, call.run, operands, loops)
    callbacks += [outside] if outside and any(map(callable, given.values())) else []
    op = gathered_op(call, shapes, [_at_full_size(x, loops, shapes) if loops else x for x in _types(sample)])
    if is_gathered:
        source, message = user_line(), no_rule(function, sum(value.nbytes for value in operands))
        file, line = source or ("<unknown>", 0)
        warnings.warn_explicit(f"{source}: {message}" if source else message, NoRuleWarning, file, line)
    results = op(*operands)
    by_path = dict(zip(leaves(sample), results if isinstance(results, tuple) else [results]))
    for number, (path, found) in enumerate(leaves(sample).items()):
        value = by_path[path]
        value.is_scalar, value.in_c_order = not isinstance(found, np.ndarray), not value.ndim
        value.weak = type(found) in (bool, int, float)
        for place in (place for place, x in enumerate(samples) if np.may_share_memory(found, x)):
            by_path[path] = _as_view(op, operands, place, number)
    return map_leaves(lambda path, _: by_path[path], sample)


def no_rule(function: Any, size: int) -> str:
    return f"{numpy_name(function)} has no sharding rule, so each rank runs it on whole operands ({size} bytes)."


def _at_full_size(result: TensorType, loops: Loops, shapes: Sequence[Shape]) -> TensorType:
    """From one round of each loop."""
    pairs = [pair for own, shape in zip(loops.operands, shapes) for pair in zip(own, shape)]
    sizes = dict(pairs) | {loop: size for loop, size in pairs if size != 1}
    dims = zip(loops.in_result(len(result.shape)), result.shape, strict=True)
    return result._replace(shape=tuple(size if loop is None else sizes[loop] for loop, size in dims))


def _refuse_unplannable(name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if function in WRITERS or (function is np.nan_to_num and not kwargs.get("copy", all(args[1:2]))):
        raise Error(f"{name} writes in place and has no rule. Assign with x[index] = value instead.")
    if function in _SAVERS:
        raise Error(f"{name} writes a file, which a plan cannot. Return the array, and save the result.")
    if function in _ABOUT_MEMORY:
        raise Error(f"{name} has no answer for arrays that are spread over ranks. Ask outside the function.")
    if isinstance(function, np.ufunc) and all("O" in types for types in function.types):
        raise Error(f"{name} gives Python objects, which cannot be sharded. Declare the function with spmd.op.")


def _as_view(op: Op, operands: list[Value], place: int, number: int) -> Tensor:
    """A result that shares memory with an operand shows later writes to that."""

    def read(base: Value) -> Tensor:
        results = op(*operands[:place], base, *operands[place + 1 :])
        return results[number] if isinstance(results, tuple) else results

    return operands[place].viewed(read, f"A write through the view that {op} gives has no rule. Write to its base.")


def _empty_like(x: Value) -> Array:
    return np.empty(0, x.dtype)


def _read_only(array: Array) -> Array:
    """A write to an operand would not show in the trace, so it must fail."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def numpy_name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    prefix = f"numpy.{owner.__name__}" if isinstance(owner, np.ufunc) else getattr(function, "__module__", None)
    prefix = prefix or "numpy"
    return f"{'numpy' if prefix.startswith('spmd') else prefix}.{function.__name__}"


def _shape_depends_on_values(name: str) -> Error:
    return Error(
        f"The shape of the result of {name} depends on the values, so it cannot be planned. "
        "Keep a fixed shape with a mask, as in np.where(mask, x, 0), or call it outside the function."
    )


def _types(results: Any) -> list[TensorType]:
    return [TensorType(x.shape, x.dtype) for x in map(np.asarray, leaves(results).values())]


def _made_up(value: Value, attempt: int, looped: Sequence[int | None]) -> Array:
    shape = tuple(size if loop is None else 1 for size, loop in zip(value.shape, looped))
    if value.is_constant and value.size:
        return np.array(value.concrete("be folded")[tuple(map(slice, shape))])
    if isinstance(value, Traced) and value.number is not None:
        return np.array(value.tracer.numbers.values[value.number])
    is_square = value.ndim > 1 and shape[-1] == shape[-2]
    if value.dtype.kind in "biu":
        # Zeros are valid indices. The others make an invertible matrix, a divisor and an increasing sequence.
        if attempt and is_square:
            return np.broadcast_to(np.eye(shape[-1]), shape).astype(value.dtype)
        counted = np.arange(1, math.prod(shape) + 1).reshape(shape) if attempt > 1 else np.full(shape, attempt)
        return counted.astype(value.dtype)
    x = np.random.default_rng(0).uniform(0.1, 0.9, shape)
    if is_square:
        # Symmetric and dominated by its diagonal, so that any factorisation accepts it.
        x = x + x.mT + 2 * shape[-1] * np.eye(shape[-1])
    return (np.sort(x) if value.ndim == 1 else np.asarray(x)).astype(value.dtype)


def _sample(name: str, run: Any, values: list[Value], loops: Loops | None) -> tuple[Any, list[Array]]:
    """The function's result on made-up operands, which tells its shapes and dtypes; and those operands."""
    attempts = 3 if any(x.dtype.kind in "biu" and not x.is_constant for x in values) else 1
    for attempt in range(attempts):
        operands = [_made_up(x, attempt, loops.operands[n] if loops else [None] * x.ndim) for n, x in enumerate(values)]
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                sample = run(*operands)
            break
        except Exception as error:
            if attempt + 1 == attempts:
                message = f"{name} has no rule, and failed on sample operands: {error}. Declare it with spmd.op."
                raise Error(message) from error
    if not (types := _types(sample)) or not all(x.dtype.kind in "biuc" or is_float(x.dtype) for x in types):
        raise Error(f"{name} returns no array of numbers, so it has no place in a plan. Call it outside the function.")
    return sample, operands


def gathered_op(call: NumpyCall, shapes: Sequence[Shape], results: list[TensorType]) -> Op:
    name, loops = numpy_name(call.function), loops_of(call.function, *call.arguments, shapes)

    def kernel(*arrays: Array, at: Site) -> tuple[Array, ...]:
        promised = [TensorType(block.shape, dtype) for block, dtype in zip(at.outputs, at.output_dtypes)]
        if loops and not any(math.prod(x.shape) for x in promised):
            return tuple(np.empty(x.shape, x.dtype) for x in promised)
        returned = call.run(*arrays)
        if (found := _types(returned)) != promised:
            if [x.shape for x in found] == [x.shape for x in promised]:
                raise Error(
                    f"The dtype of the result of {name} depends on the values: {found[0].dtype} now, and "
                    f"{results[0].dtype} on sample operands. Convert its operands to the wider one."
                )
            raise _shape_depends_on_values(name)
        return tuple(leaves(returned).values())

    def named(own: list[str], looped: Sequence[int | None] | None) -> list[str]:
        return [x if loop is None else f"i{loop}" for x, loop in zip(own, looped)] if looped else own

    inputs = [named(names(len(x), f"a{n}_"), loops and loops.operands[n]) for n, x in enumerate(shapes)]
    outputs = [
        named(names(len(x.shape), f"r{n}_"), loops and loops.in_result(len(x.shape))) for n, x in enumerate(results)
    ]
    sizes = {dim: size for dims, x in zip(outputs, results) for dim, size in zip(dims, x.shape) if dim[0] == "r"}
    rule = Rule(spell(inputs, *outputs), sizes=sizes, whole=list(sizes), broadcast=True)
    dtypes = tuple(x.dtype for x in results)
    return GatheredOp(name, kernel, rule, dtypes=lambda *_: dtypes, numpy_call=call)
