"""Elementwise ops on shifted slices, and the write of their result into a slice, as one op."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.block import Array, Block, Shape
from spmd.mesh.reductions import DType
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Site, call, op
from spmd.rules.ops.chain import Link
from spmd.rules.ops.elementwise import UFUNCS
from spmd.rules.signature import Rule, Window, names, spell
from spmd.rules.value import TensorType

# A range of the grid along each of its dims.
Cell = Sequence[range]


class Source(NamedTuple):
    """An array that is read along these `dims` of the grid, so many `steps` apart. A dim with none has size 1.

    A rank finds an element in the first of the `operands` whose block has it.
    """

    operands: tuple[int, ...]
    dims: tuple[int | None, ...]
    steps: tuple[int, ...]


class Tap(NamedTuple):
    """The elements of a source that the first point of the grid reads."""

    source: int
    starts: tuple[int, ...]


class Stencil(NamedTuple):
    """Values are numbered: first the taps, then the links. The last is the result, at each point of a grid.

    With a `corner`, that replaces the elements of the first operand from there on.
    """

    grid: Shape
    dtype: DType
    sources: tuple[Source, ...]
    taps: tuple[Tap, ...]
    links: tuple[Link, ...]
    corner: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return "+".join(dict.fromkeys(link.op.name for link in self.links)) or "copy"

    @property
    def origin(self) -> tuple[int, ...]:
        return self.corner or (0,) * len(self.grid)

    def reach(self, tap: Tap, cell: Cell) -> list[range]:
        """The indices that a tap reads for a cell."""
        _, dims, steps = self.sources[tap.source]
        own = (range(1) if dim is None else cell[dim] for dim in dims)
        return [
            range(start + step * x.start, start + step * x.stop, step) for start, step, x in zip(tap.starts, steps, own)
        ]

    @property
    def reads_what_it_overwrites(self) -> bool:
        """Whether a point reads an element of the first operand that another point replaces."""
        whole = [*map(range, self.grid)]
        written = [range(start, start + size) for start, size in zip(self.origin, self.grid)]
        for tap in (x for x in self.taps if self.corner is not None and 0 in self.sources[x.source].operands):
            read, dims = self.reach(tap, whole), self.sources[tap.source].dims
            is_in_place = read == written and all(
                x == n or size == 1 for (n, x), size in zip(enumerate(dims), self.grid)
            )
            if not is_in_place and all(
                min(a[0], a[-1]) < b.stop and max(a[0], a[-1]) >= b.start for a, b in zip(read, written)
            ):
                return True
        return False

    def cells(self, site: Site) -> Iterator[Cell]:
        """A rank's part of the grid, cut so that a tap reads each cell from one operand."""
        own = [
            range(max(x.start - at, 0), min(x.stop - at, n))
            for x, at, n in zip(_held(site.outputs[0]), self.origin, self.grid)
        ]
        cuts = [{x.start, x.stop} for x in own]
        for source, starts in ((self.sources[tap.source], tap.starts) for tap in self.taps):
            for operand in source.operands[:-1]:
                for dim, start, step, held in zip(source.dims, starts, source.steps, _held(site.inputs[operand])):
                    for edge in (held.start, held.stop) if dim is not None else ():
                        cuts[dim].add(-((start - edge) // step) if step > 0 else (start - edge) // -step + 1)  # type: ignore[index]
        inner = (sorted(cut for cut in found if x.start <= cut <= x.stop) for found, x in zip(cuts, own))
        return itertools.product(*([*itertools.starmap(range, itertools.pairwise(x))] for x in inner))

    def read(self, tap: Tap, cell: Cell, site: Site, arrays: Sequence[Array]) -> Array:
        """A view with the grid's dims, which broadcasts to the cell."""
        (operands, dims, _), wanted = self.sources[tap.source], self.reach(tap, cell)
        for operand in operands:
            if all(x[0] in held and x[-1] in held for x, held in zip(wanted, _held(site.inputs[operand]))):
                break
        view = arrays[operand][_local(wanted, site.inputs[operand])]
        view = view[(*(0 if dim is None else slice(None) for dim in dims), ...)]
        used = [dim for dim in dims if dim is not None]
        return view.transpose(np.argsort(used))[(*(slice(None) if n in used else None for n in range(len(cell))), ...)]

    def place(self, cell: Cell, site: Site) -> tuple[Any, ...]:
        """The cell's index in a block of the result."""
        return _local([range(x.start + at, x.stop + at) for x, at in zip(cell, self.origin)], site.outputs[0])

    def value(self, taps: Sequence[Array]) -> Array:
        values = [*taps]
        for link in self.links:
            values.append(call(link.op.kernel, [values[number] for number in link.reads], dict(link.attrs)))
        return values[-1]


def _held(block: Block) -> list[range]:
    """A dim that is held in several runs is laid out alike in every operand, so it can count as one."""
    firsts = (int(block.ends(dim)[0]) for dim in range(len(block.dims)))
    return [range(first, first + size) for first, size in zip(firsts, block.shape)]


def _local(wanted: Sequence[range], block: Block) -> tuple[Any, ...]:
    ends = ((x.start - held.start, x.stop - held.start, x.step) for x, held in zip(wanted, _held(block)))
    return (*(slice(start, stop if stop >= 0 else None, step) for start, stop, step in ends), ...)


def _rule(*operands: Shape, stencil: Stencil) -> Rule:
    grid, origin, lands = stencil.grid, stencil.origin, stencil.corner is not None
    shape, result = operands[0] if lands else grid, names(len(grid))
    inputs: list[list[str]] = [[] for _ in operands]
    windows: dict[str, Window] = {}
    for dim, name in enumerate(result if lands else ()):
        # As a window, the dim can only be split into single runs.
        windows |= {f"n{dim}": Window(name, 0)} if grid[dim] < shape[dim] else {}
        inputs[0].append(f"n{dim}" if grid[dim] < shape[dim] else name)
    for number, ((operand, *_), dims, steps) in enumerate(stencil.sources):
        columns = zip(*(tap.starts for tap in stencil.taps if tap.source == number))
        for place, (at, step, starts, size) in enumerate(zip(dims, steps, columns, operands[operand])):
            if at is None or (step, {*starts}, size) == (1, {origin[at]}, shape[at]):
                inputs[operand].append("1" if at is None else result[at])
                continue
            inputs[operand].append(name := f"s{number}_{place}")
            first, width = min(starts) - step * origin[at], max(starts) - min(starts) + 1
            windows[name] = Window(result[at], first, step, width, within=(origin[at], origin[at] + grid[at]))
    return Rule(spell(inputs, result), sizes=dict(zip(result, shape)), windows=windows)


def _example(d: Draw) -> Example:
    grid, step, lands = d.shape(2, 2), d.choice((1, 1, 2, -1)), d.choice((False, True))
    x, y = d.floats((grid[0] * abs(step) + 2, grid[1] + 1)), d.floats(grid[::-1])
    first, kind = (grid[0] - 1) * (step < 0), TensorType(grid, x.dtype)
    sources = Source((0 + lands,), (0, 1), (step, 1)), Source((1 + lands,), (1, 0), (1, 1))
    taps = Tap(0, (first, 1)), Tap(0, (first + 2, 0)), Tap(1, (0, 0))
    links = Link(UFUNCS[np.subtract], (), (0, 1), kind), Link(UFUNCS[np.multiply], (), (3, 2), kind)
    around = [d.floats((grid[0] + 3, grid[1]))] * lands
    return example(*around, x, y, stencil=Stencil(grid, x.dtype, sources, taps, links, (1, 0) if lands else None))


@op(_rule, name="stencil", dtypes=lambda *operands, stencil: stencil.dtype, example=_example)
def apply_stencil(*operands: Array, stencil: Stencil, at: Site) -> Array:
    """Lazy arrays' slices, elementwise ops and writes, joined before their layouts are chosen."""
    out = np.empty(at.outputs[0].shape, stencil.dtype) if stencil.corner is None else operands[0].copy()
    for cell in stencil.cells(at):
        out[stencil.place(cell, at)] = stencil.value([stencil.read(tap, cell, at, operands) for tap in stencil.taps])
    return out


# For one with a corner, whose result may take the memory of its first operand.
apply_in_place = replace(apply_stencil, overwrites=((0, 0),))
