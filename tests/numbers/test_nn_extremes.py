"""`spmd.nn` at the extremes. The expected values are PyTorch's."""

import json
import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import spmd
from spmd import nn
from support import ROOT, TIMEOUT

FLOATS = [np.float16, bfloat16, np.float32, np.float64]


def results(function, *args, split):
    """What it gives on arrays, on one rank, and with its first argument laid out as `split`."""

    def listed(first, rest):
        return function(first, *rest)

    runs = [spmd.plan(listed, args[0], args[1:], mesh=m, layouts={"first": split}) for m in ("x=1", "x=2")]
    with np.errstate(all="ignore"):
        return [np.asarray(run(args[0], args[1:])).astype(np.float64) for run in (listed, *runs)]


def sequence(values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, -1, 1, 1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mask", [[False, True, True, True], [-np.inf, 0, 0, 0]], ids=["boolean", "added"])
def test_a_query_that_may_look_nowhere_gives_zero_and_no_gradient(mask, dtype):
    def attend(v, q, mask):
        return nn.attention(q, q, v, mask, causal=True)

    def gradients(v, q, mask):
        return np.concatenate(spmd.grad(lambda pair: attend(*pair, mask).sum())((v, q)))

    args = sequence([1, 2, 3, 4], dtype), sequence([0, 0, 0, 0], dtype), np.array(mask)
    for y in results(attend, *args, split="_,x,_,_"):
        np.testing.assert_allclose(y.ravel(), [0, 2, 2.5, 3], rtol=2e-7)
    for grads in results(gradients, *args, split="_,x,_,_"):
        np.testing.assert_allclose(grads.ravel(), [0, 11 / 6, 5 / 6, 1 / 3, 0, 0, 0, 0], rtol=4e-3)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_a_tokenizers_integer_mask_is_refused_with_the_way_out(dtype):
    def attend(v, mask):
        return nn.attention(v[:, :1] * 0, v * 0, v, mask)

    v, mask = sequence([1, 100]), np.array([[1, 0]], dtype)
    for call in (attend, lambda *args: spmd.plan(attend, *args, mesh="x=2")):
        with pytest.raises(spmd.Error, match=r"test_nn_extremes.py:\d+.*mask.astype\(bool\)\[:, None, None, :\]"):
            call(v, mask)
    assert [y.item() for y in results(attend, v, mask.astype(bool)[:, None, None, :], split="_,x,_,_")] == [1] * 3


def test_a_float32_mask_stays_finite_under_float16():
    def attend(v, mask):
        return nn.attention(v[:, :1] * 0, v * 0, v, mask)

    for y in results(attend, sequence([1, 100], np.float16), np.float32([-1e9, -2e9]), split="_,x,_,_"):
        assert y.item() == 1


@pytest.mark.parametrize(("dtype", "offset"), [(bfloat16, 20), (np.float16, 2000), (np.float32, 1e7), (float, 1e15)])
def test_log_softmax_keeps_what_an_offset_would_round_away(dtype, offset):
    x = np.array([offset, offset - 3], dtype)
    for y in results(nn.log_softmax, x, split="x"):
        np.testing.assert_allclose(y, [-0.048587, -3.048587], rtol=4e-3)
    for grad in results(spmd.grad(lambda x: nn.log_softmax(x)[1]), x, split="x"):
        np.testing.assert_allclose(grad, [-0.952574, 0.952574], rtol=4e-3)


@pytest.mark.parametrize("norm", [nn.layer_norm, nn.rms_norm, lambda x: nn.group_norm(x, 1)])
@pytest.mark.parametrize(("dtype", "size"), [(np.float16, 300), (np.float32, 1e30), (np.float64, 1e200)])
def test_a_norm_takes_values_whose_squares_overflow(norm, dtype, size):
    for y in results(norm, np.array([[size, -size]], dtype), split="_,x"):
        np.testing.assert_allclose(y, [[1, -1]], rtol=1e-6)


def test_logsumexp_of_a_likely_class_is_its_log_probability():
    for y in results(nn.logsumexp, np.float32([-1e-10, -50]), split="x"):
        assert y == np.float32(-1e-10)


@pytest.mark.parametrize("padding", [-1, -100, 3])
@pytest.mark.parametrize("lookup", [lambda ids: nn.embedding(np.eye(3), ids), lambda ids: nn.one_hot(ids, 3)])
def test_an_id_outside_the_vocabulary_is_refused(lookup, padding):
    ids = np.array([0, padding])
    for run in (lookup, spmd.plan(lookup, ids, mesh="x=2", layouts={"ids": "x"})):
        with pytest.raises(IndexError, match=f"Id {padding} is out of bounds"):
            run(ids)


# It plants two faults, which a tolerance for half precision or a check of the results alone would miss.
PLANTED = """
import runpy, sys
import numpy as np
from spmd import nn

nn.log_softmax = lambda x, axis: x - nn.logsumexp(x, axis, keepdims=True)
nn.relu = lambda x: np.where(x >= 0, x, 0 * x)
nn.__all__.append("mish")
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_the_comparison_with_pytorch_passes_and_finds_planted_faults_and_a_function_without_a_case():
    cases = "swiglu (3*", "rms_norm (4*", "cross_entropy smoothed", "attention left padding"
    planted = "log_softmax (5*", "relu (3*"
    options = "--quick", "--dtype=bfloat16", *(f"--only={case}" for case in cases + planted)
    line = [sys.executable, "-c", PLANTED, ROOT / "benchmarks" / "nn_extremes.py", *options]
    done = subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 1 and done.stdout, done.stderr
    *lines, last = done.stdout.splitlines()
    assert {line.split()[1] for line in lines if line.startswith("disagree")} == {"log_softmax", "relu"}
    report = json.loads(last)
    assert (report["cases"], report["uncovered"]) == (6, ["mish"]) and report["agree"] > 1000
