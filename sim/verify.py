"""Proves an op's declaration by running it: every strategy against the kernel, the gradient against differences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from spmd.errors import CheckError, Error
from spmd.frontend.numpy.tracer import Tracer
from spmd.frontend.numpy.transforms import grad
from spmd.mesh.block import Array
from spmd.mesh.dist_attr import DistAttr, replicated
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import identity, is_float
from spmd.planner.lower import lower
from spmd.planner.problem import Assignment, Given, Problem, keeping
from spmd.planner.program import Program
from spmd.rules.draw import Draw, Example
from spmd.rules.op import Op, freeze
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule
from spmd.rules.strategies import Call, Strategy, legal_strategies
from spmd.rules.value import TensorType
from spmd.runtime.arrays import reshard_blocks
from spmd.runtime.communicator import Communicator
from spmd.runtime.cpu.backend import CPU
from spmd.runtime.executor import Executor
from spmd.sim.compare import mismatch, tolerance
from spmd.sim.virtual import VirtualCommunicator

MESHES = (ProcessMesh(x=3), ProcessMesh(x=2, y=2))
STEP = 1e-6
# Makes an executor.
Runner = Callable[[Program, Communicator], Any]


def on_cpu(program: Program, communicator: Communicator) -> Executor:
    return Executor(program, CPU, communicator)


def examples(op: Op, count: int, seed: int = 0) -> Iterator[Example]:
    for draw in map(Draw, range(seed, seed + count)):
        if op.example:
            yield op.example(draw)
        elif isinstance(op.rule, Rule):
            yield draw.fitting(op.rule)
        else:
            raise Error(f"{op} has no example to verify it with. Pass operands.")


def random_blocks(whole: Array, layout: DistAttr, rng: np.random.Generator) -> dict[int, Array]:
    """Each rank's block of `whole`. Where the layout is partial, the parts are random and unequal."""
    mesh, parts = layout.mesh, _random_parts(whole, layout.mesh.count(layout.partial), layout.reduction, rng)
    positions = {rank: mesh.position(mesh.coords(rank), layout.partial) for rank in mesh.ranks}
    return {rank: layout.block(rank).take(parts[position]).copy() for rank, position in positions.items()}


def _random_parts(whole: Array, count: int, reduction: str, rng: np.random.Generator) -> list[Array]:
    shape, dtype = (count, *whole.shape), whole.dtype
    if count == 1:
        return [whole]
    chosen = np.arange(count).reshape(-1, *[1] * whole.ndim) == rng.integers(count, size=whole.shape)
    others = np.full(shape, identity(reduction, dtype))
    if dtype.kind != "b" and reduction == "sum":
        others = np.where(chosen, 0, rng.uniform(0 if dtype.kind == "u" else -3, 3, shape)).astype(dtype)
        whole = whole - others.sum(0, dtype)
    elif is_float(dtype) and reduction == "prod":
        others = np.where(chosen, 1, rng.uniform(0.5, 2, shape)).astype(dtype)
        whole = whole / others.prod(0)
    elif is_float(dtype):
        others = (whole + rng.uniform(0, 3, shape) * (-1 if reduction == "max" else 1)).astype(dtype)
    return [np.asarray(part) for part in np.where(chosen, whole, others).astype(dtype)]


def run_strategy(
    node: Call, strategy: Strategy, operands: Sequence[Array], rng: np.random.Generator, runner: Runner = on_cpu
) -> list[list[Array]]:
    """For each result, the whole array as each virtual rank sees it after running the op in these layouts."""
    tracer, mesh = Tracer(), strategy.outputs[0].mesh
    with tracer.recording():
        inputs = [tracer.input(str(index), kind) for index, kind in enumerate(node.types)]
        outputs = {str(index): x.variable for index, x in enumerate(tracer.apply(node.op, inputs, dict(node.attrs)))}
    graph = tracer.whole_graph(outputs)
    strategies = [*map(keeping, strategy.inputs), strategy, *map(keeping, strategy.outputs)]
    program, communicator = (
        lower(Assignment(Problem(graph, mesh, Given()), strategies)),
        VirtualCommunicator(mesh.ranks),
    )
    blocks = {name: random_blocks(x, layout, rng) for name, x, layout in zip(graph.inputs, operands, strategy.inputs)}
    results = runner(program, communicator).run(blocks).values()
    return [
        list(reshard_blocks(result, layout, replicated(mesh, kind.shape), kind.dtype, communicator).values())
        for result, layout, kind in zip(results, strategy.outputs, node.results)
    ]


def call_of(op: Op, case: Example) -> Call:
    return Call(op, tuple(TensorType(x.shape, x.dtype) for x in case.operands), freeze(op.with_defaults(case.attrs)))


def verify_strategies(op: Op, case: Example, mesh: ProcessMesh, runner: Runner = on_cpu) -> int:
    """Returns how many strategies ran."""
    node, rng = call_of(op, case), np.random.default_rng(0)
    expected, strategies = op.evaluate(case.operands, node.attrs), legal_strategies(node, mesh)
    for strategy in strategies:
        try:
            results = run_strategy(node, strategy, case.operands, rng, runner)
            pairs = ((i, x) for i, copies in enumerate(results) for x in copies)
            faults = (mismatch(f"result {i}", x, expected[i], _floor(case, expected[i])) for i, x in pairs)
            fault = next(filter(None, faults), "")
        except (Error, ValueError, IndexError) as error:
            fault = f"it fails: {getattr(error, 'message', error)}"
        if fault:
            raise CheckError(
                f"The declaration of {op} ({node.signatures[0]}) allows {strategy} on {mesh!r}, but there {fault}. "
                f"Correct the factors' roles or the linearity. {_operands(case)}"
            )
    return len(strategies)


def _floor(case: Example, result: Array) -> float:
    """Parts are of the order of 1 and have the operands' precision, whatever their sum and its dtype."""
    coarsest = max(tolerance(x.dtype) for x in (*case.operands, result))
    return 0.1 * coarsest / (tolerance(result.dtype) or 1)


def verify_gradient(op: Op, case: Example) -> None:
    rng, attrs = np.random.default_rng(0), op.with_defaults(case.attrs)
    results = op.evaluate(case.operands, freeze(attrs))
    weights = [rng.normal(size=x.shape) for x in results[: len(results) - op.saved]]

    def loss(*operands: Array) -> Tensor:
        outputs = op(*operands, **attrs)
        pairs = zip(outputs if isinstance(outputs, tuple) else [outputs], weights)
        return sum((np.sum(x * weight) for x, weight in pairs if is_float(x.dtype)), np.float64(0))

    for index, x in enumerate(case.operands):
        if x.dtype != np.float64 or any(is_float(y.dtype) and y.dtype != np.float64 for y in results):
            continue
        direction = rng.normal(size=x.shape)
        moved = [(*case.operands[:index], x + h * direction, *case.operands[index + 1 :]) for h in (STEP, -STEP)]
        measured = (loss(*moved[0]) - loss(*moved[1])) / (2 * STEP)
        declared = np.sum(grad(loss, index)(*case.operands) * direction)
        if not abs(declared - measured) <= 1e-5 * max(1.0, float(abs(measured))):
            raise CheckError(
                f"The gradient of {op} for operand {index} gives a slope of {declared:.6g} where finite "
                f"differences give {measured:.6g}. {_operands(case)}"
            )


def _operands(case: Example) -> str:
    shown = (f"\n{np.array2string(x, precision=3, threshold=64)}" for x in case.operands)
    attrs = f" with {case.attrs}" if case.attrs else ""
    return f"The operands have shapes {[x.shape for x in case.operands]}{attrs}:{''.join(shown)}"


def verify(op: Op, cases: Sequence[Example], meshes: Sequence[ProcessMesh] = MESHES) -> int:
    count = sum(verify_strategies(op, case, mesh) for case in cases for mesh in meshes)
    for case in cases if op.backward else ():
        verify_gradient(op, case)
    return count
