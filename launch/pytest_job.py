"""The pytest plugin in the pytest that the user started: it runs a test under `mpirun`, and gives its verdict."""

from __future__ import annotations

import json
import linecache
import re
import signal
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import pytest

from spmd.errors import Error, is_user_file
from spmd.launch.environment import TEST_FOLDER, TEST_ID
from spmd.launch.mpirun import command
from spmd.launch.roll_call import which_ranks
from spmd.launch.supervisor import Job

Record = dict[str, Any]
# After one rank has failed, the others get this long to finish or to fail too.
GRACE_SECONDS = 1
# The time limit counts from the start of the test, so starting the ranks has one of its own.
START_SECONDS = 60


def run_on_ranks(item: pytest.Item, count: int, timeout: float) -> None:
    with tempfile.TemporaryDirectory(prefix="spmd-test-", ignore_cleanup_errors=True) as name:
        folder, output = Path(name), bytearray()

        def failures() -> list[Record]:
            return [x for x in _records(folder) if x["outcome"] in ("failed", "xfailed")]

        with closing(_start(item, count, folder, output)) as job:
            deadline, hang = time.monotonic() + max(timeout, START_SECONDS), None
            job.wait(until=lambda: _records(folder) or time.monotonic() > deadline)
            deadline = time.monotonic() + timeout * bool(_records(folder))
            if (status := job.wait(until=lambda: failures() or time.monotonic() > deadline)) is None:
                if not failures():
                    job.launcher.send_signal(signal.SIGUSR1)
                    hang = f"The test did not end within {timeout:g} s."
                deadline = time.monotonic() + GRACE_SECONDS
                job.wait(until=lambda: time.monotonic() > deadline)
            death = job.death()
        records = _records(folder)
        for rank, text in sorted({x["rank"]: x["output"] for x in records}.items()):
            item.add_report_section("call", f"output of rank {rank}", text)
        if failed := failures():
            _fail_as(failed, count)
        if hang:
            _fail(hang + "".join(f"\n\nRank {rank}{_stack(folder, rank, records)}" for rank in range(count)))
        if status or sum(x["when"] == "teardown" for x in records) != count:
            cause = death or f"The ranks ended with status {status} before the test did."
            _fail(f"{cause}\n\n{output.decode(errors='replace')}")
        for skipped in (x for x in records if x["outcome"] == "skipped"):
            pytest.skip(skipped["summary"])


def _start(item: pytest.Item, count: int, folder: Path, output: bytearray) -> Job:
    config = item.config
    args = [*map(str, config.invocation_params.args)]
    own = ["-o", f"cache_dir={folder / 'cache'}"] * config.pluginmanager.has_plugin("cacheprovider")
    own += ["-n0"] * hasattr(config.option, "numprocesses") + ["--no-cov"] * hasattr(config.option, "no_cov")
    at = args.index("--") if "--" in args else len(args)
    try:
        line, environment = command(count, ["-m", "pytest", *args[:at], *own, *args[at:]])
    except Error as error:
        _fail(error.message)
    environment |= {TEST_FOLDER: str(folder), TEST_ID: f"{item.path}\n{item.nodeid}"}
    return Job(count, line, environment, output.extend, subprocess.STDOUT, config.invocation_params.dir)


def _records(folder: Path) -> list[Record]:
    """The earliest first. The last line of a file may be half written."""
    found = [
        json.loads(line) | {"rank": int(path.stem)}
        for path in folder.glob("*.jsonl")
        for line in path.read_text().split("\n")[:-1]
    ]
    return sorted(found, key=lambda record: record["time"])


def _fail_as(failed: list[Record], count: int) -> NoReturn:
    """Later failures may only follow from the first."""
    first = failed[0]
    if first["outcome"] == "xfailed":
        pytest.xfail(first["summary"])
    others = {x["rank"] for x in failed} - {first["rank"]}
    also = f"\n\nAfter that, {which_ranks(others)} failed too." if others else ""
    _fail(f"Rank {first['rank']} of {count} failed: {first['summary']}\n\n{first['text']}{also}")


def _stack(folder: Path, rank: int, records: list[Record]) -> str:
    if any(x["rank"] == rank and x["when"] == "teardown" for x in records):
        return " had finished."
    dump = path.read_text(errors="replace") if (path := folder / f"{rank}.stack").exists() else ""
    frames = [x for x in re.findall(r'File "(.*)", line ([0-9]+) in (.*)', dump) if is_user_file(x[0])]
    lines = (
        f"\n  {x}:{line}, in {name}\n    {linecache.getline(x, int(line)).strip()}" for x, line, name in frames[::-1]
    )
    return f" was at:{''.join(lines)}" if frames else " was not in your code."


def _fail(message: str) -> NoReturn:
    raise pytest.fail.Exception(message, pytrace=False) from None
