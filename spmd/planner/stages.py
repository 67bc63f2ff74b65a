"""An op's decomposition as a small problem of its own, whose ends are fixed by the op's strategy."""

from __future__ import annotations

from spmd.frontend.numpy.tracer import Tracer
from spmd.mesh.reductions import accumulator
from spmd.planner.problem import Given, Problem
from spmd.rules.op import call
from spmd.rules.ops.elementwise import cast
from spmd.rules.strategies import Call, Strategy


def decomposed(node: Call, strategy: Strategy) -> Problem:
    tracer = Tracer(strict=True)
    with tracer.recording():
        operands = [tracer.input(str(index), kind) for index, kind in enumerate(node.types)]
        if node.op.precise:
            operands = [cast(x, accumulator(x.dtype)) for x in operands]
        results = call(node.op.stages or node.op.kernel, operands, {"layouts": strategy.inputs, **dict(node.attrs)})
        results = results if isinstance(results, tuple) else (results,)
        graph = tracer.graph({str(i): cast(x, kind.dtype) for i, (x, kind) in enumerate(zip(results, node.results))})
    given = Given(dict(zip(graph.inputs, strategy.inputs)), dict(zip(graph.outputs, strategy.outputs)))
    return Problem(graph, strategy.inputs[0].mesh, given)
