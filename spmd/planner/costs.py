"""The time that each step of a plan takes on its slowest rank. Their sum is the objective of the search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from spmd.mesh.cluster import Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, axes_of, longest
from spmd.mesh.hops import Hop
from spmd.planner.program import Compute, Move, Program, walk
from spmd.rules.op import Attrs, Op
from spmd.rules.strategies import Call, project
from spmd.rules.value import TensorType


def op_seconds(call: Call, flops: float, touched: float, layouts: Sequence[DistAttr], cluster: Cluster) -> float:
    if call.op.view:
        return 0.0
    # A product of half-precision operands runs at their rate, even if it is added to a float32 total.
    itemsize = min((kind.dtype.itemsize for kind in call.types[:2]), default=4)
    seconds = cluster.slowdown(call.op.name) * cluster.device.seconds(touched, flops, itemsize)
    if call.density == 1:
        return seconds
    routed = next(x for x, kind in zip(layouts, call.types + call.results) if kind.is_routed)
    experts = longest(routed.dims[1], routed.mesh)
    is_split = experts < routed.shape[1]
    return seconds * (cluster.imbalance if is_split else 1) + bool(flops) * experts * cluster.device.expert_latency


@lru_cache(maxsize=1 << 14)
def hop_seconds(hop: Hop, itemsize: float, cluster: Cluster) -> float:
    if not hop.is_local:
        return hop.seconds(itemsize, cluster)
    if Move(hop, (0,), (0,), "").is_view:
        return 0.0
    read = min(hop.source.largest_block, hop.target.largest_block)
    return cluster.device.seconds((read + hop.target.largest_block) * itemsize)


@lru_cache(maxsize=1 << 12)
def work(call: Call, layouts: Sequence[DistAttr]) -> tuple[float, float]:
    """The FLOPs and the bytes of an op whose operands, and then results, have these layouts."""
    touched = sum(x.largest_block * kind.itemsize for x, kind in zip(layouts, call.types + call.results))
    if not call.flops_per_point:
        return 0.0, touched
    signature = call.signatures[0]
    splits: dict[str, DimLayout] = {}
    for dims, layout in zip(signature.inputs + signature.outputs, layouts):
        splits |= project(signature, dims, layout)
    local = {
        name: longest(splits[name], layouts[0].mesh) if name in splits else size
        for name, size in signature.sizes.items()
        if name not in signature.rule.windows
    }
    return call.flops(local, splits, layouts[0].mesh), touched


def step_seconds(program: Program, step: Compute | Move) -> float:
    if isinstance(step, Move):
        seconds = hop_seconds(step.hop, program.slots[step.reads[0]].itemsize, program.cluster)
        # The last move of a bucket pays for the start.
        saved = 1 if step.bucketed else 1 - 1 / step.sharers
        return seconds - saved * hop_seconds(step.hop, 0, program.cluster) if saved else seconds
    return 0.0 if step.is_view else _compute_seconds(step.op, step.attrs, *_placed(program, step), program.cluster)


def exchange_seconds(program: Program, step: Move) -> float | None:
    """If it is the experts' all-to-all on GPUs, whose libraries send a token to a node or a rank only once."""
    hop, cluster, slot = step.hop, program.cluster, program.slots[step.reads[0]]
    if not (cluster.overlap and slot.is_routed and hop.source.split_axes == hop.target.split_axes):
        return None
    mesh, experts = hop.source.mesh, slot.layout.shape[1]
    if not (axes := mesh.ordered({*axes_of(hop.source.dims[1])} ^ {*axes_of(hop.target.dims[1])})) or hop.is_local:
        return None
    count, near, choices = mesh.count(axes), cluster.neighbours(mesh, axes), round(slot.density * experts)

    def sent_to(places: float) -> float:
        """The share of a token's rows that goes to the others of so many places."""
        missed = math.prod(max(1 - experts / places / (experts - n), 0) for n in range(choices))
        return (places - 1) * (1 - missed) / choices

    far, inside = sent_to(count / near), sent_to(count) * (near - 1) * count / near / (count - 1)
    return cluster.direct_seconds(slot.nbytes * (far + inside) * cluster.imbalance, count - 1, far / (far + inside))


def step_work(program: Program, step: Compute) -> tuple[float, float]:
    """The FLOPs and the bytes of its busiest rank."""
    types, layouts = _placed(program, step)
    return work(Call(step.op, types, step.attrs), layouts)


def _placed(program: Program, step: Compute) -> tuple[tuple[TensorType, ...], tuple[DistAttr, ...]]:
    slots = program.slots
    return tuple([slots[x].type for x in step.reads]), tuple([slots[x].layout for x in step.reads + step.writes])


@lru_cache(maxsize=1 << 12)
def _compute_seconds(
    op: Op, attrs: Attrs, types: tuple[TensorType, ...], layouts: tuple[DistAttr, ...], cluster: Cluster
) -> float:
    if op.merges and len(layouts) - len(types) > op.merges[1]:
        # Binding the signature of a call on every parameter of a model would take longer than the search.
        return _merged_seconds(op, attrs, types, layouts, cluster)
    call = Call(op, types, attrs)
    return op_seconds(call, *work(call, layouts), layouts, cluster)


def _merged_seconds(
    op: Op, attrs: Attrs, types: tuple[TensorType, ...], layouts: tuple[DistAttr, ...], cluster: Cluster
) -> float:
    """The sum over its groups of operands, with one start."""
    taken, given = op.merges or (0, 0)
    operands, results = layouts[: len(types)], layouts[len(types) :]
    count, total = len(results) // given, 0.0
    for group in range(count):
        own, shared = slice(group * taken, (group + 1) * taken), slice(count * taken, None)
        placed = operands[own] + operands[shared] + results[group * given : (group + 1) * given]
        total += _compute_seconds(op, attrs, types[own] + types[shared], placed, cluster)
    return total - (count - 1) * cluster.slowdown(op.name) * cluster.device.latency


def total_seconds(program: Program) -> float:
    """All steps one after another, with no overlap."""
    return math.fsum(rounds * step_seconds(program, step) for step, rounds in walk(program.steps))
