import json

import pytest

from support import run_cli


def test_a_profile_accounts_for_the_step_and_a_trace_has_every_rank(tmp_path):
    options = "--mesh tp=2 --strategy tp+sp --steps 5 --sample-tokens 0 --profile --json --trace"
    done = run_cli("train", "demo", *options.split(), tmp_path / "trace.json")
    assert done.returncode == 0, done.stderr
    assert "waiting for other ranks" in done.stderr
    profile = json.loads(done.stdout.splitlines()[-1])["profile"]
    ops, collectives = ({entry["name"]: entry for entry in profile[key]} for key in ("ops", "collectives"))
    assert (profile["steps"], ops["attention"]["calls"]) == (3, 2)
    assert {"all_gather over tp", "reduce_scatter over tp"} <= collectives.keys()
    entries = [*ops.values(), *collectives.values()]
    assert min(profile["waiting_s"], profile["other_s"], *(entry["measured_s"] for entry in entries)) >= 0
    assert sum(entry["predicted_s"] for entry in entries) == pytest.approx(profile["predicted_step_s"])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    for process in ("measured: rank 0", "measured: rank 1"):
        assert sum(event["name"] == "attention" and event["pid"] == names[process] for event in events) == 2
    assert any(name.startswith("predicted") for name in names)
