import numpy as np
import pytest

import spmd
from support import cli_json


def test_a_run_that_diverges_stops_before_it_saves_and_names_the_op(tmp_path):
    saving = "--save", tmp_path, "--save-every", 1
    error = cli_json("train", "demo", "--seq", 8, "--lr", 1e30, "--debug-nans", *saving, status=2)["error"]
    assert "The loss is nan at step 2" in error
    assert "first made by" in error and "gpt2.py:" in error
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000001"]


def test_an_update_that_overflows_is_not_saved(tmp_path):
    run = "--seq", 8, "--steps", 1, "--lr", 1e30, "--weight-decay", 1e30, "--save", tmp_path
    assert "is not finite after step 1" in cli_json("train", "demo", *run, status=2)["error"]
    assert not list(tmp_path.iterdir())


def test_the_variable_lets_float16_overflow_as_the_option_does(monkeypatch):
    monkeypatch.setenv("SPMD_DEBUG_NANS", "1")
    report = cli_json(
        "train", "demo", "--steps", 1, "--seq", 1, "--batch", 1, "--dtype", "float16", "--sample-tokens", 0
    )
    assert report["grad_norms"] == [None]


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("SPMD_DEBUG_NANS", "1")
    with np.errstate(all="ignore"):
        yield lambda function, x: spmd.plan(function, x, mesh="x=2", layouts={"x": "x"})(x)


def test_a_nan_that_reaches_no_result_is_passed_over(run):
    def masked(x):
        return np.where(x > 0, np.log(x), 0).sum()

    assert float(run(masked, np.array([-1.0, 1]))) == 0
    with pytest.raises(spmd.Error, match=r"first made by sqrt at test_divergence.py"):
        run(lambda x: masked(x) + np.sqrt(x).sum(), np.array([-1.0, 1]))


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: x * 2, [1, np.nan], "came in with the argument x"),
        (lambda x: np.exp(x) * 0, [1, 1e3], "by multiply .* out of an infinity that was first made by exp"),
        (lambda x: x.sum(), [np.inf, -np.inf], "by all_reduce"),
        (spmd.grad(lambda x: (np.sqrt(x) * x).sum()), [0, 1], "in the backward pass"),
    ],
)
def test_the_origin_of_a_nan(run, function, x, message):
    with pytest.raises(spmd.Error, match=message):
        run(function, np.array(x, float))
