"""Makes one call of many, for an op that takes any number of groups of operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from spmd.planner.plan import Compute, Fusion, Step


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
