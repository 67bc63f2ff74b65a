"""No command loses a file: not an input, not an older output, and not a run's checkpoint."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from commands import facts, printed, refusal
from tiny_models import QUICK, TEXT, snapshot, write_model

import spmd
from support import ROOT, TIMEOUT, run_ranks

SPMD = [sys.executable, "-P", "-m", "spmd"]
TRAIN = f"train model --data text.txt {QUICK}"
PLAN, FUNCTION = "plan model --mesh dp=2 --seq 4", "f.py:f --mesh x=2 --arg x=4"
SWEEP = "sweep model --gpus 2 --batch 2 --seq 4"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model")
    Path("text.txt").write_text(TEXT)
    return tmp_path


def under_size_limit(size, code):
    """Runs Python that may write no larger file, which is how a full disk looks to it."""
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))\n"
    return subprocess.run([sys.executable, "-BPc", limit + code], capture_output=True, text=True, timeout=TIMEOUT)


def command(line):
    return f"import sys; from spmd.cli.main import main; sys.argv[1:] = {shlex.split(line)}; main()"


def steps_saved(folder="run"):
    return sorted(int(path.parent.name[5:]) for path in Path(folder).glob("step-*/index.json"))


@pytest.mark.parametrize(
    "line",
    [
        f"{PLAN} --html model/model.safetensors",
        f"{PLAN} --trace model/config.json",
        f"{PLAN} --save model/../model/tokenizer.json",
        f"{PLAN} --html model/README.md",
        f"{PLAN} --html model/tokenizer_config.json",
        f"{PLAN} --html soft",
        f"{PLAN} --html hard",
        f"{PLAN} --html elsewhere.txt",
        f"{PLAN} --html new --trace ./new",
        f"{PLAN} --against '--cluster mine.toml' --html mine.toml",
        "plan demo --mesh dp=2 --against 'model --seq 4' --html model/config.json",
        "plan model/config.json --mesh dp=2 --save model/tokenizer.json",
        f"plan {FUNCTION} --html helper.py",
        f"plan {FUNCTION} --save weights.npy",
        "export model --mesh dp=2 --to torch --out model/config.json",
        f"{SWEEP} --html model/config.json",
        f"{SWEEP} --html new --open 1 -- --save new",
        f"{SWEEP} --html mine.toml --open 1 -- --cluster mine.toml",
        f"{TRAIN} --log model/config.json",
        f"{TRAIN} --log model/model.safetensors",
        f"{TRAIN} --log hard",
        f"{TRAIN} --save model",
        f"{TRAIN} --data elsewhere.txt --log text.txt",
        f"{TRAIN} --save new --export new",
        f"{TRAIN} --save new --log new",
        f"{TRAIN} --save new/run --trace new",
        f"{TRAIN} --export new --log new/config.json",
        f"{TRAIN} --save new --log new/step-00000020/log",
        f"{TRAIN} --resume old --log old/step-00000007/index.json",
        f"{TRAIN} --resume old/step-00000007 --trace old/step-00000007/index.json",
        f"{TRAIN} --resume old --export old",
        f"{TRAIN} --log new --log other",
    ],
)
def test_an_output_that_names_an_input_or_another_output_is_refused_before_any_work(home, line, capsys):
    Path("model/README.md").write_text("A model.")
    Path("soft").symlink_to("model/tokenizer.json")
    os.link("model/config.json", "hard")
    Path("elsewhere.txt").write_text("a b")
    Path("model/merges.txt").symlink_to(home / "elsewhere.txt")
    Path("mine.toml").write_text('base = "h100"')
    Path("helper.py").write_text("import numpy as np\nW = np.load('weights.npy')")
    Path("f.py").write_text("from helper import W\ndef f(x): return x * W")
    np.save("weights.npy", np.ones(4))
    shutil.copytree(ROOT / "tests" / "train" / "checkpoint_v1", "old")
    before = snapshot(home)
    assert any(words in refusal(line) for words in ("of its own", "as a folder", "takes one path"))
    assert (snapshot(home), capsys.readouterr().out, os.path.exists("new")) == (before, "", False)


def test_reports_and_logs_may_lie_beside_the_model_and_the_checkpoints():
    for steps in (1, 2):
        printed(f"{PLAN} --html model/plan.html --trace model/trace.json --save model/plan.json")
        printed(f"{TRAIN} --steps {steps} --log model/log --save run --resume run --export run/model-{steps}")
    assert len(Path("model/log").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    "code",
    [
        command(f"{PLAN} --html old"),
        command(f"{PLAN} --trace old"),
        command("export model --mesh dp=2 --to torch --out old"),
        command(f"{SWEEP} --html old"),
        "import spmd; spmd.plan(abs, spmd.ArraySpec((4,), float), mesh='x=2').write_html('old')",
    ],
    ids=["page", "trace", "layouts", "sweep", "python"],
)
def test_a_full_disk_leaves_the_old_file(home, code):
    Path("old").write_text("the old one")
    before = snapshot(home)
    assert "File too large" in under_size_limit(500, code).stderr
    assert snapshot(home) == before


def test_a_replaced_file_keeps_its_link_and_its_mode():
    (page := Path("page")).touch(0o600)
    Path("link").symlink_to(page)
    printed(f"{PLAN} --html link")
    assert (page.read_text()[:9], page.stat().st_mode & 0o777, Path("link").is_symlink()) == ("<!doctype", 0o600, True)


def test_a_failed_export_leaves_nothing():
    Path("model/generation_config.json").write_text(json.dumps({"do_sample": True, "padding": "x" * 200_000}))
    assert "Cannot export" in under_size_limit(100_000, command(f"{TRAIN} --steps 1 --export out")).stderr
    assert not os.path.exists("out")


def test_an_export_replaces_no_file_of_the_users():
    Path("out").mkdir()
    Path("out/tokenizer.json").write_text("mine")
    assert "already has a tokenizer.json" in refusal(f"{TRAIN} --export out")


@pytest.mark.parametrize("option", ["--save", "--export"])
def test_a_second_job_is_refused_the_folder_until_the_first_is_gone(option):
    line = shlex.split(f"{TRAIN} --steps 1000000000 --log log {option} run")
    with subprocess.Popen([*SPMD, *line], stdout=subprocess.DEVNULL) as first:
        try:
            while not os.path.exists("log") and first.poll() is None:
                time.sleep(0.05)
            assert "Another job" in refusal(f"{TRAIN} --steps 1 {option} run")
            with pytest.raises(spmd.Error, match="Another job"):
                spmd.save("run", np.ones(2), step=1, mesh="x=1")
        finally:
            first.kill()
    printed(f"{TRAIN} --steps 1 {option} run")
    assert not list(Path("run").glob(".*"))


def test_a_program_holds_the_folder_between_its_saves():
    spmd.save("run", np.ones(2), step=1, mesh="x=1")
    assert "Another job" in run_ranks(2, "-c", "import spmd; spmd.save('run', 1.0, step=2, mesh='x=2')").stderr
    shutil.rmtree("run")
    spmd.save("run", np.ones(2), step=3, mesh="x=1")
    assert steps_saved() == [3]


def test_only_what_spmd_wrote_is_removed():
    printed(f"{TRAIN} --steps 2 --save run --save-every 1")
    mine = ["step-00000001/notes.txt", "step-00000001/rank-00009.safetensors", ".unfinished/a", "step-00000099/a"]
    for path in (Path("run", name) for name in mine):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    printed(f"{TRAIN} --steps 4 --save run --resume run --keep 1 --save-every 1")
    assert [path.name for path in Path("run").glob("step-*/index.json")] == ["index.json"]
    assert sorted(path.parent.name for path in Path("run").glob("*/rank-00000*")) == ["step-00000004"]
    assert list(snapshot(Path("run")).values()).count(b"mine") == len(mine)
    assert all(Path("run", name).exists() for name in mine if name.startswith("step"))


def test_a_log_that_fails_ends_the_run_with_a_checkpoint_and_whole_lines():
    Path("log").write_text('{"step": 0}\n' * 8300)
    done = under_size_limit(100_000, command(f"{TRAIN} --steps 900 --log log --save run"))
    last = json.loads(Path("log").read_text().splitlines()[-1])["step"]
    assert (done.returncode, steps_saved()) == (2, [last + 1])
    assert f"Cannot write step {last + 1} to the log" in done.stderr


@pytest.mark.parametrize("option", ["--log", "--trace"])
def test_a_report_that_fails_does_not_cost_the_export(option):
    assert "No space left" in refusal(f"{TRAIN} --steps 3 {option} /dev/full --export out")
    printed(f"{TRAIN} --steps 3 --export whole")
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


@pytest.mark.parametrize(("mesh", "redirection"), [("dp=1", "> /dev/full"), ("dp=2", "| true")])
def test_output_that_cannot_be_printed_does_not_cost_the_checkpoint(mesh, redirection):
    line = f"{shlex.join(SPMD)} {TRAIN} --steps 3 --mesh {mesh} --save run {redirection}"
    done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=TIMEOUT)
    assert steps_saved() == [3]
    assert "Traceback" not in done.stderr


def test_every_text_is_read():
    Path("more.txt").write_text("e e d c")
    Path("both.txt").write_text(f"{TEXT}\ne e d c")
    run = f"train model {QUICK} --steps 6"
    apart = facts(f"{run} --data text.txt --data more.txt --eval-data text.txt --eval-data more.txt")
    joined = facts(f"{run} --data both.txt --eval-data both.txt")
    assert (apart["losses"], apart["eval_loss"]) == (joined["losses"], joined["eval_loss"])
    Path("more.txt").write_text("\n")
    assert "more.txt has no text" in refusal(f"{run} --data text.txt --data more.txt")
