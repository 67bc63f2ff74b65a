"""The result of a sweep as a table. It reads the facts that `spmd sweep --json` prints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spmd.report.text import WIDTH, Heading, size_text, time_text, wrapped

Facts = Mapping[str, Any]
HEAD = ("", "mesh", "micro", "recompute", "step", "tokens/s", "MFU", "GiB", "bubble", "comm")
TEXT_COLUMNS = (1, 2, 3)
SHORT = {"recompute": "redo", "selective": "sel.", "alternate": "alt.", "tokens/s": "tok/s"}
LEGEND = (
    "A mesh's last axis lies within a node. micro: micro-batches x sequences on a rank, and v chunks on a stage. "
    "comm: the share of the step in communication that no op hides."
)


def title(sweep: Facts) -> str:
    return f"{sweep['model']} on {sweep['gpus']} x {sweep['cluster']}, {sweep['batch']} x {sweep['seq']} tokens a step"


def subtitle(sweep: Facts) -> str:
    limit = f" within {size_text(sweep['memory'])}" if sweep["memory"] else ""
    return f"Predicted in {sweep['dtype']}{limit}: the fastest {len(sweep['rows'])} of {sweep['shapes']} mesh shapes."


def _short(number: float) -> str:
    power = sum(number >= 999.5 * 1000**step for step in range(3))
    return f"{number / 1000**power:.3g}{('', 'k', 'M', 'G')[power]}"


def cells(row: Facts) -> tuple[str, ...]:
    micro = f"{row['micro_batches']}x{row['micro_batch_size']}"
    notes = [f"v{row['interleave']}"] * (row["interleave"] > 1) + ["fsdp"] * row["strategy"].startswith("fsdp")
    shares = (f"{row[key] / row['step_s']:.0%}" for key in ("bubble_s", "exposed_s"))
    settings = str(row["row"]), row["mesh"], " ".join([micro, *notes]), row["recompute"]
    figures = (
        time_text(row["step_s"]),
        _short(row["tokens_per_s"]),
        f"{row['mfu']:.0%}",
        f"{row['peak_bytes'] / 2**30:.1f}",
    )
    return (*settings, *figures, *shares)


def sweep_lines(sweep: Facts) -> list[str]:
    """The columns are set close, and the words cut short if the meshes leave them no room."""
    rows = [list(row) for row in (HEAD, *map(cells, sweep["rows"]))]
    if sum(max(map(len, column)) + 1 for column in zip(*rows)) > WIDTH + 1:
        rows = [[SHORT.get(cell, cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    flush = [str.ljust if column in TEXT_COLUMNS else str.rjust for column in range(len(HEAD))]
    lines = [" ".join(pad(cell, width) for pad, cell, width in zip(flush, row, widths)) for row in rows]
    return [Heading(title(sweep)), subtitle(sweep), "", *lines, "", *wrapped(LEGEND, "")]
