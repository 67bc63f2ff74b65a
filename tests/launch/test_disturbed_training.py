"""`spmd train` when it is killed, signalled, cut off or out of space. The scripts in benchmarks/ do the disturbing."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support import ROOT, TIMEOUT, is_alive


def benchmark(script, *args):
    line = [sys.executable, ROOT / "benchmarks" / script, *map(str, args)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_it_resumes_bit_for_bit_after_a_kill_or_a_full_disk():
    report = benchmark("faults.py", "--kills", 2, "--full-disks", 1)
    assert [report[key] for key in ("trials", "hangs", "lost", "wrong", "unexplained")] == [3, 0, 0, 0, 0]


def test_two_hosts_pass_the_check_and_a_cut_link_ends_the_job():
    if sys.platform != "linux" or subprocess.run("ip -V && unshare --net true", shell=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    report = benchmark("hosts.py", "--steps", 2)
    assert report["check"]["ok"]
    assert report["bytes_over_tcp"] > 50_000
    assert report["status"]
    assert report["said"].count("error:") == 1
    assert "ranks 2-3: no answer, so it is stopped, or its host or link is down" in report["said"]
    assert report["ranks_left"] == report["files_left"] == []


@pytest.fixture
def running(tmp_path, monkeypatch):
    """Starts a run that would never end, and returns it once it has taken a step."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from jobs import Job, train_line

    def start(*args):
        (log := tmp_path / "log").write_text("")
        saving = "--save", tmp_path / "saved", "--resume", tmp_path / "saved", "--log", log
        jobs.append(job := Job(train_line(tmp_path, "--steps", 10**9, *saving, *args)))
        job.wait_for(log.read_text)
        return job

    jobs = []
    yield start
    for job in jobs:
        job.__exit__()


def test_a_signal_finishes_the_step_and_saves_and_the_same_command_goes_on(running, tmp_path):
    done = 0
    for mesh, number, rank in (
        ("dp=2", signal.SIGINT, None),
        ("dp=2", signal.SIGTERM, 1),
        ("dp=1", signal.SIGUSR1, None),
    ):
        job = running("--mesh", mesh)
        os.kill(job.process.pid if rank is None else job.ranks()[rank], number)
        assert job.end() == 128 + number and "Traceback" not in job.stderr and job.stderr.endswith("to go on.\n")
        assert (job.report["stopped"], job.report["first_step"]) == (True, done + 1)
        done += len(job.report["losses"])
        assert max((tmp_path / "saved").iterdir()).name == f"step-{done:08d}"


def test_the_ranks_do_not_outlive_a_command_that_is_killed(running):
    job = running("--mesh", "dp=2")
    processes = job.descendants()
    job.process.kill()
    assert len(processes) >= 3
    assert not any(map(is_alive, processes))
