"""The named strategies give the collectives that the literature says they should."""

import math
from collections import Counter
from dataclasses import replace

import pytest

import spmd
from spmd.mesh.process_mesh import parse_mesh
from spmd.train.models.gpt2 import GPT2
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism

MODEL = GPT2(layers=3, hidden=768, heads=12, inner=3072, vocab=50257, max_seq=1024)
# Few tokens make moving activations tempting; many make moving weights so.
BATCHES = pytest.mark.parametrize(("batch", "seq"), [(4, 128), (64, 1024)])


def planned(mesh, strategy, batch=4, seq=128, model=MODEL):
    return TrainStep(model, batch, seq, dropout=0.1).plan(parallelism(strategy, parse_mesh(mesh)))


def of_one_block(mesh, strategy, batch, seq):
    """The collectives on activations that one more layer adds."""
    deep, shallow = (
        Counter(
            (c.kind, "backward" if c.backward else "forward")
            for c in planned(mesh, strategy, batch, seq, replace(MODEL, layers=layers)).collectives
            for _ in range(c.count * (len(c.shape) > 1))
        )
        for layers in (3, 2)
    )
    return deep - shallow


def parameter_bytes(keep=lambda name: True):
    return 4 * sum(math.prod(weight.shape) for name, weight in MODEL.weights().items() if keep(name))


@BATCHES
@pytest.mark.parametrize("mesh", ["tp=2", "tp=5"])
def test_a_block_under_tp_has_megatrons_four_all_reduces(mesh, batch, seq):
    assert of_one_block(mesh, "tp", batch, seq) == {("all_reduce", "forward"): 2, ("all_reduce", "backward"): 2}


@BATCHES
@pytest.mark.parametrize("mesh", ["tp=2", "tp=5"])
def test_sequence_parallelism_replaces_them_with_gathers_and_scatters(mesh, batch, seq):
    expected = {(kind, phase): 2 for kind in ("all_gather", "reduce_scatter") for phase in ("forward", "backward")}
    assert of_one_block(mesh, "tp+sp", batch, seq) == expected


@pytest.mark.parametrize("strategy", ["tp", "tp+sp"])
def test_no_rank_holds_whole_logits(strategy):
    slots = planned("tp=2", strategy)._lowered.program.slots
    logits = [slot.layout for slot in slots if slot.layout.shape == (4, 128, MODEL.vocab)]
    assert logits
    assert {str(layout) for layout in logits} == {"_,_,tp"}


@pytest.mark.parametrize(
    ("mesh", "strategy", "count"),
    [("dp=2", "dp", 0), ("tp=2", "tp", 1), ("tp=2", "tp+sp", 1), ("dp=4", "fsdp", 1), ("dp=2,tp=2", "tp+sp+fsdp", 1)],
)
def test_the_clip_costs_at_most_one_scalar_all_reduce(mesh, strategy, count):
    assert [c.kind for c in planned(mesh, strategy).collectives if c.shape == (1,)] == ["all_reduce"] * count


@BATCHES
@pytest.mark.parametrize("ranks", [2, 4])
def test_bytes_follow_the_closed_forms(ranks, batch, seq):
    share, activation = (ranks - 1) / ranks, 4 * batch * seq * MODEL.hidden
    # The tables stay gathered from the embedding to the head's gradient; the layers are gathered twice.
    in_layers = parameter_bytes(lambda name: ".h." in name)
    closed_forms = {
        "dp": 2 * share * parameter_bytes(),
        "tp": 2 * share * activation * (4 * MODEL.layers + 2),
        "fsdp": share * (2 * parameter_bytes() + in_layers),
    }
    for strategy, expected in closed_forms.items():
        assert planned(f"x={ranks}", strategy, batch, seq).bytes_received == pytest.approx(expected, rel=0.02)


def test_axes_do_what_their_names_say():
    assert parallelism("tp+sp", parse_mesh("dp=2,tp=2")).axes == {"dp": "dp", "tp": "tp", "sp": "tp"}
    assert parallelism(None, parse_mesh("dp=2,fsdp=2")).axes == {"dp": "dp", "fsdp": "fsdp"}


@pytest.mark.parametrize(
    ("mesh", "strategy", "message"),
    [
        ("tp=2", "tpp", "Did you mean 'tp'"),
        ("x=2", None, "No strategy uses the mesh axis 'x'"),
        ("tp=2", "dp+tp", "each need an axis of their own"),
        ("a=2,b=2", "tp", "needs a mesh axis named 'tp'"),
    ],
)
def test_a_strategy_that_does_not_fit_the_mesh_is_refused(mesh, strategy, message):
    with pytest.raises(spmd.Error, match=message):
        parallelism(strategy, parse_mesh(mesh))
