"""`spmd.torch.parallelize` under torchrun, against the module that is not sharded."""

import json
import re
import subprocess
import sys
from pathlib import Path

import architectures
import pytest

from support import TIMEOUT

CASES = Path(__file__).with_name("parallel_cases.py")
CLUSTER = "[device]\nbandwidth = 1e6\nlatency = 0\n[within_node]\nlatency = 0\n"


def last_line(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=2 * TIMEOUT)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def on_gloo(ranks, mesh, names, folder):
    (folder / "cluster.toml").write_text(CLUSTER)
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    outcomes = last_line(*launch, CASES, mesh, folder, *names)
    assert outcomes == dict.fromkeys(names, "ok"), "\n".join(x for x in outcomes.values() if x != "ok")


def test_what_a_training_script_does(tmp_path):
    on_gloo(2, "x=2", re.findall(r"def case_(\w+)", CASES.read_text()), tmp_path)


@pytest.mark.parametrize(("ranks", "mesh"), [(2, "fsdp=1,tp=2"), (4, "fsdp=2,tp=2")])
def test_architectures_searched_and_under_a_named_strategy(ranks, mesh, tmp_path):
    on_gloo(ranks, mesh, architectures.NAMES, tmp_path)


def test_real_weights(tmp_path):
    on_gloo(2, "x=2", [*architectures.PRETRAINED], tmp_path)


def test_a_step_of_8b_touches_no_value_on_the_host():
    found = last_line(CASES.with_name("fake_ranks.py"))
    assert (found["loss"], found["shares"]) == ("meta", [1 / 64])
    ops = found["ops"]
    assert not [name for name in ops if name.endswith("cpu+meta")]
    # The ranks' check that they make the same call is all that runs on the CPU.
    assert sum(count for name, count in ops.items() if name.endswith("on cpu")) < 20
    assert ops["aten::mm.out on meta"] == 3 * (7 * 32 + 1)
    assert ops["c10d::_reduce_scatter_base_ on meta"] > 32 * 11 < ops["c10d::_allgather_base_ on meta"]
