"""A lowered plan as the text of a file, with one step on each line."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from spmd.errors import Error, Source
from spmd.frontend.numpy.fallback import GatheredOp
from spmd.frontend.numpy.function import TracedFunction
from spmd.mesh.presets import PRESETS
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.profiles import as_profile
from spmd.planner.program import Compute, Fusion, Move, Program, Repeat, Step
from spmd.planner.saved.schema import FORMAT, MAX_BYTES, VERSION, Json, check_depth, digest_of
from spmd.planner.saved.values import dtype_name, encode, is_callable
from spmd.rules.op import OPS, Op


class Saved(NamedTuple):
    """What a file holds. `lowered` is the plan before local fusion, and `fuse` says whether that follows."""

    name: str
    arguments: list[str]
    traced: TracedFunction
    lowered: Program
    fuse: bool
    rewrites: tuple[Fusion, ...]


def as_text(saved: Saved) -> str:
    program = saved.lowered.staging.whole if saved.lowered.staging else saved.lowered
    writer, cluster = _Writer(program), program.cluster
    inputs = [writer.value(slot) | {"name": name} for name, slot in program.inputs.items()]
    steps = writer.steps(program.steps)
    content = {
        "format": FORMAT,
        "version": VERSION,
        "name": saved.name,
        "digest": "",
        "meshes": [_mesh(mesh) for mesh in writer.meshes],
        **_pipeline(saved.lowered),
        "cluster": {"name": cluster.name}
        | _unless_empty(profile=cluster not in PRESETS.values() and as_profile(cluster)),
        "fuse": saved.fuse,
        "rewrites": [{"pattern": pattern} | _at(source) for pattern, source in saved.rewrites],
        "arguments": saved.arguments,
        "fixed": {name: _fixed(name, value) for name, value in saved.traced.fixed.items()},
        "donated": sorted(program.donated),
        "inputs": inputs,
        "steps": steps,
        "outputs": [[name, slot] for name, slot in program.outputs.items()],
        "results": encode(saved.traced.results),
    }
    check_depth(content)
    content["digest"] = digest_of(content)
    text = "{\n" + ",\n".join(f'"{key}": {_lines(value)}' for key, value in content.items()) + "\n}\n"
    if len(text) > MAX_BYTES:
        raise Error(
            f"The plan would take {len(text) >> 20} MiB, past the limit of {MAX_BYTES >> 20} MiB. "
            "Pass large arrays as arguments, since those that the function takes from outside are saved with it."
        )
    return text


def _lines(thing: Any) -> str:
    if isinstance(thing, list) and thing and all(isinstance(item, dict) for item in thing):
        return "[\n" + ",\n".join(f"  {_lines(item)}" for item in thing) + "\n]"
    if isinstance(thing, dict) and isinstance(thing.get("steps"), list) and "carries" in thing:
        return json.dumps(thing | {"steps": 0}).removesuffix("0}") + _lines(thing["steps"]) + "}"
    return json.dumps(thing)


def _unless_empty(**entries: Any) -> Json:
    return {key: value for key, value in entries.items() if value}


def _mesh(mesh: ProcessMesh) -> Json:
    return {"axes": str(mesh)} | ({} if isinstance(mesh.ranks, range) else {"ranks": list(mesh.ranks)})


def _pipeline(program: Program) -> Json:
    if not (staging := program.staging):
        return {}
    cuts, ties = [*map(int, staging.cuts)], [*map(list, staging.ties.items())]
    return {"pipeline": {"mesh": _mesh(program.mesh), "axis": staging.axis, "cuts": cuts, "ties": ties}}


def _at(source: Source | None) -> Json:
    return {"at": [os.path.basename(source.file), source.line]} if source else {}


def _fixed(name: str, value: Any) -> Any:
    try:
        return encode(value)
    except Error as error:
        raise Error(f"The argument {name} is part of the plan. {error.message} Bind it with a lambda.") from None


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program, self.meshes = program, {program.mesh: 0}
        self.declared: dict[str, Op] = {}

    def place(self, slot: int) -> Json:
        layout = self.program.slots[slot].layout
        mesh = self.meshes.setdefault(layout.mesh, len(self.meshes))
        return {"id": slot, "layout": str(layout)} | _unless_empty(mesh=mesh)

    def value(self, slot: int) -> Json:
        name, dtype, layout = (getattr(self.program.slots[slot], key) for key in ("name", "dtype", "layout"))
        return {"id": slot, "name": name, "dtype": dtype_name(dtype), "shape": [*map(int, layout.shape)]} | self.place(
            slot
        )

    def steps(self, steps: Sequence[Step]) -> list[Json]:
        return [self._repeat(step) if isinstance(step, Repeat) else self._step(step) for step in steps]

    def _repeat(self, step: Repeat) -> Json:
        return {"repeat": int(step.rounds), "carries": [*map(list, step.carried)], "steps": self.steps(step.steps)}

    def _step(self, step: Compute | Move) -> Json:
        origin = _at(step.source) | _unless_empty(backward=step.backward)
        if isinstance(step, Move):
            return {"reshard": step.reads[0], "makes": self.place(step.writes[0]), "why": step.why} | origin
        try:
            op = self._op(step.op) | _unless_empty(attrs={name: encode(value) for name, value in step.attrs})
            return (
                op
                | {"reads": list(step.reads), "makes": [self.value(slot) for slot in step.writes]}
                | _unless_empty(place=step.place)
                | origin
            )
        except Error as error:
            raise Error(f"{step.op}: {error.message}", step.source) from None

    def _op(self, op: Op) -> Json:
        if isinstance(op, GatheredOp):
            if not is_callable(op.numpy_call.function):
                raise Error("A saved plan may call only NumPy's pure functions. Declare this one with spmd.op.")
            return {"op": op.name, "call": encode(op.numpy_call.arguments)}
        if OPS.get(op.name) is op:
            return {"op": op.name}
        if self.declared.setdefault(op.name, op) is not op:
            raise Error("Two declared ops have this name, and a saved plan knows them by name. Rename one.")
        return {"op": op.name, "declared": True}
