"""Fuses the steps of a lowered plan. Each rank computes the same blocks as before, with fewer passes over them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from spmd.graph.ir import Graph, Node
from spmd.graph.matcher import Matcher
from spmd.planner.buckets import fill_buckets
from spmd.planner.program import Compute, Fusion, Program, Repeat, Step, slots_read, walk
from spmd.rules.op import Op, freeze
from spmd.rules.ops.creation import constant
from spmd.rules.signature import Rule
from spmd.rules.value import TensorType
from spmd.runtime.cpu.chains import fuse_chains
from spmd.runtime.cpu.fusion_patterns import FUSIONS, Gradient
from spmd.runtime.cpu.projected_loss import with_projected_loss

# Stands for a reshard or a loop, which no pattern can take in.
OPAQUE = Op("", lambda: None, Rule("->"))


def fuse_locally(program: Program, graph: Graph, chains: bool = True) -> Program:
    """The plan also lists the rewrites that were made in `graph`, from which it was lowered.

    Only a backend that generates loops gains from `chains` of elementwise ops.
    """
    rewrites = {node.rewrite: node.source for node in graph.nodes if node.rewrite}
    fused = [Fusion(pattern, source) for (pattern, _), source in rewrites.items()]
    steps = _fused(program, program.steps, {*program.outputs.values()}, fused, chains)
    return replace(program, steps=steps, fused=tuple(fused))


def _as_node(step: Step) -> Node:
    if isinstance(step, Repeat):
        if step.layers:
            made = tuple(slot for inner, _ in walk(step.steps) for slot in inner.writes)
            return Node(OPAQUE, tuple({*slots_read(step)}.difference(made)), made)
        return Node(OPAQUE, tuple(slots_read(step)), tuple(start for start, _ in step.carried))
    if isinstance(step, Compute):
        return Node(step.op, step.reads, step.writes, step.attrs)
    return Node(OPAQUE, step.reads, step.writes)


def _fused(
    program: Program, steps: Sequence[Step], wanted: Collection[int], fused: list[Fusion], chains: bool, layers: int = 1
) -> tuple[Step, ...]:
    later, steps = {*wanted}, [*steps]
    for index, x in reversed([*enumerate(steps)]) if any(isinstance(x, Repeat) for x in steps) else ():
        if isinstance(x, Repeat):
            own, count = list[Fusion](), x.rounds if x.layers else 1
            steps[index] = x._replace(
                steps=_fused(program, x.steps, later.union(new for _, new in x.carried), own, chains, count)
            )
            fused[:0] = own * count
        later.update(slots_read(x))
    steps = with_projected_loss(program, steps, wanted, fused)
    nodes = dict(enumerate(map(_as_node, steps)))
    numbers = {node.outputs[0]: dict(node.attrs)["value"].array for node in nodes.values() if node.op is constant}
    gradients = {slot for x in steps if isinstance(x, Compute) and x.backward for slot in x.writes}

    def number(slot: int) -> Any:
        return numbers[slot] if slot in numbers and not numbers[slot].ndim else None

    def kind(slot: int) -> TensorType:
        return (Gradient if slot in gradients else TensorType)(*program.slots[slot].type)

    # Early, so that a gradient is added while its operands are fresh, and they are freed at once.
    matcher = Matcher(nodes, wanted, kind, number, early=True)
    placed: list[list[Step]] = [[step] for step in steps]
    matches = matcher.matches(FUSIONS)
    for index in matcher.taken:
        placed[index] = []
    for match in matches:
        (op, operands, attrs), first = match.pattern.result(match.found), steps[min(match.nodes)]
        assert isinstance(first, Compute)
        reads = tuple(match.values[name] for name in operands)
        placed[match.after].append(
            first._replace(op=op, attrs=freeze(op.with_defaults(attrs)), reads=reads, writes=match.roots)
        )
        fused.append(Fusion(match.pattern.name, first.source))
    steps = [*merged(_needed([step for group in placed for step in group], wanted), fused)]
    return tuple(fill_buckets(program, fuse_chains(program, steps, wanted, fused) if chains else steps, layers))


def _needed(steps: Sequence[Step], wanted: Collection[int]) -> list[Step]:
    """Without the views and constants that only a fused step read."""
    used, kept = {*wanted}, []
    for step in reversed(steps):
        if not isinstance(step, Compute) or not used.isdisjoint(step.writes):
            kept.append(step)
            used.update(slots_read(step))
    return kept[::-1]


def merged(steps: Sequence[Step], fused: list[Fusion]) -> Iterator[Step]:
    """Joins each run of calls of an op that `merges`, if they share its last operands and are independent."""
    run: list[Compute] = []
    written: set[int] = set()
    for step in (*steps, None):
        if run and not (isinstance(step, Compute) and _joins(step, run[0]) and written.isdisjoint(step.reads)):
            own = (run[0].op.merges or (0, 0))[0]
            reads = (*(slot for x in run for slot in x.reads[:own]), *run[0].reads[own:])
            yield run[0]._replace(reads=reads, writes=tuple(slot for x in run for slot in x.writes))
            fused += [Fusion(f"merged_{run[0].op}", run[0].source)] * (len(run) > 1)
            run, written = [], set()
        if isinstance(step, Compute) and step.op.merges and len(step.writes) == step.op.merges[1]:
            run.append(step)
            written.update(step.writes)
        elif step is not None:
            yield step


def _joins(step: Compute, first: Compute) -> bool:
    own = (first.op.merges or (0, 0))[0]
    return (step.op, step.attrs, step.reads[own:]) == (first.op, first.attrs, first.reads[own:])
