"""Loads each export as torchtitan does, as one rank of a fake process group, and prints what it made of them."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.testing._internal.distributed.fake_pg import FakeStore

# Its Dist-MoE backend, which no export uses, imports these from a later PyTorch.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, None)

from torchtitan.config.loader import ConfigLoader  # noqa: E402
from torchtitan.distributed import parallelism_context  # noqa: E402

parallelism_context.device_type = "cpu"


def config_in(file):
    sys.path.insert(0, str(Path(file).parent))
    return ConfigLoader().load(["--module", Path(file).stem, "--config", "recipe"])


def built(config):
    with torch.device("meta"):
        return config.model.build()


def parameters(file):
    return sum(x.numel() for x in built(config_in(file)).parameters())


def loaded(file, gpus, rank):
    config = config_in(file)
    degrees, training, model = config.parallelism, config.training, built(config)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=gpus)
    topology = parallelism_context.DistributedTopology(world_size=gpus)
    context = parallelism_context.ParallelismContext.from_config(degrees, topology, dump_folder="")
    context.build_mesh()
    meshes = context._single_axis_meshes
    groups = {name: meshes[name].mesh.tolist() for name in ("tp", "cp", "pp", "ep")}
    groups["shards"] = context._global_meshes["dense"]["dp_shard", "cp"].mesh.flatten().tolist()
    dist.destroy_process_group()
    modules = ["tok_embeddings", *(f"layers.{name}" for name in model.layers), "norm", "lm_head"]
    parts = degrees.pipeline_parallel_module_fqns_per_model_part or [modules]
    assert [name for part in parts for name in part] == modules
    assert sum(len([*model.get_submodule(x).parameters()]) for x in modules) >= len([*model.parameters()])
    micro_batch = training.num_tokens_per_microbatch_per_dp_rank * context.dp_replicate * context.dp_shard
    count = training.num_tokens_per_train_step / micro_batch
    assert not context.pp_enabled or count == degrees.num_pp_microbatches
    return {
        "groups": groups,
        "sharding": "fsdp" if len(groups["shards"]) > 1 else None,
        "sp": degrees.enable_sequence_parallel,
        "micro_batches": count,
        "stage_layers": [sum(name.startswith("layers.") for name in part) for part in parts],
        "dtype": training.mixed_precision_param,
    }


job, cases = sys.argv[1], json.loads(sys.argv[2])
print(json.dumps([parameters(case[0]) if job == "parameters" else loaded(*case) for case in cases]))
