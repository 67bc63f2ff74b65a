"""When recorded ops run, how often they are planned, and what they send."""

import gc
import threading
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import random_effects
import random_lazy

import spmd
from spmd.api.lazy.functions import AT_ONCE
from spmd.api.lazy.pieces import Pieces
from spmd.api.lazy.tape import WAITING
from spmd.planner.program import Compute, walk
from spmd.report.numpy_page import page
from support import ROOT, run_ranks


@pytest.fixture
def planned(monkeypatch):
    """The programs that are planned from now on. Earlier tests may have left ops that nothing has asked for."""
    for waiting in [*WAITING]:
        waiting.run()
    found, original = [], Pieces._planned

    def noting(*args):
        found.append((chosen := original(*args)).program)
        return chosen

    monkeypatch.setattr(Pieces, "_planned", noting)
    return found


def received(x):
    """By each rank, since this was last asked."""
    counts = x._tape.communicator.bytes_received
    found = max(counts.values(), default=0)
    counts.clear()
    return found


def test_a_loop_is_planned_once_whatever_its_numbers(planned):
    u = spmd.zeros((64, 40), mesh="x=2")
    wanted = np.zeros((64, 40))
    for x in (u, wanted):
        for step in range(50):
            x[1:-1] = 0.5 * (x[2:] + x[:-2]) + np.sin(step)
            x[0] = step
    np.testing.assert_array_equal(u, wanted)
    assert len(planned) == 1
    (exchange,) = planned[0].collectives
    assert exchange.bytes == 40 * 8
    assert [x.op.name for x, _ in walk(planned[0].steps) if isinstance(x, Compute)] == ["stencil"] * 2


def test_slices_whose_bounds_move_are_planned_a_few_times(planned):
    plain = np.random.default_rng(0).normal(size=(12, 60))
    x = spmd.asarray(plain, "x=2")
    for i in range(2, 50):
        np.testing.assert_allclose(x[:, i] @ x[:, i:] / i, plain[:, i] @ plain[:, i:] / i)
    assert len(planned) <= 4


def test_temporaries_that_are_read_at_several_offsets_are_never_stored(planned):
    def flux(x):
        slope = x[1:] - x[:-1]
        limited = np.where(slope > 0, slope, 0.1 * slope)
        return limited[1:] - limited[:-1]

    plain = np.random.default_rng(0).normal(size=(100, 50))
    np.testing.assert_array_equal(np.asarray(flux(spmd.asarray(plain, "x=3"))), flux(plain))
    (program,) = planned
    assert sum(isinstance(x, Compute) and program.slots[x.writes[0]].nbytes > 8 for x, _ in walk(program.steps)) == 1


def test_a_long_loop_takes_no_more_memory():
    def run(steps, u):
        for _ in range(steps):
            old = u.copy()
            u[1:-1] = (old[2:] + old[:-2]) / 2
            assert np.abs(u - old).max() < 1

    run(20, u := spmd.linspace(0, 1, 50, mesh="x=2"))
    tracemalloc.start()
    run(1500, u)
    gc.collect()
    assert tracemalloc.get_traced_memory()[0] < 1500 * 60
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("function", "share"),
    [
        (lambda x: np.fft.fft(x, axis=1), 0),
        (lambda x: np.median(x, 1), 0),
        (lambda x: np.linalg.inv(x.reshape(-1, 2, 2) + 9 * np.eye(2)), 0),
        (lambda x: (x + 1j).real, 0),
        (lambda x: np.histogram(x, 5)[0], 0.01),
        (lambda x: np.linalg.qr(x).Q, 0.1),
        (lambda x: np.linalg.lstsq(x[:, :3], x[:, 3])[0], 0.1),
        (lambda x: x[x > 0], 0.05),
        (lambda x: np.sort(x, None), 0.3),
        (lambda x: np.sort(x * 0, None), 0.1),
        (lambda x: np.fft.fft2(x), 0.4),
    ],
)
def test_a_rank_receives_far_less_than_a_gather(function, share):
    plain = np.random.default_rng(0).normal(size=(8192, 4))
    received(x := spmd.asarray(plain, "x=4"))
    found = function(x)
    assert found.layout and received(x) <= share * plain.nbytes
    np.testing.assert_allclose(found, function(plain), atol=1e-9)


def test_a_function_with_no_rule_says_so_and_its_result_is_sharded():
    x = spmd.asarray(np.eye(8) * 2, "x=2")
    with pytest.warns(spmd.NoRuleWarning, match=r"test_pieces.py:\d+: numpy.linalg.inv .* \(512 bytes\)"):
        found = np.linalg.inv(x)
    assert str(found.layout) == "x,_" and found[3, 3] == 0.5


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda x: x + np.ones(5), ValueError),
        (lambda x: x @ x, ValueError),
        (lambda x: np.concatenate([x, x[:, :1].T]), ValueError),
        (lambda x: x[9], IndexError),
        (lambda x: x[np.array([0, 9])], IndexError),
        (lambda x: x.__setitem__(x.astype(int), 1), IndexError),
        (lambda x: x.__iadd__(1j), TypeError),
        (lambda x: x.sum(3), np.exceptions.AxisError),
        (lambda x: np.linalg.inv(np.zeros_like(x).reshape(3, 2, 2)), np.linalg.LinAlgError),
        (lambda x: np.diagonal(x).__setitem__(0, 1), ValueError),
        (lambda x: x.astype(int) ** -x.astype(int), ValueError),
        (lambda x: x.astype(np.int8) + 300, OverflowError),
        (lambda x: bool(x), ValueError),
    ],
)
def test_an_error_is_numpys_comes_at_once_names_the_line_and_loses_nothing(fault, kind):
    with pytest.raises(kind):
        fault(np.arange(12.0).reshape(6, 2))
    x = spmd.arange(12.0, mesh="x=2").reshape(6, 2) * 1
    with pytest.raises(kind, match=f"^test_pieces.py:{fault.__code__.co_firstlineno}: ") as caught:
        fault(x)
    assert isinstance(caught.value, spmd.Error) and x.ravel().tolist() == [*range(12)]


def test_an_op_runs_under_the_errstate_that_it_was_written_in():
    x = spmd.zeros(4, mesh="x=2")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with np.errstate(divide="ignore"):
            y = 1 / x
        assert (y + 1).min() == np.inf
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        1 / x


def test_a_write_that_would_show_unknown_strides_is_refused():
    turned = spmd.ones((4, 6), mesh="x=2").T * 2
    flat = turned.ravel()
    with pytest.raises(spmd.Error, match="depends on strides"):
        turned += 1
    with pytest.raises(spmd.Error, match="follows the strides"):
        turned.ravel("K")
    assert flat.sum() == 48


def test_a_write_that_would_not_reach_the_sharded_array_is_refused():
    x = spmd.zeros((4, 3), mesh="x=2")
    for alias in (np.asarray(x), np.asarray(x[1:], float), np.ascontiguousarray(x), np.asarray(x.flat)):
        with pytest.raises(ValueError, match="read-only"):
            alias[0] = 1
    for copy in (np.array(x), np.asarray(x, np.float32), np.array(x.flat)):
        copy[0] = 1
    assert not x.any()


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("rng", [np.random.default_rng(0), np.random.RandomState(0)])
def test_a_shuffle_that_would_lose_rows_is_refused(rng):
    x = spmd.asarray(plain := np.arange(12.0).reshape(6, 2), "x=2")
    with pytest.raises(spmd.Error, match="permutation"):
        rng.shuffle(x)
    x[0], plain[0] = x[1], plain[1]
    np.testing.assert_array_equal(x, plain)


def test_a_loop_over_elements_says_once_that_it_is_slow():
    x = spmd.zeros(200, mesh="x=2")
    with pytest.warns(spmd.SlowLoopWarning) as caught:
        for i in range(1, 200):
            x[i] = x[i - 1] + 1
    assert len(caught) == 1 and x.tolist() == [*range(200)]


def test_blocks_that_the_user_can_write_to_are_read_as_they_were():
    own = [np.ones(2), np.ones(2)]
    borrowed, x = spmd.from_local(own, "x=2", "x"), spmd.ones(4, mesh="x=2")
    first, before = borrowed * 2, x * 2
    own[0][:] = 5
    block = x.local
    block[:] = 7
    between = x * 2
    block[:] = 9
    after = x * 2
    assert [y.tolist()[::2] for y in (first, borrowed, before, between, after)] == [
        [2, 2],
        [5, 1],
        [2, 2],
        [14, 2],
        [18, 2],
    ]
    borrowed += 1
    assert borrowed.tolist() == [6, 6, 2, 2] and own[0][0] == 5


def test_plans_take_waiting_arrays_and_views_and_give_lazy_results():
    def halve(a):
        a /= 2
        return a.sum()

    x = spmd.arange(8.0, mesh="x=2") * 2
    earlier = x + 0
    step = spmd.plan(lambda a: a + 1, x, mesh="x=2", donate="a")
    x = step(x)
    assert float(spmd.plan(halve, x[2:], mesh="x=2")(x[2:])) == 30
    assert x.tolist() == [1, 3, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5] and earlier.tolist() == [*range(0, 16, 2)]
    outside = spmd.plan(lambda a: a * (x + 1)[:2].sum(), np.ones(2), mesh="x=2")
    x[0] = 0
    assert outside(np.ones(2)).tolist() == [5, 5]
    assert (x + spmd.ones(8, mesh="a=1,b=2") + spmd.ones(8, mesh="x=3"))[0] == 2


def test_threads_share_virtual_ranks():
    def work(number):
        x = spmd.zeros(8, mesh="x=2")
        for _ in range(100):
            x += number
        found[number] = x.sum()

    found = {}
    threads = [threading.Thread(target=work, args=[number]) for number in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, threads)]
    assert found == {0: 0, 1: 800, 2: 1600}


def test_the_page_of_functions_is_current():
    assert (ROOT / "docs" / "functions.md").read_text() == page(AT_ONCE), "regenerate it as its header says"


def test_random_programs():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert sum(map(random_effects.check_lazily, range(40))) > 37
        for seed in range(25):
            random_lazy.check_stencils(seed)


def test_on_mpi_ranks(tmp_path):
    done = run_ranks(3, Path(__file__).parent.parent / "lazy_on_ranks.py", tmp_path)
    assert done.returncode == 0, done.stderr


def test_explain_gives_the_pieces_and_their_bytes_by_line():
    u = spmd.zeros((64, 40), mesh="x=2")
    with spmd.explain() as report:
        for _ in range(5):
            u[1:-1] = (u[2:] + u[:-2]) / 2
        np.asarray(u)
    np.asarray(u + 1)
    (piece,), (gather, halo) = report.pieces, report.lines
    assert piece.runs == 5 and gather[1:] == ("gather", 1, 32 * 40 * 8) and halo[1:] == ("exchange", 5, 5 * 40 * 8)
    assert int(gather.source.removeprefix("test_pieces.py:")) == int(halo.source.removeprefix("test_pieces.py:")) + 1
    assert str(report).startswith("5 runs of 1 piece. A rank received 11.6 KiB.")
