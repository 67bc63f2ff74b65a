"""What an export says. tests/peers applies exports in the frameworks themselves."""

import dataclasses
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest

import spmd
from spmd.cli.commands.export import export
from spmd.cli.request import Request
from spmd.export.layouts import exported, listing
from spmd.export.points import points_of
from spmd.export.reading import Export
from spmd.train.hub.sources import ARCHITECTURES
from spmd.train.model import Config
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from support import cli_json, run_cli

SAMPLE = Path(__file__).parent / "export-v1.json"
LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 128, "tie_word_embeddings": True}
LAYER = "model.layers.1"


def of_model(framework, strategy, auto=False, config=LLAMA, **mesh):
    step = TrainStep(ARCHITECTURES["llama"](Config(config, "config")), 4, 16)
    plan = step.plan(parallelism(strategy, spmd.ProcessMesh(**mesh)), auto=auto)
    return plan, exported(plan._lowered.chosen.lowered, "llama", framework)


def of_layout(framework, layout, shape=(12, 6)):
    plan = spmd.plan(lambda x: -x, spmd.ArraySpec(shape), mesh="a=2,b=2", layouts={"x": layout})
    return exported(plan._lowered.chosen.lowered, "negate", framework)


def test_a_named_strategy_is_megatrons_under_hugging_face_names():
    _, content = of_model("torch", "fsdp+tp+sp", fsdp=2, tp=2)
    found = {name: ", ".join(x["placements"]) for name, x in (content["parameters"] | content["activations"]).items()}
    expected = {
        f"{LAYER}.mlp.up_proj.weight": "Shard(1), Shard(0)",
        f"{LAYER}.mlp.up_proj:weight": "Replicate(), Shard(0)",
        f"{LAYER}.mlp.up_proj:input": "Shard(0), Replicate()",
        f"{LAYER}.mlp.up_proj:output": "Shard(0), Shard(2)",
        f"{LAYER}.mlp.down_proj:weight": "Replicate(), Shard(1)",
        f"{LAYER}.mlp.down_proj:output": "Shard(0), Shard(1)",
        f"{LAYER}.input_layernorm:input": "Shard(0), Shard(1)",
        "lm_head:weight": "Replicate(), Shard(0)",
    }
    assert {name: found[name] for name in expected} == expected and "lm_head.weight" not in found
    assert content["activations"][f"{LAYER}.mlp.up_proj:weight"]["again"]


def test_stages_are_given_with_the_layouts_within_one():
    _, content = of_model("jax", "dp", dp=2, pp=2)
    assert content["mesh"]["names"] == ["dp"] and content["pipeline"]["ranks"] == [[0, 2], [1, 3]]
    assert [content["pipeline"]["stages"][f"model.layers.{n}.mlp.down_proj.weight"] for n in (0, 1)] == [0, 1]
    with pytest.raises(spmd.Error, match="pipeline stages"):
        Export(content, "jax")


def test_striped_sequences_are_set_apart_and_never_passed_off_as_chunks():
    _, content = of_model("torch", "tp+sp", cp=2, tp=2)
    assert "cp" in content["striped"]["input_ids"] and not content["inputs"]
    assert content["activations"][f"{LAYER}.mlp.up_proj:weight"]["placements"] == ["Replicate()", "Shard(0)"]
    assert "Left out" in listing(content)[-1]
    with pytest.raises(spmd.Error, match="striped"):
        Export(content, "torch")


def test_a_weight_that_is_read_transposed_is_given_as_it_is_stored():
    model = ARCHITECTURES["gpt2"](Config({"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 64}, "config"))
    plan = TrainStep(model, 4, 16).plan(parallelism("tp", spmd.ProcessMesh(tp=2)))
    assert str(points_of(plan._lowered.chosen.lowered)["activations"]["lm_head:weight"].layout) == "tp,_"


@pytest.mark.parametrize(
    ("framework", "layout", "spelled"),
    [
        ("torch", "a+b,_", ["Shard(0)", "Shard(0)"]),
        ("torch", "_,a+b", ["Shard(1)", "Shard(1)"]),
        ("jax", "b+a,_", [["b", "a"], None]),
        ("jax", "b,a", ["b", "a"]),
        ("paddle", "b+a,_", ["Shard(0, shard_order=1)", "Shard(0, shard_order=0)"]),
        ("paddle", "_,b", ["Replicate()", "Shard(1)"]),
    ],
)
def test_a_layout_is_spelled_for_each_framework_and_read_back(framework, layout, spelled):
    content = of_layout(framework, layout)
    assert content["inputs"]["x"]["spec" if framework == "jax" else "placements"] == spelled
    assert ",".join("+".join(axes) or "_" for axes in Export(content, framework).find("x").splits) == layout


@pytest.mark.parametrize(
    ("framework", "layout", "reason"),
    [
        ("torch", "b+a,_", "only in the mesh's order"),
        ("torch", "(3)(4:a),_", "by groups"),
        ("torch", "_,_/sum:a", "partial"),
        ("jax", "_,a+b", "into 4 unequal blocks"),
        ("paddle", "_,a+b", "into 4 unequal blocks"),
    ],
)
def test_what_a_framework_cannot_express_is_refused(framework, layout, reason):
    with pytest.raises(spmd.Error, match=f"x is laid out as .*{reason}.* --for {framework}"):
        of_layout(framework, layout)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_search_for_a_framework_stays_within_it_and_leaves_no_module_out(framework):
    odd = LLAMA | {"hidden_size": 288, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 4099}
    plan, content = of_model(framework, "auto", framework, odd, x=2)
    assert len(content["activations"]) == 3 * (len(content["parameters"]) + 1)
    for name, entry in content["parameters"].items():
        assert entry["layout"] == str(plan.layouts[f"state.params.{name}"])
    assert any(layout.split_axes for layout in plan.layouts.values())


def test_the_command_refuses_then_searches_then_writes(tmp_path):
    refused = run_cli("export", "demo", "--mesh", "tp=2", "--to", "torch", "--out", out := tmp_path / "torch.json")
    assert refused.returncode == 2 and "c_attn.weight" in refused.stderr and not out.exists()
    content = cli_json("export", "demo", "--mesh", "tp=2", "--for", "torch", "--out", out)
    assert json.loads(out.read_text()) == content and "transformer.h.0.attn.c_attn:output" in content["activations"]


def test_the_command_takes_every_option_that_decides_a_plan():
    assert {field.name for field in dataclasses.fields(Request)} <= {*inspect.signature(export).parameters}


def test_the_sample_of_version_1_opens_with_nothing_but_python():
    script = f"""
import sys
from spmd.export.reading import Export
assert Export({str(SAMPLE)!r}, "torch").find("lm_head:output").splits == (("fsdp",), (), ("tp",))
assert "numpy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.update(framework="jax"), "--to torch"),
        (lambda c: c.update(version=2), "Upgrade"),
        (lambda c: c["mesh"].update(shape=[2, 3]), "cannot read mesh"),
        (lambda c: c["inputs"]["labels"].update(placements=["Shard(2)", "Replicate()"]), "cannot read labels"),
        (lambda c: c["inputs"]["labels"].update(placements=["print()", "Replicate()"]), "no placement"),
        (lambda c: c["parameters"].pop("model.norm.weight"), r"norm.weight is \(64,\) in the model and absent"),
    ],
)
def test_a_helper_refuses_an_export_that_does_not_fit(edit, message):
    content = json.loads(SAMPLE.read_text())
    shapes = {name: entry["shape"] for name, entry in content["parameters"].items()}
    edit(content)
    with pytest.raises(spmd.Error, match=message):
        Export(content, "torch").check_parameters(shapes)
