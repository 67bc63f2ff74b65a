"""What the planner infers for one op or one small function: the question that `spmd rule` asks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from spmd.frontend.numpy.function import ArraySpec, trace
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.notation import LayoutSpec, parse_layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.lower import lower
from spmd.planner.problem import Given, Problem
from spmd.planner.program import Program
from spmd.planner.propagate import propagate


class Answer(NamedTuple):
    """The layouts in which the operands are first read (None if never) and the results are made."""

    inputs: list[DistAttr | None]
    outputs: list[DistAttr]
    program: Program


def infer(
    function: Callable[..., Any],
    specs: Sequence[ArraySpec],
    mesh: ProcessMesh,
    inputs: Sequence[LayoutSpec | None] = (),
    outputs: Sequence[LayoutSpec | None] = (),
) -> Answer:
    """Forward inference from the `inputs` given, reverse from the `outputs`. Results may stay partial."""
    graph = trace(function, {f"x{index}": spec for index, spec in enumerate(specs)}, strict=True).graph
    known = [
        {
            name: parse_layout(x, mesh, graph.types[var].shape, name)
            for (name, var), x in zip(ends.items(), xs)
            if x is not None
        }
        for ends, xs in ((graph.inputs, inputs), (graph.outputs, outputs))
    ]
    problem = Problem(graph, mesh, Given(known[0], known[1], allow_partial_results=True))
    assignment = propagate(problem)
    read = [
        next((assignment.strategies[index].inputs[operand] for index, operand in problem.readers[var]), None)
        for var in graph.inputs.values()
    ]
    program, made = lower(assignment), []
    for name, var in graph.outputs.items():
        index, result = problem.makers[var]
        # An argument that is returned as it is has no op to make it.
        is_computed = problem.choices[index].node is not None
        made.append(
            assignment.strategies[index].outputs[result] if is_computed else program.slots[program.outputs[name]].layout
        )
    return Answer(read, made, program)
