"""Cross-entropy and its gradient, with no temporary as large as the logits."""

from __future__ import annotations

from functools import partial
from typing import Any

from spmd.mesh.block import Array, Block
from spmd.rules.op import Site
from spmd.rules.ops import loss as ops
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.kernels.activation import largest
from spmd.runtime.cpu.kernels.indexing import span
from spmd.runtime.cpu.llvm.flow import count, lanes, require, summed, when
from spmd.runtime.cpu.llvm.functions import exp, log
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel
from spmd.runtime.cpu.llvm.numbers import DOUBLE, INDEX, Number, select
from spmd.runtime.cpu.registry import compiled_for, takes_bfloat16

# The labels, the ignored one, the first class of this block, the number of classes, and the smoothing.
Labels = tuple[Grid, Number, Number, Number, Number]


def _one_per_row(site: Site, logits: int) -> bool:
    shape = site.inputs[logits].shape[:-1]
    return all(block.shape == shape for index, block in enumerate(site.inputs) if index != logits)


def _with_labels(kernel: Kernel, site: Site, logits: int, smoothing: float, ignore_index: int) -> Writer | None:
    """The kernel takes the logits and the labels that follow them first, and then the other arrays."""
    block = site.inputs[logits]
    if not _one_per_row(site, logits) or not (held := span(block, -1)):
        return None

    def write(commands: CommandBuffer, *arrays: Array) -> None:
        x, labels = arrays[logits : logits + 2]
        others = (
            commands.rows(y) if y.ndim == x.ndim else commands.flat(y) for y in arrays[:logits] + arrays[logits + 2 :]
        )
        facts = [commands.flat(labels), int(ignore_index), *held, float(smoothing)]
        kernel(
            commands, commands.rows(x), facts, *others, otherwise=lambda: ops.label_places(labels, ignore_index, block)
        )

    return write


def _label(x: Grid, row: Number, labels: Labels) -> tuple[Number, Number, Number]:
    """Whether the row counts, whether its label is in this block, and where."""
    given, ignored, start, classes, _ = labels
    label = given[row].to(INDEX)
    counts, place = label != ignored, label - start
    require(~counts | ((label >= 0) & (label < classes)))
    held = counts & (place >= 0) & (place < x.shape[1])
    return counts, held, select(held, place, 0)


@Kernel
def _copy_ids(ids: Grid, stop: Number, out: Grid) -> None:
    for i in count(ids.shape[0]):
        out[i] = given = ids[i]
        require((given.to(INDEX) >= 0) & (given.to(INDEX) < stop))


@compiled_for(ops.checked_ids, integers=True)
def checked_ids(site: Site, *, count: int) -> Writer:
    def write(commands: CommandBuffer, ids: Array, out: Array) -> None:
        explain = partial(ops.checked_ids.kernel, ids, count=count)
        _copy_ids(commands, commands.flat(ids), int(count), commands.flat(out), otherwise=explain)

    return write


def _sum_of_exps(row: Grid, shift: Number) -> Number:
    return summed(row.shape[0], lambda i: exp(row[i] - shift), DOUBLE).to(row.dtype)


@Kernel
def _sum_exp(x: Grid, shift: Grid, out: Grid) -> None:
    for row in count(x.shape[0]):
        out[row] = _sum_of_exps(x.at(row), shift[row])


@compiled_for(ops.sum_exp)
def sum_exp(site: Site) -> Writer | None:
    def write(commands: CommandBuffer, x: Array, shift: Array, out: Array) -> None:
        _sum_exp(commands, commands.rows(x), commands.flat(shift), commands.flat(out))

    return write if _one_per_row(site, 0) else None


def _put_target(x: Grid, row: Number, labels: Labels, out: Grid, shift: Any = 0) -> Number:
    (counts, held, place), (*_, classes, smoothing) = _label(x, row, labels), labels
    out[row] = picked = select(held, x[row, place] - shift, 0)
    with when(smoothing != 0):
        mean = (summed(x.shape[1], lambda i: x[row, i] - shift, DOUBLE) / classes.to(DOUBLE)).to(x.dtype)
        out[row] = (1 - smoothing) * picked + smoothing * mean
    return counts


@Kernel
def _target(x: Grid, labels: Labels, out: Grid) -> None:
    for row in count(x.shape[0]):
        _put_target(x, row, labels, out)


@compiled_for(ops.target_logit)
def target_logit(site: Site, **attrs: Any) -> Writer | None:
    return _with_labels(_target, site, 0, **attrs)


@Kernel
def _loss(x: Grid, labels: Labels, loss: Grid, tops: Grid, totals: Grid) -> None:
    for row in count(x.shape[0]):
        tops[row] = top = largest(x.at(row))
        totals[row] = total = _sum_of_exps(x.at(row), top)
        counts = _put_target(x, row, labels, loss, top)
        loss[row] = select(counts, log(total) - loss[row], 0)


@compiled_for(ops.cross_entropy)
def cross_entropy(site: Site, **attrs: Any) -> Writer | None:
    return _with_labels(_loss, site, 0, **attrs)


@Kernel
def _gradient(x: Grid, labels: Labels, dy: Grid, tops: Grid, totals: Grid, out: Grid) -> None:
    *_, classes, smoothing = labels
    uniform = smoothing / classes.to(x.dtype)
    for row in count(x.shape[0]):
        counts, held, place = _label(x, row, labels)
        weight, top, inverse = select(counts, dy[row], 0), tops[row], 1 / totals[row]
        # The result may lie where the logits do, and must be rounded only once.
        at_label = weight * (exp(x[row, place].spread() - top).lane(0) * inverse - uniform) - weight * (1 - smoothing)
        for i in lanes(x.shape[1]):
            out[row, i] = weight * (exp(x[row, i] - top) * inverse - uniform)
        with when(held):
            out[row, place] = at_label


@compiled_for(ops.cross_entropy_grad)
def cross_entropy_grad(site: Site, **attrs: Any) -> Writer | None:
    return _with_labels(_gradient, site, 1, **attrs)


def loss_and_gradient(
    commands: CommandBuffer, x: Array, labels: Array, dy: Array, loss: Array, *statistics: Array,
    smoothing: float, ignore_index: int,
) -> None:  # fmt: skip
    """Of rows that have all the classes. The gradient takes the place of the logits `x`."""
    facts = [labels, int(ignore_index), 0, x.shape[1], float(smoothing)]
    explain = partial(ops.label_places, labels, ignore_index, Block.whole(x.shape))
    _loss(commands, x, facts, loss, *statistics, otherwise=explain)
    _gradient(commands, x, facts, dy, *statistics, x)


takes_bfloat16(ops.cross_entropy, ops.cross_entropy_grad, ops.sum_exp, ops.target_logit)
