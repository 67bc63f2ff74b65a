"""`Layouts` trains a transformers model as the unsharded one trains, or refuses. The cases run on two gloo ranks."""

import json
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

from spmd.export.layouts import exported
from spmd.mesh.process_mesh import parse_mesh
from spmd.train.hub.sources import ARCHITECTURES
from spmd.train.model import Config
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from support import TIMEOUT

SIZES = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 1, "vocab_size": 61}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "llama": SIZES,
    "qwen2": SIZES | {"tie_word_embeddings": True},
}
STRATEGIES = {"zero": ("zero", "dp=2"), "fsdp": ("fsdp", "fsdp=2"), "tp": ("tp", "tp=2")}


def write_exports(folder):
    for model, sizes in CONFIGS.items():
        (folder / model).mkdir()
        (folder / model / "config.json").write_text(json.dumps(config := {"model_type": model, **sizes}))
        step = TrainStep(ARCHITECTURES[model](Config(config, "config")), 4, 8)
        for name in STRATEGIES:
            strategy, mesh = STRATEGIES[name]
            plan = step.plan(parallelism(strategy, parse_mesh(mesh)))
            content = exported(plan._lowered.chosen.lowered, model, "torch")
            (folder / f"{model}-{name}.json").write_text(json.dumps(content))


REFUSED = {
    "own batches of other lengths": "different shapes",
    "own *": "Pass the whole batch",
    "optimizer made first": "Make it after",
    "save_pretrained": "pass state_dict=state",
    "checkpointing, reentrant": "use_reentrant=False",
    "generate": "no key-value cache",
    "applied twice": "already a DTensor",
    "another model's optimizer": "Call apply on its model first",
    "RMSprop prepared": "without prepare",
    "fused SGD, *": "without fused=True",
    "GradScaler, fused, *-zero": "without fused=True",
    "Adafactor, *p": "Use AdamW",
}


def test_each_way_to_train_gives_the_unsharded_weights_or_is_refused(tmp_path):
    write_exports(tmp_path)
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    line = [sys.executable, *launch, Path(__file__).with_name("torch_cases.py"), tmp_path]
    done = subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout.splitlines()[-1])

    def is_right(name, outcome):
        if way_out := next((text for glob, text in REFUSED.items() if fnmatch(name, glob)), None):
            return str(outcome).startswith("spmd.errors.Error: torch_cases.py") and way_out in outcome
        return not isinstance(outcome, str) and outcome < 1e-6

    assert first == second and len(first) > 85
    assert {name: outcome for name, outcome in first.items() if not is_right(name, outcome)} == {}
