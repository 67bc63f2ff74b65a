"""The tensors of a plan that another framework knows by name, with their layouts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from spmd.mesh.dist_attr import DistAttr
from spmd.planner.program import Compute, Move, Program, walk
from spmd.rules.ops.optimizer import PER_PARAMETER
from spmd.rules.value import TensorType

PARAMETERS, WEIGHT = "state.params.", ".weight"
# A tied table is read a second time, by the module of this name.
TIED_HEAD = "lm_head"
IDS, LABELS = "batch.ids", "batch.labels"


class Point(NamedTuple):
    """`again`: the plan drops this copy of a weight after use, and gathers it anew for the backward pass."""

    layout: DistAttr
    again: bool = False


Sections = dict[str, dict[str, Point]]


def points_of(program: Program) -> Sections:
    """`program` is as it was lowered, before fusion."""
    inputs, outputs = (
        {n: Point(program.slots[x].layout) for n, x in side.items()} for side in (program.inputs, program.outputs)
    )
    if LABELS not in inputs or not (parameters := _under(PARAMETERS, inputs)):
        return {"inputs": inputs, "outputs": outputs}
    batch = (_under(f"{IDS}.", inputs) or {"input_ids": inputs[IDS]}) | {"labels": inputs[LABELS]}
    return {
        "parameters": parameters,
        "optimizer": {f"{key}.{n}": x for key in PER_PARAMETER for n, x in _under(f"state.{key}.", inputs).items()},
        "inputs": {name: Point(_one_micro_batch(x.layout)) for name, x in batch.items()},
        "activations": dict(_Flow(program).around_modules()),
    }


def _under(prefix: str, points: dict[str, Point]) -> dict[str, Point]:
    return {name.removeprefix(prefix): point for name, point in points.items() if name.startswith(prefix)}


def _one_micro_batch(layout: DistAttr) -> DistAttr:
    return DistAttr(layout.mesh, layout.dims[-2:])


class _Flow:
    """Finds each module as the op of the forward pass that reads its weight."""

    def __init__(self, program: Program) -> None:
        self.program, self.readers = program, dict[int, list[Compute | Move]]()
        self.parameters = {slot: name for name, slot in program.inputs.items() if name.startswith(PARAMETERS)}
        self.gathered_again = set()
        steps = [step for step, _ in walk(program.steps)]
        last = max((number for number, step in enumerate(steps) if step.backward), default=len(steps))
        for step in steps[: last + 1]:
            for slot in () if step.backward else step.reads:
                self.readers.setdefault(slot, []).append(step)
            if step.backward and isinstance(step, Move) and not step.hop.is_local:
                self.gathered_again.add(program.slots[step.reads[0]].name)

    def around_modules(self) -> Iterator[tuple[str, Point]]:
        for slot, path in self.parameters.items():
            modules = path.removeprefix(PARAMETERS).removesuffix(WEIGHT), TIED_HEAD
            uses = sorted(self._uses(slot), key=lambda use: use[0].writes) if path.endswith(WEIGHT) else []
            for module, (step, weight, layout) in zip(modules, uses):
                source = self.program.slots[next(x for x in step.reads if x != weight)]
                points = {
                    "input": Point(source.layout),
                    "weight": Point(layout, self.program.slots[slot].name in self.gathered_again),
                    "output": self._result(step, self.program.inputs.get(f"{PARAMETERS}{module}.bias")),
                }
                # No framework lets one ask for a partial, so where the plan puts off a reduction, it is left to decide.
                # Nor is a halo the value's own layout.
                plain = {role: x for role, x in points.items() if x and not (x.layout.partial or x.layout.has_halo)}
                yield from ((f"{module}:{role}", x) for role, x in plain.items())

    def _reads(self, slot: int) -> Iterator[tuple[Compute, int]]:
        """The ops that read a value, in whatever layout, each with the slot that it reads."""
        for step in self.readers.get(slot, ()):
            yield from self._reads(step.writes[0]) if isinstance(step, Move) else [(step, slot)]

    def _uses(self, slot: int) -> Iterator[tuple[Compute, int, DistAttr]]:
        """The ops that combine a weight with an activation: each, the slot it reads, and the weight's layout there."""
        for step, read in self._reads(slot):
            layout = self.program.slots[read].layout
            if self._transposes(step):
                uses = self._uses(step.writes[0])
                yield from ((op, at, DistAttr(x.mesh, x.dims[::-1], x.partial)) for op, at, x in uses)
            elif len(set(step.reads)) > 1:
                yield step, read, layout

    def _transposes(self, step: Compute) -> bool:
        operand = self.program.slots[step.reads[0]]
        if not step.op.view or len(operand.layout.dims) != 2:
            return False
        signature = step.op.signatures((TensorType(operand.layout.shape, operand.dtype),), step.attrs)[0]
        return signature.outputs == (signature.inputs[0][::-1],)

    def _result(self, step: Compute, bias: int | None) -> Point | None:
        """As the first op after the module reads it."""
        adders = [] if bias is None else [op for op, _ in self._reads(bias)]
        reads = sorted(self._reads((adders or [step])[0].writes[0]), key=lambda read: read[0].writes)
        return Point(self.program.slots[reads[0][1]].layout) if reads else None
