"""Cluster profiles, sizes of memory, and calibration."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import spmd
from spmd.api.stopwatch import Timing
from spmd.mesh.cluster import Cluster, Device, Link
from spmd.mesh.presets import PRESETS
from spmd.mesh.profiles import find_cluster, parse_bytes, write_profile
from spmd.planner.costs import step_seconds
from spmd.sim.calibration import Sample, fit
from spmd.train.hub.sources import find_model
from spmd.train.probes import typical_seconds
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from support import cli_json, run_cli

SAMPLE = Path(__file__).parent / "data" / "cluster-v1.toml"


def test_a_profile_of_version_1_changes_only_what_it_names():
    cluster, base = find_cluster(SAMPLE), PRESETS["h100"]
    assert (cluster.ranks_per_node, cluster.memory, cluster.between_nodes) == (4, 94 * 10**9, Link(2e-5, 12.5e9))
    assert (cluster.within_node, cluster.device) == (
        base.within_node,
        dataclasses.replace(base.device, flops_16bit=6e14, flops_8bit=cluster.device.flops_8bit),
    )
    assert (cluster.slowdown("adam"), cluster.slowdown("attention")) == (1.5, base.slowdown("attention"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", [".toml", ".json"])
def test_a_written_profile_reads_back_however_it_is_saved(tmp_path, suffix, encoding):
    cluster, path = (
        Cluster(Link(1e-6, 2e9), memory=1 << 30, slowdowns=(("a.b", 2.5),), name="own"),
        tmp_path / f"own{suffix}",
    )
    write_profile(cluster, path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert find_cluster(path) == cluster


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ranks_per_nod = 8", "Did you mean 'ranks_per_node'"),
        ("[device]\nbandwith = 1e9", "Did you mean 'bandwidth'"),
        ("[slowdowns]\natention = 2", "Did you mean 'attention'"),
        ("[within_node]\nbandwidth = -1", "within_node.bandwidth is -1"),
        ("[within_node]\nlatency = nan", "within_node.latency is nan"),
        ("version = 3", "reads up to version 2"),
        ('base = "h10"', "Did you mean 'h100'"),
        ("memory = ", "not valid TOML"),
        ("", "describes nothing"),
    ],
)
def test_a_bad_profile_is_refused_by_name(tmp_path, text, message):
    (path := tmp_path / "bad.toml").write_text(text)
    with pytest.raises(spmd.Error, match=message):
        spmd.plan(abs, spmd.ArraySpec((4,)), mesh="x=2", cluster=path)


def test_sizes_are_read_as_people_write_them():
    assert [parse_bytes(x) for x in ("80GB", " 1.5 gib", "512M", "1e9", 7, 2e3)] == [8e10, 3 << 29, 512e6, 1e9, 7, 2000]
    for bad in ("", "lots", "80 GX", "-1GB", 0, True, float("nan"), float("inf")):
        with pytest.raises(spmd.Error, match="like 80GB"):
            parse_bytes(bad)


def test_a_fit_recovers_the_times_that_it_was_given():
    truth = Cluster(Link(3e-5, 1e9), device=Device(4e-6, 3e9, 2e10, 2e10, 1e10), slowdowns=(("attention", 3.0),))
    step = TrainStep(find_model("demo", with_weights=False).model, 8, 64)
    plan = step.plan(parallelism("tp+sp", spmd.ProcessMesh(tp=2)), cluster=truth)._lowered.program
    samples = [Sample(plan, x, step_seconds(plan, x)) for x in plan.steps]
    fitted = dataclasses.replace(plan, cluster=fit(samples, Cluster()))
    assert sum(step_seconds(fitted, x.step) for x in samples) == pytest.approx(
        sum(x.seconds for x in samples), rel=0.01
    )
    assert fitted.cluster.within_node.bandwidth == pytest.approx(1e9, rel=0.1)


def test_waiting_for_a_slower_rank_is_charged_to_the_ops_and_a_stall_to_nothing():
    usual = Timing(np.array([6.0, 3.0, 2.0]), np.array([0, 2.0, 0]), 11)
    stalled = Timing(np.array([6.0, 50.0, 40.0]), np.array([0, 49.0, 0]), 96)
    assert typical_seconds([usual, stalled, usual], [True, False, True]).tolist() == [7.5, 1, 2.5]


def test_calibrate_writes_a_profile_that_plan_takes(tmp_path):
    measured = cli_json("calibrate", "--out", tmp_path / "here.toml", "--runs", 1)
    assert measured["ranks"] == 2 and measured["within_node"]["bandwidth"] != Cluster().within_node.bandwidth
    planned = cli_json("plan", "demo", "--mesh", "tp=2", "--cluster", tmp_path / "here.toml")
    assert planned["cluster"] == "here" and planned["step_s"] > 0


def test_calibrate_refuses_a_place_that_it_cannot_write_to_before_it_measures(tmp_path):
    done = run_cli("calibrate", "--out", tmp_path / "missing" / "here.toml")
    assert (done.returncode, done.stdout) == (2, "") and "There is no folder" in done.stderr
