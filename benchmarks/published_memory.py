"""Predicted activation memory against the formulas of Korthikanti et al., arXiv 2205.05198, figure 1.

python benchmarks/published_memory.py PATH [--only GLOB]

PATH is that of published_runs.py. The figure is the most that any stage keeps for its backward passes.
"""

import argparse
import json
from pathlib import Path

from published_runs import planned, read_runs, summary

from spmd.planner.memory import memories_of

CASES = {"activations": {}, "activations_without_sp_or_recompute": {"sequence_parallel": False, "recompute": "none"}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--only", default="*", metavar="GLOB")
    options, errors = parser.parse_args(), []
    for run in read_runs(options.path, options.only):
        for name, changes in CASES.items() if "figure_1_gib" in run else ():
            stages = memories_of(planned(run | changes)[0]._lowered.program)
            ours, theirs = max(x.held["activations"].max() for x in stages) / 2**30, run["figure_1_gib"][name]
            errors.append(float(ours / theirs - 1))
            print(f"{run['id']:24} {name:36} {theirs:7.2f} GiB  predicted {ours:7.2f}  {errors[-1]:+.1%}", flush=True)
    print(json.dumps(summary(errors)))


if __name__ == "__main__":
    main()
