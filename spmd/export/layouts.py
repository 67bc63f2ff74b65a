"""A plan's layouts in the words of another framework, as JSON and as text."""

from __future__ import annotations

from typing import Any

from spmd.errors import Error
from spmd.export.points import PARAMETERS, Point, Sections, points_of
from spmd.export.reading import FORMAT, SECTIONS, VERSION
from spmd.mesh.dialects import DIALECTS, dialect_named
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import axes_of
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.program import Compute, Program, walk
from spmd.report.names import folded, under_layers
from spmd.report.text import Alarm, Aside, Heading, counted, table


def exported(program: Program, name: str, framework: str) -> dict[str, Any]:
    """`program` is as it was lowered. It is refused unless the framework can express every layout as it is."""
    whole = program.staging.whole if program.staging else program
    sections, mesh = points_of(whole), whole.mesh
    striped = _take_striped(sections)
    objections = [
        f"{tensor} is laid out as [{point.layout}], and {objection}"
        for section in sections.values()
        for tensor, point in section.items()
        if (objection := _objection(point.layout, mesh, framework))
    ]
    if objections:
        others = f" Nor can it take {len(objections) - 1} more." * (len(objections) > 1)
        remedy = f"Search within what it can express: give --for {framework}, and no layout or strategy that it cannot."
        raise Error(f"{objections[0]}.{others} {remedy}")
    return {
        "format": FORMAT,
        "version": VERSION,
        "framework": framework,
        "name": name,
        "mesh": {"names": list(mesh.names), "shape": list(mesh.shape), "ranks": list(mesh.ranks)},
        **_pipeline(program),
        **({"striped": striped} if striped else {}),
        "recomputed_ops": _recomputed(whole),
    } | {title: {n: _entry(point, framework) for n, point in section.items()} for title, section in sections.items()}


def _take_striped(sections: Sections) -> dict[str, str]:
    """Takes out a model's tensors whose sequence is dealt out in stripes, and returns their layouts.

    The frameworks' context parallelism reorders the tokens itself, so it takes no layout for them.
    """
    taken = {}
    for points in (sections[title] for title in ("inputs", "activations") if "parameters" in sections):
        for name, point in list(points.items()):
            if not name.endswith(":weight") and len(point.layout.dims[1]) > 1:
                taken[name] = str(points.pop(name).layout)
    return taken


def _objection(layout: DistAttr, mesh: ProcessMesh, framework: str) -> str:
    dialect = dialect_named(framework)
    if layout.mesh != mesh:
        return f"{dialect.title} is given one mesh, while this is on {layout.mesh!r}"
    objection = "cannot be asked for a partial" if layout.partial else dialect.objection(layout)
    return objection and f"{dialect.title} {objection}"


def _pipeline(program: Program) -> dict[str, Any]:
    if not (program.pipeline and (schedule := program.pipeline.schedule)):
        return {}
    names = [name for name in program.inputs if name.startswith(PARAMETERS)] or program.inputs
    meshes = {name.removeprefix(PARAMETERS): program.slots[program.inputs[name]].layout.mesh for name in names}
    facts = {
        "micro_batches": program.pipeline.rounds,
        "ranks": [list(mesh.ranks) for mesh in schedule.meshes],
        "stages": {n: schedule.meshes.index(x) for n, x in meshes.items() if x in schedule.meshes},
    }
    return {"pipeline": facts}


def _recomputed(program: Program) -> int:
    """How many ops of the forward pass the backward pass runs again."""
    ops = [step for step, _ in walk(program.steps) if isinstance(step, Compute) and not step.is_view]
    first, again = (
        {(x.op, program.slots[x.writes[0]].name) for x in ops if x.backward == side} for side in (False, True)
    )
    return len(first & again)


def _entry(point: Point, framework: str) -> dict[str, Any]:
    layout = point.layout
    entry = {"shape": list(layout.shape), "layout": str(layout)} | ({"again": True} if point.again else {})
    splits = [axes_of(dim) for dim in layout.dims]
    if framework == "jax":
        return entry | {"spec": [list(axes) if len(axes) > 1 else axes[0] if axes else None for axes in splits]}
    placements = dict.fromkeys(layout.mesh.names, "Replicate()")
    for dim, axes in enumerate(splits):
        is_plain = axes == layout.mesh.ordered(axes)
        for order, axis in enumerate(axes):
            placements[axis] = f"Shard({dim})" if is_plain else f"Shard({dim}, shard_order={order})"
    return entry | {"placements": list(placements.values())}


def listing(content: dict[str, Any]) -> list[str]:
    mesh = ", ".join(f"{name}={size}" for name, size in zip(content["mesh"]["names"], content["mesh"]["shape"]))
    lines: list[str] = [Heading(f"{content['name']} for {DIALECTS[content['framework']].title}, on the mesh {mesh}")]
    parameters, stages = content.get("parameters", {}), content.get("pipeline", {}).get("stages", {})
    for title in SECTIONS:
        entries = content.get(title, {})
        if title == "optimizer":
            entries = _differing(entries, parameters)
            title = "optimizer's state, where it differs from the parameters"
        facts = {n: (_spelled(x), f"stage {stages[n]}" if n in stages else "") for n, x in entries.items()}
        lines += ["", Heading(title.capitalize()), *table(under_layers(folded(facts).values()))] if facts else []
    if striped := content.get("striped"):
        name, layout = next(iter(striped.items()))
        note = "No layout there deals a sequence out in stripes: use the framework's own context parallelism."
        lines += ["", Alarm(f"Left out: {counted(len(striped), 'tensor')}, such as {name} [{layout}]. {note}")]
    if count := content["recomputed_ops"]:
        note = "To save that memory, turn on the framework's own checkpointing."
        lines += ["", Aside(f"The plan also runs {counted(count, 'op')} again in the backward pass. {note}")]
    return lines


def _differing(state: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Where all of a parameter's state is laid out alike, it goes by the parameter's name."""
    found, kinds = dict[str, Any](), dict.fromkeys(name.partition(".")[0] for name in state)
    for name, parameter in parameters.items():
        own = {path: state[path] for kind in kinds if (path := f"{kind}.{name}") in state}
        is_alike = len({entry["layout"] for entry in own.values()}) == 1
        found |= {name if is_alike else path: entry for path, entry in own.items() if entry != parameter}
    return found


def _spelled(entry: dict[str, Any]) -> str:
    if "spec" in entry:
        return f"P({', '.join(repr(tuple(x) if isinstance(x, list) else x) for x in entry['spec'])})"
    return ", ".join(entry["placements"])
