"""Matches the user's `layouts`, `out_layouts` and `donate` to a graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from spmd.errors import Error, suggest
from spmd.graph.ir import OUTSIDE, RESULT, WRITTEN, Graph, mark_of
from spmd.graph.tree import matching
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.notation import LayoutSpec, parse_layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.problem import Given, Problem


def flattened(layouts: Any, path: str = "") -> dict[str, LayoutSpec]:
    """Layouts nested like the arrays that they are for, as patterns. None leaves a layout open."""
    is_mapping_list = isinstance(layouts, list | tuple) and all(isinstance(x, int | list | tuple) for x in layouts)
    if isinstance(layouts, Mapping):
        items: Iterable[tuple[Any, Any]] = layouts.items()
    elif isinstance(layouts, list | tuple) and not (
        is_mapping_list and _depth(layouts) < 2 + isinstance(layouts, list)
    ):
        items = enumerate(layouts)
    else:
        return {} if layouts is None else {path: layouts}
    return {k: v for key, x in items for k, v in flattened(x, f"{path}.{key}" if path else str(key)).items()}


def _depth(entries: Any) -> int:
    return 1 + max(map(_depth, entries), default=0) if isinstance(entries, list | tuple) else 0


def matched(patterns: Mapping[str, Any], names: Collection[str], what: str) -> dict[str, Any]:
    """The value for each name that a pattern covers. An exact name beats a glob, and a later glob an earlier."""
    found: dict[str, Any] = {}
    for pattern, value in patterns.items():
        if pattern in names:
            continue
        if not (paths := matching(pattern, names)):
            raise Error(f"{what} names {pattern!r}, which matches no array. {suggest(pattern, names)}")
        found |= dict.fromkeys(paths, value)
    return found | {name: value for name, value in patterns.items() if name in names}


def pose(
    graph: Graph,
    mesh: ProcessMesh,
    layouts: Any = None,
    out_layouts: Any = None,
    donated: Collection[str] = (),
    held: Mapping[str, DistAttr] | None = None,
    tied: Mapping[str, str] | None = None,
) -> Problem:
    """`held` are the layouts that arguments already have; `layouts` overrides them. `tied` are `Given.ties`."""
    if not isinstance(layouts, Mapping | None):
        raise Error("layouts must be a dict from argument names to layouts, as in {'x': 'dp,_'}.")
    arguments = (name for name in graph.inputs if not name.startswith(OUTSIDE))
    unmarked = {var for node in graph.nodes if not mark_of(node) for var in node.outputs}
    named = (label for var, label in graph.labels.items() if var not in unmarked)
    specs = matched(flattened(layouts), {*arguments, *named}, "layouts")
    is_model = any(mark.weight for mark in map(mark_of, graph.nodes) if mark)
    graph = graph.without(lambda node: bool((mark := mark_of(node)) and mark.name and mark.name not in specs))

    def parsed(spec: LayoutSpec, var: int, name: str, on: ProcessMesh = mesh) -> DistAttr:
        layout = parse_layout(spec, on, graph.types[var].shape, name)
        if layout.has_halo:
            raise Error(f"The layout {layout} of {name} has ranges, which only a plan may use. Split it plainly.")
        if layout.mesh != mesh and not {*layout.mesh.ranks} <= {*mesh.ranks}:
            raise Error(f"{name} is on {layout.mesh!r}, which has ranks outside {mesh!r}. Use only its ranks.")
        return layout

    inputs = {
        name: parsed(spec, graph.inputs[name], name)
        for name, spec in {**(held or {}), **specs}.items()
        if name in graph.inputs
    }
    results = {name for name in graph.outputs if not name.startswith(WRITTEN)}
    wanted = matched(
        {_result_pattern(k, results): x for k, x in flattened(out_layouts).items()}, results, "out_layouts"
    )
    outputs = {name: parsed(spec, graph.outputs[name], name) for name, spec in wanted.items()}
    marks = {}
    for node in graph.nodes:
        if mark := mark_of(node):
            try:
                spec, var = specs[mark.name] if mark.name else mark.layout, node.outputs[0]
                marks[var] = parsed(spec, var, mark.name or "the constrained value", mark.mesh or mesh)
            except Error as error:
                raise Error(error.message, node.source) from None
    ties = {name: name.removeprefix(WRITTEN) for name in graph.outputs if name not in results} | {**(tied or {})}
    free = results - outputs.keys() - ties.keys()
    ties |= _successors(
        graph, [name for name in graph.outputs if name in free], {*donated} - {*(tied or {}).values(), *(tied or ())}
    )
    return Problem(graph, mesh, Given(inputs, outputs, marks, ties, frozenset(donated), is_model))


def _result_pattern(pattern: str, results: Collection[str]) -> str:
    """Results are named `out`, `out.0`, `out.loss`; the prefix may be left off."""
    if pattern.startswith(RESULT) and matching(pattern, results):
        return pattern
    return f"{RESULT}.{pattern}" if pattern else RESULT


def _successors(graph: Graph, results: list[str], donated: Collection[str]) -> dict[str, str]:
    """Pairs each donated argument with the result of its type that has the most similar path."""

    def endings(name: str, var: int) -> list[tuple[Any, ...]]:
        parts = name.split(".")
        return [(graph.types[var], *parts[start:]) for start in range(len(parts) + 1)]

    # The earliest result is last in each list, where it is cheap to take off.
    by_ending: dict[tuple[Any, ...], list[str]] = {}
    for name in reversed(results):
        for ending in endings(name, graph.outputs[name]):
            by_ending.setdefault(ending, []).append(name)
    ties: dict[str, str] = {}
    for argument, var in graph.inputs.items():
        for ending in endings(argument, var) if argument in donated else ():
            options = by_ending.get(ending, [])
            while options and options[-1] in ties:
                options.pop()
            if options:
                ties[options.pop()] = argument
                break
    return ties
