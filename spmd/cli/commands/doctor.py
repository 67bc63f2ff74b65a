"""`spmd doctor`."""

from __future__ import annotations

from typing import Annotated

import typer

from spmd.cli import options
from spmd.cli.output import say_json, show
from spmd.errors import Error
from spmd.launch.environment import launched_rank


def doctor(
    ranks: Annotated[int, typer.Option(min=2, max=4096, metavar="N", help="How many ranks the test starts.")] = 2,
    timeout: Annotated[
        float, typer.Option(min=1, max=3600, metavar="SECONDS", help="How long the ranks may take.")
    ] = 30,
    json: options.Json = False,
) -> None:
    """Check MPI, its launcher and BLAS, and start two ranks."""
    from spmd.cli.diagnosis import examine
    from spmd.report.text import Alarm, wrapped

    if launched_rank() is not None:
        raise Error("spmd doctor starts its own ranks. Run it without mpirun, and name a launcher in SPMD_MPIRUN.")
    findings = {}
    for finding in examine(ranks, timeout):
        findings[finding.name] = finding
        lines = wrapped(finding.text, f"{'ok' if finding.ok else 'FAIL':<6}{finding.name:<10}", " " * 16)
        show(lines if finding.ok else [*map(Alarm, lines), *wrapped(finding.remedy, " " * 16)])
    ok = all(finding.ok for finding in findings.values())
    if json:
        say_json(
            {"ok": ok}
            | {name.lower(): {"ok": x.ok, "found": x.text, "remedy": x.remedy} for name, x in findings.items()}
        )
    raise typer.Exit(0 if ok else 1)
