"""Predicts published training runs. Each is traced, planned and simulated whole, as `spmd plan` would.

python benchmarks/published_runs.py PATH [--only GLOB] [--fit]

The last line is JSON. Its errors are fractions, over the groups whose layouts and times are fully known.
`--fit` also prints the shares of the A100's peaks that fit those groups best, for mesh/profiles.py.
"""

import argparse
import dataclasses
import fnmatch
import json
import statistics
from pathlib import Path

import numpy as np

import spmd
from spmd.mesh import profiles as presets
from spmd.sim.timeline import timeline_of
from spmd.train.models.gpt2 import GPT2
from spmd.train.models.llama import Llama
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.sweep.samples import model_flops

# Megatron-LM of 2021 and 2022: float16, dropout with stored masks, and attention that writes out its scores.
SCORED = ("korthikanti2022", "narayanan2021")
# In 2021 it added up and reduced gradients in float16, and not yet within the matrix products.
UNFUSED = ("narayanan2021",)
SHARDINGS = {"replicated": "dp", "fsdp_no_reshard_after_forward": "zero"}
# The selective kinds of torchtitan compute every other layer again, or every other matrix product.
RECOMPUTATIONS = {None: "none", "none": "none", "selective": "selective", "full": "full"}
FITTED, NUDGE = ("matmul", "memory", "nvlink"), 1.05


def model_of(run):
    x = run["model"]
    if x["mlp"] == "two_matrix":
        return GPT2(x["layers"], x["hidden"], x["heads"], x["ffn"], x["vocab"], x["seq"])
    frequencies = (1.0,) * (x["hidden"] // x["heads"] // 2)
    return Llama(x["layers"], x["hidden"], x["heads"], x["kv_heads"], x["ffn"], x["vocab"], x["seq"], frequencies)


def planned(run):
    """Where the source is silent: one sequence in a micro-batch, one layer in a chunk, and sequence parallelism."""
    model, is_megatron, stages = model_of(run), run["group"] in SCORED, run["pp"]
    step = TrainStep(
        model,
        run["global_batch"],
        run["model"]["seq"],
        dtype="float16" if is_megatron else "bfloat16",
        dropout=0.1 * is_megatron,
        micro_batches=max(run["global_batch"] // run["dp"] // (run["micro_batch"] or 1), 1),
        recompute=RECOMPUTATIONS.get(run["recompute"], "alternate"),
        flash=not is_megatron,
        wide_sums=run["group"] not in UNFUSED,
    )
    interleave = 1 if stages == 1 else run["interleave"] or (model.layers + 2) // stages
    each, rest = divmod(model.layers, chunks := stages * interleave)
    strategy = SHARDINGS.get(run["dp_mode"], "fsdp") + "+tp" + "+sp" * (run["sequence_parallel"] is not False)
    mesh = spmd.ProcessMesh(**{axis: run[axis] for axis in ("pp", "dp", "cp", "tp")})
    parallel = parallelism(strategy, mesh, interleave, [each] * chunks if stages > 1 and not rest else None)
    return step.plan(parallel, cluster=run["gpu"].partition("_")[0], fuse=run["group"] not in UNFUSED)


def seconds_of(run):
    """Where only a rate is published, the FLOPs are counted as `spmd sweep` counts them."""
    if seconds := (run.get("derived", {}) | run["measured"]).get("iteration_s"):
        return seconds
    flops = model_flops(model_of(run), run["global_batch"], run["model"]["seq"])
    return flops / run["gpus"] / run["measured"]["tflops_per_gpu"] / 1e12


def slopes(plan):
    """By how much of itself the step grows, when the time that each fitted rate stands for doubles."""
    program, shares = plan._lowered.program, presets.A100_SHARES
    slower = (shares._replace(**{name: getattr(shares, name) / NUDGE}) for name in FITTED)
    clusters = (presets.node_of_eight("a100", presets.A100_PEAKS, x, 19.5e12) for x in slower)
    return [
        (timeline_of(dataclasses.replace(program, cluster=x)).seconds / plan.step_s - 1) / (NUDGE - 1) for x in clusters
    ]


def summary(errors):
    sizes = [abs(error) for error in errors]
    return {
        "runs": len(sizes),
        "mean_error": statistics.fmean(sizes) if sizes else None,
        "max_error": max(sizes, default=None),
    }


def read_runs(path, pattern="*"):
    return [run for run in json.loads(path.read_text())["runs"] if fnmatch.fnmatch(run["id"], pattern)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--only", default="*", metavar="GLOB")
    parser.add_argument("--fit", action="store_true")
    options, groups, rows = parser.parse_args(), {}, []
    for run in read_runs(options.path, options.only):
        plan, real = planned(run), seconds_of(run)
        groups.setdefault(run["group"], []).append(error := plan.step_s / real - 1)
        times = f"published {real:7.2f} s  predicted {plan.step_s:7.2f} s  {error:+6.1%}"
        print(f"{run['id']:28} {times}  {plan.peak_bytes / 2**30:5.1f} GiB", flush=True)
        if options.fit and run["group"] in SCORED:
            rows.append([*((1 + error) * np.array(slopes(plan))), -error])
    if rows:
        changes = np.linalg.lstsq(np.array(rows)[:, :-1], np.array(rows)[:, -1])[0]
        for name, change in zip(FITTED, changes):
            print(f"The best {name} share is {getattr(presets.A100_SHARES, name) / (1 + change):.3f}.")
    scored = [error for name in SCORED for error in groups.get(name, ())]
    print(json.dumps(summary(scored) | {"groups": {name: summary(errors) for name, errors in groups.items()}}))


if __name__ == "__main__":
    main()
