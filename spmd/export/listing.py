"""An export as text, with repeated layers folded."""

from __future__ import annotations

from typing import Any

from spmd.export.reading import SECTIONS
from spmd.mesh.dialects import DIALECTS
from spmd.report.names import folded, under_layers
from spmd.report.text import Alarm, Aside, Heading, counted, table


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
