import itertools
import json

import numpy as np
import pytest
from commands import facts

import spmd
from spmd.report.trace import TraceEvent, write_trace


def bars(path):
    """Each with the names of its process and thread. Viewers need those of a thread not to overlap."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(x["name"], x["tid"]): x["args"]["name"] for x in events if x["ph"] == "M"}
    found = sorted((x for x in events if x["ph"] == "X"), key=lambda x: (x["tid"], x["ts"]))
    for first, second in itertools.pairwise(found):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"] + 1e-6
    return [x | {"process": names["process_name", x["pid"]], "thread": names["thread_name", x["tid"]]} for x in found]


def test_events_that_overlap_get_a_thread_each(tmp_path):
    times = [("a", 10, 2), ("b", 11, 2), ("c", 12, 1)]
    write_trace(tmp_path / "t.json", [TraceEvent(name, "rank 0", "compute", *when) for name, *when in times])
    assert [(x["name"], x["process"], x["thread"], x["ts"], x["dur"]) for x in bars(tmp_path / "t.json")] == [
        ("a", "rank 0", "compute", 0, 2e6),
        ("c", "rank 0", "compute", 2e6, 1e6),
        ("b", "rank 0", "compute (2)", 1e6, 2e6),
    ]


def test_a_predicted_trace_has_every_collective_and_lasts_one_step(tmp_path):
    report = facts(f"plan demo --mesh dp=2,tp=8 --strategy fsdp+tp --cluster h100 --trace {tmp_path}/t.json")
    found = bars(tmp_path / "t.json")
    assert max(x["ts"] + x["dur"] for x in found) == pytest.approx(report["step_s"] * 1e6, rel=1e-3)
    reasons = {x["args"]["collective"]: x["args"]["why"] for x in found if "why" in x["args"]}
    assert reasons == {number: x["why"] for number, x in enumerate(report["collectives"])}
    assert {x["cat"] for x in found} == {"compute", "within node", "between nodes"}


@pytest.mark.parametrize(("rounds", "products"), [(5, 5), (10**6, 1)])
def test_a_loop_is_written_out_unless_it_is_too_long(tmp_path, rounds, products):
    def total(xs, w):
        return spmd.optim.accumulate(lambda x: np.tanh(x @ w), xs)

    shapes = spmd.ArraySpec((rounds, 4, 8), "float32"), spmd.ArraySpec((8, 8), "float32")
    plan = spmd.plan(total, *shapes, mesh="tp=2", layouts={"w": "tp,_"})
    plan.write_trace(tmp_path / "t.json")
    found = bars(tmp_path / "t.json")
    assert sum(x["name"] == "matmul" for x in found) == products
    assert max(x["ts"] + x["dur"] for x in found) == pytest.approx(plan.step_s * 1e6, rel=1e-3)


def test_a_pipeline_has_each_pass_of_each_micro_batch_and_the_steps_within(tmp_path):
    report = facts(f"plan demo --mesh pp=2,tp=2 --batch 6 --accumulate 3 --trace {tmp_path}/t.json")
    found = bars(tmp_path / "t.json")
    passes = [x for x in found if x["cat"] == "micro-batches" and x["process"] == "predicted: stage 0"]
    order = [(x["name"][0], x["name"].split()[-1][0]) for x in sorted(passes, key=lambda x: x["ts"])]
    assert order == [("0", "f"), ("1", "f"), ("0", "b"), ("2", "f"), ("1", "b"), ("2", "b")]
    for step in (x for x in found if x["name"] == "attention" and x["process"] == "predicted: stage 0"):
        assert sum(x["ts"] <= step["ts"] < x["ts"] + x["dur"] and "forward" in x["name"] for x in passes) == 1
    assert sum(x["name"] == "attention" for x in found) == 2 * 3
    assert max(x["ts"] + x["dur"] for x in found) == pytest.approx(report["step_s"] * 1e6, rel=1e-3)
