"""Reads each export as Megatron-LM does, as one rank of a fake process group, and prints what it made of them."""

import contextlib
import json
import os
import subprocess
import sys
import typing
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import typing_extensions
from torch.testing._internal.distributed.fake_pg import FakeStore

# What it needs of Python 3.12: a decorator, and a keyword of warn.
typing.override = typing_extensions.override
warnings.warn = lambda *_, **__: None

from megatron.core import parallel_state as state  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec  # noqa: E402
from megatron.core.transformer import transformer_config  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.training import argument_utils, arguments  # noqa: E402

# It asks about the GPU, and for the version of Transformer Engine.
arguments.get_device_arch_version = lambda: 9
torch.cuda.get_device_capability = lambda *_: (9, 0)
torch.cuda.current_device = lambda: "meta"
torch.cuda.Stream = mock.Mock
torch.cuda.is_current_stream_capturing = lambda: False
transformer_config.is_te_min_version = lambda *_, **__: True
# Latent attention gives these sizes to its kernel, and only Transformer Engine's takes them.
_init = DotProductAttention.__init__
DotProductAttention.__init__ = lambda *args, k_channels=None, v_channels=None, **others: _init(*args, **others)
# What a user adds. Fused rotary kernels need Transformer Engine.
OWN = ["--mock-data", "--tokenizer-type", "NullTokenizer", "--lr", "1e-4", "--train-iters", "1", "--no-rope-fusion"]
# Megatron-LM's own layers, in place of Transformer Engine's, have the same parameters.
LOCAL = ["--transformer-impl", "local", "--no-persist-layer-norm", "--no-gradient-accumulation-fusion"]


def parsed(file, gpus, *more):
    script = 'source "$1"; printf "%s\\n" "$CUDA_DEVICE_MAX_CONNECTIONS" "${MEGATRON_ARGS[@]}"'
    queues, *words = subprocess.check_output(["bash", "-c", script, "bash", file], text=True).splitlines()
    environment = {"WORLD_SIZE": str(gpus)} | ({"CUDA_DEVICE_MAX_CONNECTIONS": queues} if queues else {})
    with mock.patch.dict(os.environ, environment), mock.patch.object(sys, "argv", ["gpt", *words, *OWN, *more]):
        return arguments.validate_args(arguments.parse_args())


@contextlib.contextmanager
def as_rank(rank, args):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=args.world_size)
    state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        context_parallel_size=args.context_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
        order="tp-cp-ep-pp-dp" if args.use_tp_pp_dp_mapping else "tp-cp-ep-dp-pp",
        create_gloo_process_groups=False,
    )
    yield
    state.destroy_model_parallel()
    dist.destroy_process_group()


def parameters(file):
    """Of the whole model, built without memory on one rank."""
    args = parsed(file, 1, *LOCAL, "--no-initialization")
    built = argument_utils.gpt_config_from_args(args)
    with as_rank(0, args), torch.device("meta"):
        model = GPTModel(
            built.transformer,
            get_gpt_decoder_block_spec(built.transformer, False, args.normalization),
            built.vocab_size,
            built.seq_length,
            share_embeddings_and_output_weights=built.share_embeddings_and_output_weights,
            position_embedding_type=built.position_embedding_type,
        )
    return sum(x.numel() for x in model.parameters())


def loaded(file, gpus, rank):
    args = parsed(file, gpus)
    config = argument_utils.gpt_config_from_args(args).transformer
    sharding = argument_utils.get_megatron_ddp_config(args, use_torch_fsdp2=False)
    with as_rank(rank, args):
        groups = {
            "tp": state.get_tensor_model_parallel_group(),
            "cp": state.get_context_parallel_group(),
            "pp": state.get_pipeline_model_parallel_group(),
            "ep": state.get_expert_model_parallel_group(),
            "shards": state.get_data_parallel_group(with_context_parallel=True, partial_data_parallel=True),
        }
        groups = {name: dist.get_process_group_ranks(group) for name, group in groups.items()}
    chunks = [[["decoder"] * args.num_layers]]
    if layout := config.pipeline_model_parallel_layout:
        chunks = [[[kind.name for kind in chunk] for chunk in stage] for stage in layout.layout]
    return {
        "groups": groups,
        "sharding": "fsdp" if sharding.use_megatron_fsdp else "zero" if sharding.use_distributed_optimizer else None,
        "sp": config.sequence_parallel,
        "micro_batches": args.global_batch_size / args.micro_batch_size / args.data_parallel_size,
        "stage_layers": [chunk.count("decoder") for lap in zip(*chunks) for chunk in lap],
        "dtype": "fp8" if config.fp8 else str(config.params_dtype).removeprefix("torch."),
    }


job, cases = sys.argv[1], json.loads(sys.argv[2])
print(json.dumps([parameters(case[0]) if job == "parameters" else loaded(*case) for case in cases]))
