"""Slips in the README's commands. Each error must name the cause."""

import subprocess
import sys

import pytest
from commands import refusal

from support import ROOT, cli_json

MLP, MESH = "examples/mlp.py:mlp", "--mesh dp=2,tp=2"
TARGETS = (
    "examples/mlp.py", "examples/mlp:mlp", "examples/mpl.py:mlp", "example/mlp.py:mlp", "mlp.py:mlp",
    "examples/mlp.py::mlp", "examples.mlp:mlp", "examples/mlp.py.mlp", "Examples/MLP.py:mlp",
)  # fmt: skip


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        *((f"plan {target} {MESH}", MLP) for target in TARGETS),
        *((f"plan {MLP} {mesh}", MESH) for mesh in ("", "--mesh dp=2", "--mesh pd=2,tp=2")),
        *((f"plan {MLP} {mesh}", "--mesh") for mesh in ("--mesh", "--mesh --auto", "--mseh tp=2")),
        (f"plan {MLP} --mesh dp=2 tp=2", "(tp=2)"),
        *((f"plan {model} {MESH}", "llama3-70b") for model in ("llama3-70B", "llama-70b", "llama3")),
        ("plna demo", "mean 'plan'"),
        ("--mesh tp=2 plan demo", "The command comes first"),
        ("plan", "spmd plan --help"),
        (f"check {MLP}", "--mesh"),
        (f"plan {MLP} {MESH} --html --auto", "--html needs a value"),
        (f"plan demo {MESH} --seq 8k", "--seq"),
        (f"plan demo {MESH} --cluster h10", "'h100'"),
        ("train dmeo", "mean demo?"),
        ("train demo --step 5", "--steps"),
        ("train demo --batch-size 5", "--batch"),
        ("train demo --check=yes", "does not take a value"),
        ("train distilbert/distilgpt2 --data REDME.md", "mean README.md?"),
    ],
)
def test_the_error_names_the_cause(line, advice, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert advice in refusal(line)


def test_a_usage_error_is_json_too():
    assert "--mesh" in cli_json("plan", "demo", "--mseh", "tp=2", status=2)["error"]


def test_help_loads_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "spmd", "--help"], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "doctor" in done.stdout
    assert "typer" in loaded
    assert not loaded & {"numpy", "mpi4py", "llvmlite", "rich.console"}
