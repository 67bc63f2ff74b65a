"""Each figure on the page is the plan's own, by mouse and by keyboard, on a narrow and on a wide screen."""

import re

import numpy as np
import pytest
from commands import facts
from playwright.sync_api import expect
from tiny_models import write_json

import spmd
from spmd.errors import ranges_text
from spmd.report.text import size_text, time_text

EXPERTS = {"model_type": "mixtral", "num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 16}
EXPERTS |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "vocab_size": 64}
LINES = {
    "pipeline": "plan llama3-70b --mesh pp=10,tp=8 --interleave 2 --batch 20 --accumulate 20 --seq 4096",
    "fsdp": "plan llama3-70b --mesh fsdp=64 --batch 64 --seq 512",
    "experts": "plan {folder}/config.json --mesh ep=2 --batch 4 --seq 32",
    "sweep": "sweep llama3-8b --gpus 8 --mesh pp=1,cp=1 --batch 8 --seq 512 --top 3 --plans 1",
}
LABELS = 104


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, known = tmp_path_factory.mktemp("pages"), {}
    write_json(folder / "config.json", EXPERTS)

    def page_and_facts(name):
        if name not in known:
            known[name] = facts(f"{LINES[name].format(folder=folder)} --cluster h100 --html {folder}/{name}.html")
        return folder / f"{name}.html", known[name]

    return page_and_facts


def on_both_screens(visit, path):
    page = visit(path)
    for width in (400, 1400):
        page.set_viewport_size({"width": width, "height": 900})
        yield visit(path)
        wide = (
            "[document.documentElement, ...document.querySelectorAll('main')].some(x => x.scrollWidth > x.clientWidth)"
        )
        assert not page.evaluate(wide)


def cells(page, table):
    return page.eval_on_selector_all(f"{table} tr", "rows => rows.map(r => [...r.cells].map(c => c.innerText))")[1:]


def check_common(page, plan):
    """The figures, the peak, the names, the search and the focus."""
    shown = [time_text(plan["step_s"]), size_text(plan["peak_bytes"]), size_text(plan["bytes_received"])]
    assert page.locator("#figures b").all_inner_texts()[:3] == shown
    assert not [x["tensor"] for x in plan["collectives"] if re.search("#|identity", x["tensor"])]
    assert any(x["tensor"].startswith("gradient of ") for x in plan["collectives"])
    page.press("#at-peak", "Enter")
    expect(page.locator("#details h2")).to_have_text(f"{shown[1]} held at the peak")
    assert page.evaluate("Math.max(...moments().map(x => x.total))") == pytest.approx(plan["peak_bytes"], 0.01)
    held = cells(page, "#details")
    page.locator("#details .ranking button").first.press("Enter")
    expect(page.locator("#details h2")).to_be_focused()
    page.get_by_role("button", name="← Back").press("Enter")
    expect(page.get_by_role("button", name="← Back")).to_be_focused()
    page.fill("#search", "gradient*layers.*.?_proj.weight")
    expect(page.locator("#matches button").first).to_contain_text(re.compile(r"gradient of .*\.._proj\.weight"))
    page.press("#search", "ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("#search")).to_be_focused()
    return held


def test_an_interleaved_pipeline(visit, made):
    path, plan = made("pipeline")
    stages = plan["pipeline"]["stages"]
    layers = [{int(n) for name in x["arguments"] for n in re.findall(r"layers\.(\d+)", name)} for x in stages]
    for page in on_both_screens(visit, path):
        check_common(page, plan)
        assert [(row[1], row[5], row[6]) for row in cells(page, "#stages")] == [
            (ranges_text(own, 9), size_text(x["peak_bytes"]), f"{8 * n}-{8 * n + 7}")
            for n, (own, x) in enumerate(zip(layers, stages))
        ]
        titles = page.locator("#graph summary", has_text="chunk").evaluate_all(
            "all => all.map(x => [...x.children].map(part => part.textContent).join(' '))"
        )
        found = [re.search(r"stage (\d+), chunk (\d+).*?layers\.(\d+)(?:-| to layers\.)?(\d*)", x) for x in titles]
        assert {(int(x[1]), int(x[2])) for x in found if x} == {(chunk % 10, chunk) for chunk in range(20)}
        assert all({int(x[3]), int(x[4] or x[3])} <= layers[int(x[1])] for x in found if x)

        start, time = page.evaluate(
            "(i => [spans.start[i], spans.time[i]])(spans.name.indexOf(texts.indexOf('7: chunk 12 backward')))"
        )
        page.evaluate(f"zoom({start + time / 2}, {20 * time})")
        middle = (page.locator("#timeline").bounding_box()["width"] + LABELS) / 2
        page.click("#timeline", position={"x": middle, "y": 2.5 * 14})
        expect(page.locator("#details h2")).to_have_text("Micro-batch 7: chunk 12 backward")
        assert page.evaluate("spans.start[pickedSpan()]") == start
        page.press("#timeline", "ArrowRight")
        assert page.evaluate("spans.start[pickedSpan()]") >= start + time - 1
        page.press("#timeline", "ArrowLeft")
        expect(page.locator("#details h2")).to_have_text("Micro-batch 7: chunk 12 backward")


def test_fsdp_and_memory_over_time(visit, made):
    path, plan = made("fsdp")
    for page in on_both_screens(visit, path):
        held = {name.split("\n")[0]: (count, size) for name, count, size in check_common(page, plan)}
        assert held["state.first.model.layers.0-79.mlp.up_proj.weight"] == ("80", size_text(80 * 28672 * 8192 * 4 / 64))
        (chart := page.locator("#memory")).scroll_into_view_if_needed()
        box = chart.bounding_box()
        for share, press in ((0.1, page.mouse.down), (0.2, page.mouse.up)):
            page.mouse.move(box["x"] + LABELS + share * (box["width"] - LABELS), box["y"] + 50)
            press()
        assert page.evaluate("shownTime.length") == pytest.approx(plan["step_s"] * 1e8, 0.1)
        chart.click(position={"x": LABELS + 5, "y": 50})
        assert page.evaluate("spans.start[pickedSpan()]") == pytest.approx(plan["step_s"] * 1e8, 0.1)
        early = page.evaluate("moments().find(x => x.span === pickedSpan()).total")
        expect(page.locator("#details h2")).to_have_text(f"{size_text(early)} held")
        assert early < 0.95 * plan["peak_bytes"]
        span = page.evaluate("pickedSpan()")
        chart.press("ArrowRight")
        chart.press("0")
        assert page.evaluate("[pickedSpan(), shownTime.length === WHOLE_TIME]") not in ([span, True], [span, False])


def test_gathered_weights_are_no_activations():
    def loss(weights, x):
        for w in weights:
            x = np.tanh(x @ spmd.constrain(w, "_,_"))
        return x.sum()

    weights, x, layouts = [np.ones((256, 256))] * 3, np.ones((2, 256)), {"weights": "a,_", "x": "a,_"}
    held = spmd.plan(spmd.grad(loss), weights, x, mesh="a=2", layouts=layouts)._lowered.memory.held
    assert held["activations"].max() <= 3 * x.nbytes < weights[0].nbytes <= held["resharded copies"].max()


def test_imported_experts(visit, made):
    path, plan = made("experts")
    routed = [x for x in plan["collectives"] if len(x["shape"]) == 3 and x["shape"][:2] == [128, 4]]
    for page in on_both_screens(visit, path):
        check_common(page, plan)
        text = page.locator("#figures > div", has_text="Experts").inner_text().replace("\xa0", " ")
        assert size_text(sum(x["bytes"] * x["count"] for x in routed)) in text
        assert f"{sum(x['count'] for x in routed)} all-to-alls" in text and "2 of 4, each with 64 tokens" in text


def test_a_row_of_a_sweep_opens_its_plan(visit, made):
    path, sweep = made("sweep")
    first, second, _ = sweep["rows"]
    for page in on_both_screens(visit, path):
        page.locator("summary").first.press("Enter")
        expect(page.frame_locator("iframe").locator("h1")).to_contain_text(first["mesh"])
        expect(page.frame_locator("iframe").locator("#figures b").first).to_have_text(time_text(first["step_s"]))
        page.locator("svg a", has_text="row: 2").dispatch_event("click")
        expect(page.locator("#row2")).to_be_visible()
        expect(page.locator("#row2")).to_have_text(second["command"])


def test_the_page_of_sharded_arrays(visit, tmp_path):
    with spmd.explain() as report:
        total = spmd.ones((8, 4), mesh="x=2").sum(0)
        total += 1
    report.write_html(tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    page.locator("summary", has_text="1 collective").click()
    expect(page.frame_locator("details[open] iframe").locator(".collective")).to_contain_text("total")
