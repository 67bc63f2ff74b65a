"""Replays a corpus of PaddlePaddle's SPMD-rule answers through spmd's planner.

    python benchmarks/paddle_rules.py CORPUS.jsonl [--show worse|better|unsound]

same     the same layouts, and no more bytes than Paddle's answer needs
better   another sound answer that reshards no more bytes and splits the work no less, or any sound answer
         where Paddle's is unsound
unsound  our plan, run on virtual ranks with random unequal parts, differs from NumPy

Paddle's bytes are those of spmd's own reshards between the given layouts and its answer. Ours are all that
the plan moves, inside the op too. The work is split over the ranks that hold different blocks of an op's
operands or results; where we compose several ops, the heaviest counts.

The cases in which our answer is worse, by their number and kind:

- 9: Reverse inference from results that disagree (split, layer norm, cross-entropy, attention). We compute with fewer
  splits and cut each result locally, moving nothing; Paddle splits further and must move a result.
- 5: Nothing moves on either side, and we split less: a replicated `q` beside a split `k` in rotary embedding stays
  replicated, a dim of size 1 is not split, and a broadcast follows only one of its model's axes.
- 1: A split value is added to a partial one. We make it partial too and move nothing yet; Paddle reduces first.
- 4: We move more, to split the work further or to leave no partial result, whose later reduction is not counted for
  Paddle (top-k, soft labels, a GEMM epilogue), or to keep a concatenation's split.
- 1: A tiled result is gathered after the tiling and not before: propagation is local.
"""

import argparse
import json
import math
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from paddle_ops import FUNCTIONS, operand

import spmd
from spmd.mesh.dist_attr import replicated
from spmd.mesh.notation import parse_layout
from spmd.mesh.reshard import most_received, plan_reshard
from spmd.planner.answers import infer
from spmd.planner.program import Compute, walk
from spmd.runtime.arrays import reshard_blocks
from spmd.runtime.cpu.backend import CPU
from spmd.runtime.executor import Executor
from spmd.sim.compare import mismatch
from spmd.sim.verify import random_blocks
from spmd.sim.virtual import VirtualCommunicator

# An average is kept as a sum of scaled parts, and all and any as the min and max of booleans.
PARTIAL_TYPES = {"avg": "sum", "all": "min", "any": "max"}


def layout_of(entry, mesh, shape):
    mapping = entry["dims_mapping"]
    if not mapping and shape == (1,):
        mapping = [-1]
    kind = entry.get("partial_type", "sum")
    partial = [mesh.names[dim] for dim in entry.get("partial", ())]
    return parse_layout(mapping, mesh, shape).with_partial(partial, PARTIAL_TYPES.get(kind, kind))


class Replay:
    def __init__(self, case):
        self.case, self.rng = case, np.random.default_rng(0)
        self.mesh = spmd.ProcessMesh(**{f"m{dim}": size for dim, size in enumerate(case["mesh"])})
        self.present = [position for position, entry in enumerate(case["inputs"]) if entry]
        self.arrays = [operand(case, position, self.rng) for position in self.present]
        results = self.function(*self.arrays)
        self.made = [position for position, result in enumerate(results) if result is not None]
        self.expected = [np.asarray(results[position]) for position in self.made]
        self.given_inputs = self.layouts(case["inputs"], self.present, self.arrays)
        self.given_outputs = self.layouts(case["outputs"], self.made, self.expected) if "outputs" in case else []
        specs = [spmd.ArraySpec(x.shape, x.dtype) for x in self.arrays]
        self.answer = infer(self.function, specs, self.mesh, self.given_inputs, self.given_outputs)

    def function(self, *arrays):
        tensors = dict(zip(self.present, arrays))
        results = FUNCTIONS[self.case["op"]](*map(tensors.get, range(len(self.case["inputs"]))), **self.case["attrs"])
        return list(results) if isinstance(results, list | tuple) else [results]

    def layouts(self, entries, positions, arrays):
        return [layout_of(entries[position], self.mesh, x.shape) for position, x in zip(positions, arrays)]

    def fault(self):
        plan, communicator = self.answer.program, VirtualCommunicator(self.mesh.ranks)
        blocks = [random_blocks(x, layout, self.rng) for x, layout in zip(self.arrays, self.given_inputs)]
        results = Executor(plan, CPU, communicator).run(dict(zip(plan.inputs, blocks)))
        # Float32 parts carry their rounding into a wider result.
        floor = 1e4 if any(x.dtype == np.float32 for x in self.arrays) else 1e-2
        for (name, slot), expected in zip(plan.outputs.items(), self.expected):
            source, whole = plan.slots[slot].layout, replicated(self.mesh, expected.shape)
            for actual in reshard_blocks(results[name], source, whole, expected.dtype, communicator).values():
                if fault := mismatch(name, actual, expected, floor if expected.dtype == np.float64 else 1e-2):
                    return fault
        return ""

    def our_split(self):
        plan = self.answer.program
        steps = [step for step, _ in walk(plan.steps) if isinstance(step, Compute)]
        layouts = [[plan.slots[slot].layout for slot in step.reads + step.writes] for step in steps]
        weights = [
            (not s.is_view, s.op.flops != 0, sum(math.prod(x.shape) for x in xs)) for s, xs in zip(steps, layouts)
        ]
        return ranks_at_work(layouts[weights.index(max(weights))] if steps else self.answer.outputs, self.mesh)

    def verdict(self):
        """The verdict, and the figures behind it."""
        if fault := self.fault():
            return "unsound", fault
        if "unsound" in self.case:
            return "better", "Paddle's answer is unsound"
        inputs = self.layouts(self.case["expect"]["inputs"], self.present, self.arrays)
        outputs = self.layouts(self.case["expect"]["outputs"], self.made, self.expected)
        # An operand that gives only its shape needs no layout, on either side.
        inputs = [theirs if ours else None for theirs, ours in zip(inputs, self.answer.inputs)]
        moves = [*zip(self.given_inputs, inputs, self.arrays), *zip(outputs, self.given_outputs, self.expected)]
        hops = [(hop, x.itemsize) for a, b, x in moves if b for hop in plan_reshard(a, b, x.itemsize).hops]
        ours, theirs = self.answer.program.bytes_received, most_received(hops)
        split, their_split = self.our_split(), ranks_at_work([*filter(None, inputs), *outputs], self.mesh)
        figures = f"bytes {ours} against {theirs}, split {split} against {their_split}"
        if ours <= theirs and (self.answer.inputs, self.answer.outputs) == (inputs, outputs):
            return "same", figures
        return "better" if ours <= theirs and split >= their_split else "worse", figures


def ranks_at_work(layouts, mesh):
    return mesh.count({axis for layout in layouts for axis in layout.split_axes})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--show", choices=["worse", "better", "unsound"], help="print these cases")
    args = parser.parse_args()
    counts, worse, norm_cases = Counter(), Counter(), Counter()
    for line in filter(str.strip, args.corpus.read_text("utf-8-sig").splitlines()):
        case = json.loads(line)
        counts["cases"] += 1
        try:
            replay = Replay(case)
        except (spmd.Error, KeyError, ValueError) as error:
            print(f"{case['id']}: no answer: {error!r}", file=sys.stderr)
            continue
        verdict, figures = replay.verdict()
        counts.update(["answered", verdict])
        worse[case["op"]] += verdict == "worse"
        if (case["op"], case["direction"]) == ("squared_l2_norm", "forward"):
            norm_cases[verdict] += 1
        if verdict == args.show:
            sides = replay.given_inputs, replay.given_outputs, replay.answer.inputs, replay.answer.outputs
            given_in, given_out, read, made = (" ".join(f"[{x}]" for x in side) for side in sides)
            print(f"{case['id']} {case['mesh']} {[x.shape for x in replay.arrays]} {case['attrs']}: {figures}")
            print(f"    given {given_in} -> {given_out}; ours {read} -> {made}")
    totals = {key: counts[key] for key in ("cases", "answered", "same", "better", "worse", "unsound")}
    print(json.dumps(totals | {"worse_by_op": +worse, "squared_l2_norm_forward": norm_cases}))


if __name__ == "__main__":
    main()
