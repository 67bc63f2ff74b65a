"""Arrays that are made, read and written block by block."""

import numpy as np
import pytest

import spmd


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("zeros", [(5, 3), "int8"]), ("ones", [7]), ("full", [(4, 3), [1, 2, 3]]), ("full", [(), 2.5]),
        ("eye", [5, 4, -1]), ("arange", [7]), ("arange", [0.1, 2.3, 0.3]), ("arange", [9, 0, -2, "float32"]),
        ("arange", [0]), ("linspace", [0.1, 1, 7]), ("linspace", [-3, 3, 5, False]), ("linspace", [2, 3, 1]),
        ("fromfunction", [lambda i, j: i * 2 + j, (5, 3)]),
    ],
)  # fmt: skip
def test_a_constructor_gives_numpys_array(name, args):
    found = getattr(spmd, name)(*args, mesh="a=3,b=2")
    np.testing.assert_array_equal(np.asarray(found), getattr(np, name)(*args), strict=True)


def test_a_new_array_has_its_layout_and_is_a_copy():
    plain = np.arange(12.0).reshape(3, 4)
    x = spmd.asarray(plain, "x=2")
    plain[:] = 0
    assert str(x.layout) == "_,x" and x.sum() == 66 and spmd.asarray(x, "x=2") is x
    assert spmd.asarray(x[1:], "x=2", "x,_").local.tolist() == [[4, 5, 6, 7]]
    assert spmd.ones((2, 2), mesh="x=2", layout="_,_/sum:x").sum() == 4
    with pytest.raises(spmd.Error, match="The array needs"):
        spmd.zeros((10**7, 10**7), mesh="x=2")


def test_blocks_of_any_sizes_are_shared_out():
    whole, rows, columns = np.arange(35).reshape(7, 5), (slice(1), slice(1, 7)), (slice(0), slice(5))
    x = spmd.from_local([whole[a, b] for a in rows for b in columns], "a=2,b=2", "a,b")
    assert x.local.shape == (4, 3) and x.tolist() == whole.tolist()
    with pytest.raises(spmd.Error, match="must fit together"):
        spmd.from_local([whole[:1, :2], whole[1:]], "a=2", "a,_")


@pytest.mark.parametrize(
    "stored", [lambda x: x, np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x[:0], lambda x: x[1, 1, ...]]
)
def test_a_npy_file_is_read_and_written(stored, tmp_path):
    np.save(tmp_path / "in.npy", plain := stored(np.arange(35.0).reshape(7, 5)))
    np.save(tmp_path / "out", x := spmd.load_npy(tmp_path / "in.npy", "x=3"))
    assert x.tolist() == plain.tolist() == np.load(tmp_path / "out.npy").tolist()
    np.save(tmp_path / "in.npy", x.T)
    assert np.load(tmp_path / "in.npy").tolist() == plain.T.tolist() and len([*tmp_path.iterdir()]) == 2


def test_a_bad_file_is_refused(tmp_path):
    np.save(good := tmp_path / "good.npy", np.ones(100))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "text.npy", np.array(["a"]))
    (tmp_path / "short.npy").write_bytes(good.read_bytes()[:-8])
    (tmp_path / "empty.npy").touch()
    for name in ("objects.npy", "text.npy", "short.npy", "empty.npy", "missing.npy", ""):
        with pytest.raises(spmd.Error, match=tmp_path.name):
            spmd.load_npy(tmp_path / name, "x=2")
    with pytest.raises(spmd.Error, match="Cannot write"):
        np.save(tmp_path / "no" / "folder.npy", spmd.ones(4, mesh="x=2"))
