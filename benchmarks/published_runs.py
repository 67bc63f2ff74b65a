"""Predicts published training runs. Each is traced, planned and simulated whole, as `spmd plan` would.

python benchmarks/published_runs.py PATH [--only GLOB]

The last line is JSON, and its errors are fractions. If the runs have a `set`, it has the mean error of each. Those of
`other_software` are predicted after `spmd calibrate --from-run` on the first of their group and GPU.

`PATH` is a JSON file of published runs. Each is traced, planned and simulated whole, with its own layout. Those of
Korthikanti et al. (arXiv 2205.05198) and Narayanan et al. (arXiv 2104.04473) are built as Megatron-LM ran them:
float16, attention that writes out its scores, dropout masks of one byte, and equal layers in each chunk. Their
`selective` computes the attention's core again. The runs of 2021 are taken to add up and reduce gradients in float16,
with no fusion.

Llama-3's paper gives only TFLOP/s, which is turned into seconds with the sweep's count of FLOPs. It gives no
micro-batch or interleaving either; one sequence and chunks of one layer are assumed. The torchtitan run does not state
its precision, its network or whether it was compiled.

The shares were chosen with these runs in view, so their errors are not those of unseen runs. Where a source is silent,
a micro-batch has one sequence and the recomputation is the least that fits. NVIDIA's benchmarks add up gradients in
bfloat16, as its recipes do.
"""

import argparse
import fnmatch
import json
import math
import statistics
from pathlib import Path

import spmd
from spmd.mesh.presets import PRESETS
from spmd.sim.calibration import fit_to_run, seconds_on
from spmd.train.model import RECOMPUTATIONS, Config
from spmd.train.models.gpt2 import GPT2
from spmd.train.models.llama import Llama
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.sweep.layouts import NARROWEST_EXPERT
from spmd.train.sweep.samples import model_flops

# Megatron-LM of 2021 and 2022: float16, dropout with stored masks, and attention that writes out its scores.
EARLY = ("korthikanti2022", "narayanan2021")
# In 2021 it added up and reduced gradients in float16, and not yet within the matrix products.
UNFUSED = ("narayanan2021",)
# NVIDIA's recipes for its benchmarks turn the float32 sums of gradients off.
HALF_SUMS = ("dgxc_2504", "nemo_docs", "megatron_bridge")
SHARDINGS = {"replicated": "dp", "fsdp": "fsdp", "hsdp": "hsdp"}
# Any other kind is one of torchtitan's, which compute every other layer again, or every other matrix product.
KINDS = {"none": "none", "selective": "selective", "norm_act": "selective", "full": "full", "on": "full"}
# transformers' names for the sizes.
SIZES = {
    "layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads", "ffn": "intermediate_size",
    "kv_heads": "num_key_value_heads", "vocab": "vocab_size", "seq": "max_position_embeddings", "head_dim": "head_dim",
    "top_k": "num_experts_per_tok", "expert_ffn": "moe_intermediate_size", "experts": "num_local_experts",
    "dense_layers": "first_k_dense_replace", "qk_head_dim": "qk_nope_head_dim", "qk_rope_dim": "qk_rope_head_dim",
    "q_lora_rank": "q_lora_rank", "kv_lora_rank": "kv_lora_rank", "v_head_dim": "v_head_dim",
}  # fmt: skip


def model_of(run):
    x = run["model"]
    if "experts" not in x and x["mlp"] != "two_matrix":
        frequencies = (1.0,) * (x.get("head_dim", x["hidden"] // x["heads"]) // 2)
        return Llama(x["layers"], x["hidden"], x["heads"], x["kv_heads"], x["ffn"], x["vocab"], x["seq"], frequencies)
    if "experts" not in x and x["kv_heads"] == x["heads"]:
        return GPT2(x["layers"], x["hidden"], x["heads"], x["ffn"], x["vocab"], x["seq"])
    from spmd.train.models.imported import Imported

    config = {SIZES[key]: size for key, size in (x | x.get("mla", {})).items() if key in SIZES and size is not None}
    if "experts" not in x:
        config |= {"model_type": "nemotron"}
    elif "mla" in x or "shared_expert_ffn" in x:
        config |= {"model_type": "deepseek_v3" if "mla" in x else "glm4_moe", "n_group": 1, "topk_group": 1}
        config |= {"n_routed_experts": x["experts"], "num_key_value_heads": x["kv_heads"] or x["heads"]}
        config |= {"n_shared_experts": x.get("shared_expert_ffn", 0) // x["expert_ffn"]}
    else:
        config |= {"model_type": "mixtral" if x["ffn"] == x["expert_ffn"] else "qwen3_moe"}
    return Imported.from_config(Config(config, run["id"]))


def parallelism_of(run, model):
    """As in Megatron, the experts lie on neighbouring ranks. Where the source is silent, a chunk has one layer."""
    sizes, experts = {axis: run[axis] for axis in ("pp", "dp", "cp", "tp")}, run.get("ep") or 1
    names = [SHARDINGS.get(run["dp_mode"], "zero" if "set" in run or run["dp_mode"] else "fsdp"), "tp"]
    names += ["sp"] * (run["sequence_parallel"] is not False)
    is_wide = run["model"].get("expert_ffn", 0) >= NARROWEST_EXPERT * run["tp"]
    for axis in ("cp",) if (run["expert_tp"] > 1 if run.get("expert_tp") else is_wide) else ("tp", "cp"):
        if sizes[axis] > 1 and experts % sizes[axis] == 0:
            names, experts = [*names, f"ep:{axis}"], experts // sizes[axis]
    inner = {"ep": math.gcd(experts, run["dp"])} if experts > 1 else {}
    inner = ({"fsdp": run["fsdp_shards"] // inner.get("ep", 1)} if run["dp_mode"] == "hsdp" else {}) | inner
    mesh = {"pp": run["pp"], "dp": run["dp"] // math.prod(inner.values()), **inner, "cp": run["cp"], "tp": run["tp"]}
    interleave = 1 if run["pp"] == 1 else run["interleave"] or (model.layers + 2) // run["pp"]
    each, rest = divmod(model.layers, chunks := run["pp"] * interleave)
    layers = [each] * chunks if run["pp"] > 1 and not rest else None
    return parallelism("+".join(names), spmd.ProcessMesh(**mesh), interleave, layers)


def planned(run):
    """Where the source is silent: one sequence in a micro-batch, and the least recomputation that fits."""
    model, is_early = model_of(run), run["group"] in EARLY
    is_open = run["recompute"] is None and "set" in run
    for recompute in RECOMPUTATIONS if is_open else [KINDS.get(run["recompute"] or "none", "alternate")]:
        step = TrainStep(
            model,
            run["global_batch"],
            run["model"]["seq"],
            dtype="float16" if is_early else "bfloat16",
            dropout=run.get("dropout", 0.1 * is_early),
            micro_batches=max(run["global_batch"] // run["dp"] // (run["micro_batch"] or 1), 1),
            recompute=recompute,
            flash=not is_early,
            wide_sums=run["group"] not in (*UNFUSED, *HALF_SUMS),
            fp8="set" in run and "fp8" in (run["precision"] or "fp8"),
        )
        plan = step.plan(parallelism_of(run, model), cluster=cluster_of(run), fuse=run["group"] not in UNFUSED)
        if plan.peak_bytes <= cluster_of(run).memory:
            break
    return plan, recompute


def cluster_of(run):
    return PRESETS[run["gpu"].partition("_")[0]].for_job(run["gpus"])


def seconds_of(run):
    """Where only a rate is published, the FLOPs are counted as `spmd sweep` counts them."""
    if seconds := (run.get("derived", {}) | run["measured"]).get("iteration_s"):
        return seconds
    flops = model_flops(model_of(run), run["global_batch"], run["model"]["seq"])
    return flops / run["gpus"] / run["measured"]["tflops_per_gpu"] / 1e12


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
    options, errors, calibrated = parser.parse_args(), {}, {}
    runs, counts = (
        read_runs(options.path, options.only),
        dict.fromkeys(("answered", "said_not_to_fit", "recomputed"), 0),
    )
    for run in runs:
        try:
            (plan, recompute), real, cluster = planned(run), seconds_of(run), cluster_of(run)
            program, key = plan._shown.program, (run["group"], run["gpu"])
            if is_first := run.get("set") == "other_software" and key not in calibrated:
                calibrated[key] = fit_to_run(program, real, cluster)
        except spmd.Error as error:
            print(f"{run['id']:32} {error.message}")
            continue
        seconds = seconds_on(program, calibrated[key] if run.get("set") == "other_software" else cluster)
        errors.setdefault(run.get("set", run["group"]), []).extend([] if is_first else [seconds / real - 1])
        counts["answered"] += 1
        counts["said_not_to_fit"] += plan.peak_bytes > cluster.memory
        counts["recomputed"] += run["recompute"] is None and recompute != "none"
        outcome = "calibrates" if is_first else f"predicted {seconds:6.2f} s {seconds / real - 1:+6.1%}"
        memory = f"{plan.peak_bytes / cluster.memory:4.0%} of memory, recomputing {recompute}"
        print(f"{run['id']:32} published {real:6.2f} s  {outcome:26} {memory}", flush=True)
    groups = {name: summary(own) for name, own in errors.items()}
    if any("set" in run for run in runs):
        print(json.dumps({"runs": len(runs), **counts, **{name: x["mean_error"] for name, x in groups.items()}}))
    else:
        print(json.dumps(summary(x for name in EARLY for x in errors.get(name, ())) | {"groups": groups}))


if __name__ == "__main__":
    main()
