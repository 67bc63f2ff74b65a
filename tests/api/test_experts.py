"""`spmd.nn.mixture_of_experts`, whose plans hold and send only the rows that are chosen."""

import itertools

import numpy as np
import pytest

import spmd
from spmd import nn
from spmd.rules.ops.experts import combine, dispatch
from spmd.runtime.routed import RoutedSteps

TOKENS, EXPERTS, HIDDEN = 14, 5, 6


def gated(x):
    return nn.silu(x[..., ::2]) * x[..., 1::2]


def arguments(routing="random"):
    rng = np.random.default_rng(0)
    choices = np.argsort(rng.random((TOKENS, EXPERTS)))[:, :2]
    choices = {"random": choices, "one expert": np.full((TOKENS, 1), 3), "twice": choices // 3}[routing]
    shapes = (TOKENS, HIDDEN), choices.shape, (EXPERTS, HIDDEN, 8), (EXPERTS, 4, HIDDEN)
    x, gates, w_in, w_out = (rng.normal(size=shape) for shape in shapes)
    return x, choices, gates, w_in, w_out


def by_token(x, choices, gates, w_in, w_out):
    return sum(
        gates[:, n, None] * np.einsum("tw,twh->th", gated(np.einsum("th,thw->tw", x, w_in[own])), w_out[own])
        for n, own in enumerate(choices.T)
    )


def routed(x, choices, gates, w_in, w_out):
    return nn.mixture_of_experts(x, choices, gates, w_in, w_out, gated)


def with_gradients(layer):
    return spmd.value_and_grad(lambda *given: np.sin(layer(*given)).sum(), (0, 2, 3, 4))


def step(x, choices, gates, w_in, w_out):
    return with_gradients(routed)(x, choices, gates, w_in, w_out)


def assert_right(plan, given):
    (loss, grads), (wanted, wanted_grads) = plan(*given), with_gradients(by_token)(*given)
    for x, y in zip((loss, *grads), (wanted, *wanted_grads), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-11)


@pytest.mark.parametrize("routing", ["random", "one expert", "twice"])
@pytest.mark.parametrize(
    ("mesh", "layouts"),
    [
        ("ep=3", {"x": "ep,_", "w_*": "ep,..."}),
        ("ep=7", {"x": "ep,_", "w_*": "ep,..."}),
        ("ep=2,tp=2", {"x": "ep+tp,_", "w_in": "ep,_,tp", "w_out": "ep,tp,_"}),
        ("x=4", None),
    ],
)
def test_values_and_gradients_are_those_of_a_loop_over_tokens(mesh, layouts, routing):
    given = arguments(routing)
    assert_right(spmd.plan(step, *given, mesh=mesh, layouts=layouts, auto=not layouts), given)


def test_a_routed_tensor_reaches_any_layout_from_any_other():
    rng, mesh = np.random.default_rng(0), spmd.ProcessMesh(a=2, b=3)
    x, chosen = rng.normal(size=(8, 5)), rng.random((8, 4)) < 0.4
    layouts = ["a,b,_", "b+a,_,_", "_,a+b,_", "(2)(4:b),_,a", "_,_,_", "a,_,_/sum:b", "_,b,_/sum:a", "a,_,_/max:b"]
    for first, second in itertools.permutations(layouts, 2):

        def moved(x, chosen, first=first, second=second):
            rows = spmd.constrain(spmd.constrain(dispatch(x, chosen, density=0.4), first), second)
            return combine(rows, chosen, density=0.4)

        found = spmd.plan(moved, x, chosen, mesh=mesh)(x, chosen)
        np.testing.assert_allclose(found, x * chosen.sum(1, keepdims=True), atol=1e-12, err_msg=f"{first} {second}")


def test_the_all_to_all_sends_what_the_routing_asks_for():
    def sent(x, chosen):
        return combine(
            spmd.constrain(spmd.constrain(dispatch(x, chosen, density=0.25), "ep,..."), "_,ep,_"),
            chosen,
            density=0.25,
            summed=False,
        )

    x = np.ones((64, 100))
    plan = spmd.plan(sent, x, x[:, :4] > 0, mesh="ep=2", layouts={"*": "ep,_"}, out_layouts="_,ep,_")
    communicator = plan._communicator
    (exchange,) = (c for c in plan.collectives if len(c.shape) == 3)
    assert (exchange.kind, exchange.bytes) == ("all_to_all", 16 * 800)
    for experts, rows in ((np.arange(64) % 4, 16), (np.zeros(64, int), 32), (np.arange(64) // 16, 0)):
        communicator.bytes_received.clear()
        plan(x, experts[:, None] == np.arange(4))
        assert communicator.bytes_received[0] // 800 == rows


def test_no_rank_writes_the_rows_of_all_experts_out(monkeypatch):
    def narrow(self, x, original=RoutedSteps.written_out):
        whole = original(self, x)
        assert whole is x or whole.shape[2] == 1
        return whole

    monkeypatch.setattr(RoutedSteps, "written_out", narrow)
    assert_right(spmd.plan(step, *(given := arguments()), mesh="ep=2", layouts={"x": "ep,_", "w_*": "ep,..."}), given)


def test_in_a_scan_and_from_a_file(tmp_path):
    def repeated(x, *others):
        return spmd.scan(lambda x, _: (np.tanh(routed(x, *others)), None), x, np.arange(2))[0]

    given = arguments()
    plan = spmd.plan(with_gradients(repeated), *given, mesh="ep=2")
    plan.check(*given)
    spmd.plan(step, *given, mesh="ep=2", layouts={"x": "ep,_", "w_*": "ep,..."}).save(tmp_path / "plan.json")
    assert_right(loaded := spmd.load_plan(tmp_path / "plan.json"), given)
    assert any(slot.is_routed for slot in loaded._lowered.program.slots)


@pytest.mark.parametrize("activation", [lambda x: x - x.mean(0), lambda x: nn.Random(0).dropout(x, 0.5)])
def test_an_activation_that_looks_at_other_tokens_is_refused(activation):
    x, choices, gates, w_in, _ = arguments()
    with pytest.raises(spmd.Error, match="along the last dim alone"):
        spmd.plan(lambda x: nn.mixture_of_experts(x, choices, gates, w_in, w_in.mT, activation), x, mesh="ep=2")


def test_the_balancing_loss_is_least_for_an_even_load():
    even, choices = np.full((8, 4), 0.25), np.arange(16).reshape(8, 2) % 4
    assert nn.balancing_loss(even, choices) == 2
    assert nn.balancing_loss(np.eye(4)[[0] * 8], choices[:1].repeat(8, 0)) == 4


def test_on_mpi_ranks():
    from support import run_ranks  # The ranks, which run this file, cannot import it.

    done = run_ranks(4, __file__)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    for routing in ("random", "one expert"):
        given, layouts = arguments(routing), {"x": "ep+tp,_", "w_in": "ep,_,tp", "w_out": "ep,tp,_"}
        assert_right(spmd.plan(step, *given, mesh="ep=2,tp=2", layouts=layouts), given)
