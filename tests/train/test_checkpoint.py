import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import spmd
from spmd.graph.tree import leaves
from spmd.mesh.reductions import dtype_named
from spmd.train.checkpoints import index as checkpoint_index
from support import ROOT, run_ranks

SAMPLE = Path(__file__).with_name("checkpoint_v1")
STATE = {"gate": np.arange(8.0), "layer": {"w": np.arange(15, dtype="float32").reshape(5, 3)}, "step": np.int64(7)}
LAYOUTS = {"state.gate": "(2)(4:x)", "state.layer.w": "y,_"}


def sharded(state=STATE, mesh="x=2,y=2", layouts=LAYOUTS):
    return spmd.plan(lambda state: state, state, mesh=mesh, layouts=layouts)(state)


def assert_holds(loaded, state=STATE):
    for path, expected in leaves(state).items():
        np.testing.assert_array_equal(np.asarray(leaves(loaded)[path]), expected, strict=True)


@pytest.mark.parametrize(
    ("mesh", "layouts"),
    [("x=1", None), ("x=4", {"gate": "x"}), ("x=7", {"layer.w": "x,_"}), ("a=2,b=3", {"*.w": "b,a", "gate": "b+a"})],
)
def test_it_loads_on_any_mesh_and_layout(tmp_path, mesh, layouts):
    state = sharded()
    assert state["gate"].blocks[0].tolist() == [0, 1, 4, 5]
    spmd.save(tmp_path, state, step=3, mesh="x=2,y=2")
    loaded = spmd.load(tmp_path, STATE, mesh=mesh, layouts=layouts)
    assert_holds(loaded)
    assert str(loaded["gate"].layout) == (layouts or {}).get("gate", "_")


def test_replicas_are_written_once_as_plain_safetensors(tmp_path):
    place = spmd.save(tmp_path, sharded(), step=3, mesh="x=2,y=2")
    files = [load_file(path) for path in place.glob("*.safetensors")]
    assert len(files) == 4
    assert sum(x.nbytes for file in files for x in file.values()) == sum(x.nbytes for x in leaves(STATE).values())


def test_half_precision_empty_and_strided_arrays_come_back(tmp_path):
    state = [np.arange(6).astype(dtype_named("bfloat16")), np.ones((0, 2)), np.eye(3, 2, dtype=bool).T, np.float16(3)]
    spmd.save(tmp_path, sharded(state, "x=4", {"state.0": "x"}), step=0, mesh="x=4")
    assert_holds(spmd.load(tmp_path, state, mesh="x=2", layouts={"0": "x"}), state)


def test_the_first_format_still_opens():
    assert_holds(spmd.load(SAMPLE, STATE, mesh="x=3", layouts={"gate": "x"}))


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda place: flip_last_byte(place / "rank-00001.safetensors"),
        lambda place: (place / "rank-00002.safetensors").unlink(),
        lambda place: (place / "rank-00000.safetensors").write_bytes(b""),
        lambda place: (place / "index.json").write_text("{"),
        lambda place: (place / "index.json").unlink(),
        lambda place: (place / "index.json").write_text((place / "index.json").read_text().replace("y,_", "x,_")),
    ],
)
def test_damage_is_caught_and_the_newest_whole_checkpoint_is_taken(tmp_path, damage):
    states = [STATE | {"step": np.int64(step)} for step in (2, 9, 10)]
    places = [spmd.save(tmp_path, sharded(state), step=state["step"], mesh="x=2,y=2") for state in states]
    assert int(spmd.load(tmp_path, STATE, mesh="x=2")["step"]) == 10
    damage(places[-1])
    with pytest.warns(UserWarning, match="step-00000010"):
        assert_holds(spmd.load(tmp_path, STATE, mesh="x=2"), states[1])
    for place in places[:-1]:
        damage(place)
    with pytest.raises(spmd.Error, match=r"No checkpoint in .* is whole"):
        spmd.load(tmp_path, STATE, mesh="x=2")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.update(version=3), "format version 3"),
        (lambda index: index.update(crc32={"../../other": 1}), "malformed"),
        (lambda index: index["tensors"]["gate"].update(dtype="object"), "malformed"),
        (lambda index: index["tensors"]["gate"].update(shape=[16], layout="x"), "do not hold gate"),
        (lambda index: index["crc32"].pop("0"), "do not hold"),
    ],
)
def test_an_index_that_is_wrong_despite_its_checksum_is_refused(tmp_path, change, message):
    (path,) = shutil.copytree(SAMPLE, tmp_path / "copy").glob("*/index.json")
    index = json.loads(path.read_text())
    del index["index_crc32"]
    change(index)
    path.write_text(json.dumps(index | {"index_crc32": checkpoint_index._crc(index)}))
    with pytest.raises(spmd.Error, match=message):
        spmd.load(tmp_path / "copy", STATE, mesh="x=1")


@pytest.mark.parametrize(
    ("like", "message"), [({"gates": np.ones(8)}, "Did you mean 'gate'"), ({"gate": np.ones(9)}, r"float64\[8\], not")]
)
def test_another_models_state_is_refused(like, message):
    with pytest.raises(spmd.Error, match=message):
        spmd.load(SAMPLE, like, mesh="x=1")


def test_a_step_is_never_overwritten(tmp_path):
    spmd.save(tmp_path, STATE, step=1, mesh="x=1")
    with pytest.raises(spmd.Error, match="exists already"):
        spmd.save(tmp_path, {}, step=1, mesh="x=1")
    assert_holds(spmd.load(tmp_path, STATE, mesh="x=1"))


@pytest.mark.spmd(mesh="x=2")
def test_a_write_that_fails_on_one_rank_fails_on_all_and_leaves_only_the_earlier_checkpoint(spmd_mesh, spmd_tmp_path):
    state = spmd.from_local(np.full(10_000, float(spmd.rank())), spmd_mesh, "x")
    spmd.save(spmd_tmp_path, state, step=1, mesh=spmd_mesh)
    if spmd.rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(spmd.Error, match="File too large"):
        spmd.save(spmd_tmp_path, state, step=2, mesh=spmd_mesh)
    assert [path.name for path in spmd_tmp_path.iterdir() if path.is_dir()] == ["step-00000001"]
    assert np.asarray(spmd.load(spmd_tmp_path, state, mesh=spmd_mesh)).sum() == 10_000


def test_the_example_goes_on_from_four_ranks_on_three_as_if_in_one_process(tmp_path):
    def losses(ranks, mesh, folder, steps):
        done = run_ranks(ranks, ROOT / "examples" / "own_model.py", mesh, tmp_path / folder, steps)
        assert done.returncode == 0, done.stderr
        return [float(line.split()[-1]) for line in done.stdout.splitlines()]

    alone = losses(1, "tp=1", "alone", 20)
    assert losses(4, "dp=2,tp=2", "moved", 10) + losses(3, "tp=3", "moved", 20) == alone
    assert alone[1] < alone[0] / 2


@pytest.mark.spmd(mesh="x=2")
def test_what_differs_between_ranks_is_not_saved(spmd_mesh, spmd_tmp_path):
    rank = spmd.rank()
    for state, step, message in [
        ({"w": np.eye(1, 10**6, 10**6 - 1 - rank)}, 1, "w differs between ranks"),
        ({"seen": 5 + rank}, 1, "seen differs between ranks"),
        ({"w": np.zeros((2, 3) if rank else (3, 2))}, 1, "the same keys, shapes"),
        ({f"w{rank}": np.zeros(2)}, 1, "the same keys, shapes"),
        ({"w": np.zeros(2)}, rank, "the same step"),
    ]:
        with pytest.raises(spmd.Error, match=message):
            spmd.save(spmd_tmp_path, state, step=step, mesh=spmd_mesh)
    assert not list(spmd_tmp_path.glob("step-*"))
    spmd.save(spmd_tmp_path, {"w": np.full(2, np.nan)}, step=1, mesh=spmd_mesh)


def test_a_masked_array_is_not_saved_without_its_mask(tmp_path):
    with pytest.raises(spmd.Error, match="mask"):
        spmd.save(tmp_path, np.ma.array([1.0, 2.0], mask=[0, 1]), step=1, mesh="x=1")
