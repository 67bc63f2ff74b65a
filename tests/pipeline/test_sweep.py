"""`spmd sweep`, and the scripts that compare with published runs."""

import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from commands import facts

from spmd.mesh.cluster import Link
from spmd.mesh.presets import PRESETS
from spmd.train.models.llama import Llama
from spmd.train.run.recipe import train_step
from spmd.train.strategies import parallelism
from spmd.train.sweep.layouts import Question
from spmd.train.sweep.ranking import ranked
from support import ROOT, TIMEOUT, cli_json, run_cli

MODEL = Llama(5, 4096, 32, 2, 14336, 32000, 4096, (1.0,) * 64)


@pytest.mark.parametrize(
    ("pinned", "memory", "batch", "settings", "sharding"),
    [
        ({"pp": 2, "tp": 2, "cp": 1}, 6e9, 46, {}, "zero"),
        ({"pp": 1, "tp": 1, "cp": 1}, 6e9, 16, {}, "fsdp"),
        ({"pp": 1, "cp": 2, "tp": 1}, 1.2e10, 128, {}, "zero"),
        ({"pp": 1, "cp": 1, "tp": 1}, 8e9, 256, {}, "fsdp"),
        ({"pp": 1, "tp": 1, "cp": 1}, 1.2e10, 64, {"dtype": "fp8", "grad_dtype": "bfloat16"}, "zero"),
        ({"pp": 2, "tp": 1, "cp": 1}, 2e10, 64, {"freeze": ["*embed*", "model.layers.[01].*"]}, "zero"),
    ],
    ids=["pipeline", "no loop", "one stage", "scattered", "fp8", "frozen"],
)
def test_a_row_has_the_figures_of_its_plan(pinned, memory, batch, settings, sharding):
    step = train_step(MODEL, batch, 4096, **{"dtype": "bfloat16"} | settings)
    (((layout, costs),), _, flops) = ranked(
        Question(step, 16, PRESETS["h100"], int(memory), pinned), 5, lambda *_: None
    )
    step = replace(step, micro_batches=layout.micro_batches, recompute=layout.recompute)
    plan = step.plan(parallelism(layout.strategy, layout.mesh, layout.interleave), cluster="h100", memory=memory)
    assert (layout.sharding == "zero") == (sharding == "zero")
    assert costs.step_s == pytest.approx(plan.step_s, rel=0.03)
    assert costs.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.05)
    weights = sum(x.shape[0] * x.shape[1] for x in MODEL.weights().values() if len(x.shape) == 2) - 32000 * 4096
    assert flops == pytest.approx(6 * batch * 4096 * (weights + 5 * 4096 * 4096))


def test_hsdp_wins_where_the_network_is_slow():
    cluster = replace(PRESETS["h100"], between_nodes=Link(1e-5, 3e9))
    question = Question(train_step(MODEL, 32, 4096, "bfloat16"), 32, cluster, 6 * 10**9, {"pp": 1, "tp": 1, "cp": 1})
    assert str(ranked(question, 1, lambda *_: None).rows[0].layout.mesh) == "dp=4,fsdp=8"


def test_a_function_is_searched_on_each_mesh(tmp_path):
    found = facts(f"sweep examples/mlp.py:mlp --gpus 4 --html {tmp_path / 'page.html'} --open 1")
    assert {row["mesh"] for row in found["rows"]} == {"dp=1,tp=4", "dp=2,tp=2", "dp=4,tp=1"}
    best = found["rows"][0]
    assert facts(best["command"].removeprefix("spmd "))["step_s"] == best["step_s"]
    assert best["headroom_bytes"] == found["memory"] - best["peak_bytes"]


def test_the_command_ranks_plots_and_opens_a_row(tmp_path):
    (config := tmp_path / "<b> config.json").write_text(
        json.dumps({"model_type": "gpt2", "n_layer": 4, "n_embd": 1024, "n_head": 2, "n_positions": 512})
    )
    page, saved = tmp_path / "sweep.html", tmp_path / "plan.json"
    done = run_cli(
        "sweep", config, "--gpus", 2, "--batch", 4, "--html", page, "--json", "--open", 2, "--", "--save", saved
    )
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout.splitlines()[-1])["rows"]
    assert {(row["pp"], row["dp"], row["tp"]) for row in rows} == {(2, 1, 1), (1, 2, 1), (1, 1, 2)}
    assert [row["step_s"] for row in rows] == sorted(row["step_s"] for row in rows)
    assert all(0 < row["mfu"] < 0.7 for row in rows)
    assert f"on {rows[1]['mesh']} " in " ".join(done.stderr.split()) and saved.exists()
    text = page.read_text()
    plot = ElementTree.fromstring(text[text.index("<svg") : text.index("</svg>") + 6])
    heights = [float(dot.get("cy")) for dot in plot.iter("circle")]
    assert len(heights) == 3 and heights == sorted(heights) and "<b>" not in text


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--gpus", 8], "No layout fits"),
        (["--gpus", 1009], "keeps 1009 GPUs busy"),
        (["--gpus", 8, "--export", 1], "--to torch"),
    ],
)
def test_a_sweep_with_no_answer_says_why(more, message):
    assert message in cli_json("sweep", "llama3-405b", "--batch", 8, *more, status=2)["error"]


def test_the_script_scores_only_the_groups_that_are_fully_known(tmp_path):
    model = {"layers": 2, "hidden": 4096, "heads": 32, "kv_heads": 32, "ffn": 16384, "vocab": 512, "seq": 2048}
    run = {"global_batch": 8, "micro_batch": 1, "gpus": 4, "gpu": "a100_80gb", "tp": 2, "pp": 2, "dp": 1, "cp": 1}
    run |= {"interleave": 1, "sequence_parallel": False, "recompute": "full", "dp_mode": "replicated"}
    runs = [
        run
        | {
            "id": "a",
            "group": "korthikanti2022",
            "model": model | {"mlp": "two_matrix"},
            "measured": {"iteration_s": 100},
        },
        run | {"id": "b", "group": "other", "model": model | {"mlp": "swiglu"}, "measured": {"tflops_per_gpu": 130}},
    ]
    (corpus := tmp_path / "runs.json").write_text(json.dumps({"runs": runs}))
    line = [sys.executable, ROOT / "benchmarks" / "published_runs.py", corpus]
    report = json.loads(subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT).stdout.splitlines()[-1])
    assert report["runs"] == 1 and 0.99 < report["mean_error"] == report["max_error"] < 1
    assert report["groups"]["other"]["max_error"] < 0.3
