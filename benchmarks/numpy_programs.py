"""The stencil and k-means examples on 2 ranks, against the same functions in NumPy and in JAX, in float64.

    python benchmarks/numpy_programs.py [--rounds N]

A round is the median of five calls after the first. Each call takes whole NumPy arrays and allocates its result;
JAX is compiled, has both cores, and is given arrays that are on its device already.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from contest import best_rounds, in_peer, on_two_ranks

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from kmeans import kmeans
from stencil import heat

# The function, the shapes of its arguments, and the layout of the first.
CASES = {
    "stencil": (heat, [(8192, 8192)], "x,_"),
    "kmeans": (kmeans, [(8_000_000, 8), (5, 8)], "x,_"),
    "kmeans-wide": (kmeans, [(1_000_000, 32), (64, 32)], "x,_"),
}


def in_jax(function, args):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def jax_heat(u):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))

    def jax_kmeans(points, centres):
        nearest = ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
        sums, counts = jnp.zeros(centres.shape).at[nearest].add(points), jnp.bincount(nearest, length=len(centres))
        return jnp.where(counts[:, None] > 0, sums / jnp.maximum(counts[:, None], 1), centres)

    compiled, held = jax.jit({heat: jax_heat, kmeans: jax_kmeans}[function]), [*map(jnp.asarray, args)]
    return lambda: compiled(*held).block_until_ready()


def in_spmd(function, args, layout):
    from mpi4py import MPI

    import spmd

    plan = spmd.plan(function, *args, mesh="x=2", layouts={function.__code__.co_varnames[0]: layout})
    # The slower rank counts.
    return lambda: (plan(*args), MPI.COMM_WORLD.Barrier())[0]


def contestant(name, case):
    function, shapes, layout = CASES[case]
    args = [np.random.default_rng(0).random(shape) for shape in shapes]
    call = {"spmd": lambda: in_spmd(function, args, layout), "jax": lambda: in_jax(function, args)}.get(name)
    call, times = call() if call else lambda: function(*args), []
    total = float(np.asarray(call()).sum())
    for _ in range(5):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    if name != "spmd" or not sys.modules["spmd"].rank():
        print(json.dumps({"step_ms": 1e3 * statistics.median(times), "total": total}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contestant", nargs=2, help=argparse.SUPPRESS)
    args, summary = parser.parse_args(), {}
    if args.contestant:
        return contestant(*args.contestant)
    for case in CASES:
        print(case)
        contestants = {
            "numpy": ([sys.executable, __file__, "--contestant", "numpy", case], None),
            "spmd": on_two_ranks(__file__, "--contestant", "spmd", case),
            "jax": in_peer("jax", __file__, "--contestant", "jax", case),
        }
        best = best_rounds(contestants, args.rounds)
        if not np.allclose([report["total"] for report in best.values()], best["numpy"]["total"], rtol=1e-9):
            sys.exit(f"The results of {case} differ: {best}")
        times = {f"{name}_ms": round(report["step_ms"], 1) for name, report in best.items()}
        summary[case] = times | {"over_numpy": round(times["numpy_ms"] / times["spmd_ms"], 2)}
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
