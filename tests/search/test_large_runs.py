"""What the cost and memory model says of runs on GPUs."""

import tomllib
from pathlib import Path

import pytest
from commands import facts, refusal
from tiny_models import LLAMA, write_json

import spmd
from spmd.mesh.presets import PRESETS
from spmd.mesh.profiles import above_peak, find_cluster, write_profile
from spmd.train.data.tokens import DEMO_TEXT

SMALL = "llama3-8b --cluster h100 --seq 4096"


def bus_bandwidth(cluster, ranks, is_all_reduce=True):
    """In GB/s, as nccl-tests gives it for a large message."""
    return 8 / PRESETS[cluster].ring_seconds(spmd.ProcessMesh(x=ranks), ("x",), 8e9, is_all_reduce)


def test_collectives_have_the_published_bus_bandwidths():
    found = bus_bandwidth("h100", 8), bus_bandwidth("h100", 8, False), bus_bandwidth("h100", 256)
    assert found == pytest.approx((480, 370, 340), rel=0.03)
    # An MI300X has one link to each of the seven others.
    assert bus_bandwidth("mi300x", 8) == pytest.approx(7 * bus_bandwidth("mi300x", 2), rel=0.01)


def test_a_job_takes_equally_many_ranks_of_each_rack():
    assert [PRESETS["gb200"].for_job(n).ranks_per_node for n in (8, 144, 256)] == [72, 72, 64]
    assert PRESETS["h100"].for_job(12).ranks_per_node == 8


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_below_its_peaks_and_reads_back(name, tmp_path):
    write_profile(preset := PRESETS[name], path := tmp_path / "own.toml")
    found = find_cluster(path)
    assert not above_peak(preset) and found.peaks == pytest.approx(preset.peaks, rel=1e-3)
    assert vars(found.device) == pytest.approx(vars(preset.device), rel=1e-3)
    assert (found.memory, found.is_switched, found.imbalance) == (preset.memory, preset.is_switched, preset.imbalance)


@pytest.mark.parametrize("text", ["[device]\nflops_16bit = 1e15", "[slowdowns]\neinsum = 0.5"])
def test_a_profile_above_the_peak_is_refused_unless_it_is_of_version_1(text, tmp_path):
    (path := tmp_path / "own.toml").write_text(f'base = "h100"\n{text}')
    with pytest.raises(spmd.Error, match=r"above the peak of 9\.894e"):
        find_cluster(path)
    path.write_text(f'version = 1\nbase = "h100"\n{text}')
    assert not any(find_cluster(path).peaks)


def test_a_profile_of_version_2():
    cluster = find_cluster(Path(__file__).parent / "data" / "cluster-v2.toml")
    assert (cluster.device.flops_8bit, cluster.peaks.flops_16bit, cluster.imbalance) == (2.5e15, 2e15, 1.3)


def test_a_plan_says_whether_it_fits():
    whole, sharded = (facts(f"plan {SMALL} --mesh dp=8 --batch 8 --strategy {x}") for x in ("dp", "fsdp"))
    assert (whole["fits"], sharded["fits"]) == (False, True) and 75e9 < whole["memory"] < 80e9


def test_fsdp_scatters_each_micro_batchs_gradients_only_if_whole_ones_do_not_fit():
    line = f"plan {SMALL} --mesh dp=32 --batch 128 --strategy fsdp --accumulate 4"
    whole, scattered = facts(line), facts(f"{line} --memory 40GB")
    counts = [{c["count"] for c in x["collectives"] if c["kind"] == "reduce_scatter"} for x in (whole, scattered)]
    assert counts == [{1}, {4}] and whole["peak_bytes"] - scattered["peak_bytes"] > 28e9


def test_scattered_gradients_pass_the_check(tmp_path):
    # Wide enough that gradients are not gathered in buckets, which would hold them all the same.
    write_json(
        config := tmp_path / "config.json",
        LLAMA | {"num_hidden_layers": 3, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 256},
    )
    line = f"{config} --mesh dp=2,fsdp=4 --strategy hsdp --batch 16 --seq 8 --accumulate 2"
    cap = facts(f"plan {line}")["peak_bytes"] - 1000
    assert facts(f"plan {line} --memory {cap}")["fits"]
    assert facts(f"train {line} --memory {cap} --data {DEMO_TEXT} --virtual --check --steps 2 --sample-tokens 0")[
        "check"
    ]["ok"]


def test_hsdp_gathers_within_its_shards():
    plan = facts(f"plan {SMALL} --mesh dp=4,fsdp=8 --batch 32 --strategy hsdp")
    assert {(*c["axes"],) for c in plan["collectives"] if c["kind"] == "all_gather"} == {("fsdp",)}
    assert "--mesh dp=8,fsdp=8" in refusal(f"plan {SMALL} --mesh dp=32 --strategy hsdp")


def test_fp8_and_frozen_weights_are_priced(tmp_path):
    line = f"plan {SMALL} --mesh dp=8 --batch 8 --strategy fsdp"
    plain, fp8, frozen = (facts(f"{line} {x}") for x in ("", "--dtype fp8", "--freeze 'model.layers.*'"))
    assert 0.6 < fp8["step_s"] / plain["step_s"] < 0.85 and fp8["bytes_received"] < 0.75 * plain["bytes_received"]
    assert frozen["step_s"] < 0.8 * plain["step_s"] and frozen["peak_bytes"] < plain["peak_bytes"] - 10e9
    assert "only predicted" in refusal("train demo --dtype fp8")
    assert "only predicted" in refusal(f"{line} --dtype fp8 --save {tmp_path / 'plan.json'}")


def test_a_profile_from_a_run_gives_its_time(tmp_path):
    run, out = "llama3-8b --mesh dp=8 --strategy fsdp --batch 8 --seq 4096", tmp_path / "mine.toml"
    facts(f"calibrate {run} --cluster h100 --from-run 0.6 --out {out}")
    assert facts(f"plan {run} --cluster {out}")["step_s"] == pytest.approx(0.6, rel=2e-3)
    assert tomllib.loads(out.read_text())["peaks"]["flops_16bit"] == PRESETS["h100"].peaks.flops_16bit
    for seconds, cause in ((0.2, "above the peak"), (0.001, "No speed"), ("nan", "No speed")):
        assert cause in refusal(f"calibrate {run} --cluster h100 --from-run {seconds} --out {out}")
    assert "--seq and --cluster" in refusal(f"calibrate {run} --from-run 1")
    assert "with --from-run" in refusal("calibrate llama3-8b")
