"""Recorded ops as a graph: each call is made again, on traced values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from spmd.api.lazy.calls import call_of, stand_in
from spmd.api.lazy.forms import Form, Viewed
from spmd.errors import Source
from spmd.frontend.numpy.api.shapes import reshaped
from spmd.frontend.numpy.tracer import Tracer
from spmd.graph.ir import Graph
from spmd.graph.patterns import Pattern
from spmd.graph.rewrites import rewrite
from spmd.mesh.dist_attr import DistAttr
from spmd.rules.ops.elementwise import copy
from spmd.rules.ops.window import Steps, dynamic_set_slice, dynamic_slice, set_slice, take_slice
from spmd.rules.recorder import Tensor
from spmd.rules.symbols import is_symbolic

# The call, its site and the number of its first result; then for each operand, its array's number and its form.
Record = tuple[Any, ...]
# In place of an array's number, for an operand that is a number. Its class then stands for the form.
NUMBER = -1


def _assign(target: Tensor, new: Tensor) -> None:
    target[...] = new


ASSIGN = call_of(_assign, None, ())


class Recorded(NamedTuple):
    """All that a piece's plan depends on. Arrays are numbered in the order in which the records meet them.

    Each of the `inputs` has its number, its form, its layout unless it is plain, and whether its memory is ours.
    `reloads` are the records before which an input has changed through `local`, each with that input.
    """

    records: tuple[Record, ...]
    inputs: tuple[tuple[int, Form, DistAttr | None, bool], ...]
    written: tuple[int, ...]
    alive: tuple[bool, ...]
    reloads: tuple[tuple[int, int], ...]
    may_fail: bool
    fuses: bool

    @property
    def outputs(self) -> list[int]:
        kept = {number for number, *_ in self.inputs}.difference(self.written)
        return [number for number, is_alive in enumerate(self.alive) if is_alive and number not in kept]

    def apart(self) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
        """Its structure, the starts of its slices, and the sizes of its inputs and slices."""
        skeleton: list[Any] = [*self[2:]]
        starts: list[int] = []
        sizes: list[int] = []
        for number, form, layout, is_ours in self.inputs:
            is_plain = layout and all(len(dim) == 1 for dim in layout.dims) and not layout.partial
            axes = (layout.mesh, *[dim[0].axes for dim in layout.dims]) if layout and is_plain else layout
            skeleton += number, len(form.shape), form.dtype, axes, is_ours
            sizes += form.shape
        for record in self.records:
            skeleton += record[:3]
            for number, form in zip(record[3::2], record[4::2]):
                skeleton += number, form if number == NUMBER else form.skeleton
                if number != NUMBER:
                    starts += form.starts
                    sizes += form.lengths
        return tuple(skeleton), tuple(starts), tuple(sizes)


def graph_of(
    recorded: Recorded,
    starts: Sequence[Any],
    sizes: Sequence[Any],
    sources: Mapping[Any, Source | None],
    patterns: Sequence[Pattern] = (),
) -> Graph:
    """With these starts and sizes, which may be symbols. Inputs and outputs are named by their numbers."""
    tracer, bounds = Tracer(True, patterns), (iter(starts), iter(sizes))
    with tracer.recording():
        arrays: dict[int, Any] = {}
        for number, form, _, _ in recorded.inputs:
            arrays[number] = stand_in(
                tracer, str(number), (tuple(next(bounds[1]) for _ in form.shape), form.dtype, True)
            )
        first_number = len(tracer.inputs) + len(recorded.reloads)
        reloaded = {
            x: stand_in(tracer, f"{x[1]}@{x[0]}", (arrays[x[1]].shape, arrays[x[1]].dtype, True))
            for x in recorded.reloads
        }
        for position, (call, site, first, *given) in enumerate(recorded.records):
            start, operands = len(tracer.nodes), []
            for number, form in zip(given[::2], given[1::2]):
                if number == NUMBER:
                    operands.append(stand_in(tracer, f"#{len(tracer.inputs) - first_number}", form))
                    continue
                arrays[number] = x = reloaded.get((position, number), arrays[number])
                for step in form.skeleton:
                    x = step.read(x)[step.number] if isinstance(step, Viewed) else _sliced(x, step, *bounds)
                    # Whether a reshape is a view was settled when it was recorded.
                    x.in_c_order = True
                operands.append(x)
            if call is ASSIGN and given[0] == given[2] and is_symbolic([*starts, *sizes]):
                # A view of the array that is written would keep the write from being made in place.
                operands[1] = copy(operands[1])
            results = call.results(*operands)
            for number, place in enumerate(call.made, first):
                arrays[number] = tracer.value(results[place].variable)
                arrays[number].is_scalar = False
            tracer.nodes[start:] = [node._replace(source=sources.get(site)) for node in tracer.nodes[start:]]
        outputs = {f"={number}": arrays[number] for number in recorded.outputs}
        rewrite(tracer, 0, [x.variable for x in outputs.values()])
        return tracer.graph(outputs)


def _sliced(x: Tensor, steps: tuple[int | None, ...], starts: Iterator[Any], lengths: Iterator[Any]) -> Tensor:
    """Each of the `steps` is that of a range, 0 for a picked index, or None for a new dim."""
    region = tuple(Steps(next(starts), next(lengths) if step else 1, step or 1) for step in steps if step is not None)
    own = iter(region)
    sizes = [1 if step is None else next(own).length for step in steps]
    shape, cut = tuple(size for size, step in zip(sizes, steps) if step != 0), tuple(x.length for x in region)
    axes = tuple(dim for dim, (part, size) in enumerate(zip(region, x.shape)) if not part.covers(size))
    if not axes:
        return x.viewed(lambda base: reshaped(base, shape), lambda _, new: reshaped(new, cut))
    is_dynamic = is_symbolic([*x.shape, *(number for part in region for number in part)])
    ops = (dynamic_slice, dynamic_set_slice) if is_dynamic else (take_slice, set_slice)
    read, write = (partial(op, region=region, **{"axes": axes} if is_dynamic else {}) for op in ops)
    return x.viewed(lambda base: reshaped(read(base), shape), lambda base, new: write(base, reshaped(new, cut)))
