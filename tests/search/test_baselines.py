"""A search is never worse than propagation or a named strategy, and its bound is below them all."""

import warnings

import numpy as np
import pytest
import random_programs
from random_draws import random_layout

import spmd
from spmd.mesh.process_mesh import parse_mesh
from spmd.planner import reshard_tree
from spmd.planner.search import solve
from spmd.train.baselines import named_strategies
from spmd.train.hub.sources import find_model
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism

ROUNDING = 1 + 1e-9


def assert_no_worse(searched, other):
    assert searched.lower_bound_s <= searched.objective_s <= other.objective_s * ROUNDING
    assert searched.step_s <= 1.01 * other.step_s


def test_a_reshape_whose_best_layout_splits_an_inner_factor():
    x, options = spmd.ArraySpec((6, 3_000_000), np.float32), {"mesh": "x=2", "layouts": {"x": "_,x"}}
    searched, propagated = (
        spmd.plan(lambda x: np.tanh(x.reshape(-1)), x, auto=auto, **options) for auto in (True, False)
    )
    assert_no_worse(searched, propagated)
    assert not searched.collectives


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs(first):
    for seed in range(first, first + 10):
        program = random_programs.Program(seed)
        d, mesh, arrays = program.draw, program.mesh, program.arrays
        layouts = {f"arrays.{n}": random_layout(d, mesh, x.shape) for n, x in enumerate(arrays)}
        with warnings.catch_warnings(action="ignore"):
            searched, propagated = (
                spmd.plan(program.with_gradients, *arrays, mesh=mesh, layouts=layouts, strict=True, **options)
                for options in ({"auto": True, "time_limit": 0.05}, {})
            )
            assert_no_worse(searched, propagated)
            searched.check(*arrays)


@pytest.mark.parametrize("mesh", ["pp=2,dp=2", "pp=2,tp=2", "dp=2,cp=2"])
def test_a_model_on_named_axes(mesh):
    step, auto = TrainStep(find_model("demo", with_weights=False).model, 16, 64), parallelism("auto", parse_mesh(mesh))
    searched, named = step.plan(auto, auto=True), named_strategies(auto)
    assert named
    for strategy in named:
        assert_no_worse(searched, step.plan(strategy))


def test_five_axes():
    def mlp(x, up, down):
        return np.tanh(x @ up) @ down

    args = [np.random.default_rng(0).normal(size=shape) for shape in ((4, 8, 6), (6, 8), (8, 6))]
    options = {"mesh": "a=2,b=2,c=2,d=2,e=2", "layouts": {"x": "a+b,c,_", "up": "_,d+e"}}
    searched = spmd.plan(mlp, *args, auto=True, time_limit=1, **options)
    assert_no_worse(searched, spmd.plan(mlp, *args, **options))
    assert searched.check(*args) < 1e-12


@pytest.mark.parametrize("auto", [False, True])
def test_the_work_for_shifted_slices_grows_with_their_number(auto, monkeypatch):
    compared, contains = [], reshard_tree.contains
    monkeypatch.setattr(reshard_tree, "contains", lambda *pair: compared.append(pair) or contains(*pair))

    def comparisons(n):
        x = np.random.default_rng(0).normal(size=400 + n + auto)
        compared.clear()
        plan = spmd.plan(lambda x: sum(x[i : i + 400] for i in range(n)), x, mesh="x=4", layouts={"x": "x"}, auto=auto)
        assert len(plan.collectives) == 1 and plan.check(x) < 1e-12
        return len(compared)

    assert comparisons(80) < 2.5 * comparisons(40)


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_the_search_prices_a_plan_as_the_lowered_program_costs(micro_batches, monkeypatch):
    """The bound that users see is cut off at the objective, which would hide a price that is too high."""
    pairs, lowered = [], solve._Search._lowered

    def noted(search, picks):
        chosen = lowered(search, picks)
        by_class = picks[[members[0] for members in search.model.folding.members]]
        pairs.append((search.model.seconds(by_class), chosen.objective))
        return chosen

    monkeypatch.setattr(solve._Search, "_lowered", lambda search, picks, *_: noted(search, picks))
    model = find_model("demo", with_weights=False).model.with_layers(range(4), False)
    TrainStep(model, 512, 64, micro_batches=micro_batches).plan(parallelism("auto", parse_mesh("x=4")), auto=True)
    assert pairs and all(priced == pytest.approx(objective, rel=1e-3) for priced, objective in pairs)
