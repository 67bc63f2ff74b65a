"""A job as a recipe of torchtitan: a Python module whose function returns the trainer's config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spmd.train.frameworks.flavors import FLAVORS, Flavor
from spmd.train.frameworks.job import Export, Job
from spmd.train.frameworks.placement import placed
from spmd.train.strategies import BATCH

NAME, RELEASE = "torchtitan", "0.4.0"
USAGE = "Set the last three fields, save this as NAME.py, and run torchtitan.train --module NAME --config recipe."
RECIPE = """\
from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat
from torchtitan.models.{package} import build_model_config
from torchtitan.trainer import Trainer
{imports}

def recipe() -> Trainer.Config:
    parallelism = ParallelismConfig(
{parallelism}
    )
    training = TrainingConfig(
{training}
    )
    model = build_model_config({name!r}, seq_len={seq}, attn_backend={attention!r}, parallelism=parallelism)
{context}    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        training=training,
        activation_remat={remat},
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        # The rest is no part of the plan.
        hf_assets_path='./assets/hf/tokenizer',
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=DATASETS['c4'])),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern='.*', lr=1e-4)])),
    )"""
CONTEXT_IMPORTS = """\
from torchtitan.config.transform import ContextParallelTransform
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.models.common import attention
from torchtitan.models.common.attention import {module}
"""
CONTEXT = """\
    parallelism.context_parallel_load_balancer = HeadTailCPLoadBalancer.Config()
    gathering = {{
{kernels}
    }}
    model = ContextParallelTransform(inner_attention_map=gathering).transform(model)
"""
REMAT = {
    "none": "None",
    # Its regions are the products and attention, so the norms and activations between them are recomputed.
    "selective": "activation_remat.ActivationRematConfig(save_regions=['*'])",
    "full": "activation_remat.FullActivationRematConfig()",
}


def exported(job: Job) -> Export:
    flavor, step, is_split = _flavor(job), job.step, job.count("cp") > 1
    _refuse_step(job, flavor)
    parallelism = _parallelism(job) | _pipeline(job)
    training = {
        "max_context_length": step.seq,
        "num_tokens_per_microbatch_per_dp_rank": job.rows * step.seq,
        "num_tokens_per_train_step": step.batch * step.seq,
        "mixed_precision_param": step.dtype,
        # They need a bound on the documents of a micro-batch, and allow no all-to-all whose sizes vary.
        "disable_cuda_graphs": True,
    }
    # Only FlexAttention gathers keys and values, or computes in float32.
    attention = "flex" if is_split or step.dtype == "float32" else "varlen"
    imports, context = _context(job) if is_split else ("", "")
    code = RECIPE.format(
        package=flavor.package,
        name=flavor.name,
        seq=step.seq,
        attention=attention,
        imports=imports,
        context=context,
        remat=REMAT[step.recompute],
        parallelism=_keywords(parallelism),
        training=_keywords(training),
    )
    settings = {"model": flavor.package, "flavor": flavor.name, "parallelism": parallelism, "training": training}
    return Export(code, USAGE, settings, job.notes + placed(job)[1] + _differences(job, flavor))


def _keywords(values: Mapping[str, Any]) -> str:
    def text(x: Any) -> str:
        return "".join(["[\n", *(f"{'':12}{row!r},\n" for row in x), f"{'':8}]"]) if isinstance(x, list) else repr(x)

    return "\n".join(f"{'':8}{name}={text(x)}," for name, x in values.items())


def _flavor(job: Job) -> Flavor:
    for flavor in FLAVORS:
        if flavor.model == job.model:
            return flavor
    alike = [x for x in FLAVORS if x.model.family == job.model.family]
    known = ", ".join([f"{x.package} {x.name}" for x in alike] or dict.fromkeys(x.package for x in FLAVORS))
    raise job.refusal(f"build this {job.model.family}, which is none of {known}", "Use one of those, or --to megatron")


def _differences(job: Job, flavor: Flavor) -> list[str]:
    theirs, ours = ({**x.rope, "rms_norm_eps": x.eps} for x in (flavor.model, job.model))
    notes = [
        f"The flavor has {key}={x!r}, and the model's config {ours[key]!r}. That changes no cost."
        for key, x in theirs.items()
        if ours.get(key, x) != x
    ]
    return notes + ["The flavor balances its experts' load in its own way."] * bool(job.model.experts)


def _refuse_step(job: Job, flavor: Flavor) -> None:
    step = job.step
    if step.seq > flavor.max_seq:
        raise job.refusal(f"give this model more than {flavor.max_seq} positions", "Lower --seq")
    if not step.wide_sums and step.dtype != "float32":
        raise job.refusal(f"add up gradients in {step.dtype}", "Leave out --grad-dtype, or give --to megatron")
    if step.fp8:
        raise job.refusal(
            "scale 8-bit operands by the tensor, only as MXFP8", "Give --dtype bfloat16, or --to megatron"
        )
    if step.dtype != "bfloat16" and (step.dtype != "float32" or job.model.experts):
        raise job.refusal(f"train this model in {step.dtype}", "Give --dtype bfloat16")
    if step.dropout:
        raise job.refusal("apply dropout", "Give --dropout 0, or --to megatron")
    if step.recompute not in REMAT:
        raise job.refusal("recompute only every other layer", "Give --recompute none, selective or full")


def _parallelism(job: Job) -> dict[str, Any]:
    if job.state_axes != job.parameter_axes:
        raise job.refusal("shard the optimizer's state alone, as zero does", "Use fsdp in its place, or --to megatron")
    if not job.parameter_axes and {*job.axes("cp"), *job.parallel.expert_axes} - {*job.axes("tp")}:
        raise job.refusal("keep whole parameters under cp or ep", "Add fsdp to --strategy, with a mesh axis fsdp")
    if job.model.experts and job.expert_tp > 1:
        raise job.refusal("split an expert's matrices by tp", "Add ep:tp to --strategy")
    replicas = job.replicas if job.parameter_axes else job.count(*BATCH)
    return {
        "data_parallel_replicate_degree": replicas,
        "data_parallel_shard_degree": job.count(*BATCH) // replicas,
        "tensor_parallel_degree": job.count("tp"),
        "enable_sequence_parallel": job.count("sp") > 1,
        "context_parallel_degree": job.count("cp"),
        "expert_parallel_degree": job.ep,
        "pipeline_parallel_degree": job.count("pp"),
    }


def _pipeline(job: Job) -> dict[str, Any]:
    if job.count("pp") == 1:
        return {}
    if job.model.tied:
        raise job.refusal("tie the head to the embedding in a pipeline", "Leave pp out, or use --to megatron")
    if job.parallel.interleave == 1:
        job.refuse_idle_stages()
    parts = [[f"layers.{layer}" for layer in chunk] for chunk in job.chunks]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    return {
        "pipeline_parallel_schedule": "1F1B" if job.parallel.interleave == 1 else "Interleaved1F1B",
        "num_pp_microbatches": job.micro_batches,
        "pipeline_parallel_module_fqns_per_model_part": parts,
        # In a pipeline its default keeps a stage's parameters whole. The plan gathers each where it is used.
        "fsdp_reshard_after_forward": "always" if job.parameter_axes else "default",
    }


def _context(job: Job) -> tuple[str, str]:
    """The imports and lines that swap each kind of attention for one that gathers keys and values, as the plan does."""
    if job.model.latent:
        module, kernels = "cp_mla", {"MLAAttention": "AllGatherKVMLAFlexAttention"}
    else:
        kinds = ["FlexInnerAttention"] + ["SlidingWindowFlexInnerAttention"] * bool(job.model.window)
        module, kernels = "cp_attention", {kind: f"AllGatherKV{kind}" for kind in kinds}
    lines = "\n".join(f"{'':8}attention.{old}: {module}.{new}," for old, new in kernels.items())
    return CONTEXT_IMPORTS.format(module=module), CONTEXT.format(kernels=lines)
