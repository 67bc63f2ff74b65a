"""The bytes that the named strategies move, and the time that planning them takes, here and in an older checkout.

    python benchmarks/strategy_bytes.py OLD_CHECKOUT [MODEL ...]

Each case is one `spmd plan`. A process of each checkout plans it in turn, and its CPU time is counted.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# So narrow that a few more bytes for each token would show.
SMALL_LLAMA = {
    "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 256,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64,
}  # fmt: skip
SMALL = (
    "dp=2", "zero=2", "fsdp=3", "tp=2", "tp=2 --strategy tp+sp", "cp=2", "pp=2", "dp=2,tp=2", "dp=2,pp=2",
    "fsdp=2,tp=2 --strategy fsdp+tp+sp", "zero=2,cp=2", "tp=2,pp=2 --strategy tp+sp+pp", "dp=2,fsdp=2,tp=2",
    "dp=2,tp=2 --accumulate 2 --dropout 0.1", "fsdp=2,cp=2 --accumulate 2 --recompute full",
)  # fmt: skip
ALL_DTYPES, LARGE = ("float32", "bfloat16", "float16", "float64"), "--cluster h100 --seq 8192 --memory 1000TB"
# For each model: its options, the meshes with theirs, and the dtypes.
MODELS = {
    "demo": ("--batch 8", SMALL, ALL_DTYPES),
    "small-llama": ("--batch 8", SMALL, ALL_DTYPES),
    "llama3-8b": (
        f"{LARGE} --batch 64",
        ("zero=64", "fsdp=64", "dp=8,tp=8", "fsdp=4,cp=2,tp=8 --strategy fsdp+cp+tp+sp", "dp=4,pp=4,tp=2"),
        ALL_DTYPES[:3],
    ),
    "llama3-70b": (f"{LARGE} --batch 64", ("fsdp=32,tp=8 --strategy fsdp+tp+sp", "zero=8,pp=4,tp=8"), ("bfloat16",)),
    "llama3-405b": (f"{LARGE} --batch 512", ("dp=16,fsdp=32,tp=8 --strategy dp+fsdp+tp+sp",), ("bfloat16",)),
}


def serve():
    """Plans each line of arguments that it reads."""
    import spmd
    from spmd.cli.main import main as command

    print(json.dumps({"file": spmd.__file__}), flush=True)
    for line in sys.stdin:
        start = time.process_time()
        sys.argv[1:] = ["plan", *json.loads(line), "--json"]
        with contextlib.suppress(SystemExit):
            command()
        print(json.dumps({"seconds": time.process_time() - start}), flush=True)


def start(checkout, stack):
    line, environment = [sys.executable, "-P", __file__, checkout, "--serve"], {"PYTHONPATH": str(checkout)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    job = stack.enter_context(subprocess.Popen(line, env=os.environ | environment, **pipes))
    if not Path(found := answer(job)["file"]).is_relative_to(checkout / "spmd"):
        sys.exit(f"{found} was imported, which is not in {checkout}.")
    return job


def answer(job):
    """The next line of JSON."""
    found = next((json.loads(line) for line in job.stdout if line[0] == "{"), {"error": "Planning failed."})
    return sys.exit(found["error"]) if "error" in found else found


def measure(model, target, jobs):
    (options, meshes, dtypes), pairs = MODELS[model], []
    for mesh, dtype in itertools.product(meshes, dtypes):
        pair = {}
        for side, job in jobs.items():
            words = f"--mesh {mesh} --dtype {dtype} {options}".split()
            print(json.dumps([target, *words]), file=job.stdin, flush=True)
            plan = answer(job)
            pair[side] = {"bytes": plan["bytes_received"], "peak": plan["peak_bytes"], **answer(job)}
        pairs.append(pair)
        ratios = (f"{key} {pair['new'][key] / pair['old'][key]:.4f}" for key in ("bytes", "peak", "seconds"))
        print(f"{model:12} {mesh:48} {dtype:9} new / old:", *ratios, sep="  ", flush=True)
    worst = {f"worst_{k}_ratio": round(max(x["new"][k] / x["old"][k] for x in pairs), 5) for k in ("bytes", "peak")}
    seconds = {f"{side}_planning_s": round(sum(x[side]["seconds"] for x in pairs), 1) for side in jobs}
    return {"cases": len(pairs), **worst, **seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=Path, metavar="OLD_CHECKOUT")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve()
    if not (args.old / "spmd").is_dir():
        parser.error(f"{args.old} is no checkout of spmd.")
    if unknown := {*args.models} - MODELS.keys():
        parser.error(f"There is no model {min(unknown)!r}. Choose from {', '.join(MODELS)}.")
    with contextlib.ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "config.json")
        config.write_text(json.dumps(SMALL_LLAMA))
        checkouts = {"old": args.old.resolve(), "new": Path(__file__).resolve().parent.parent}
        jobs = {side: start(checkout, stack) for side, checkout in checkouts.items()}
        results = {x: measure(x, str(config) if x == "small-llama" else x, jobs) for x in args.models or MODELS}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
