import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from commands import facts, printed, refusal
from rich.cells import cell_len

import spmd
from support import ROOT

MLP = f"{ROOT}/examples/mlp.py:mlp --mesh dp=2,tp=2"
DEMO = "demo --mesh dp=2,tp=2 --strategy fsdp+tp+sp"
HOSTILE = "</script><b>[red]"


def flat(text):
    return " ".join(text.split())


def named_plan(name):
    arrays = {name: np.ones((4, 6)), "w": np.ones((6, 2))}
    return spmd.plan(lambda p: p[name] @ p["w"], arrays, mesh="tp=2", layouts={f"p.{name}": "_,tp"})


def test_the_first_screen_folds_layers_and_agrees_with_the_json():
    *lines, _ = printed(f"plan {DEMO} --json").splitlines()
    screen, report = "\n".join(lines), facts(f"plan {DEMO}")
    assert len(lines) <= 47
    assert screen.partition("Costliest")[0].count("mlp.c_fc.weight") == 1
    assert re.search(r"transformer\.h\.0-1\.\n(.*\n)+    mlp\.c_fc\.weight +float32\[64,256\] +\[dp,tp\]", screen)
    assert f"{report['step_s'] * 1e3:.1f} ms" in screen
    for axes in ("dp", "tp"):
        total = sum(x["bytes"] * x["count"] for x in report["collectives"] if x["axes"] == [axes])
        assert report["bytes_by_axes"][axes] == total
        assert f"{axes} {total / 1024:.1f} KiB" in flat(screen)
    parameters, state = (float(re.search(rf"{x} ([\d.]+) KiB", flat(screen))[1]) for x in ("parameters", "state"))
    assert state == pytest.approx(2 * parameters, rel=0.01)


def test_every_view_fits_80_columns():
    output = printed(f"plan {DEMO} --ops --rank 3 --why 8 --why c_attn.weight --against dp+tp")
    assert max(map(len, output.splitlines())) <= 80
    assert output.isascii()
    assert "\x1b" not in output


@pytest.mark.parametrize("name", [HOSTILE, "\x1b[31m\nred", "層" * 70, "long" * 60])
def test_a_name_stays_text(name):
    plan = named_plan(name)
    for text in (str(plan), plan.summary(), plan.why(0), plan.why(f"p.{name}")):
        assert "\x1b" not in text
        assert max(map(cell_len, text.splitlines())) <= 80
        assert name.replace("\x1b", r"\x1b").replace("\n", r"\n") in "".join(text.split())


@pytest.mark.parametrize(("no_colour", "is_coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_it_asks_for_none(tmp_path, no_colour, is_coloured):
    source = f"import numpy as np\nf = lambda p: p\nf_args = lambda: [{{{HOSTILE!r}: np.ones(4)}}]\n"
    (file := tmp_path / "f.py").write_text(source)
    screen, terminal = pty.openpty()
    line = [sys.executable, "-m", "spmd", "plan", f"{file}:f", "--mesh", "x=2"]
    subprocess.run(line, stdout=terminal, env=os.environ | {"NO_COLOR": no_colour, "TERM": "xterm"}, check=True)
    output = os.read(screen, 1 << 16).decode()
    os.close(terminal)
    os.close(screen)
    assert ("\x1b[1m" in output) == ("\x1b" in output) == is_coloured
    assert f"p.{HOSTILE}  float64[4]" in output


def test_why_a_collective_names_the_line_both_ends_and_the_given_layout():
    (why,) = facts(f"plan {MLP} --why 0")["why"]
    assert why["line"] == ["mlp.py:11", "return np.maximum(x @ w1, 0) @ w2"]
    assert why["made"] == ["by matmul at mlp.py:11, as [dp,_/sum:tp]"]
    assert why["needed"][0].startswith("as [dp,_] by the result out")
    assert why["given"] == ["Before it, the partial sum over tp comes from w1, given as [_,tp]."]


def test_why_follows_each_axis_to_its_own_given_layout():
    def two_products(a, b, c):
        return spmd.constrain(np.tanh(a), "tp,_") @ b, c * 2

    x = np.ones((8, 8))
    plan = spmd.plan(two_products, x, x, x, mesh="dp=2,tp=2", layouts={"c": "tp,_", "b": "_,dp"})
    why = flat(plan.why("out.0"))
    assert re.search(r"over tp comes from the constraint at test_terminal.py:\d+, given as \[tp,_\]", why)
    assert "over dp comes from b, given as [_,dp]" in why
    assert "comes from c," in flat(plan.why("out.1"))


def test_why_finds_a_layout_that_was_given_inside_a_fused_loop():
    x = spmd.ArraySpec((512, 512), "float32")
    plan = spmd.plan(lambda x: spmd.constrain(x * 2, "tp,_") * x + 1, x, mesh="tp=2")
    assert "fused[multiply+multiply+add]" in str(plan)
    assert "comes from the constraint at" in flat(plan.why("out"))


def test_why_does_not_credit_a_given_layout_with_what_the_search_chose():
    x = spmd.ArraySpec((512, 512), "float32")
    assert "chosen by the planner, not given" in flat(
        spmd.plan(lambda x: x @ x.T, x, mesh="tp=2", auto=True).why("out")
    )


@pytest.mark.parametrize("layer", [0, 1])
def test_why_knows_the_layouts_that_were_given_on_every_stage(layer):
    line = f"plan demo --mesh pp=2,dp=2 --strategy fsdp --why stream.{layer}.attn --why h.{layer}.mlp.c_fc.weight"
    stream, weight = facts(line)["why"]
    assert f"[dp,_,_] was given, for stream.{layer}.attn." in stream["given"]
    assert f"[_,_] was given, for weight.transformer.h.{layer}.mlp.c_fc.weight." in weight["given"]


def test_layers_in_many_ranges_fold_into_a_name_that_why_takes():
    layers = [{"w": np.ones(4), "b": np.ones(4)} for _ in range(12)]
    layouts = {"layers": "_"} | {f"layers.{n}": "tp" for n in range(1, 12, 2)}
    plan = spmd.plan(lambda layers: layers, layers, mesh="tp=2", layouts=layouts)
    assert re.search(r"  layers\.1,3,5,7,\.\.\.\.\n    w +float64\[4\] +\[tp\]", plan.summary())
    assert plan.why("layers.1,3,5,7,....w").startswith("Tensor layers.1.w")


def test_why_takes_a_folded_name_and_lists_each_gather_of_a_weight():
    (why,) = facts(f"plan {DEMO} --why transformer.h.0-1.mlp.c_fc.weight")["why"]
    assert why["title"].startswith("Tensor state.params.transformer.h.0.mlp.c_fc.weight")
    assert [re.sub(r"\d+", "N", x) for x in why["moved"]] == ["by collective N, all_gather over dp, to [_,tp]"] * 2


def test_a_ranks_program_has_its_own_blocks_and_peers():
    line = f"plan {ROOT}/examples/mlp.py:mlp --mesh dp=3,tp=2 --rank 5"
    program = flat(printed(line))
    assert "x float32[20,128] [44:64, :] w1 float32[128,256] [:, 256:512]" in program
    assert "all_reduce matmul@mlp.py:11~2 with ranks 4, 5: gets 10.0 KiB" in program
    assert facts(line)["steps"][0]["writes"][0]["shape"] == [20, 256]


def test_a_stages_program_leaves_out_the_other_stages(tmp_path):
    (tmp_path / "two.py").write_text(
        "import numpy as np, spmd\n"
        "def two(x):\n"
        "    y = np.exp(spmd.constrain(x, '_', spmd.ProcessMesh([0], a=1)))\n"
        "    y = spmd.constrain(y, '_', spmd.ProcessMesh([0], a=1))\n"
        "    z = np.sin(spmd.constrain(y, '_', spmd.ProcessMesh([1], a=1)))\n"
        "    return spmd.constrain(z, '_', spmd.ProcessMesh([1], a=1))\n"
    )
    first, second = (printed(f"plan {tmp_path}/two.py:two --mesh pp=2 --arg x=8 --rank {rank}") for rank in (0, 1))
    assert re.search(r"= exp\(.*send y to rank 1", flat(first))
    assert re.search(r"receive y from rank 0: gets 32 B.* = sin\(", flat(second))
    assert "sin" not in first.replace(str(tmp_path), "")
    assert "= exp" not in second


@pytest.mark.parametrize(
    ("against", "same"),
    [
        ("dp+tp", "demo --mesh dp=2,tp=2 --strategy dp+tp"),
        ("dp=1,tp=4", "demo --mesh dp=1,tp=4 --strategy fsdp+tp+sp"),
        ("'--batch 8'", f"{DEMO} --batch 8"),
    ],
)
def test_against_prices_the_plan_that_it_names(against, same):
    first, second = facts(f"plan {DEMO} --against {against}"), facts(f"plan {same}")
    for key in ("step_s", "peak_bytes", "bytes_received"):
        assert first["against"][key] == second[key] != first[key]
    differing = {path for path, layout in first["layouts"].items() if second["layouts"][path] != layout}
    assert first["against"]["layouts"].keys() & first["layouts"].keys() == differing


def test_a_saved_plan_is_shown_and_compared(tmp_path):
    first = facts(f"plan {MLP} --save {tmp_path}/a.json")
    assert facts(f"plan {tmp_path}/a.json") == first
    assert "have the same layouts" in printed(f"plan {MLP} --against {tmp_path}/a.json")
    output = flat(printed(f"plan {MLP} --out-layout dp,tp --against {tmp_path}/a.json"))
    assert "Received 8.0 KiB 16.0 KiB +8.0 KiB +100%" in output
    assert "out [dp,tp] [dp,_]" in output
    assert "--mesh cannot change" in refusal(f"plan {tmp_path}/a.json --mesh tp=2")
    assert "would overwrite" in refusal(f"plan {tmp_path}/a.json --html {tmp_path}/a.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--why 1", "from 0 to 0"),
        ("--why w3", "Choose from: x, w1, w2"),
        ("--why w11", "Did you mean 'w1'"),
        ("--rank 4", "ranks 0, 1, 2, 3"),
        ("--against '--ops'", "outside --against"),
        ('--against "\'"', "Write it like"),
        ("--html missing/plan.html", "There is no folder missing"),
        ("--trace .", "is a folder"),
        ("--arg x=batch,128 --save plan.json", "Give numbers in --arg"),
    ],
)
def test_a_view_that_cannot_be_shown_is_refused(options, message):
    assert message in refusal(f"plan {MLP} {options}")


def test_a_group_of_collectives_is_not_passed_off_as_one_values():
    screen = printed("plan llama3-8b --mesh fsdp=8 --cluster h100 --batch 8 --seq 128")
    assert re.search(r"all_gather over fsdp +224 .*\n +state\S+_proj.weight and 6 more", screen)
