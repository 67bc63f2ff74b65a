"""Times `spmd plan` on transformers' Llama-3 8B as a whole command, beside the built-in model.

python benchmarks/torch_plan.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from spmd.train.defaults import PRESETS

OPTIONS = "--mesh dp=8,tp=8 --cluster h100 --auto --json"
SIZES = "--batch 64 --seq 8192"
MODULE = f"""
import torch, transformers

with torch.device("meta"):
    config = transformers.AutoConfig.for_model(**{PRESETS["llama3-8b"]!r}, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def model_args():
    return dict.fromkeys(("input_ids", "labels"), torch.zeros(64, 8192, dtype=torch.long, device="meta"))
"""


def measured(line):
    start = time.perf_counter()
    job = subprocess.Popen([sys.executable, "-m", "spmd", "plan", *line.split()], stdout=subprocess.PIPE, text=True)
    step_s = json.loads(job.stdout.read().splitlines()[-1])["step_s"]
    usage = os.wait4(job.pid, 0)[2]
    return {"seconds": round(time.perf_counter() - start, 2), "mib": usage.ru_maxrss >> 10, "step_s": step_s}


def main():
    with tempfile.TemporaryDirectory() as folder:
        # The built-in model lacks this key, which transformers ignores.
        (config := Path(folder, "config.json")).write_text(
            json.dumps(PRESETS["llama3-8b"] | {"rope_interleaved": None})
        )
        (module := Path(folder, "llama.py")).write_text(MODULE)
        targets = {"built_in": f"llama3-8b {SIZES}", "config": f"{config} {SIZES}", "module": f"{module}:model"}
        found = {name: measured(f"{target} {OPTIONS}") for name, target in targets.items()}
    ratios = {name: round(x["step_s"] / found["built_in"]["step_s"], 4) for name, x in found.items()}
    print(json.dumps(found | {"step_ratios": ratios}))


if __name__ == "__main__":
    main()
