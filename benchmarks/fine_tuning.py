"""Fine-tunes a model with `spmd train` on 2 ranks, and with transformers on PyTorch with 2 threads.

    python benchmarks/fine_tuning.py TEXT [--model NAME] [--imported] [--rounds N] [--layout OPTIONS]

The floor is the step's matrix products alone, half of the rows in each of two processes. With --imported, spmd
takes the model from transformers, as it does those that are not built in.
Both take 4 sequences of 256 tokens in float32, with no dropout, a clip at 1.0 and AdamW (PyTorch's fused one).
A round is the median of six steps after the first. Memory is the sum of the high-water marks of resident memory
of all the command's processes, launchers included.
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from contest import best_rounds, on_two_ranks

BATCH, SEQ, STEPS = 4, 256, 7


def in_transformers(name, text):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(2)
    # Evaluation mode only turns dropout off.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(name)(text.read_text(), return_tensors="pt").input_ids[0]
    optimizer, times = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for _ in range(STEPS):
        ids = torch.stack([tokens[start : start + SEQ + 1] for start in torch.randint(len(tokens) - SEQ, (BATCH,))])
        start = time.perf_counter()
        optimizer.zero_grad()
        logits = model(ids[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(json.dumps({"step_ms": 1e3 * statistics.median(times[1:])}))


def train_words(layout, name, text):
    sizes = f"--batch {BATCH} --seq {SEQ} --steps {STEPS} --dropout 0 --sample-tokens 0 --json"
    return ["train", name, "--data", str(text), *layout.split(), *sizes.split()]


def imported(layout, name, text):
    from spmd.cli.main import run
    from spmd.train.hub.sources import ARCHITECTURES

    ARCHITECTURES.clear()
    ARCHITECTURES["none"] = None
    run(train_words(layout, name, text))


def floor(name, text):
    """Attention counts in full, although a causal kernel needs half of it."""
    import numpy as np

    import spmd
    from spmd.train.hub.sources import find_model

    model, rows, rng = find_model(name, False).model, BATCH * SEQ // 2, np.random.default_rng(0)
    shapes = Counter((rows, *x.shape[:: 1 if x.outputs else -1]) for x in model.weights().values() if x.is_linear)
    maps, dim = model.layers * model.heads * BATCH // 2, model.hidden // model.heads
    shapes.update({(rows, model.hidden, model.vocab): 1, (SEQ, dim, SEQ): maps, (SEQ, SEQ, dim): maps})
    products, times = [], []
    for (m, k, n), count in shapes.items():
        x, w, y = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n), (m, n)))
        products += [(x, w, np.empty_like(y)), (y, w.T, np.empty_like(x)), (x.T, y, np.empty_like(w))] * count
    for _ in range(STEPS):
        start = time.perf_counter()
        for a, b, out in products:
            np.matmul(a, b, out=out)
        times.append(time.perf_counter() - start)
    if spmd.rank() == 0:
        print(json.dumps({"step_ms": 1e3 * statistics.median(times[1:])}))


def note_peaks(pid, peaks):
    with contextlib.suppress(OSError, TypeError):
        peaks[pid] = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                note_peaks(child, peaks)


def with_memory(name, line, environment):
    peaks = {}
    with tempfile.TemporaryFile("w+") as out, subprocess.Popen(line, env=environment, stdout=out, stderr=out) as job:
        while job.poll() is None:
            note_peaks(job.pid, peaks)
            time.sleep(0.5)
        out.seek(0)
        text = out.read()
    if job.returncode:
        sys.exit(f"{name} failed:\n{text[-2000:]}")
    report = json.loads([line for line in text.splitlines() if line.startswith("{")][-1])
    return {"step_ms": report["step_ms"], "memory_mib": round(sum(peaks.values()) / 1024)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--imported", action="store_true")
    parser.add_argument("--layout", default="--mesh x=2 --auto")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        parts = {"transformers": in_transformers, "floor": floor, "imported": partial(imported, args.layout)}
        return parts[args.part](args.model, args.text)
    shared = [__file__, str(args.text), "--model", args.model, f"--layout={args.layout}", "--part"]
    ours = [sys.executable, "-m", "spmd", *train_words(args.layout, args.model, args.text)], None
    contestants = {
        "spmd": on_two_ranks(*shared, "imported") if args.imported else ours,
        "floor": on_two_ranks(*shared, "floor"),
        "transformers": ([sys.executable, *shared, "transformers"], None),
    }
    best = best_rounds(contestants, args.rounds, with_memory)
    ratios = {key: best["transformers"][key] / best["spmd"][key] for key in ("step_ms", "memory_mib")}
    over_floor = best["spmd"]["step_ms"] / best["floor"]["step_ms"]
    summary = {"speedup": ratios["step_ms"], "memory_share": 1 / ratios["memory_mib"], "over_floor": over_floor}
    print(json.dumps(best | summary))


if __name__ == "__main__":
    main()
