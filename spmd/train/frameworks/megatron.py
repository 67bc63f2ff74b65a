"""A job as the arguments of Megatron-LM's `pretrain_gpt.py`."""

from __future__ import annotations

import itertools
import shlex
from typing import Any

from spmd.train.frameworks.job import Export, Job
from spmd.train.frameworks.placement import USUAL, Order, placed
from spmd.train.models.llama import MLP, OUT, QKV
from spmd.train.strategies import BATCH

NAME, RELEASE = "Megatron-LM", "0.21.0"
USAGE = 'Source this in bash, then run pretrain_gpt.py "${MEGATRON_ARGS[@]}" with your data, tokenizer and optimizer.'
# Under --use-tp-pp-dp-mapping.
STAGES_WITHIN: Order = ("replicas", "shards", "pp", "cp", "tp"), ("replicas", "others", "pp", "ep", "expert_tp")
ELSE = "Export the layouts with --to torch"
# By name, without the dashes. True stands alone, and False and None are left out.
Flags = dict[str, Any]


def exported(job: Job) -> Export:
    notes = job.notes
    flags = _layers(job, notes) | _positions(job) | _experts(job, notes) | _parallelism(job, notes)
    flags |= _sharding(job) | _pipeline(job) | _recomputation(job, notes) | _precision(job)
    lines = [
        [f"--{name}", *map(str, () if x is True else x if isinstance(x, list) else [x])]
        for name, x in flags.items()
        if x is not None and x is not False
    ]
    # Before Blackwell, tp and cp insist on one queue of kernels, and FSDP always insists on several.
    environment = {}
    if job.parameter_axes or job.count("tp", "cp") > 1:
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if job.parameter_axes else "1"
    code = [f"export {name}={x}" for name, x in environment.items()]
    code += ["MEGATRON_ARGS=(", *(f"  {shlex.join(line)}" for line in lines), ")"]
    settings = {"arguments": [word for line in lines for word in line], "environment": environment}
    return Export("\n".join(code), USAGE, settings, notes)


def _layers(job: Job, notes: list[str]) -> Flags:
    model, is_gpt2 = job.model, job.model.family == "gpt2"
    dropouts = job.step.model.dropouts
    embedding, attention, residual = dropouts if is_gpt2 else (0.0, max(dropouts), 0.0)
    if embedding != residual:
        raise job.refusal("give the embedding another dropout than the residual branches", "Give one --dropout")
    if model.biased not in ((), QKV, (*QKV, OUT, *MLP)):
        raise job.refusal("have biases in only one of attention and the MLP", "Set attention_bias and mlp_bias alike")
    if padding := -model.vocab % job.count("tp"):
        notes.append(f"The vocabulary is padded from {model.vocab} to {model.vocab + padding}, which tp divides.")
    is_grouped = model.kv_heads < model.heads
    flags = {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.inner or (model.experts and model.experts.inner),
        "num-attention-heads": model.heads,
        "kv-channels": model.head_dim,
        "group-query-attention": is_grouped,
        "num-query-groups": is_grouped and model.kv_heads,
        "vocab-size": model.vocab,
        "padded-vocab-size": model.vocab + padding,
        "untie-embeddings-and-output-weights": not model.tied,
        "normalization": "LayerNorm" if is_gpt2 else "RMSNorm",
        "norm-epsilon": model.eps,
        "swiglu": not is_gpt2 and model.family != "gpt_oss",
        "disable-bias-linear": OUT not in model.biased,
        "add-qkv-bias": model.biased == QKV,
        "qk-layernorm": model.family in ("qwen3", "qwen3_moe", "deepseek_v3"),
        "attention-dropout": attention,
        "hidden-dropout": residual,
        "init-method-std": model.std,
    }
    if latent := model.latent:
        if is_grouped:
            raise job.refusal("group the heads of latent attention", "Set num_key_value_heads to num_attention_heads")
        if not latent.q_rank:
            raise job.refusal("normalize latent keys without the queries, as a null q_lora_rank asks", ELSE)
        names = "q-lora-rank", "kv-lora-rank", "qk-head-dim", "qk-pos-emb-head-dim", "v-head-dim"
        flags |= {"multi-latent-attention": True, **dict(zip(names, latent))}
        # In transformers, rms_norm_eps does not reach the latent norms.
        flags["attention-latent-norm-epsilon"] = 1e-6
    if model.family == "gpt_oss":
        flags |= {"quick-geglu": True, "glu-linear-offset": 1.0, "activation-func-clamp-value": model.swiglu_limit}
        # Transformers counts a query's own token in the window.
        flags |= {"softmax-type": "learnable", "window-size": f"{model.window - 1},0", "window-attn-skip-freq": 2}
    return flags


def _positions(job: Job) -> Flags:
    flags: Flags = {"max-position-embeddings": job.step.model.max_seq}
    if not (rope := dict(job.model.rope)):
        return flags | {"position-embedding-type": "learned_absolute"}
    kind, base, is_latent = rope.pop("rope_type"), rope.pop("rope_theta"), bool(job.model.latent)
    flags |= {"position-embedding-type": "rope", "rotary-base": int(base)}
    # What Megatron-LM has no flag for must be as it is there.
    fixed: dict[str, Any] = {"rope_theta": int(base)}
    factor, context = rope.get("factor"), rope.get("original_max_position_embeddings") or job.step.model.max_seq
    if kind == "default":
        flags["rope-type"] = is_latent and "rope"
    elif kind == "linear" and not is_latent:
        flags["rotary-seq-len-interpolation-factor"] = fixed["factor"] = int(factor or 1)
    elif kind == "llama3" and not is_latent:
        flags |= {"use-rope-scaling": True, "rope-scaling-factor": factor}
        fixed |= {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    elif kind == "yarn" and factor:
        flags |= {"rotary-scaling-factor": factor}
        fixed |= {"attention_factor": None}
        # Transformers takes these two only together.
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            flags |= {"mscale": rope["mscale"], "mscale-all-dim": rope["mscale_all_dim"]}
        elif is_latent:
            fixed["mscale_all_dim"] = 0
        if is_latent:
            flags |= {"rope-type": "yarn", "original-max-position-embeddings": context}
            fixed |= {"beta_fast": 32, "beta_slow": 1, "truncate": True}
        else:
            flags |= {"position-embedding-type": "yarn", "yarn-original-max-position-embeddings": context}
            flags |= {"yarn-beta-fast": rope.get("beta_fast"), "yarn-beta-slow": rope.get("beta_slow")}
            flags["no-yarn-correction-range-round-to-int"] = not rope.get("truncate", True)
    else:
        raise job.refusal(f"give this model rotary positions of the type {kind!r}", ELSE)
    given = rope | {"rope_theta": base, "original_max_position_embeddings": context}
    for key, x in fixed.items():
        if given.get(key) not in (None, x):
            raise job.refusal(f"take rotary positions with {key}={given[key]!r}", f"Set it to {x} in the config")
    return flags


def _experts(job: Job, notes: list[str]) -> Flags:
    if not (experts := job.model.experts):
        return {}
    is_sigmoid, loss = job.model.family == "deepseek_v3", job.model.balancing_loss
    if job.count("tp") > job.count("sp"):
        raise job.refusal("train experts under tp without sp", "Add tp+sp to --strategy")
    if job.model.biased and job.expert_tp > 1:
        raise job.refusal("split the matrices of experts that have biases", "Add ep:tp to --strategy")
    if is_sigmoid and experts.is_normalized != (experts.top > 1):
        raise job.refusal("choose whether sigmoid scores are normalized", f"Set norm_topk_prob to {experts.top > 1}")
    if not is_sigmoid and experts.is_normalized and experts.top == 1:
        raise job.refusal("normalize the score of a single expert", "Set num_experts_per_tok to 2 or more")
    if loss:
        notes.append(
            "The balancing loss is added for each layer, where transformers has one for all. Scale it to suit."
        )
    runs = "+".join(f"[{int(kind)}]*{len([*run])}" for kind, run in itertools.groupby(experts.layers))
    return {
        "num-experts": experts.number,
        "moe-router-topk": experts.top,
        "moe-ffn-hidden-size": experts.inner,
        "moe-layer-freq": not all(experts.layers) and runs,
        "moe-shared-expert-intermediate-size": experts.shared or None,
        "moe-router-score-function": "sigmoid" if is_sigmoid else "softmax",
        "moe-router-pre-softmax": not experts.is_normalized and not is_sigmoid,
        "moe-router-enable-expert-bias": is_sigmoid,
        "moe-router-dtype": is_sigmoid and "fp32",
        "moe-router-num-groups": experts.groups[0] > 1 and experts.groups[0],
        "moe-router-group-topk": experts.groups[0] > 1 and experts.groups[1],
        "moe-router-topk-scaling-factor": experts.scale != 1 and experts.scale,
        "moe-router-load-balancing-type": "aux_loss" if loss else "none",
        "moe-aux-loss-coeff": loss or None,
        "moe-token-dispatcher-type": "alltoall",
        "expert-model-parallel-size": job.ep,
        "expert-tensor-parallel-size": job.expert_tp,
    }


def _parallelism(job: Job, notes: list[str]) -> Flags:
    # With data parallelism outermost, the experts' grid must have the same stages as the dense layers'.
    is_alike = not job.model.experts or job.ep * job.expert_tp == job.count("tp", "cp")
    order, moved = placed(job, (USUAL, STAGES_WITHIN) if is_alike else (USUAL,))
    notes += moved
    # A dense model has that grid too, and its width serves nothing else.
    is_widened = order == STAGES_WITHIN and not job.model.experts
    return ({"expert-tensor-parallel-size": job.count("tp", "cp")} if is_widened else {}) | {
        "seq-length": job.step.seq,
        "global-batch-size": job.step.batch,
        "micro-batch-size": job.rows,
        "tensor-model-parallel-size": job.count("tp"),
        "sequence-parallel": job.count("sp") > 1,
        "context-parallel-size": job.count("cp"),
        "cp-comm-type": job.count("cp") > 1 and "all_gather",
        "pipeline-model-parallel-size": job.count("pp"),
        "use-tp-pp-dp-mapping": order == STAGES_WITHIN,
    }


def _sharding(job: Job) -> Flags:
    overlaps = job.cluster.overlap and job.count(*BATCH, "cp") > 1
    flags: Flags = {
        "use-distributed-optimizer": bool(job.state_axes),
        "num-distributed-optimizer-instances": job.replicas > 1 and job.replicas,
        "overlap-grad-reduce": overlaps,
        "overlap-param-gather": overlaps and bool(job.state_axes),
    }
    if not job.parameter_axes:
        return flags
    if job.count("pp") > 1:
        raise job.refusal("run fsdp in a pipeline", "Use zero in its place, or --to torchtitan")
    if (outer := {*job.state_axes} - {*job.parameter_axes}) and outer != {*job.replica_axes}:
        raise job.refusal("run dp, zero and fsdp on an axis each", "Leave one of them out")
    return flags | {
        "use-megatron-fsdp": True,
        "data-parallel-sharding-strategy": "optim_grads_params",
        "outer-dp-sharding-strategy": job.replicas > 1 and ("optim" if outer else "no_shard"),
        "ckpt-format": "fsdp_dtensor",
    }


def _pipeline(job: Job) -> Flags:
    if job.count("pp") == 1:
        return {}
    if is_interleaved := job.parallel.interleave > 1:
        job.refuse_idle_stages()
    layout = "|".join(f"t*{count}" if count else "" for count in job.stage_layers)
    return {
        "pipeline-model-parallel-layout": f"E{layout}L",
        "microbatch-group-size-per-virtual-pipeline-stage": is_interleaved and job.micro_batches // job.rounds,
    }


def _recomputation(job: Job, notes: list[str]) -> Flags:
    if (kind := job.step.recompute) == "none":
        return {}
    if kind == "selective":
        # Its own default for this word drops attention's scores, which flash attention never keeps.
        if not job.model.experts:
            raise job.refusal(
                "recompute a dense MLP's activation alone, as --recompute selective does",
                "Give --recompute none, alternate or full",
            )
        notes.append(
            "Recomputation keeps the activations of dense and shared MLPs and of fused norms, unlike the plan."
        )
        return {
            "recompute-granularity": "selective",
            "recompute-modules": ["layernorm", "moe_act", *["mla_up_proj"] * bool(job.model.latent)],
        }
    if kind == "full":
        return {"recompute-granularity": "full", "recompute-method": "uniform", "recompute-num-layers": 1}
    dropped = [sum(layer % 2 == 0 for layer in chunk) for chunk in job.chunks]
    if any(count != min(max(dropped), len(chunk)) for count, chunk in zip(dropped, job.chunks)):
        raise job.refusal(
            "recompute more layers in one chunk than in another, as --recompute alternate does here",
            "Give --stage-layers that are equal and even, or --recompute full",
        )
    notes.append(f"The first {max(dropped)} layers of each chunk are recomputed, in place of every other one.")
    return {"recompute-granularity": "full", "recompute-method": "block", "recompute-num-layers": max(dropped)}


def _precision(job: Job) -> Flags:
    if (dtype := job.step.dtype) == "float64":
        raise job.refusal("train in float64", "Give --dtype float32 or bfloat16")
    flags: Flags = {"bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    flags["accumulate-allreduce-grads-in-fp32"] = dtype != "float32" and job.step.wide_sums
    flags["grad-reduce-in-bf16"] = dtype == "bfloat16" and not job.step.wide_sums
    return flags | ({"fp8-format": "hybrid", "fp8-recipe": "tensorwise"} if job.step.fp8 else {})
