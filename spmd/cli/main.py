"""The entry point: it gathers the commands, and turns errors into a message and an exit status."""

from __future__ import annotations

import atexit
import gc
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from spmd.cli.output import Stdout, json_only, print_json
from spmd.cli.parsing import COMMANDS, group_of, parse
from spmd.errors import CheckError, Error, suggest
from spmd.launch import failures
from spmd.launch.environment import launched_rank


def run(words: Sequence[str]) -> None:
    """Runs the command that the words name, and exits with its status."""
    words = [*words[1:2], "--help"] if not words or words[0] == "help" else [*words]
    if words == ["--version"]:
        from importlib.metadata import version

        print(f"spmd {version('spmd-planner')}")
    elif words[0] in ("-h", "--help"):
        group_of(*COMMANDS).main(words, prog_name="spmd")
    elif words[0] in COMMANDS:
        parse((group := group_of(words[0])).commands[words[0]], words[1:])
        group.main(words, prog_name="spmd")
    else:
        raise Error(f"There is no command {words[0]!r}. {suggest(words[0], COMMANDS)} The command comes first.")


def main() -> None:
    # At the default of 700, collecting takes a quarter of the time of the imports, on every rank.
    gc.set_threshold(100_000)
    # The last collection would only free what the end of the process frees.
    atexit.register(gc.freeze)
    failures.report_error = _report
    stdout = Stdout.installed()
    try:
        with json_only() if "--json" in sys.argv else nullcontext(stdout) as stdout:
            _run_or_fail()
    except SystemExit as ended:
        if ended.code or not stdout.failure:
            raise
        if isinstance(stdout.failure, BrokenPipeError):
            sys.exit(1)
        _fail(f"Cannot print the output: {stdout.failure.strerror}. The command has done all the rest.", 2)


def _run_or_fail() -> None:
    try:
        run(sys.argv[1:])
    except Error as error:
        _fail(str(error), 1 if isinstance(error, CheckError) else 2)
    except MemoryError:
        _fail("Out of memory. Use a smaller model or batch, or shard it over more hosts.", 2)


def _fail(message: str, status: int) -> None:
    if launched_rank() is not None:
        failures.fail(message, status)
    _report(message)
    sys.exit(status)


def _report(message: str) -> None:
    rank = launched_rank()
    print(f"spmd{'' if rank is None else f' (rank {rank})'}: error: {message}", file=sys.stderr)
    if "--json" in sys.argv:
        print_json({"error": message})
