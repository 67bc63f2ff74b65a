"""The time and memory that planning a 2-D stencil under `spmd.scan` takes, for few steps and for many.

    python benchmarks/scan.py [--runs 5]

Each run is a process of its own, and the lengths take turns. The time is that of `spmd.plan` alone.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time

LENGTHS = (10, 100_000)


def planned(length):
    import spmd

    def step(u, _):
        new = u.copy()
        new[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
        return new, None

    plan, grid, start = spmd.plan, spmd.ArraySpec((4096, 4096)), time.perf_counter()
    plan(lambda u: spmd.scan(step, u, length=length)[0], grid, mesh="x=2,y=2", layouts={"u": "x,y"}).summary()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--length", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.length:
        return print(json.dumps(planned(args.length)))
    lines = [[sys.executable, __file__, "--length", str(length)] for length in LENGTHS]
    runs = [[json.loads(subprocess.check_output(line)) for line in lines] for _ in range(args.runs)]
    few, many = ([*map(statistics.median, zip(*own))] for own in zip(*runs))
    ratios = {"time_ratio": round(many[0] / few[0], 3), "memory_ratio": round(many[1] / few[1], 3)}
    print(json.dumps({"seconds": [few[0], many[0]], "resident_bytes": [few[1], many[1]], **ratios}))


if __name__ == "__main__":
    main()
