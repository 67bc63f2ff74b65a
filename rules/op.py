"""An op's declaration: signature, kernel, gradient and linearity in one place."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import Error, ShapeError, suggest
from spmd.mesh.block import Array, Block
from spmd.mesh.reductions import REDUCTIONS, DType, accumulator, is_float
from spmd.rules.draw import Draw, Example
from spmd.rules.recorder import RECORDER, Tensor, recorder
from spmd.rules.signature import Dims, Rule, Signature, bind, factors_in
from spmd.rules.symbols import Symbolic
from spmd.rules.value import TensorType, Value

Attrs = tuple[tuple[str, Any], ...]
Function = Callable[..., Any]

# The least and the greatest value of something.
Interval = tuple[float, float]
ANY: Interval = (-sys.float_info.max, sys.float_info.max)

OPS: dict[str, Op] = {}


@dataclass(frozen=True)
class Site:
    """Where a kernel runs: the blocks of its operands and results. A kernel asks for it as `at`."""

    inputs: tuple[Block, ...]
    outputs: tuple[Block, ...]
    input_dtypes: tuple[DType, ...]
    output_dtypes: tuple[DType, ...]


class Linearity(NamedTuple):
    """The op may run on parts of these operands together, and leaves parts of its results."""

    reduction: str
    operands: tuple[int, ...]


@dataclass(eq=False)
class Op:
    """Calling an op runs its kernel on arrays, or records it on traced values.

    rule: a `Rule`, or a function of the shapes that returns one, or several that the kernel all serves.
    linear: `"x, y"` is linear in one operand at a time, `"x + y"` jointly; a dict gives this per reduction.
    gain: the `Interval` of what it multiplies a part by (of a joint pair, the second's), from those of its other
        float operands. Parts of floats pass only if they cannot grow. By default a float operand or attribute may
        have any gain.
    monotone: it is elementwise, and no element falls when an operand's rises.
    dtypes: the results' dtypes from the operands'. By default all have the first operand's.
    flops: arithmetic per point of the factors' grid, for ops that are not bound by memory.
        As a function it may ask for the factors' `sizes`, and for the `splits` of some over a `mesh`.
    view: a result may share memory with the first operand.
    precise: half precision is computed in float32.
    overwrites: (result, operand) pairs that may share a buffer, which every backend's kernel must allow.
    in_place: the kernel as it updates its first operand and returns that.
    merges: it takes any number of groups of this many operands, each with this many results, before the
        operands that they share. Lowered calls that follow each other then become one.
    elementwise: each element of a result follows from the operands' elements in its place.
    reduces: the kind of reduction that it is, over its attribute `axis`.
    lands: its result is its first operand, with the second in the place that this gives for a site.
    commutative: its two operands may change places.
    density: the `TensorType.density` of its results. By default they are routed if they keep an operand's routed rows.
    draws: it draws a random number for each global index.
    checks_integers: it fails for some values of an integer operand after its first, such as an index out of bounds.
    traceable: its kernel can be traced on whole operands, which gives the gradients that it does not declare.
    saved: how many of the last results exist only to serve the gradient.
    example: draws operands and attributes for the op's tests.

    Each function here is passed the attributes that it names.
    """

    name: str
    kernel: Function
    rule: Rule | Function
    linear: str | Mapping[str, str] = ""
    dtypes: Function | None = None
    flops: float | Function = 0
    view: bool = False
    precise: bool = False
    overwrites: tuple[tuple[int, int], ...] = ()
    in_place: Function | None = None
    merges: tuple[int, int] | None = None
    elementwise: bool = False
    reduces: str = ""
    lands: Function | None = None
    commutative: bool = False
    density: Function | None = None
    draws: bool = False
    checks_integers: bool = False
    traceable: bool = False
    saved: int = 0
    gain: Callable[..., Interval] | None = None
    monotone: bool = False
    example: Callable[[Draw], Example] | None = None
    backward: Function | None = field(default=None, init=False)
    stages: Function | None = field(default=None, init=False)

    def __repr__(self) -> str:
        return self.name

    def gradient(self, function: Function) -> Function:
        """Declares `function(dy, *operands)`, which returns a gradient, or None, for each operand.

        It may ask for the result as `out`. For several results, both are tuples, and `dy` holds None
        for an unused one. Broadcasting and dtypes are undone for it. A gradient that is mostly zeros may be given
        as a function that adds it to a total.
        """
        self.backward = function
        return function

    def decomposition(self, function: Function) -> Function:
        """Declares the op in terms of others, for when a staged factor is split. By default the kernel is traced."""
        self.stages = function
        return function

    def __call__(self, *operands: Tensor, **attrs: Any) -> Tensor:
        attrs = self.with_defaults(attrs)
        results: tuple[Tensor, ...]
        if any(isinstance(x, Value) for x in operands) or (RECORDER.get() and not operands):
            results = recorder().apply(self, operands, attrs)
        else:
            results = self.evaluate([np.asarray(x) for x in operands], freeze(attrs))
        return results[0] if len(results) == 1 else results

    def with_defaults(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := attrs.keys() - self.attributes.keys():
            raise Error(f"{self} has no attribute {min(unknown)!r}. {suggest(min(unknown), self.attributes)}")
        attrs = self.attributes | dict(attrs)
        if missing := [name for name, value in attrs.items() if value is inspect.Parameter.empty]:
            raise Error(f"{self} needs a value for its attribute {missing[0]!r}.")
        return attrs

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """The kernel's keyword-only parameters, with their defaults."""
        return {p.name: p.default for p in parameters_of(self.kernel) if p.kind is p.KEYWORD_ONLY and p.name != "at"}

    def signatures(self, types: tuple[TensorType, ...], attrs: Attrs) -> tuple[Signature, ...]:
        kinds: set[type] = {type(size) for t in types for size in t.shape}
        # A cached answer would skip the guards that symbols note.
        return (_signatures.__wrapped__ if Symbolic in kinds else _signatures)(self, types, attrs)

    def result_types(self, types: tuple[TensorType, ...], attrs: Attrs) -> tuple[TensorType, ...]:
        signature = self.signatures(types, attrs)[0]
        results = _result_types(self, signature, tuple([t.dtype for t in types]), attrs)
        if self.density:
            return tuple(t._replace(density=call(self.density, [], dict(attrs))) for t in results)
        for kind, dims in zip(types, signature.inputs):
            if kind.density < 1 and not self.draws:
                return tuple(
                    t._replace(density=kind.density) if _keeps_rows(signature, dims, own) else t
                    for t, own in zip(results, signature.outputs)
                )
        return results

    def linearities(self, types: tuple[TensorType, ...], attrs: Attrs) -> tuple[Linearity, ...]:
        results = self.result_types(types, attrs)
        operands = [p.name for p in parameters_of(self.kernel) if p.kind is not p.KEYWORD_ONLY]
        operands += operands[-1:] * (len(types) - len(operands))
        found = []
        for reduction, text in ({"sum": self.linear} if isinstance(self.linear, str) else self.linear).items():
            for group in filter(None, ("".join(part.split()) for part in text.split(","))):
                if reduction not in REDUCTIONS or not {*group.split("+")} <= {*operands}:
                    raise Error(f"{self} is declared linear in {reduction} of {group!r}; it has {operands}.")
                members = tuple(i for i in range(len(types)) if operands[i] in group.split("+"))
                if all(_keeps_parts(types[i].dtype, t.dtype) for i in members for t in results):
                    found.append(Linearity(reduction, members))
        return tuple(found)

    def evaluate(self, arrays: Sequence[Array], attrs: Attrs) -> tuple[Array, ...]:
        """The plain kernel on whole arrays."""
        types = tuple(TensorType(x.shape, x.dtype) for x in arrays)
        sides = types, self.result_types(types, attrs)
        inputs, outputs = (tuple(Block.whole(t.shape) for t in side) for side in sides)
        return self.run(arrays, attrs, Site(inputs, outputs, *(tuple(t.dtype for t in side) for side in sides)))

    def run(self, arrays: Sequence[Array], attrs: Attrs, site: Site) -> tuple[Array, ...]:
        """The plain kernel on blocks. A result that the declaration did not promise is refused."""
        if self.precise:
            arrays = [x.astype(accumulator(x.dtype), copy=False) for x in arrays]
        returned = call(self.kernel, arrays, {"at": site, **dict(attrs)})
        results = [np.asarray(x) for x in (returned if isinstance(returned, tuple) else (returned,))]
        if self.precise and len(results) == len(site.outputs):
            results = [x.astype(dtype, copy=False) for x, dtype in zip(results, site.output_dtypes)]
        got = [TensorType(x.shape, x.dtype) for x in results]
        promised = [TensorType(block.shape, dtype) for block, dtype in zip(site.outputs, site.output_dtypes)]
        if got != promised:
            raise Error(
                f"The kernel of {self} returned {', '.join(map(str, got))} where its declaration promises "
                f"{', '.join(map(str, promised))}. Correct its signature or its dtypes."
            )
        return tuple(results)

    def overwritten(self, results: int, operands: int) -> list[tuple[int, int]]:
        """`overwrites`, for a call with this many results and operands."""
        taken, given = self.merges or (0, results)
        pairs = [(result, operand) for result, operand in self.overwrites if result < given and operand < operands]
        return [(result + given * n, operand + taken * n) for n in range(results // given) for result, operand in pairs]


def _keeps_rows(signature: Signature, operand: Dims, result: Dims) -> bool:
    factors = {*factors_in(operand[:2])}
    return operand[:2] == result[:2] and factors <= {*signature.splittable} - signature.staged - {
        *signature.rule.aligned
    }


def _keeps_parts(operand: DType, result: DType) -> bool:
    """Whether parts still add up after this change of dtype: wrapping, rounding and truth do not."""
    return operand == result or (is_float(operand) and is_float(result) and operand.itemsize < result.itemsize)


@lru_cache(maxsize=1 << 14)
def _signatures(op: Op, types: tuple[TensorType, ...], attrs: Attrs) -> tuple[Signature, ...]:
    shapes = [t.shape for t in types]
    try:
        rules = op.rule if isinstance(op.rule, Rule) else call(op.rule, shapes, dict(attrs))
        return tuple(bind(rule, shapes) for rule in ([rules] if isinstance(rules, Rule) else rules))
    except Error as error:
        raise ShapeError(f"{op}: {error.message}") from None


@lru_cache(maxsize=1 << 14)
def _result_types(op: Op, signature: Signature, given: tuple[DType, ...], attrs: Attrs) -> tuple[TensorType, ...]:
    dtypes = call(op.dtypes, given, dict(attrs)) if op.dtypes else given[0]
    dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,) * len(signature.outputs)
    return tuple(TensorType(signature.shape(d), np.dtype(t)) for d, t in zip(signature.outputs, dtypes))


@cache
def parameters_of(function: Function) -> tuple[inspect.Parameter, ...]:
    return tuple(inspect.signature(function).parameters.values())


def call(function: Function, args: Sequence[Any], offered: Mapping[str, Any]) -> Any:
    """Calls `function` with the keywords on offer that it names after a `*`, or with all if it takes `**`."""
    parameters = parameters_of(function)
    if not (parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD):
        offered = {p.name: offered[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in offered}
    return function(*args, **offered)


def freeze(attrs: Mapping[str, Any]) -> Attrs:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return tuple((name, frozen(value)) for name, value in sorted(attrs.items()))


def op(rule: Rule | Function | str, name: str = "", **facts: Any) -> Callable[[Function], Op]:
    """Declares a built-in op around its NumPy kernel. `facts` are the fields of `Op`."""

    def declare(kernel: Function) -> Op:
        declared = Op(name or kernel.__name__, kernel, Rule(rule) if isinstance(rule, str) else rule, **facts)
        assert declared.name not in OPS, declared.name
        OPS[declared.name] = declared
        return declared

    return declare


def moves(operands: str) -> dict[str, str]:
    """The linearity of an op that only moves elements: every kind of partial passes."""
    return dict.fromkeys(REDUCTIONS, operands)
