"""Generates the one loop of a chain of ops. Nothing in it is reordered or contracted, except in a reduction."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import REDUCTIONS, DType, identity
from spmd.rules.op import Site, call
from spmd.rules.ops.chain import Chain, Link, fused
from spmd.rules.ops.elementwise import UFUNCS
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.elements import element
from spmd.runtime.cpu.kernels.copies import copy_around
from spmd.runtime.cpu.kernels.reduction import LONG_SUM
from spmd.runtime.cpu.llvm.flow import Fold, Lanes, count, lanes
from spmd.runtime.cpu.llvm.functions import call_loop, find_loop
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel
from spmd.runtime.cpu.llvm.numbers import DOUBLE, Number, number, smaller
from spmd.runtime.cpu.registry import kernel_for

# Around one of NumPy's own loops, values wait on the stack in strips of this many elements.
STRIP = 512


class _Program(NamedTuple):
    """A chain without its shapes. `dtypes` are those of the operands and then of the elements' results.

    `elements` has a function of `Number`s or a ufunc, and what it reads. Each of `stores` is a value, and the
    reduction that it goes through, if any.
    """

    dtypes: tuple[DType, ...]
    elements: tuple[tuple[Any, tuple[int, ...]], ...]
    stores: tuple[tuple[int, str], ...]

    @property
    def operands(self) -> int:
        return len(self.dtypes) - len(self.elements)

    def ufuncs(self) -> list[int]:
        return [value for value, (x, _) in enumerate(self.elements, self.operands) if isinstance(x, np.ufunc)]


@kernel_for(fused)
def one_loop(site: Site, *, chain: Chain) -> Writer:
    first = int(bool(chain.links[-1].op.lands))
    program = _program(site.input_dtypes, chain, first)
    loops = [list(find_loop(*_ufunc_call(program, value)) or ()) for value in program.ufuncs()]
    shape = np.broadcast_shapes(*(block.shape for block in site.inputs[first:]))
    sinks = [chain.links[value - len(site.inputs)] for value in chain.results]

    def write(commands: CommandBuffer, *arrays: Array) -> None:
        operands, outs = arrays[first : len(site.inputs)], arrays[len(site.inputs) :]
        targets, widened = [], []
        for out, link in zip(outs, sinks):
            if link.op.lands:
                index = call(link.op.lands, [chain.landing_site(site)], dict(link.attrs))
                copy_around(commands, arrays[0], out, index)
                out = out[index]
            elif link.op.reduces:
                if link.op.reduces == "sum" and out.dtype == np.float32 and math.prod(shape) > LONG_SUM * out.size:
                    widened.append((out, out := commands.scratch(out.shape, DOUBLE)))
                commands.call(out.fill, identity(link.op.reduces, out.dtype))
                out = out.reshape([1 if dim in dict(link.attrs)["axis"] else size for dim, size in enumerate(shape)])
            targets.append(out)
        if all(shape):
            _kernel(program)(commands, _merged([*operands, *targets], shape), loops)
        for out, wide in widened:
            commands.copy(wide, out)

    return write


def elementwise_loop(commands: CommandBuffer, links: Sequence[Link], operands: Sequence[Array], out: Array) -> None:
    """Writes the last link's result. Arrays with equally many dims share a kernel, whatever their sizes."""
    chain = Chain(tuple(links), (len(operands) + len(links) - 1,))
    program, arrays = _program(tuple(x.dtype for x in operands), chain, 0), _merged([*operands, out], out.shape)
    loops = [list(find_loop(*_ufunc_call(program, value)) or ()) for value in program.ufuncs()]
    _kernel(program)(commands, [x[(None,) * (out.ndim - x.ndim)] for x in arrays], loops)


def _program(operands: tuple[DType, ...], chain: Chain, first: int) -> _Program:
    dtypes, elements = [*operands[first:]], []
    numbers = {value: value - first for value in range(first, len(operands))}
    for value, link in enumerate(chain.links, len(operands)):
        if link.op.elementwise:
            reads = tuple(numbers[x] for x in link.reads)
            elements.append((element(link.op, [dtypes[x] for x in reads], link.attrs), reads))
            numbers[value] = len(dtypes)
            dtypes.append(link.result.dtype)
    sinks = ((value, chain.links[value - len(operands)]) for value in chain.results)
    stores = ((numbers[value if link.op.elementwise else link.reads[-1]], link.op.reduces) for value, link in sinks)
    return _Program(tuple(dtypes), tuple(elements), tuple(stores))


def _ufunc_call(program: _Program, value: int) -> tuple[np.ufunc, tuple[DType, ...]]:
    ufunc, reads = program.elements[value - program.operands]
    return ufunc, tuple(program.dtypes[x] for x in reads)


def _merged(arrays: Sequence[Array], shape: Shape) -> list[Array]:
    """Broadcast to the shape, with neighbouring dims as one wherever all the arrays allow it."""
    spread = [np.broadcast_to(x, shape) for x in arrays]
    sizes, previous = list[int](), 0
    for dim in (dim for dim, size in enumerate(shape) if size > 1):
        if sizes and all(x.strides[previous] == x.strides[dim] * shape[dim] for x in spread):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
        previous = dim
    return [x.reshape(sizes or [1], copy=False) for x in spread]


@lru_cache(maxsize=1 << 10)
def _kernel(program: _Program) -> Kernel:
    def generate(grids: list[Grid], loops: list[list[Number]]) -> None:
        for index in _nest(grids[0].shape[:-1]):
            _Row(program, [grid.at(*index) for grid in grids]).write(loops)

    return Kernel(generate, contracts=False, widest=max(program.dtypes, key=lambda dtype: dtype.itemsize))


def _nest(sizes: Sequence[Number]) -> Iterator[tuple[Number, ...]]:
    if not sizes:
        yield ()
        return
    for outer in count(sizes[0]):
        yield from ((outer, *inner) for inner in _nest(sizes[1:]))


class _Row:
    """The work along the last dim. Results are stored last, so that one may lie where an operand does."""

    def __init__(self, program: _Program, lines: list[Grid]) -> None:
        self.program, self.operands, self.targets = program, lines[: program.operands], lines[program.operands :]
        self.strips: dict[int, Grid] = {}
        self.folds = {
            place: Fold(_combiner(kind, dtype), number(identity(kind, dtype), dtype))
            for place, ((_, kind), target) in enumerate(zip(program.stores, self.targets))
            for dtype in [DOUBLE if kind == "sum" and target.dtype.kind == "f" else target.dtype]
            if kind and target.steps_by(0)
        }

    def write(self, loops: list[list[Number]]) -> None:
        width, ufuncs = self.operands[0].shape[0], self.program.ufuncs()
        for start in count(width, step=STRIP) if ufuncs else [number(0)]:
            length, first = smaller(width - start, STRIP) if ufuncs else width, self.program.operands
            for ufunc, loop in zip(ufuncs, loops):
                self._up_to(first, ufunc, start, length)
                reads = self.program.elements[ufunc - self.program.operands][1]
                lines = [self.strips.get(x) or self.operands[x] for x in reads]
                starts = [0 if x in self.strips else start for x in reads]
                call_loop(loop, [*lines, self._strip(ufunc)], [*starts, 0], length)
                first = ufunc + 1
            for at in lanes(length):
                self._store(self._values(first, len(self.program.dtypes), start, at), at.shifted(start))
        for place, fold in self.folds.items():
            target, kind, total = self.targets[place], self.program.stores[place][1], fold.result
            target[0] = _combiner(kind, total.dtype)(total, target[0].to(total.dtype))

    def _strip(self, value: int) -> Grid:
        if value not in self.strips:
            self.strips[value] = Grid.on_stack(STRIP, self.program.dtypes[value])
        return self.strips[value]

    def _up_to(self, first: int, stop: int, start: Number, length: Number) -> None:
        """Computes these values, and puts those that are read later on the stack."""
        program = self.program
        later = {x for _, reads in program.elements[stop - program.operands :] for x in reads}
        kept = sorted((later | {value for value, _ in program.stores}) & {*range(first, stop)})
        for at in lanes(length) if kept else ():
            values = self._values(first, stop, start, at)
            for value in kept:
                self._strip(value)[at.padded] = values(value)

    def _values(self, first: int, stop: int, start: Number, at: Lanes) -> Any:
        program, known = self.program, dict[int, Number]()

        def value_of(value: int) -> Number:
            if value not in known:
                is_operand = value < program.operands
                known[value] = self.operands[value][at.shifted(start)] if is_operand else self.strips[value][at]
            return known[value]

        for value in range(first, stop):
            function, reads = program.elements[value - program.operands]
            known[value] = function(*map(value_of, reads))
        return value_of

    def _store(self, values: Any, at: Lanes) -> None:
        results = [values(value) for value, _ in self.program.stores]
        for place, (x, (_, kind), target) in enumerate(zip(results, self.program.stores, self.targets)):
            if place in self.folds:
                self.folds[place].take(x, at)
            else:
                target[at] = _combiner(kind, target.dtype)(x.to(target.dtype), target[at]) if kind else x


def _combiner(kind: str, dtype: DType) -> Any:
    return element(UFUNCS[REDUCTIONS[kind]], [dtype, dtype])
