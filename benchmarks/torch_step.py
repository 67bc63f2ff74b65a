"""Times a training step of a Llama under `spmd.torch.parallelize`, beside PyTorch's own parallel APIs, on 2 gloo ranks.

    python benchmarks/torch_step.py [--rounds N]

The model has the size of the workload `small`. A step is forward, backward, clip and AdamW, in float32 and eager.
A round is the median of five steps, and each contestant counts with its best round.
"""

import argparse
import json
import statistics
import sys
import time

from contest import best_rounds

MODES = ("spmd", "ddp", "fsdp2", "tp")
SIZES = {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
VOCAB, BATCH, SEQ = 8192, 4, 256


def sharded(mode, model, ids):
    """The model, and the rows that this rank passes to it."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel
    from torch.nn.parallel import DistributedDataParallel

    import spmd.torch

    mesh, share = init_device_mesh("cpu", (2,), mesh_dim_names=("x",)), ids.chunk(2)[dist.get_rank()]
    if mode == "spmd":
        return spmd.torch.parallelize(model, {"input_ids": ids, "labels": ids}, mesh=mesh), ids
    if mode == "ddp":
        return DistributedDataParallel(model, gradient_as_bucket_view=True), share
    if mode == "fsdp2":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
        return model, share
    styles = {f"self_attn.{x}_proj": parallel.ColwiseParallel() for x in "qkv"}
    styles |= {f"mlp.{x}_proj": parallel.ColwiseParallel() for x in ("gate", "up")}
    styles |= {x: parallel.RowwiseParallel() for x in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallel.parallelize_module(layer, mesh, styles)
    return model, ids


def run(mode):
    import torch
    import transformers
    from torch.distributed.tensor import DTensor

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, vocab_size=VOCAB, use_cache=False))
    model, ids = sharded(mode, model, torch.randint(VOCAB, (BATCH, SEQ)))
    # Under tensor parallelism, some parameters are DTensors and some are not, which no single call takes.
    kinds = [
        own for kind in (True, False) if (own := [x for x in model.parameters() if isinstance(x, DTensor) == kind])
    ]
    optimizer, times = torch.optim.AdamW([{"params": own} for own in kinds], 1e-3, fused=True), []
    for _ in range(7):
        start = time.perf_counter()
        model(input_ids=ids, labels=ids).loss.backward()
        for own in kinds:
            torch.nn.utils.clip_grad_norm_(own, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    if torch.distributed.get_rank() == 0:
        print(json.dumps({"step_ms": round(1e3 * statistics.median(times[2:]), 1)}), flush=True)
    torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        return run(args.rank_of)
    line = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", __file__, "--rank-of"]
    best = {name: x["step_ms"] for name, x in best_rounds({x: ([*line, x], None) for x in MODES}, args.rounds).items()}
    peer = min(MODES[1:], key=best.get)
    print(json.dumps({"spmd_ms": best["spmd"], "best_peer_ms": best[peer], "best_peer": peer, "best_ms": best}))


if __name__ == "__main__":
    main()
