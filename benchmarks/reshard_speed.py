"""Times each kind of reshard of a 64 MiB tensor beside `DTensor.redistribute` and a raw MPI transfer.

    python benchmarks/reshard_speed.py [--ranks 2 4] [--rounds 3]

PyTorch runs from $PEERS/torch (by default ~/peers/torch) on gloo. Both sides allocate their result. The raw
transfer is one Sendrecv of as many bytes as a rank receives, between buffers that exist already. A round is
the median of five runs between barriers, and each side counts with its best round.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from contest import peer_python

SHAPE = (4096, 4096)


def cases(ranks):
    """name: (mesh, source, target)"""
    line = {"x": ranks}
    found = {
        "all_gather rows": (line, "x,_", "_,_"),
        "all_gather columns": (line, "_,x", "_,_"),
        "all_to_all": (line, "x,_", "_,x"),
        "reduce_scatter rows": (line, "_,_/sum:x", "x,_"),
        "reduce_scatter columns": (line, "_,_/sum:x", "_,x"),
        "all_reduce": (line, "_,_/sum:x", "_,_"),
    }
    if ranks == 4:
        square = {"x": 2, "y": 2}
        found |= {"permute": (square, "x,y", "y,x"), "exchange": (square, "x,y", "y,_")}
    return found


def median_ms(work, barrier):
    times = []
    for _ in range(6):
        barrier()
        start = time.perf_counter()
        work()
        barrier()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def spmd_rank(ranks):
    import numpy as np
    from mpi4py import MPI

    import spmd

    comm, results = MPI.COMM_WORLD, {}

    def measure(axes, source, target):
        mesh, spec = spmd.ProcessMesh(**axes), spmd.ArraySpec(SHAPE)
        plan = spmd.plan(lambda x: x, spec, mesh=mesh, layouts={"x": source}, out_layouts=target)
        x = spmd.from_local(np.ones(plan.layouts["x"].block(comm.rank).shape, np.float32), mesh, source, SHAPE)
        sent, received = np.ones((2, plan.bytes_received), np.uint8)
        after, before = (comm.rank + 1) % ranks, (comm.rank - 1) % ranks
        return {
            "spmd": median_ms(lambda: plan(x), comm.Barrier),
            "raw": median_ms(lambda: comm.Sendrecv(sent, after, 0, received, before), comm.Barrier),
        }

    results = {name: measure(*case) for name, case in cases(ranks).items()}
    if comm.rank == 0:
        print(json.dumps(results))


def torch_rank(rank, ranks, store):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)

    def placements(axes, text):
        dims, _, partial = text.partition("/sum:")
        dims = dims.split(",")
        return [Shard(dims.index(a)) if a in dims else Partial() if a == partial else Replicate() for a in axes]

    def measure(axes, source, target):
        mesh = init_device_mesh("cpu", tuple(axes.values()))
        local = [size // axes.get(dim, 1) for size, dim in zip(SHAPE, source.partition("/")[0].split(","))]
        x = DTensor.from_local(torch.ones(local), mesh, placements(axes, source))
        return {"dtensor": median_ms(lambda: x.redistribute(mesh, placements(axes, target)).to_local(), dist.barrier)}

    results = {name: measure(*case) for name, case in cases(ranks).items()}
    if rank == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


def torch_job(ranks):
    import torch.multiprocessing as mp

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(torch_rank, (ranks, f"{folder}/store"), nprocs=ranks)


def compare(ranks, rounds):
    from spmd.launch.mpirun import command

    python = peer_python("torch")
    own = [__file__, "--ranks", str(ranks), "--side"]
    best = {name: {} for name in cases(ranks)}
    for line, environment in [command(ranks, [*own, "spmd"]), ([python, *own, "torch"], None)] * rounds:
        done = subprocess.run(line, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-2000:])
        for name, times in json.loads(done.stdout.splitlines()[-1]).items():
            best[name] |= {side: min(ms, best[name].get(side, ms)) for side, ms in times.items()}
    for name, ms in best.items():
        print(f"{ranks} ranks  {name:23}", *(f"{side} {value:6.1f} ms " for side, value in ms.items()), flush=True)
    speedups = [ms["dtensor"] / ms["spmd"] for ms in best.values()]
    return {
        "least_speedup": round(min(speedups), 2),
        "mean_speedup": round(statistics.geometric_mean(speedups), 2),
        "mean_over_raw": round(statistics.geometric_mean(ms["spmd"] / ms["raw"] for ms in best.values()), 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=["spmd", "torch"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        (spmd_rank if args.side == "spmd" else torch_job)(args.ranks[0])
    else:
        print(json.dumps({ranks: compare(ranks, args.rounds) for ranks in args.ranks}))
