"""`spmd.torch.parallelize` under torchrun, against the module that is not sharded."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import architectures

from support import RUNS_ALL, TIMEOUT, slow

CASES = Path(__file__).with_name("parallel_cases.py")
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
CLUSTER = "[device]\nbandwidth = 1e6\nlatency = 0\n[within_node]\nlatency = 0\n"


def last_lines(count, *arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    line = [sys.executable, *arguments]
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=2 * TIMEOUT)
    assert done.returncode == 0, done.stderr[-3000:]
    return [*map(json.loads, done.stdout.splitlines()[-count:])]


def on_gloo(launch, meshes, names, folder):
    (folder / "cluster.toml").write_text(CLUSTER)
    found = last_lines(len(meshes), *launch, CASES, " ".join(meshes), folder, *names)
    faults = [x for outcomes in found for x in outcomes.values() if x != "ok"]
    assert found == [dict.fromkeys(names, "ok")] * len(meshes), "\n".join(faults)


def test_what_a_training_script_does(tmp_path):
    on_gloo(TORCHRUN, ["x=2"], re.findall(r"def case_(\w+)", CASES.read_text()), tmp_path)


def test_architectures_searched_and_under_a_named_strategy(tmp_path):
    names = architectures.NAMES if RUNS_ALL else ["gemma3", "gpt2", "t5", "resnet"]
    on_gloo((), ["fsdp=1,tp=2"] * RUNS_ALL + ["fsdp=2,tp=2"], names, tmp_path)


def test_real_weights(tmp_path):
    on_gloo(TORCHRUN, ["x=2"], [*architectures.PRETRAINED] if RUNS_ALL else ["google-t5/t5-small"], tmp_path)


@slow
def test_a_step_of_8b_touches_no_value_on_the_host():
    (found,) = last_lines(1, CASES.with_name("fake_ranks.py"))
    assert (found["loss"], found["shares"]) == ("meta", [1 / 64])
    ops = found["ops"]
    assert not [name for name in ops if name.endswith("cpu+meta")]
    # The ranks' check that they make the same call is all that runs on the CPU.
    assert sum(count for name, count in ops.items() if name.endswith("on cpu")) < 20
    assert ops["aten::mm.out on meta"] == 3 * (7 * 32 + 1)
    assert ops["c10d::_reduce_scatter_base_ on meta"] > 32 * 11 < ops["c10d::_allgather_base_ on meta"]
