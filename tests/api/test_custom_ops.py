import numpy as np
import pytest

import spmd
from support import kinds


def declare_distance(**roles):
    @spmd.op("m k, n k -> m n", **roles)
    def distance(x, y, *, power=2):
        return (np.abs(x[:, None] - y) ** power).sum(-1)

    return distance


def test_one_declaration_plans_runs_and_differentiates():
    distance = declare_distance(summed="k")

    @distance.gradient
    def _(dy, x, y, *, power):
        apart = x[:, None] - y
        slope = dy[..., None] * power * np.sign(apart) * np.abs(apart) ** (power - 1)
        return slope.sum(1), -slope.sum(0)

    assert spmd.verify(distance, power=3) > 50
    x, y = np.random.default_rng(0).normal(size=(2, 5, 7))
    plan = spmd.plan(distance, x, y, mesh="tp=3", layouts={"x": "_,tp"})
    assert kinds(plan) == ["all_reduce"]
    plan.check(x, y)
    spmd.plan(spmd.grad(lambda x, y: distance(x, y).max()), x, y, mesh="tp=3", layouts={"y": "tp,_"}).check(x, y)


@pytest.mark.parametrize(
    ("declared", "counter_example"),
    [
        (spmd.op("m n -> m n")(lambda x: x.cumsum(1)), r"allows \[_,x\] -> \[_,x\]"),
        (spmd.op("m k -> m", summed="k")(lambda x: x.max(1, initial=-9)), r"allows \[_,x\] -> \[_/sum:x\]"),
        (spmd.op("n -> n", linear="x")(lambda x: x + 1), r"allows \[_/sum:x\] -> \[_/sum:x\]"),
    ],
    ids=["passed-through", "summed", "linear"],
)
def test_a_wrong_declaration_gets_a_counter_example(declared, counter_example):
    with pytest.raises(spmd.CheckError, match=counter_example + r".*result 0\[.* in one process.*operands have shapes"):
        spmd.verify(declared)


def test_a_wrong_gradient_is_caught():
    cube = spmd.op("... -> ...")(lambda x: x**3)
    cube.gradient(lambda dy, x: 2 * dy * x**2)
    with pytest.raises(spmd.CheckError, match="finite differences"):
        spmd.verify(cube)


def test_a_kernel_that_breaks_its_signature_is_refused():
    with pytest.raises(spmd.Error, match=r"returned float64\[3\] where its declaration promises float64\[2\]"):
        spmd.op("m n -> m")(lambda x: x.sum(0))(np.ones((2, 3)))


@pytest.mark.parametrize("signature", ["m k", "m -> m -> m", "m m -> m", "(m -> m", "m$ -> m", "a, b, c -> a"])
def test_a_malformed_signature_is_refused(signature):
    with pytest.raises(spmd.Error, match="signature"):
        spmd.op(signature)(lambda x: x)
