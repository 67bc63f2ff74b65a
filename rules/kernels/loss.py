"""Cross-entropy and its gradient, with no temporary as large as the logits."""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.kernels.simd import exact, exp, flat, kernel, largest, rows, sum_of_exps
from spmd.rules.op import Site, Writer
from spmd.rules.ops.loss import label_places, target_logit


def _one_per_row(site: Site, logits: int) -> bool:
    shape = site.inputs[logits].shape[:-1]
    return all(block.shape == shape for index, block in enumerate(site.inputs) if index != logits)


@kernel
def _sum_exp(x: Array, shift: Array, out: Array) -> None:
    for row in range(len(x)):
        out[row] = sum_of_exps(x[row], shift[row])


def sum_exp(site: Site) -> Writer | None:
    return (lambda x, shift, out: _sum_exp(rows(x), flat(shift), flat(out))) if _one_per_row(site, 0) else None


@kernel
def _summaries(x: Array, top: Array, total: Array) -> None:
    for row in range(len(x)):
        top[row] = largest(x[row])
        total[row] = sum_of_exps(x[row], top[row])


def cross_entropy(site: Site, *, smoothing: float, ignore_index: int) -> Writer | None:
    def write(logits: Array, labels: Array, loss: Array, top: Array, total: Array) -> None:
        _summaries(rows(logits), flat(top), flat(total))
        target = target_logit.kernel(logits, labels, smoothing=smoothing, ignore_index=ignore_index, at=site)
        loss[...] = np.where(labels != ignore_index, top - target + np.log(total), 0)

    return write if _one_per_row(site, 0) else None


@exact
def _gradient(
    dy: Array, x: Array, places: Array, top: Array, total: Array, peak: float, floor: float, out: Array
) -> None:
    uniform = x.dtype.type(floor)
    for row in range(len(x)):
        weight, shift, inverse = dy[row], top[row], x.dtype.type(1) / total[row]
        for i in range(x.shape[1]):
            out[row, i] = weight * (exp(x[row, i] - shift) * inverse - uniform)
        if places[row] >= 0:
            out[row, places[row]] -= weight * peak


def cross_entropy_grad(site: Site, *, smoothing: float, ignore_index: int) -> Writer | None:
    block = site.inputs[1]

    def write(dy: Array, logits: Array, labels: Array, top: Array, total: Array, out: Array) -> None:
        weights, places = np.where(labels != ignore_index, dy, 0), label_places(labels, ignore_index, block)
        peak, floor = 1.0 - smoothing, smoothing / block.global_shape[-1]
        _gradient(flat(weights), rows(logits), flat(places), flat(top), flat(total), peak, floor, rows(out))

    return write if _one_per_row(site, 1) else None
