"""Under --json, stdout is one line of JSON and nothing else."""

import json

import pytest

from spmd.cli.parsing import COMMANDS
from support import run_cli

TALKS = """
import os
print("imported")
def f(x):
    os.write(1, b"traced")
    return x.sum()
"""
FUNCTION = "talks.py:f --arg x=4,4 --mesh a=2 --layout x=a,_"
GOOD = {
    "plan": f"{FUNCTION} --html page.html",
    "check": FUNCTION,
    "train": "demo --mesh dp=2 --steps 1 --sample-tokens 0",
    "sweep": "demo --gpus 1 --batch 2 --open 1",
    "export": "demo --mesh dp=2 --to torch",
    "rule": "",
    "reshard": "--mesh a=2 --shape 4,4 --from a,_ --to _,a",
    "calibrate": "demo --from-run 0.01 --mesh dp=1 --batch 4 --seq 8 --cluster cpu",
    "doctor": "",
}
BAD = [*(f"{name} --no-such-option" for name in COMMANDS), "tran", "train demo --mesh dp=2 --data talks.py --seq 64"]


def output_of(line, folder):
    (folder / "talks.py").write_text(TALKS)
    done = run_cli(*line.split(), "--json", cwd=folder)
    assert done.stdout.count("\n") == 1 and done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("name", COMMANDS)
def test_good_input(name, tmp_path):
    status, content = output_of(f"{name} {GOOD[name]}", tmp_path)
    assert content and "error" not in content and (status == 0 or name == "doctor")


@pytest.mark.parametrize("line", BAD)
def test_bad_input(line, tmp_path):
    status, content = output_of(line, tmp_path)
    assert status == 2 and "without a result" not in content["error"]
