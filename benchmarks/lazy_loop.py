"""A long Jacobi loop with a convergence test, on sharded arrays and in NumPy. The grid is small, so the time is ours.

mpirun -n 2 python benchmarks/lazy_loop.py [--steps 100000]

The last line is JSON, with the milliseconds of a step and the resident MiB after each tenth of the steps.
"""

import argparse
import json
import resource
import time

import numpy as np

import spmd


def jacobi(u, steps):
    error, step = 1.0, 0
    while error >= 0 and step < steps:
        old = u.copy()
        u[1:-1, 1:-1] = 0.25 * (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2])
        error, step = np.abs(u - old).max(), step + 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps, plain = parser.parse_args().steps // 10, np.pad(np.zeros((62, 62)), 1, constant_values=1)
    times, sizes, u = {"spmd": [], "numpy": []}, [], spmd.asarray(plain, "x=2")
    for _ in range(10):
        for name, grid in (("spmd", u), ("numpy", plain)):
            start = time.perf_counter()
            jacobi(grid, steps)
            times[name].append(round((time.perf_counter() - start) / steps * 1e3, 4))
        sizes.append(round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, 1))
    np.testing.assert_array_equal(u, plain)
    means = {f"{name}_ms": round(float(np.mean(own)), 4) for name, own in times.items()}
    if not spmd.rank():
        print(json.dumps({"steps": 10 * steps, **means, "spmd_ms_by_tenth": times["spmd"], "resident_mib": sizes}))


if __name__ == "__main__":
    main()
