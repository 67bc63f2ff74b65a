"""Runs NPBench's kernels (github.com/spcl/npbench), unmodified, on `spmd.asarray` arguments on 2 MPI ranks.

python benchmarks/npbench.py CHECKOUT [--only NAME,...]            all 54 at reduced sizes, against NumPy
python benchmarks/npbench.py CHECKOUT --speed [--only NAME,...]    twelve at preset L, beside NumPy and Dask

With --speed, each kernel has fresh processes: one for NumPy on all cores, one for Dask if it is installed, and two
ranks, twice, so that the timed ones find the compiled kernels on disk. A time ends when all results are in memory, and
leaves out making and sharding the arguments. The last line is JSON.
"""

import argparse
import copy
import importlib.util
import json
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import spmd
from spmd.launch.mpirun import command

MESH = "x=2"
STENCILS = ("jacobi_2d", "heat_3d", "fdtd_2d", "hdiff")
TIMED = (*STENCILS, "arc_distance", "compute", "softmax", "cavity_flow", "gemver", "covariance", "k3mm", "atax")
# Preset S, but for these, whose loops go element by element or row by row.
REDUCED = {
    "adi": {"TSTEPS": 2, "N": 20}, "azimint_naive": {"N": 4000, "npt": 20}, "cholesky": {"N": 16},
    "crc16": {"N": 100}, "durbin": {"N": 50}, "gramschmidt": {"M": 14, "N": 12}, "lu": {"N": 16}, "ludcmp": {"N": 16},
    "nussinov": {"N": 16}, "seidel_2d": {"TSTEPS": 3, "N": 14}, "spmv": {"M": 128, "N": 128, "nnz": 512},
    "symm": {"M": 10, "N": 12}, "syr2k": {"M": 10, "N": 12}, "syrk": {"M": 10, "N": 12}, "trisolv": {"N": 100},
    "trmm": {"M": 12, "N": 14}, "scattering_self_energies": {"NE": 3, "NA": 2}, "channel_flow": {"ny": 21, "nx": 21},
    "covariance": {"M": 100, "N": 120}, "correlation": {"M": 100, "N": 120}, "go_fast": {"N": 200},
    "deriche": {"W": 60, "H": 40}, "conv2d_bias": {"H": 12, "W": 12}, "mlp": {"S0": 3000},
}  # fmt: skip
# Steady calls are repeated until they have taken this long together, and the fastest counts.
LEAST_SECONDS, MOST_CALLS = 2.0, 5
# Dask gets this long for a kernel.
DASK_SECONDS = 25


def load(checkout, name, preset, changes):
    """The kernel and its arguments."""
    info = json.loads((checkout / "bench_info" / f"{name}.json").read_text())["benchmark"]
    folder = checkout / "npbench" / "benchmarks" / info["relative_path"]

    def function(suffix, name):
        spec = importlib.util.spec_from_file_location("kernel", folder / f"{info['module_name']}{suffix}.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return getattr(module, name)

    data = info["parameters"][preset] | changes
    if init := info.get("init"):
        # Some draw from NumPy's global generator, which every rank must start alike.
        np.random.seed(0)
        made = function("", init["func_name"])(*(data[x] for x in init["input_args"]))
        data |= dict(zip(init["output_args"], made if len(init["output_args"]) > 1 else [made]))
    return function("_numpy", info["func_name"]), [data[x] for x in info["input_args"]]


def converted(args, convert):
    return [convert(x) if isinstance(x, np.ndarray) and x.ndim else x for x in args]


def results_of(kernel, args):
    """What it returns, and its arguments as it leaves them."""
    returned = kernel(*args)
    return [x for x in (*(returned if isinstance(returned, tuple) else [returned]), *args) if x is not None]


def agree(found, wanted):
    """By NPBench's own rule: close in every element, or in the norm."""
    found, wanted = np.asarray(found), np.asarray(wanted)
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    return np.allclose(wanted, found, 1e-5, 1e-8, True) or np.linalg.norm(wanted - found) < 1e-5 * np.linalg.norm(
        wanted
    )


def check(checkout, names):
    wrong, gathering = [], []
    for name in names:
        kernel, args = load(checkout, name, "S", REDUCED.get(name, {}))
        start = time.perf_counter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            wanted = results_of(kernel, copy.deepcopy(args))
            found = results_of(kernel, converted(args, lambda x: spmd.asarray(x, MESH)))
            same = [agree(x, y) for x, y in zip(found, wanted, strict=True)]
        missing = {str(x.message).split()[1] for x in caught if x.category is spmd.NoRuleWarning}
        wrong += [name] * (not all(same))
        gathering += [name] * bool(missing)
        if not spmd.rank():
            notes = ["agrees" if all(same) else "DIFFERS", *(f"gathers for {x}" for x in missing)]
            print(f"{name:26}{time.perf_counter() - start:6.2f} s  {', '.join(notes)}", flush=True)
    counts = {"kernels": len(names), "agree": len(names) - len(wrong), "never_gather": len(names) - len(gathering)}
    return counts | {"wrong": wrong, "gathering": gathering}


def timed(checkout, name, side):
    """The seconds of the first call and of the fastest later one, and a sample of each result."""
    convert, finish, longest = np.copy, list, float
    if side in ("spmd", "warm-up"):
        from mpi4py import MPI

        convert = lambda x: spmd.asarray(x, MESH)  # noqa: E731
        finish = lambda found: [(x, getattr(x, "layout", None))[0] for x in found]  # noqa: E731
        longest = lambda seconds: MPI.COMM_WORLD.allreduce(seconds, MPI.MAX)  # noqa: E731
    elif side == "dask":
        import dask.array

        convert = lambda x: dask.array.from_array(x, name=False).persist()  # noqa: E731
        finish = lambda found: dask.persist(*found)  # noqa: E731
    # In turn, since making the arguments may take several times their memory.
    for turn in range(2):
        longest(0.0)
        if turn == spmd.rank():
            kernel, args = load(checkout, name, "L", {})
    times = []
    while len(times) < {"warm-up": 1, "dask": 1}.get(side, 2) or (
        side in ("spmd", "numpy") and len(times) <= MOST_CALLS and sum(times[1:]) < LEAST_SECONDS
    ):
        given = found = None
        given, _ = converted(args, convert), longest(0.0)
        start = time.perf_counter()
        found = finish(results_of(kernel, given))
        times.append(longest(time.perf_counter() - start))
    samples = (x[tuple(slice(None, None, n // 7 + 1) for n in x.shape)] for x in found if np.ndim(x))
    return {"first": times[0], "steady": min(times[1:] or times), "samples": [np.asarray(x).tolist() for x in samples]}


def launched(side, *arguments):
    """The last line of a fresh process, or of two ranks."""
    own = [__file__, *map(str, arguments), "--side", side]
    line, environment = ([sys.executable, *own], None) if side in ("numpy", "dask") else command(2, own)
    limit = DASK_SECONDS if side == "dask" else None
    done = subprocess.run(line, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=limit)
    *lines, last = done.stdout.splitlines()
    print(*lines, sep="\n", end="\n" * bool(lines))
    return json.loads(last)


def have_same_samples(first, second):
    return all(agree(x, y) for x, y in zip(first["samples"], second["samples"], strict=True))


def over_dask(checkout, name, numpy):
    """None if Dask fails, takes too long, or gives other results, as where a kernel updates its arguments."""
    try:
        dask = launched("dask", checkout, "--only", name)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired):
        return None
    return numpy["steady"] / dask["first"] if have_same_samples(dask, numpy) else None


def speed(checkout, names, with_dask):
    rows = {}
    for name in names:
        numpy, _, ours = (launched(side, checkout, "--only", name) for side in ("numpy", "warm-up", "spmd"))
        if not have_same_samples(ours, numpy):
            raise SystemExit(f"{name} differs from NumPy.")
        ratios = {
            "steady": numpy["steady"] / ours["steady"],
            "first_call": numpy["first"] / ours["first"],
            "dask": over_dask(checkout, name, numpy) if with_dask else None,
        }
        rows[name] = {"numpy_s": numpy["steady"], "spmd_s": ours["steady"], **ratios}
        print(f"{name:14}", *(f"{key} {x:.3g}" for key, x in rows[name].items() if x), sep="  ", flush=True)

    def mean(key, among):
        own = [rows[name][key] for name in among if name in rows and rows[name][key]]
        return statistics.geometric_mean(own) if own else None

    means = {
        "steady": mean("steady", rows),
        "stencils": mean("steady", STENCILS),
        "first_call": mean("first_call", rows),
    }
    dask = {"dask": mean("dask", rows), "dask_finished": sum(bool(x["dask"]) for x in rows.values())}
    return means | {"worst": min(x["steady"] for x in rows.values()), **dask, "kernels": rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--no-dask", action="store_true")
    parser.add_argument("--only", type=lambda text: text.split(","))
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    names = options.only or (TIMED if options.speed else sorted(x.stem for x in checkout.glob("bench_info/*.json")))
    if not names:
        raise SystemExit(f"{checkout} is no checkout of NPBench.")
    if options.side:
        found = check(checkout, names) if options.side == "check" else timed(checkout, names[0], options.side)
    elif options.speed:
        found = speed(checkout, names, not options.no_dask and importlib.util.find_spec("dask"))
    else:
        found = launched("check", checkout, "--only", ",".join(names))
    if not spmd.rank():
        print(json.dumps(found))
    sys.exit(bool(found.get("wrong")) and not options.side)


if __name__ == "__main__":
    main()
