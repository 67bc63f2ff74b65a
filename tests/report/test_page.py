"""Drives the page in Chromium."""

import json
import re

import numpy as np
import pytest
from commands import facts
from playwright.sync_api import expect

import spmd

HOSTILE = "</script><b>[red]"


def gpt2_in(folder):
    """The page of a training step with five layers, and the plan's JSON."""
    config = {"model_type": "gpt2", "n_layer": 5, "n_embd": 32, "n_head": 4, "vocab_size": 99, "n_positions": 16}
    (folder / "config.json").write_text(json.dumps(config))
    line = f"plan {folder}/config.json --mesh dp=2,tp=2 --strategy dp+tp+sp --html {folder}/plan.html"
    return folder / "plan.html", facts(line)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """With each layer written out."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("spmd.train.step.FEWEST_SCANNED", 6)
        return gpt2_in(tmp_path_factory.mktemp("gpt2"))


def find(page, query):
    page.fill("#search", query)
    page.press("#search", "Enter")


def test_open_a_layer_pick_a_collective_and_read_its_reason(visit, gpt2):
    page, collectives = visit(gpt2[0]), gpt2[1]["collectives"]
    expect(page.locator(".row")).to_have_count(0)
    expect(page.locator(".fold > summary", has_text="h.0-4")).to_have_text(
        [re.compile("Forward"), re.compile("Backward")]
    )
    layer = page.locator(".fold").first
    layer.locator("summary").click()
    gather, scatter = "all_gather over tp", "reduce_scatter over tp"
    expect(layer.locator(".collective > :first-child")).to_have_text([gather, scatter] * 2)
    layer.get_by_label("Layer").select_option("h.3")
    layer.locator(".collective").nth(1).click()
    # Before the layers, the count of tokens and the embedding are reduced.
    number = 2 + 3 * 4 + 1
    expect(page.locator("#details h2")).to_have_text(f"Collective {number}: {scatter}")
    expect(page.locator("#reason")).to_have_text(collectives[number]["why"])
    expect(page.locator("#details")).to_contain_text("transformer.h.3.attn.c_proj.weight, given as [tp,_]")
    expect(page.locator("#details pre")).to_contain_text("matmul(style.operand(x")


def test_a_scan_over_layers_is_shown_once(visit, tmp_path):
    path, plan = gpt2_in(tmp_path)
    page = visit(path)
    forward = page.locator(".fold", has_text="h.0-4").first
    expect(forward.locator("summary")).to_contain_text(re.compile(r"Forward.*h\.0-4.*5 . \d+ ops"))
    forward.locator("summary").click()
    forward.locator(".collective").nth(1).click()
    expect(page.locator("#details h2")).to_have_text("Collective 3: reduce_scatter over tp")
    expect(page.locator("#reason")).to_have_text(plan["collectives"][3]["why"])
    find(page, "h.2 c_fc.weight")
    expect(page.locator(".row.picked")).to_contain_text("mlp.c_fc.weight")


def test_search_opens_the_layer_of_what_it_finds(visit, gpt2):
    page = visit(gpt2[0])
    find(page, "h.2 c_fc.weight")
    expect(page.locator("#details h2")).to_have_text("state.params.transformer.h.2.mlp.c_fc.weight")
    expect(page.locator(".row.picked")).to_contain_text("mlp.c_fc.weight")
    expect(page.get_by_label("Layer").first).to_have_value("h.2")
    find(page, "collective 12")
    expect(page.locator("#reason")).to_have_text(gpt2[1]["collectives"][12]["why"])
    page.get_by_role("button", name="← Back").click()
    expect(page.locator("#details h2")).to_contain_text("c_fc.weight")
    page.fill("#search", "no such thing")
    expect(page.locator("#matches")).to_contain_text("Nothing has that")


def test_the_charts_lead_to_what_they_show(visit, gpt2):
    page = visit(gpt2[0])
    page.click("#at-peak")
    expect(page.locator("#details h2")).to_have_text(f"{gpt2[1]['peak_bytes'] / 1024:.1f} KiB held at the peak")
    find(page, "collective 14")
    for _ in range(3):
        page.click("#zoom-in")
    page.get_by_role("button", name="Overview").click()
    # Zooming has put that collective's start in the middle of the plot, which has its labels to the left.
    width = page.locator("#timeline").bounding_box()["width"]
    page.click("#timeline", position={"x": (width + 104) / 2 + 6, "y": 30})
    expect(page.locator("#details h2")).to_contain_text("Collective 14:")


@pytest.mark.parametrize("layout", ["a,b", "b+a,_", "_,(2)(5:b)", "(3:a)(3:b),_", "_,a"])
def test_the_picture_shows_the_blocks_that_ranks_really_hold(visit, layout):
    x = np.arange(90.0).reshape(9, 10)
    plan = spmd.plan(lambda x: x + 0, x, mesh="a=2,b=3", layouts={"x": layout}, out_layouts=layout)
    page, held = visit(plan), {rank: set(block.flat) for rank, block in plan(x).blocks.items()}
    find(page, "x")

    def elements(*dims):
        indices = [np.concatenate([np.arange(*map(int, run.split(":"))) for run in dim.split("+")]) for dim in dims]
        return set(x[np.ix_(*indices)].flat)

    for rank, own in held.items():
        page.fill("#rank", str(rank))
        said = re.search(r"\[(.*), (.*)\]", page.inner_text(".holding"))
        assert (
            elements(*(f"0:{n}" if d == ":" else d for d, n in zip(said.groups(), x.shape))) if said else set()
        ) == own
        cells = page.eval_on_selector_all(
            ".blocks tr", "rows => rows.map(r => [...r.cells].map(c => c.title || c.innerText))"
        )
        for line in cells[1:]:
            for column, cell in zip(cells[0][1:], line[1:]):
                holders = [r for r in held if cell and elements(line[0], column) <= held[r]]
                assert not cell or cell.partition(": ")[2] == ", ".join(map(str, holders))
        assert bool(page.locator(".own").count()) == bool(own)


@pytest.mark.parametrize("name", [HOSTILE, "<!--<script>\"'&amp;$data\u2028", "__proto__"])
def test_a_name_stays_text(visit, name):
    def function(p):
        return p[name].sum()

    function.__name__ = name
    page = visit(spmd.plan(function, {name: np.ones((4, 4))}, mesh="tp=2", layouts={"p": "tp,_"}))
    assert name in page.text_content("h1")
    find(page, f"p.{name}")
    assert page.text_content("#details h2") == f"p.{name}"
    page.click(".collective")
    assert f"comes from p.{name}," in page.text_content("#details")
    assert page.locator("script").count() == 2
    assert not any("[red]" in text for text in page.locator("b").all_text_contents())


def test_a_plan_with_no_steps_has_a_page(visit):
    page = visit(spmd.plan(lambda x: x, np.ones(4), mesh="tp=2", donate="x"))
    page.click("#at-peak")
    expect(page.locator("#graph")).to_have_text("The plan has no steps.")
    expect(page.locator("#details h2")).to_have_text("32 B held at the peak")


def test_two_plans_show_themselves_in_one_notebook(visit, tmp_path):
    x = np.ones((4, 4))
    plans = [
        spmd.plan(lambda p: p[HOSTILE].sum(), {HOSTILE: x}, mesh=f"{axis}=2", layouts={"p": f"{axis},_"})
        for axis in "ab"
    ]
    (notebook := tmp_path / "notebook.html").write_text(
        "<meta charset=utf-8>" + "".join(x._repr_html_() for x in plans), "utf-8"
    )
    page = visit(notebook)
    for index, plan in enumerate(plans):
        frame = page.frame_locator("iframe").nth(index)
        frame.locator(".collective").click()
        expect(frame.locator("#reason")).to_have_text(plan.collectives[0].why)


def test_a_pipeline_shows_its_stages_and_what_passes_between_them(visit, tmp_path):
    report = facts(f"plan demo --mesh pp=2,tp=2 --accumulate 4 --html {tmp_path}/pipeline.html")
    page = visit(tmp_path / "pipeline.html")
    expect(page.locator("#stages")).to_contain_text("2 stages, 1F1B, 4 micro-batches")
    passes = page.locator("#graph > details > summary", has_text="micro-batches").locator("b")
    expect(passes).to_have_text(["Forward, stage 0", "Forward, stage 1", "Backward, stage 1", "Backward, stage 0"])
    find(page, "send between")
    expect(page.locator("#reason")).to_have_text(next(x["why"] for x in report["collectives"] if x["kind"] == "send"))
    expect(page.locator(".row.picked")).to_be_visible()
    page.fill("#rank", "3")
    expect(page.locator(".holding")).to_have_text(["Rank 3 holds none of it.", re.compile(r"Rank 3 holds \[")])
