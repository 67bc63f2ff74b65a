"""`spmd.torch.parallelize` under torchrun, against the module that is not sharded."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import TIMEOUT

CASES = Path(__file__).with_name("parallel_cases.py")
CLUSTER = "[device]\nbandwidth = 1e6\nlatency = 0\n[within_node]\nlatency = 0\n"


@pytest.mark.parametrize(
    ("mesh", "ranks", "names"),
    [
        ("x=2", 2, re.findall(r"def case_(\w+)", CASES.read_text())),
        ("x=2", 2, ["gemma3", "bert", "whisper", "resnet"]),
        ("x=2,y=2", 4, ["mistral"]),
    ],
    ids=["usage", "architectures", "two axes"],
)
def test_on_gloo_ranks(mesh, ranks, names, tmp_path):
    (tmp_path / "cluster.toml").write_text(CLUSTER)
    line = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    done = subprocess.run([*line, CASES, mesh, tmp_path, *names], capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert outcomes == dict.fromkeys(names, "ok"), "\n".join(x for x in outcomes.values() if x != "ok")
