"""What a plan is predicted to cost, as text and as JSON."""

from __future__ import annotations

from typing import Any

from spmd.planner.chosen import Chosen
from spmd.planner.memory import Memory
from spmd.report.text import size_text, time_text, wrapped
from spmd.sim.timeline import Timeline


def memory_text(memory: Memory) -> str:
    kinds = sorted(memory.peak_by_kind.items(), key=lambda pair: -pair[1])
    return ", ".join(f"{kind} {size_text(size)}" for kind, size in kinds if size) or "nothing"


def gap(chosen: Chosen) -> float | None:
    """The share of the objective that a better plan could save at most."""
    if chosen.lower_bound is None:
        return None
    return 1 - chosen.lower_bound / chosen.objective if chosen.objective else 0.0


def figures(chosen: Chosen, timeline: Timeline) -> list[str]:
    memory, cluster = chosen.memory, chosen.program.cluster
    limit = chosen.cap or cluster.memory
    room = f", {'within' if memory.peak_bytes <= limit else 'MORE than'} {size_text(limit)}" if limit else ""
    proof = "" if (share := gap(chosen)) is None else f", within {share:.2%} of the least possible"
    sentences = (
        f"A step takes {time_text(timeline.seconds)}.",
        f"With no overlap or fusion it takes {time_text(chosen.objective)}{proof}.",
        f"A rank holds at most {size_text(memory.peak_bytes)}{room}: {memory_text(memory)}.",
    )
    return [f"Predicted for {cluster.name}", *(line for sentence in sentences for line in wrapped(sentence, "  "))]


def figures_json(chosen: Chosen, timeline: Timeline) -> dict[str, Any]:
    return {
        "cluster": chosen.program.cluster.name,
        "objective_s": chosen.objective,
        "lower_bound_s": chosen.lower_bound,
        "gap": gap(chosen),
        "step_s": timeline.seconds,
        "peak_bytes": chosen.memory.peak_bytes,
        "peak_bytes_by_kind": chosen.memory.peak_by_kind,
    }
