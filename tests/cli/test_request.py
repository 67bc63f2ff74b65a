"""No planning option is silently ignored."""

import pytest
from commands import facts, refusal

from support import ROOT

MLP = f"plan {ROOT}/examples/mlp.py:mlp --mesh dp=2,tp=2"


@pytest.mark.parametrize("line", [f"{MLP} --strategy Auto", "plan demo --mesh x=2 --strategy ' AUTO'"])
def test_the_strategy_auto_searches_however_it_is_written(line):
    assert facts(line)["lower_bound_s"] > 0


def test_the_name_that_train_gives_a_searched_pipeline_searches():
    line = "plan demo --mesh pp=2,tp=2 --batch 16"
    named = facts(f"{line} --strategy auto+pp")
    assert named == facts(f"{line} --auto")
    assert named["bytes_by_axes"]["tp"] > 0


@pytest.mark.parametrize("option", ["--dtype float64", "--batch 8", "--seq 8", "--dropout 0.1", "--recompute full"])
def test_a_function_refuses_the_options_of_a_model(option):
    assert refusal(f"{MLP} {option}").startswith(f"{option.split()[0]} is for models")


def test_a_model_refuses_the_options_of_a_function():
    assert refusal("plan demo --mesh tp=2 --layout x=tp").startswith("--layout is for functions")


def test_a_shape_for_a_keyword_only_parameter_is_refused(tmp_path):
    (file := tmp_path / "f.py").write_text("def f(x, *, bias=0):\n    return x + bias\n")
    assert "Make it positional" in refusal(f"plan {file}:f --mesh x=2 --arg x=4 --arg bias=4")
