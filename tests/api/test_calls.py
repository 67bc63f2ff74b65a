import numpy as np
import pytest

import spmd

X = np.arange(12.0).reshape(6, 2)


def test_a_result_stays_sharded_and_feeds_the_next_call():
    plan = spmd.plan(lambda x: x + 1, X, mesh="dp=2", layouts={"x": "dp,_"})
    first = plan(X)
    second = plan(first)
    assert first.local.tolist() == (X[:3] + 1).tolist()
    np.testing.assert_array_equal(second, X + 2)
    np.testing.assert_array_equal(first, X + 1)


def test_a_result_in_another_layout_is_resharded_on_the_way_in():
    columns = spmd.plan(lambda x: x, X, mesh="dp=2", out_layouts="_,dp")(X)
    np.testing.assert_array_equal(spmd.plan(lambda x: -x, X, mesh="dp=2", layouts={"x": "dp,_"})(columns), -X)


def test_a_donated_array_carries_its_successor_and_cannot_be_used_again():
    plan = spmd.plan(lambda x, y: x - 2 * y, X, X, mesh="dp=2", layouts={"y": "dp,_"}, donate="x")
    first = plan(X, X)
    address = first.local.ctypes.data
    assert plan(first, X).local.ctypes.data == address
    with pytest.raises(spmd.Error, match="was donated"):
        np.asarray(first)


def test_nested_arguments_globs_and_results():
    def function(params, x):
        return {"y": [x @ layer["w"] for layer in params["layers"]], "none": None}

    params = {"layers": [{"w": np.ones((2, 4))}, {"w": np.ones((2, 4))}]}
    layouts = {"params.layers.1.w": [-1, -1], "params.*.w": "_,tp"}
    plan = spmd.plan(function, params, X, mesh="tp=2", layouts=layouts, out_layouts={"y.1": "tp,_"})
    assert [str(layout) for layout in plan.out_layouts["y"]] == ["_,tp", "tp,_"]
    assert plan(params, X)["none"] is None
    assert plan.check(params, X) == 0


def test_a_python_float_may_change_and_keeps_the_arrays_dtype_while_an_integer_is_fixed():
    x = X.astype(np.float32)
    plan = spmd.plan(lambda x, lr, n: x[:n] * (1 - lr), x, 0.5, 2, mesh="dp=2")
    y = np.asarray(plan(x, 0.75, 2))
    assert (y.dtype, y.tolist()) == (np.float32, (x[:2] / 4).tolist())
    with pytest.raises(spmd.Error, match="n was 2 when the function was traced"):
        plan(x, 0.5, 3)


def adds_in_place(x, y):
    x += y


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: spmd.plan(np.negative, X, mesh=2), "is no mesh"),
        (lambda: spmd.plan(lambda x: x, X, X, mesh="dp=2"), "2 arguments do not fit"),
        (lambda: spmd.plan(lambda ws: ws, X, mesh="dp=2", layouts={"w": "dp,_"}), "Did you mean 'ws'"),
        (lambda: spmd.plan(lambda x: spmd.constrain(x, "tp,_"), X, mesh="dp=2"), "no axis 'tp'"),
        (lambda: spmd.plan(lambda x: x, X, mesh="dp=2")(X.T), r"x is float64\[2,6\], but the plan was made for"),
        (lambda: spmd.plan(lambda x: x, np.array(["a"]), mesh="dp=2"), "cannot be sharded"),
        (lambda: spmd.plan(adds_in_place, X, X, mesh="dp=2")(X, X[::-1]), "share memory"),
        (lambda: spmd.from_local([X[:3, :1], X[3:]], "dp=2", "dp,_"), r"shape"),
        (lambda: spmd.from_local(X, "dp=2", "dp,_"), "a block for each of 2 ranks"),
        (lambda: spmd.grad(lambda x: x)(X), "needs one float as the loss"),
    ],
)
def test_a_mistake_names_the_cause_and_the_users_line(mistake, message):
    with pytest.raises(spmd.Error, match=rf"test_calls.py:\d+: .*{message}"):
        mistake()
