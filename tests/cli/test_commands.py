import json
import re

import pytest

from support import ROOT, cli_json, run_cli, run_ranks, slow

MLP = "examples/mlp.py:mlp"


def test_plan_lists_the_collectives_and_their_reasons():
    (collective,) = cli_json("plan", MLP, "--mesh", "dp=2,tp=2")["collectives"]
    assert (collective["kind"], collective["axes"], collective["bytes"]) == ("all_reduce", ["tp"], 32 * 128 * 4)
    assert "matmul at mlp.py:" in collective["why"]


def test_plan_shows_symbols():
    done = run_cli("plan", MLP, "--mesh", "dp=2,tp=2", "--arg", "x=batch,128")
    assert "float32[batch,512]" in done.stdout


@pytest.mark.parametrize(
    ("example", "mesh"),
    [(MLP, "dp=2,tp=2"), ("stencil.py:heat", "x=3,y=1"), ("kmeans.py:kmeans", "dp=2"), ("cnn.py:cnn", "dp=2,rows=2")],
)
def test_the_examples_match_one_process_under_mpirun(example, mesh):
    done = run_cli("check", f"examples/{example.removeprefix('examples/')}", "--mesh", mesh, "--strict")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"Check passed: on \d MPI ranks", done.stdout)


def test_a_failed_check_exits_with_1(tmp_path):
    wrong_on_blocks = "import spmd\ncentred = spmd.op('n -> n')(lambda x: x - x.mean())\nf = lambda x: centred(x)\n"
    (file := tmp_path / "wrong.py").write_text(wrong_on_blocks)
    assert cli_json("check", f"{file}:f", "--mesh", "x=2", "--arg", "x=4", "--layout", "x=x", status=1)["ok"] is False


def test_train_under_the_users_own_mpirun():
    flags = "--mesh tp=2 --strategy tp+sp --steps 3 --lr 1e-3 --check --json --sample-tokens 0"
    done = run_ranks(2, "-m", "spmd", "train", "demo", *flags.split())
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["check"]["ok"]
    assert report["step_ms"] > 0
    assert report["losses"] == sorted(report["losses"], reverse=True)


@slow
def test_real_gpt2_weights_on_ranks_that_do_not_divide_the_vocabulary():
    flags = "--mesh tp=2 --strategy tp+sp --steps 1 --batch 1 --seq 32 --check --sample-tokens 0"
    report = cli_json("train", "distilbert/distilgpt2", "--data", ROOT / "spmd/train/data/demo.txt", *flags.split())
    assert report["check"]["ok"]
    # Weights read wrongly would give about log(50257) = 10.8.
    assert report["losses"][0] < 5.5


def test_rule_infers_forwards_and_backwards():
    shapes = "rule", "matmul", "--mesh", "x=2,y=2", "--shape", "8,6", "--shape", "6x4"
    forward = cli_json(*shapes, "--layout", "x,y", "--layout", "?")
    assert [x["layout"] for x in forward["inputs"] + forward["outputs"]] == ["x,y", "y,_", "x,_/sum:y"]
    assert [x["dims_mapping"] for x in cli_json(*shapes, "--out-layout", "[1,0]")["inputs"]] == [[1, -1], [-1, 0]]
    assert "[_,x]  [x,_] -> [_,_/sum:x]" in cli_json(*shapes)["strategies"]


def test_reshard_shows_the_bound_and_who_holds_what():
    done = run_cli("reshard", "--mesh", "x=2,y=4", "--shape", "1024,1024", "--from", "x,y", "--to", "y,x", "--json")
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["bytes_received"] == report["bound"] == 256 * 512 * 4
    assert re.search(r"512:1024 +4 +5 +6 +7\n", done.stderr)
    assert re.search(r"768:1024 +3 +7\n", done.stderr)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"plan {MLP} --mesh dp=2,tp", "Write it like dp=2,tp=4"),
        (f"plan {MLP} --mesh dp=2,tp=2 --layout x=pd,_", "no axis 'pd'"),
        ("plan examples/mpl.py:mlp --mesh x=2", "Did you mean examples/mlp.py:mlp"),
        ("plan examples/mlp.py:mpl --mesh x=2", "Did you mean 'mlp'"),
        ("plan missing/config.json --mesh tp=2", "There is no file or folder"),
        ("train demo --data missing.txt --mesh tp=2", "missing.txt"),
        ("train demo --lr nan", "error: lr"),
        (f"check {MLP} --mesh dp=2,tp=1 --arg x=3,5", "mlp.py:"),
        ("rule matmull", "Did you mean 'matmul'"),
        ("reshard --mesh x=2 --shape 4,4 --from x --to x,_", "1 entries for 2 dimensions"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(line, message):
    done = run_cli(*line.split())
    assert done.returncode == 2, done.stdout + done.stderr
    assert message in done.stderr
    assert done.stderr.count("error:") == 1
    assert "Traceback" not in done.stderr
