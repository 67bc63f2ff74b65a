"""Holds small collectives back until a result is needed, and sends those of one kind together."""

from __future__ import annotations

from collections.abc import Sequence

from spmd.planner.program import Move, Program, Step, slots_read

# Past this size a collective's time is its bytes, and sharing a start would only add copies.
LARGEST_MEMBER = 1 << 16
BUCKET_BYTES = 1 << 19


def fill_buckets(program: Program, steps: Sequence[Step], layers: int = 1) -> list[Step]:
    """If the steps are those of each of several `layers`, what is left at the end waits for the other layers' too."""
    done: list[Step] = []
    buckets: dict[object, list[Move]] = {}
    sizes: dict[object, int] = {}
    awaited: dict[int, object] = {}

    def send(key: object, sharers: int = 1) -> None:
        *others, last = moves = buckets.pop(key)
        done.extend([*(move._replace(bucketed=True) for move in others), last._replace(sharers=sharers)])
        del sizes[key]
        for move in moves:
            del awaited[move.writes[0]]

    for step in steps:
        for slot in slots_read(step) if awaited else ():
            if slot in awaited:
                send(awaited[slot])
        if not isinstance(step, Move) or not (size := _size_if_small(program, step)):
            done.append(step)
            continue
        hop = step.hop
        key = hop.kind, hop.source.mesh, hop.axes, hop.source.reduction, program.slots[step.reads[0]].dtype
        if sizes.get(key, 0) + size > BUCKET_BYTES:
            send(key)
        buckets.setdefault(key, []).append(step)
        sizes[key], awaited[step.writes[0]] = sizes.get(key, 0) + size, key
    while buckets:
        send(left := next(iter(buckets)), min(layers, BUCKET_BYTES // sizes[left]))
    return done


def _size_if_small(program: Program, move: Move) -> int:
    if move.hop.is_local or move.hop.source.mesh != move.hop.target.mesh or program.slots[move.reads[0]].is_routed:
        return 0
    size = max(program.slots[move.reads[0]].nbytes, program.slots[move.writes[0]].nbytes)
    return size if size <= LARGEST_MEMBER else 0
