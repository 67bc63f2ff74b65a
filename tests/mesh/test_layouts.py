import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_programs import random_layout, random_mesh

import spmd
from spmd.mesh.notation import parse_layout
from spmd.mesh.process_mesh import parse_mesh
from spmd.rules.draw import Draw

MESH = spmd.ProcessMesh(dp=2, tp=2)
SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def held(layout):
    return [layout.block(rank).indices(0).tolist() for rank in layout.mesh.ranks]


@SEEDED
@given(st.integers(0, 10**9))
def test_every_layout_round_trips_through_text_and_its_blocks_tile_the_tensor(seed):
    d = Draw(seed)
    mesh, shape = random_mesh(d), tuple(d.choice([0, 1, 5, 6, 12, 24]) for _ in range(d.integer(0, 3)))
    layout = random_layout(d, mesh, shape, ("sum", "max"))
    assert parse_layout(str(layout), mesh, shape) == layout
    whole = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    blocks = [layout.block(rank).take(whole) for rank in mesh.group(0, layout.split_axes)]
    assert sorted(np.concatenate([block.ravel() for block in blocks])) == whole.ravel().tolist()
    assert layout.largest_block == max(block.size for block in blocks)


@SEEDED
@given(st.text("dpt_,+():/@|-0123. sum", max_size=14))
def test_any_text_is_a_layout_or_our_own_error(text):
    try:
        layout = parse_layout(text, MESH, (6, 2))
    except spmd.Error as error:
        assert "Bad layout" in str(error)
    else:
        assert layout.shape == (6, 2)


def test_nine_heads_in_three_groups_run_on_two_ranks():
    assert held(parse_layout("(3:tp)(3)", spmd.ProcessMesh(tp=2), (9,))) == [[0, 1, 2, 3, 4, 5], [6, 7, 8]]


def test_equal_layouts_have_one_form():
    assert parse_layout("(3)(12:tp)(64)", MESH, (2304,)) == parse_layout(" (3) (768 : tp) ", MESH, (2304,))
    assert str(parse_layout("(2:dp)(6:tp)", MESH, (12,))) == "dp+tp"


def test_dims_mapping_and_partial_status():
    layout = parse_layout("dp,.../max:tp", MESH, (4, 4, 4))
    assert (layout.dims_mapping, layout.partial_status) == ([0, -1, -1], {"tp": "max"})
    assert parse_layout([[1, 0], -1], MESH, (4, 4)) == parse_layout("tp+dp,_", MESH, (4, 4))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("dp", "1 entries for 2 dimensions"),
        ("dp,tpp", "no axis 'tpp'. Did you mean 'tp'"),
        ("tp,tp", "on dimension 0 and on dimension 1"),
        ("tp,_/sum:tp", "on dimension 0 and as partial"),
        ("_,_/mean:tp", "no kind of partial"),
        ("(3)(2:tp),_", "multiply to 6"),
        ("d p,_", "Cannot read"),
        ([2, -1], "no dim of"),
        (3, "Give text"),
    ],
)
def test_a_malformed_layout_names_the_cause_and_the_users_line(spec, message):
    with pytest.raises(spmd.Error, match=rf"test_layouts.py:\d+: Bad layout .* for x .*{message}"):
        spmd.plan(lambda x: x, np.ones((4, 4)), mesh=MESH, layouts={"x": spec})


@pytest.mark.parametrize("text", ["", "tp", "tp=0", "tp=-1", "tp=2,tp=2", "2=2", "a=1024,b=1024,c=2"])
def test_a_malformed_mesh_is_refused(text):
    with pytest.raises(spmd.Error):
        parse_mesh(text)
