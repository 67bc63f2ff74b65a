"""The corpus scripts reach into private modules, so a few cases of our own keep them in step."""

import json
import subprocess
import sys

from support import ROOT, TIMEOUT


def replay(script, cases, tmp_path):
    (corpus := tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, cases)))
    line = [sys.executable, ROOT / "benchmarks" / script, corpus]
    done = subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_replay_of_rules_tells_the_same_answer_from_a_better_one(tmp_path):
    def case(op, inputs, expected, outputs, **attrs):
        expect = {"inputs": expected, "outputs": outputs}
        return {
            "id": op,
            "op": op,
            "direction": "forward",
            "mesh": [2],
            "inputs": inputs,
            "attrs": attrs,
            "expect": expect,
        }

    rows, whole, one = (
        {"shape": s, "dims_mapping": m} for s, m in (([8, 8], [0, -1]), ([8, 8], [-1, -1]), ([1], [-1]))
    )
    state = [rows, rows, one, rows, rows, None, one, one, None, None]
    cases = [
        case("adam", state, state, [rows, rows, rows, None, one, one, None], beta1=0.9, beta2=0.99, epsilon=1e-8),
        case("softmax", [rows], [whole], [whole], axis=0),
    ]
    report = replay("paddle_rules.py", cases, tmp_path)
    assert [report[key] for key in ("answered", "same", "better", "worse", "unsound")] == [2, 1, 1, 0, 0]


def test_the_replay_of_reshards_notices_a_case_above_its_figure(tmp_path):
    sides = {"src": {"split": [[0]], "partial": []}, "dst": {"split": [[]], "partial": []}}
    report = replay("reshard.py", [{"mesh": [2], "shape": [6], **sides, "bound": 3, "dtensor": 2}], tmp_path)
    assert [report[key] for key in ("cases", "wrong", "above_bound", "above_dtensor")] == [1, 0, 0, 1]
