"""The entry point: it gathers the commands, and turns errors into a message and an exit status."""

from __future__ import annotations

import gc
import json
import sys

import typer

from spmd.cli import mistakes
from spmd.cli.commands import calibrate, check, doctor, export, plan, reshard, rule, sweep, train
from spmd.cli.output import Stdout
from spmd.errors import CheckError, Error
from spmd.launch import failures
from spmd.launch.environment import launched_rank

app = typer.Typer(
    help="Plan the sharding of a NumPy function or a model, run it under mpirun, and check it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    plan.plan,
    check.check,
    train.train,
    sweep.sweep,
    export.export,
    rule.rule,
    reshard.reshard,
    calibrate.calibrate,
    doctor.doctor,
):
    app.command()(command)


def main() -> None:
    # At the default of 700, collecting takes a quarter of the time of the imports, on every rank.
    gc.set_threshold(20_000)
    failures.report_error = _report
    stdout = Stdout.installed()
    try:
        mistakes.run(app)
    except SystemExit as ended:
        if ended.code or not stdout.failure:
            raise
        if isinstance(stdout.failure, BrokenPipeError):
            sys.exit(1)
        _fail(f"Cannot print the output: {stdout.failure.strerror}. The command has done all the rest.", 2)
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
        print(json.dumps({"error": message}))
