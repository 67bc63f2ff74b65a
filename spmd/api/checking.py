"""Compares a sharded run with one process, and on a difference finds the first tensor that has it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from spmd.api.lazy.array import ShardedArray
from spmd.api.rounding import distance, rounding_bounds
from spmd.errors import CheckError
from spmd.graph.ir import Graph, Var, evaluate
from spmd.graph.tree import leaves, map_leaves
from spmd.launch.environment import ranks_text
from spmd.mesh.block import Array
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import DType, accumulator, is_float
from spmd.planner.program import Compute, Move, Repeat
from spmd.runtime.arrays import gathered_on, scattered_from
from spmd.runtime.collectives import Blocks
from spmd.runtime.executor import Executor
from spmd.sim.compare import mismatch, relative_error, tolerance

# In the search for the first difference, the rounding of this many values is held at once.
MEASURED_TOGETHER = 32
UNTRACEABLE = (
    "Every op agrees with its plain kernel, so look for what tracing cannot see: random numbers, "
    "state outside the arguments, or arguments that differ between ranks."
)


class Referee:
    """The mesh's first rank gathers, computes the expected values and judges. All ranks make each call."""

    def __init__(self, graph: Graph, executor: Executor) -> None:
        self.graph, self.executor = graph, executor
        self.plan, self.communicator = executor.program, executor.communicator
        self.rank = self.plan.mesh.ranks[0]
        self.is_here = self.rank in self.communicator.ranks
        self._worst, self._fault = 0.0, ""

    @cached_property
    def _precisions(self) -> dict[Var, DType]:
        """The coarsest float that each value was computed through: widening it later restores no digits."""
        found: dict[Var, DType] = {}
        for node in self.graph.nodes:
            rounded = [self.graph.types[var].dtype for var in node.outputs if node.inputs and not node.op.view]
            if dtypes := [*filter(is_float, rounded), *(found[var] for var in node.inputs if var in found)]:
                found |= dict.fromkeys(node.outputs, max(dtypes, key=tolerance))
        return found

    def gather(self, tree: Any) -> Any:
        def whole(_: str, x: Any) -> Any:
            if isinstance(x, ShardedArray):
                return gathered_on(self.rank, x)
            return x.copy("K") if isinstance(x, np.ndarray) and self.is_here else x

        return map_leaves(whole, tree)

    def alone(self, work: Callable[[], Any]) -> Any:
        """`work()` on the judging rank, while the others sleep."""
        result = work() if self.is_here else None
        self.communicator.announce(self.rank, "")
        return result

    def compare(
        self,
        name: str,
        actual: ShardedArray,
        expected: Array | None,
        floor: float = 0.0,
        precision: DType | None = None,
        exact: Callable[[], Any] = lambda: None,
        rounding: Callable[[], Any] = lambda: None,
    ) -> None:
        """An element that misses `expected` may match the `exact` one instead, or be within `rounding` of either."""
        # Replicas that have drifted apart must not hide behind the copy that the first rank happens to hold.
        for whole in _every_replica(self.rank, actual):
            if whole is not None:
                wanted = np.asarray(expected)
                error, allowed = relative_error(whole, wanted, floor), tolerance(wanted.dtype, precision)
                for excuse, facts in ((_nearer, exact), (_within, rounding)):
                    is_alike = (whole.shape, whole.dtype) == (wanted.shape, wanted.dtype)
                    if error > allowed and is_alike and (known := facts()) is not None:
                        wanted = excuse(whole, wanted, known)
                        error = relative_error(whole, wanted, floor)
                self._worst = max(self._worst, error)
                if error > allowed and not self._fault:
                    self._fault = mismatch(name, whole, wanted, floor, precision)

    def conclude(self, inputs: Mapping[str, Any]) -> float:
        """Returns the largest relative difference, or raises. `inputs` are whole, on the judging rank."""
        worst, fault = self._verdict()
        if not fault:
            return worst
        first = self._first_difference(inputs)
        cause = f"The first tensor that differs: {first}." if first else UNTRACEABLE
        raise CheckError(f"The sharded run differs: {fault}. {cause}")

    def _verdict(self) -> tuple[float, str]:
        """The largest relative difference and the first mismatch since the last verdict."""
        worst, fault = json.loads(self.communicator.announce(self.rank, json.dumps([self._worst, self._fault])))
        self._worst, self._fault = 0.0, ""
        return worst, fault

    def _arrays(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        slots = self.plan.inputs if self.is_here else {}
        return {name: np.asarray(inputs[name], self.plan.slots[slot].dtype) for name, slot in slots.items()}

    def _rounding(self, inputs: Mapping[str, Any], values: Sequence[Var], count: int) -> Callable[[Var], Array | None]:
        """It takes several runs, so it is measured only for a value that has missed, and the `count` from there on."""
        bounds: dict[Var, Array] = {}

        def bound(var: Var) -> Array | None:
            if var not in bounds and not self._fault:
                bounds.clear()
                bounds.update(rounding_bounds(self.graph, self._arrays(inputs), values[values.index(var) :][:count]))
            return bounds.get(var)

        return bound

    def _first_difference(self, inputs: Mapping[str, Any]) -> str:
        """Runs both sides again, and compares every value as the plan makes it."""
        slots = {name: self.plan.slots[index] for name, index in self.plan.inputs.items()}
        made = [*self.graph.inputs.values(), *(var for node in self.graph.nodes for var in node.outputs)]
        wholes, rounding = self._arrays(inputs), self._rounding(inputs, made, MEASURED_TOGETHER)
        values = self.alone(lambda: evaluate(self.graph, wholes, keep=True)) or {}
        outside_loops = {slot for step in self.plan.steps if not isinstance(step, Repeat) for slot in step.writes}
        # A loop leaves its last values where its first ones were.
        outside_loops -= {start for step in self.plan.steps if isinstance(step, Repeat) for start, _ in step.carried}

        def watch(step: Compute | Move, index: int, blocks: Blocks) -> None:
            slot = self.plan.slots[index]
            if slot.var is not None and not slot.layout.has_halo and index in outside_loops:
                maker = step.op if isinstance(step, Compute) else step.hop.kind
                name = f"{slot.name} (from {maker}{f' at {step.source}' if step.source else ''})"
                actual = ShardedArray(slot.layout, slot.dtype, blocks, self.communicator, self.plan.mesh)
                precision, bound = self._precisions.get(slot.var), partial(rounding, slot.var)
                self.compare(name, actual, values.get(slot.var), precision=precision, rounding=bound)

        blocks = {
            n: scattered_from(self.rank, wholes.get(n), x.layout, x.dtype, self.communicator) for n, x in slots.items()
        }
        self.executor.run(blocks, watch)
        return self._verdict()[1]

    def check_call(
        self, function: Callable[..., Any], arguments: dict[str, Any], results: Mapping[str, ShardedArray]
    ) -> float:
        """`results` are what the plan gave for these arguments. `function` takes them by name and names its own."""
        wholes = self.gather(arguments)

        def reference(given: dict[str, Any]) -> dict[str, Any]:
            return function(self.gather(given))

        @cache
        def in_float64() -> dict[str, Any]:
            """NumPy's own long sums in float32 or half precision can be off by more than the bound, or overflow."""
            dtypes = {name: x.dtype for name, x in leaves(wholes).items() if isinstance(x, np.ndarray | np.generic)}
            single = {name for name, dtype in dtypes.items() if accumulator(dtype) == np.float32}
            wide = map_leaves(lambda name, x: x.astype(np.float64) if name in single else x, wholes)
            with contextlib.suppress(Exception):
                return reference(wide) if single else {}
            return {}

        expected = self.alone(lambda: reference(wholes)) or {}
        rounding = self._rounding(leaves(wholes), [self.graph.outputs[name] for name in results], len(results))
        for name, actual in results.items():
            var, exact = self.graph.outputs[name], partial(lambda x: in_float64().get(x), name)
            self.compare(
                name, actual, expected.get(name), 0.0, self._precisions.get(var), exact, partial(rounding, var)
            )
        return self.conclude(leaves(wholes))


@np.errstate(all="ignore")
def _nearer(actual: Array, expected: Array, exact: Any) -> Array:
    """Of each element's two expected values, the one that is nearer to the actual one."""
    exact = np.asarray(exact).astype(expected.dtype)
    return np.where(distance(actual, exact) < distance(actual, expected), exact, expected)


def _within(actual: Array, expected: Array, bound: Array) -> Array:
    """The actual value in place of each expected one that rounding could have turned into it."""
    return np.where(distance(actual, expected) <= bound, actual, expected)


def _every_replica(root: int, x: ShardedArray) -> Iterator[Array | None]:
    """The whole array, gathered on `root` from each set of ranks that holds a copy of it."""
    layout, mesh = x.layout, x.layout.mesh
    used = mesh.ordered(layout.split_axes + layout.partial)
    for first in mesh.group(mesh.ranks[0], tuple(axis for axis in mesh.names if axis not in used)):
        ranks = mesh.group(first, used)
        part = ProcessMesh(ranks, **{axis: mesh[axis] if axis in used else 1 for axis in mesh.names})
        own = DistAttr(part, layout.dims, layout.partial, layout.reduction)
        blocks = {rank: block for rank, block in x.blocks.items() if rank in ranks}
        yield gathered_on(root, ShardedArray(own, x.dtype, blocks, x._communicator, mesh))


def passed(say: Callable[[str], None], error: float, ranks: int, what: str = "the results") -> dict[str, Any]:
    say(f"Check passed: on {ranks_text(ranks)}, {what} match one process")
    say(f"(largest relative difference {error:.1e}).")
    return {"ok": True, "max_error": error}


def failed(say: Callable[[str], None], error: CheckError) -> dict[str, Any]:
    say(f"Check failed. {error.message}")
    return {"ok": False, "message": error.message}
