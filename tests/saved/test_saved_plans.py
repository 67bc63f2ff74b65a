"""Saved plans: they give the same plan back, they are verified, and they cannot run code."""

import functools
import json
import runpy
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import random_programs

import spmd
from spmd.api.planning import load_plan
from spmd.api.saving import is_saved_plan
from spmd.graph.ir import marked
from spmd.planner.saved import schema, values, writing
from spmd.planner.saved.reading import is_legal
from spmd.rules.op import OPS
from spmd.rules.ops.chain import fused
from spmd.rules.strategies import Strategy, legal_strategies
from spmd.sim import verify
from spmd.train.hub.sources import find_model
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from support import ROOT, repeat, run_ranks

SAMPLE = Path(__file__).parent / "plan-v1.json"
RNG = np.random.default_rng(0)
X, W1, W2 = RNG.normal(size=(6, 4)), RNG.normal(size=(4, 10)), RNG.normal(size=(10, 3))
pytestmark = pytest.mark.filterwarnings("ignore::spmd.NoRuleWarning")


def mlp(x, w1, w2):
    return np.maximum(x @ w1, 0.5) @ w2


def sampled(state, x, rounds):
    """The function of the committed sample."""
    total = repeat(rounds, lambda index, total: total + np.tanh(x @ state["w"]).sum(0) * index, np.zeros(10))
    far = spmd.constrain(x[1:] - x[:-1], "y,_", spmd.ProcessMesh([2, 3], y=2))
    slope = spmd.grad(lambda w: spmd.nn.cross_entropy(x @ w, np.arange(6)))(state["w"])
    return {"w": state["w"] - 0.1 * slope}, [total, np.median(far.astype(np.float32), axis=0)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


@pytest.fixture
def content(path):
    spmd.Plan.save(spmd.plan(mlp, X, W1, W2, mesh="dp=2,tp=2", layouts={"x": "dp,_", "w1": "_,tp"}), path)
    return json.loads(path.read_text())


def reloaded(plan, path, **loading):
    plan.save(path)
    return load_plan(path, **loading)


def load_edited(content, path, signed=False):
    path.write_text(json.dumps(content | ({"digest": schema.digest_of(content)} if signed else {})))
    return load_plan(path)


def facts(plan):
    costs = plan.bytes_received, plan.peak_bytes, plan.objective_s, plan.step_s
    return costs, plan.collectives, plan.layouts, plan.out_layouts, [x.pattern for x in plan.fused]


def test_the_sample_of_version_1_runs():
    plan = load_plan(SAMPLE)
    (state, (total, median)), expected = plan({"w": W1}, X, 3), sampled({"w": W1}, X, 3)
    np.testing.assert_allclose(state["w"], expected[0]["w"], atol=1e-12)
    np.testing.assert_allclose(total, expected[1][0], atol=1e-12)
    np.testing.assert_allclose(median, expected[1][1], atol=1e-6)
    assert plan.check({"w": W1}, X, 3) < 1e-6
    with pytest.raises(spmd.Error, match="rounds was 3"):
        plan({"w": W1}, X, 4)


def test_it_runs_on_mpi_ranks_in_a_process_that_neither_imports_nor_traces_the_function(path):
    example = runpy.run_path(str(ROOT / "examples" / "moe.py"))
    args = example["moe_args"]()
    spmd.Plan.save(spmd.plan(example["moe"], *args, mesh="ep=2", auto=True), path)
    np.savez(data := path.with_suffix(".npz"), *args, example["moe"](*args))
    script = f"""
import sys, numpy as np
from spmd import load_plan
from spmd.frontend.numpy.tracer import Tracer
Tracer.recording = None
*args, expected = np.load({str(data)!r}).values()
y = load_plan({str(path)!r})(*args)
np.testing.assert_allclose(y, expected, atol=1e-5)
assert len(y.blocks) == 1 and not [name for name in sys.modules if "moe" in name or "planner.search" in name]
"""
    done = run_ranks(2, "-P", "-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("strategy", "micro_batches"), [("fsdp", 1), ("tp+sp", 2), ("auto", 1)])
def test_a_training_step_comes_back_the_same(path, strategy, micro_batches):
    step = TrainStep(find_model("demo", with_weights=False).model, 4, 32, dropout=0.1, micro_batches=micro_batches)
    plan = step.plan(parallelism(strategy, spmd.ProcessMesh(x=2)), auto=strategy == "auto", cluster="a100")
    loaded, again = reloaded(plan, path), path.with_name("again.json")
    assert facts(loaded) == facts(plan)
    assert facts(reloaded(loaded, again)) == facts(plan)


def test_a_pipeline_keeps_its_stages_and_can_be_cut_elsewhere(path):
    def step(weights, x):
        def loss(weights, x):
            return functools.reduce(lambda x, w: np.tanh(x @ w), weights, x).sum()

        return spmd.optim.accumulate(lambda x: spmd.value_and_grad(loss)(weights, x), x)

    args = list(RNG.normal(size=(4, 4, 4))), RNG.normal(size=(3, 6, 4))
    plan = spmd.plan(step, *args, mesh="dp=2,pp=2", layouts={"x": "_,dp,_"}, pipeline="pp")
    loaded, content = reloaded(plan, path), json.loads(path.read_text())
    assert facts(loaded) == facts(plan) and loaded.check(*args) < 1e-12
    content["pipeline"]["cuts"][0] += 2
    moved = load_edited(content, path)
    assert moved.layouts != plan.layouts
    np.testing.assert_allclose(moved(*args)[1][0], step(*args)[1][0], rtol=1e-9)


def test_recomputation_is_kept(path):
    def loss(weights, x):
        for up, down in weights:
            x = x + np.tanh(np.sin(x @ up)) @ down
        return (x * x).sum()

    args = [(W1 / 4, W1.T / 4)] * 6, RNG.normal(size=(512, 4))
    free = spmd.plan(spmd.grad(loss), *args, mesh="x=2", auto=True)
    capped = spmd.plan(spmd.grad(loss), *args, mesh="x=2", auto=True, memory=0.8 * free.peak_bytes)
    loaded = reloaded(capped, path)
    assert facts(loaded) == facts(capped)
    np.testing.assert_allclose(loaded(*args)[0][0], spmd.grad(loss)(*args)[0][0], rtol=1e-9)


def test_random_programs_give_the_same_results_once_saved(path, monkeypatch):
    plan = spmd.plan
    monkeypatch.setattr(spmd, "plan", lambda *args, **options: reloaded(plan(*args, **options), path))
    assert len(set().union(*map(random_programs.check, [*range(30), 304, 368]))) > 20


def test_an_op_is_accepted_in_its_legal_strategies_and_in_no_mixture_of_them():
    refused = 0
    for op in (op for op in OPS.values() if op not in (marked, fused, OPS["stencil"])):
        call = verify.call_of(op, next(verify.examples(op, 1)))
        assert values.decode(json.loads(json.dumps(values.encode(call.attrs)))) == call.attrs
        legal = legal_strategies(call, spmd.ProcessMesh(x=2))
        plain = {x for x in legal if not x.staged}
        for strategy in (Strategy(a.inputs, b.outputs) for a in legal for b in legal):
            assert is_legal(call, strategy) == (strategy in plain), (op, str(strategy))
            refused += strategy not in plain
    assert refused > 500


def test_donated_and_written_arguments_and_named_results(path):
    Results = namedtuple("Results", "state same")

    def step(state, log, scale):
        log[0] += state.sum() * scale
        return Results(state * 2, {3: log})

    plan = spmd.plan(step, X, np.zeros(4), 1.0, mesh="x=2", layouts={"state": "x,_"}, donate="state")
    loaded, log = reloaded(plan, path), np.zeros(4)
    first = loaded(X, log, 0.5).state
    second = loaded(first, log, 2.0)
    np.testing.assert_allclose(second.state, X * 4)
    np.testing.assert_allclose([log, second.same[3]], [[X.sum() * 4.5, 0, 0, 0]] * 2)
    assert loaded.check(X, log, 1.0) < 1e-12
    with pytest.raises(spmd.Error, match="donated"):
        np.asarray(first)


def test_symbolic_sizes_are_fixed_when_it_is_saved(path):
    plan = spmd.plan(mlp, spmd.ArraySpec(("batch", 4), "float64"), W1, W2, mesh="dp=2", layouts={"x": "dp,_"})
    with pytest.raises(spmd.Error, match=r"sizes=\{'batch'"):
        plan.save(path)
    plan.save(path, {"batch": 6})
    np.testing.assert_allclose(load_plan(path)(X, W1, W2), mlp(X, W1, W2))
    with pytest.raises(spmd.Error, match=r"made for float64\[6"):
        load_plan(path)(X[:4], W1, W2)


def test_a_declared_op_is_given_again_and_held_to_its_rule(path):
    def add(x, *, times):
        return x * times

    declared = spmd.op("m n -> m n")(add)
    plan = spmd.plan(lambda x: declared(x, times=np.float32(3)) + x, X, mesh="x=2", layouts={"x": "x,_"})
    np.testing.assert_allclose(reloaded(plan, path, ops=[declared])(X), 4 * X)
    with pytest.raises(spmd.Error, match=r"ops=\[add\]"):
        load_plan(path)
    with pytest.raises(spmd.Error, match="does not allow"):
        load_plan(path, ops=[spmd.op("m n -> m n", whole="m")(add)])


def at_rows(x):
    np.maximum.at(x := x.copy(), (slice(1, 3), ...), 0.0)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.linalg.svd(x, full_matrices=False).S,
        lambda x: np.fft.fft(x, axis=0) * 1j,
        lambda x: np.interp(x, [-1.0, 1.0], np.array([0, np.pi]), right=-np.inf),
        lambda x: np.maximum.accumulate(x, dtype=np.float32),
        lambda x: np.block([[x, x]]),
        at_rows,
    ],
)
def test_numpy_functions_with_no_rule_are_saved(path, function):
    np.testing.assert_allclose(reloaded(spmd.plan(function, X, mesh="x=2", layouts={"x": "x,_"}), path)(X), function(X))


def test_what_needs_code_is_refused_when_saving_and_the_old_file_stays(content, path):
    for function, args, message in (
        (lambda x: np.apply_along_axis(np.sort, 0, x), (X,), "only NumPy's pure functions"),
        (lambda x, f: f(x), (X, np.tanh), "argument f is part of the plan"),
    ):
        with pytest.raises(spmd.Error, match=message):
            spmd.Plan.save(spmd.plan(function, *args, mesh="x=2"), path)
    assert json.loads(path.read_text()) == content and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["numpy.save", "numpy.load", "os.system", "numpy.apply_along_axis", "builtins.eval"])
def test_a_file_can_call_no_other_function_even_with_a_matching_digest(content, path, name):
    content["steps"][0] |= {"op": name, "call": [["made.npy", {"operand": 0}], {"dict": []}]}
    with pytest.raises(spmd.Error, match="none of the pure NumPy functions"):
        load_edited(content, path, signed=True)


def test_a_legal_edit_of_layouts_runs(content, path):
    content["inputs"][0] |= {"id": 99, "layout": "_,dp"}
    content["steps"].insert(0, {"reshard": 99, "makes": {"id": 0, "layout": "dp,_"}})
    content["meshes"][0]["axes"] = "dp=4,tp=3"
    plan = load_edited(content, path)
    assert plan.collectives[0].kind == "all_to_all" and plan.mesh.size == 12
    np.testing.assert_allclose(plan(X, W1, W2), mlp(X, W1, W2))


def step_of(content, op):
    return [step for step in content["steps"] if step.get("op") == op][-1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: step_of(c, "matmul")["makes"][0].update(layout="dp,_"), "rule of matmul.* does not allow"),
        (lambda c: c["inputs"][0].update(layout="tp,_"), r"steps\[0\]: The rule of matmul"),
        (lambda c: c["inputs"][0].update(layout="pp,_"), "no axis 'pp'"),
        (lambda c: c["inputs"][0].update(layout="(6:dp@0-1|1-2),_"), "has ranges"),
        (lambda c: c["inputs"][0].update(mesh=3), "no mesh 3"),
        (lambda c: c["meshes"].append({"axes": "y=2", "ranks": [3, 4]}), "ranks outside"),
        (lambda c: step_of(c, "maximum").update(op="minimum"), "does not compute what was saved"),
        (lambda c: step_of(c, "constant")["attrs"].update(value=values.encode(0.6)), "does not compute what was saved"),
        (lambda c: c["steps"].pop(0), "read before it is made"),
        (lambda c: c["steps"].append(c["steps"][-1]), "Two values have the id"),
        (lambda c: c["steps"][0].update(reads="0"), r"steps\[0\].reads: Expected `array`, got `str`"),
        (lambda c: c["steps"][0].update(backwards=True), "Did you mean 'backward'"),
        (lambda c: c.pop("outputs"), "missing required field `outputs`"),
        (lambda c: c.update(donated=["y"]), "'y' is no argument"),
        (lambda c: c.update(version=2), "Upgrade spmd"),
        (lambda c: c.update(results=json.loads("[" * 300 + "]" * 300)), "nested more than 200 deep"),
    ],
)
def test_a_bad_edit_is_refused(content, path, edit, message):
    edit(content)
    with pytest.raises(spmd.Error, match=f"plan.json: .*{message}"):
        load_edited(content, path)


def test_a_copy_from_before_a_loop_cannot_stand_in_for_what_it_carries(path):
    content = json.loads(SAMPLE.read_text())
    at, loop = next((at, step) for at, step in enumerate(content["steps"]) if "repeat" in step)
    reader = next(step for step in loop["steps"] if step.get("reads") == loop["carries"][0][:1])
    content["steps"].insert(at, {"reshard": reader["reads"][0], "makes": {"id": 999, "layout": ""}})
    reader["reads"] = [999]
    with pytest.raises(spmd.Error, match="does not compute what was saved"):
        load_edited(content, path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_reads_as_an_editor_saves_it(content, path, encoding):
    path.write_text(json.dumps(content, indent="\t", sort_keys=True), encoding, newline="\r\n")
    assert is_saved_plan(path) and not is_saved_plan(ROOT / "pyproject.toml")
    np.testing.assert_allclose(load_plan(path)(X, W1, W2), mlp(X, W1, W2))


def test_size_is_limited_and_a_cut_file_is_refused(content, path, monkeypatch):
    path.write_text(path.read_text()[:-40])
    with pytest.raises(spmd.Error, match="not valid JSON"):
        load_plan(path)
    with path.open("ab") as file:
        file.truncate(schema.MAX_BYTES + 1)
    with pytest.raises(spmd.Error, match="limit of 64 MiB"):
        load_plan(path)
    monkeypatch.setattr(writing, "MAX_BYTES", 1 << 20)
    with pytest.raises(spmd.Error, match="Pass large arrays as arguments"):
        spmd.Plan.save(
            spmd.plan(lambda x: x + np.random.default_rng(0).normal(size=(1 << 15, 1, 4)), X, mesh="x=2"), path
        )
