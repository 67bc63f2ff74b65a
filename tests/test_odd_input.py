"""Files and text as people write them, the limits, and what fuzzing has found."""

import json
import os
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

import spmd
from spmd.files import read_json
from spmd.launch.mpirun import find_launcher
from spmd.mesh.notation import parse_layout
from spmd.mesh.process_mesh import parse_mesh
from spmd.mesh.profiles import find_cluster, parse_bytes
from spmd.rules.signature import parse
from spmd.train.defaults import PRESETS
from spmd.train.hub.sources import find_model
from spmd.train.hub.weights import file_reader
from support import ROOT

CHECKPOINT = ROOT / "tests" / "train" / "checkpoint_v1"
READERS = {
    "config.json": (json.dumps(PRESETS["demo"], indent=1), lambda path: find_model(str(path), False).model),
    "cluster.toml": ((ROOT / "tests/search/data/cluster-v1.toml").read_text(), find_cluster),
    "plan.json": ((ROOT / "tests/saved/plan-v1.json").read_text(), lambda path: str(spmd.load_plan(path))),
}


@pytest.mark.parametrize("name", READERS)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, name):
    (text, read), path = READERS[name], tmp_path / name
    path.write_text(text)
    clean = read(path)
    for encoding, line_end in (("utf-8-sig", "\n\n"), ("utf-16", "\r\n"), ("utf-8", "\r")):
        path.write_bytes(("\n" + text.rstrip()).replace("\n", line_end).encode(encoding))
        assert read(path) == clean


def test_spaces_and_the_case_of_units_do_not_matter():
    mesh = spmd.ProcessMesh(dp=2, tp=4)
    assert {parse_mesh(text) for text in (" dp = 2 , tp=4", "dp=2 tp=4", "dp=2,\ttp=4,")} == {mesh}
    assert str(parse_layout(" dp , (3) (4 : tp) ", mesh, (2, 12))) == "dp,(3)(4:tp)"
    assert [parse_bytes(text) for text in ("80GB", " 80 gb", "80 GiB", "80gib")] == [80e9, 80e9, 80 << 30, 80 << 30]


@pytest.mark.parametrize(
    ("preset", "change", "meant"),
    [
        ("demo", {"n_layer": None, "n_layers": 2}, "n_layer"),
        ("demo", {"vocab_size": None, "Vocab_Size": 256}, "vocab_size"),
        ("demo", {"tie_word_embedings": False}, "tie_word_embeddings"),
        ("llama3-8b", {"num_key_value_heads": None, "num_key_value_head": 8}, "num_key_value_heads"),
        ("llama3-8b", {"rope_scaling": {"rope_type": "linear", "factr": 2}}, "factor"),
    ],
)
def test_a_misspelt_key_of_a_config_is_named(tmp_path, preset, change, meant):
    config = {key: x for key, x in (PRESETS[preset] | change).items() if x is not None}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(spmd.Error, match=f"unknown key .* Did you mean '{meant}'"):
        find_model(str(path), False)


@pytest.fixture
def model_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    weights = find_model("demo", False).model.weights()
    save_file({name: np.zeros(x.shape, "float32") for name, x in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(PRESETS["demo"]))
    (folder / "tokenizer.json").touch()
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [({"n_layer": 1}, "h.1.* has no place"), ({"n_layer": 3}, "no tensor .*h.2"), ({"n_embd": 32}, "of shape")],
)
def test_weights_that_do_not_match_the_config_are_refused(model_folder, change, message):
    (model_folder / "config.json").write_text(json.dumps(PRESETS["demo"] | change))
    source = find_model(str(model_folder), True)
    with pytest.raises(spmd.Error, match=message):
        file_reader(source.model, source.weights, np.dtype("float32"))


def test_a_header_past_the_limit_is_refused(model_folder):
    with (model_folder / "model.safetensors").open("wb") as file:
        file.write((200 << 20).to_bytes(8, "little"))
        file.truncate(201 << 20)
    source = find_model(str(model_folder), True)
    with pytest.raises(spmd.Error, match=r"(?i)header ?too ?large"):
        file_reader(source.model, source.weights, np.dtype("float32"))


def test_a_folder_of_the_hubs_cache_is_read_through_its_links():
    cached = find_model("distilbert/distilgpt2", True)
    assert find_model(str(cached.weights.parent), True).weights == cached.weights


@pytest.mark.parametrize("name", ["step-00000007", "step-00000007/index.json", "step-00000007/rank-00001.safetensors"])
def test_a_link_cannot_lead_out_of_a_checkpoint(tmp_path, name):
    folder = shutil.copytree(CHECKPOINT, tmp_path / "saved")
    (folder / name).symlink_to((folder / name).rename(tmp_path / "private"))
    with pytest.raises(spmd.Error, match="a link that leads out of"):
        spmd.load(folder, {"gate": np.ones(8)}, mesh="x=1")


def test_a_save_does_not_write_through_a_link(tmp_path):
    (private := tmp_path / "private").mkdir()
    (private / "kept").touch()
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / ".unfinished").symlink_to(private)
    spmd.save(tmp_path / "saved", np.ones(2), step=1, mesh="x=1")
    assert os.listdir(private) == ["kept"]


def test_a_plan_that_cannot_fit_is_refused_before_it_allocates(monkeypatch):
    def run(size):
        return spmd.plan(lambda x: np.sort(np.outer(x, x)).sum(), x := np.ones(size), mesh="x=2")(x)

    tracemalloc.start()
    with pytest.raises(spmd.Error, match=r"2 ranks need [0-9,.]+ TiB on this host"):
        run(10**6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8
    assert float(run(1000)) == 10**6
    monkeypatch.setenv("SPMD_HOST_MEMORY", "1 mb")
    with pytest.raises(spmd.Error, match=r"which has 976\.6 KiB"):
        run(1000)


def test_a_launcher_with_an_open_quote_is_refused(monkeypatch):
    monkeypatch.setenv("SPMD_MPIRUN", "mpirun '")
    with pytest.raises(spmd.Error, match="Correct its quotes"):
        find_launcher()


def test_a_missing_library_is_named_with_what_needs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(spmd.Error, match=r"A checkpoint .* needs safetensors"):
        spmd.save(tmp_path, np.ones(2), step=1, mesh="x=1")


def test_a_pipe_or_deep_nesting_is_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.json")
    (deep := tmp_path / "deep.json").write_text('{"a":' * 200 + "1" + "}" * 200)
    for path, message in ((pipe, "no regular file"), (deep, "deeper than the limit")):
        with pytest.raises(spmd.Error, match=message):
            read_json(path)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: spmd.ProcessMesh([0, float("inf")], x=2),
        lambda: spmd.ProcessMesh([0, 0.5], x=2),
        lambda: spmd.ProcessMesh([0, 2**63], x=2),
        lambda: spmd.ProcessMesh(x=10**3000, y=10**3000),
        lambda: parse_mesh("x=1024,y=1025"),
        lambda: parse_layout(f"({'9' * 18})" * 300, parse_mesh("x=2"), (4,)),
        lambda: parse(f"({f'{10**17} ' * 300}) -> a"),
    ],
)
def test_numbers_out_of_range_give_our_own_error(attempt):
    with pytest.raises(spmd.Error, match=r"limit|different ranks"):
        attempt()
