"""Runs a corpus of reshards on virtual ranks, and counts what the communicator delivers.

    python benchmarks/reshard.py CORPUS.jsonl

Latency is set to zero, so that the choice is by bytes alone. It also times the pricing of reshards on
16,384 ranks, with every cache emptied before each.
"""

import argparse
import gc
import json
import math
import statistics
import time
from collections import Counter
from pathlib import Path

import numpy as np

import spmd
from spmd.mesh.cluster import Cluster, Link
from spmd.mesh.notation import parse_layout
from spmd.mesh.reshard import plan_reshard
from spmd.runtime.arrays import reshard_blocks
from spmd.sim.verify import random_blocks
from spmd.sim.virtual import VirtualCommunicator

NO_LATENCY = Cluster(within_node=Link(0, 1e9), between_nodes=Link(0, 1e9))
LARGE_MESHES = ({"a": 128, "b": 16, "c": 8}, {"a": 2048, "b": 8}, {"a": 16384}, {"a": 16, "b": 16, "c": 8, "d": 8})


def layout_of(entry, mesh, shape):
    return parse_layout(entry["split"], mesh, shape).with_partial(mesh.names[dim] for dim in entry["partial"])


def run(case, rng):
    """Whether every block is right, and the most elements that a rank received."""
    mesh = spmd.ProcessMesh(**{f"m{dim}": size for dim, size in enumerate(case["mesh"])})
    source, target = (layout_of(case[side], mesh, tuple(case["shape"])) for side in ("src", "dst"))
    whole, communicator = rng.integers(-(2**40), 2**40, source.shape), VirtualCommunicator(mesh.ranks)
    blocks = reshard_blocks(random_blocks(whole, source, rng), source, target, whole.dtype, communicator, NO_LATENCY)
    right = all(
        np.array_equal(sum(blocks[part] for part in mesh.group(rank, target.partial)), chunk(whole, case, rank))
        for rank in mesh.ranks
    )
    return right, max(communicator.bytes_received.values(), default=0) // whole.itemsize


def chunk(whole, case, rank):
    """The target block by the corpus's own rule, without spmd's geometry."""
    coords = np.unravel_index(rank, case["mesh"])
    for dim, axes in enumerate(case["dst"]["split"]):
        for axis in axes:
            size = -(-whole.shape[dim] // case["mesh"][axis])
            whole = whole[(*[slice(None)] * dim, slice(coords[axis] * size, (coords[axis] + 1) * size))]
    return whole


def pricing_ms(rng, count=400):
    caches = [x for x in gc.get_objects() if type(x) is type(plan_reshard) and x.__module__.startswith("spmd.")]
    cluster, times = Cluster(ranks_per_node=8), []
    for number in range(count):
        axes = LARGE_MESHES[number % len(LARGE_MESHES)]
        mesh, shape = spmd.ProcessMesh(**axes), tuple(rng.choice([2048, 8192, 50257, 16384, 53248], 3).tolist())
        layouts = []
        for may_be_partial in (number % 5 == 0, False):
            places = rng.integers(-2 if may_be_partial else -1, 3, len(axes))
            split = [rng.permutation(np.flatnonzero(places == dim)).tolist() for dim in range(3)]
            layouts.append(layout_of({"split": split, "partial": np.flatnonzero(places == -2)}, mesh, shape))
        for cache in caches:
            cache.cache_clear()
        start = time.perf_counter()
        plan_reshard(*layouts, 2, cluster)
        times.append(1e3 * (time.perf_counter() - start))
    return {"median": round(statistics.median(times), 3), "p90": round(float(np.percentile(times, 90)), 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    rng, counts, ratios = np.random.default_rng(0), Counter(), {"dtensor": [], "xla": []}
    for line in filter(str.strip, parser.parse_args().corpus.read_text("utf-8-sig").splitlines()):
        case = json.loads(line)
        right, received = run(case, rng)
        faults = {"wrong": not right}
        faults |= {f"above_{key}": case[key] is not None and received > case[key] for key in ("bound", "dtensor")}
        counts.update(["cases", *(fault for fault, found in faults.items() if found)])
        if any(faults.values()):
            print(f"received {received}, {faults}: {line}")
        for peer, found in ratios.items():
            found += [case[peer] / received] if case.get(peer) and received else []
    totals = {key: counts[key] for key in ("cases", "wrong", "above_bound", "above_dtensor")}
    means = {f"{peer}_over_spmd": round(math.exp(np.mean(np.log(x or [1]))), 3) for peer, x in ratios.items()}
    print(json.dumps(totals | means | {"pricing_ms_16384_ranks": pricing_ms(rng)}))


if __name__ == "__main__":
    main()
