"""Fine-tunes distilgpt2 with `spmd train` on 2 ranks, and with transformers on PyTorch with 2 threads.

    python benchmarks/fine_tuning.py TEXT [--rounds N]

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
from pathlib import Path

from contest import best_rounds, in_peer

MODEL, BATCH, SEQ, STEPS = "distilbert/distilgpt2", 4, 256, 7


def in_transformers(text):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(2)
    # Evaluation mode only turns dropout off.
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    tokens = AutoTokenizer.from_pretrained(MODEL)(text.read_text(), return_tensors="pt").input_ids[0]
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
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        return in_transformers(args.text)
    ours = [sys.executable, "-m", "spmd", "train", MODEL, "--data", str(args.text), "--mesh", "x=2", "--auto", "--json"]
    ours += f"--batch {BATCH} --seq {SEQ} --steps {STEPS} --sample-tokens 0".split()
    contestants = {"spmd": (ours, None), "transformers": in_peer("torch", __file__, args.text, "--peer")}
    best = best_rounds(contestants, args.rounds, with_memory)
    ratios = {key: best["transformers"][key] / best["spmd"][key] for key in ("step_ms", "memory_mib")}
    print(json.dumps(best | {"speedup": ratios["step_ms"], "memory_share": 1 / ratios["memory_mib"]}))


if __name__ == "__main__":
    main()
