"""The facts that `spmd sweep --json` prints, as a table, and as one HTML page with a plot and no script."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from html import escape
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


PLOT_WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 960, 440, 84, 24, 20, 48
COLOURS = {"none": "#3973cf", "selective": "#238b7c", "alternate": "#c06f0c", "full": "#b8405e"}
STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 14px/1.45 system-ui, "DejaVu Sans", sans-serif; max-width: 1000px; margin: 20px auto; padding: 0 16px; }
h1 { font-size: 19px; margin: 0; overflow-wrap: anywhere; }
svg { width: 100%; } svg text { fill: currentColor; font-size: 12px; text-anchor: middle; }
svg a text { fill: #fff; font-size: 10px; } svg a:hover circle { stroke: currentColor; stroke-width: 2; }
table { border-collapse: collapse; width: 100%; } th { font-weight: normal; opacity: .7; }
th, td { padding: 3px 8px; text-align: right; white-space: nowrap; } .text { text-align: left; }
tbody { border-top: 1px solid var(--line); } tbody:target { background: #4c84dc22; }
.command { display: none; } tbody:target .command { display: table-row; }
.command td { text-align: left; white-space: normal; overflow-wrap: anywhere; } code { user-select: all; }
i { display: inline-block; width: 10px; height: 10px; border-radius: 5px; margin: 0 4px 0 12px; }
"""


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that reach a little past the values on both sides."""
    margin = (max(values) - min(values)) / 30 or max(values) / 10
    low, high = max(min(values) - margin, 0), max(values) + margin
    unit = 10 ** math.floor(math.log10((high - low) / 7))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= (high - low) / 7)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _plot(sweep: Facts) -> str:
    points = [(row["peak_bytes"] / 2**30, row["step_s"]) for row in sweep["rows"]]
    across, up = map(_ticks, zip(*points))

    def x(size: float) -> float:
        return round(LEFT + (size - across[0]) / (across[-1] - across[0]) * (PLOT_WIDTH - LEFT - RIGHT), 1)

    def y(seconds: float) -> float:
        return round(HEIGHT - BOTTOM - (seconds - up[0]) / (up[-1] - up[0]) * (HEIGHT - TOP - BOTTOM), 1)

    grid = [f"M{x(size)} {TOP}V{HEIGHT - BOTTOM}" for size in across]
    grid += [f"M{LEFT} {y(seconds)}H{PLOT_WIDTH - RIGHT}" for seconds in up]
    parts = [f'<path d="{"".join(grid)}" stroke="#8883"/>']
    parts += [f'<text x="{x(size)}" y="{HEIGHT - BOTTOM + 16}">{size:.4g}</text>' for size in across]
    parts += [f'<text x="{LEFT - 30}" y="{y(seconds) + 4}">{time_text(seconds)}</text>' for seconds in up]
    parts.append(f'<text x="{PLOT_WIDTH / 2}" y="{HEIGHT - 8}">peak memory of a rank, GiB</text>')
    parts.append(f'<text transform="translate(12 {HEIGHT / 2}) rotate(-90)">step time</text>')
    if sweep["memory"] and (limit := sweep["memory"] / 2**30) <= across[-1]:
        parts.append(f'<path d="M{x(limit)} {TOP}V{HEIGHT - BOTTOM}" stroke="#c62828" stroke-dasharray="5 4"/>')
        parts.append(f'<text x="{x(limit)}" y="{TOP - 6}">limit</text>')
    front = [point for n, point in enumerate(points) if all(point[0] < other[0] for other in points[:n])]
    corners = " ".join(f"{x(size)},{y(seconds)}" for size, seconds in front)
    parts.append(f'<polyline points="{corners}" fill="none" stroke="#888" stroke-width="1.5"/>')
    for row, (size, seconds) in reversed([*zip(sweep["rows"], points)]):
        tip = escape("\n".join(f"{name or 'row'}: {cell}" for name, cell in zip(HEAD, cells(row))))
        dot = f'<circle cx="{x(size)}" cy="{y(seconds)}" r="9" fill="{COLOURS[row["recompute"]]}"/>'
        label = f'<text x="{x(size)}" y="{y(seconds) + 3.5}">{row["row"]}</text>'
        parts.append(f'<a href="#row{row["row"]}"><title>{tip}</title>{dot}{label}</a>')
    return f'<svg viewBox="0 0 {PLOT_WIDTH} {HEIGHT}" aria-label="Step time against memory">{"".join(parts)}</svg>'


def _line(texts: Sequence[str], tag: str) -> str:
    kinds = (' class="text"' * (column in TEXT_COLUMNS) for column in range(len(texts)))
    return f"<tr>{''.join(f'<{tag}{kind}>{text}</{tag}>' for kind, text in zip(kinds, texts))}</tr>"


def _body(row: Facts) -> str:
    number, *rest = map(escape, cells(row))
    command = f'<tr class="command"><td></td><td colspan="{len(rest)}"><code>{escape(row["command"])}</code></td></tr>'
    link = f'<a href="#row{number}">{number}</a>'
    return f'<tbody id="row{number}">{_line([link, *rest], "td")}{command}</tbody>'


def sweep_page(sweep: Facts) -> str:
    key = "".join(f'<i style="background:{colour}"></i>{name}' for name, colour in COLOURS.items())
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title(sweep))}</title><style>{STYLE}</style></head><body>
<h1>{escape(title(sweep))}</h1>
<p>{escape(subtitle(sweep))} The line joins the rows that no other beats in both time and memory.
Pick one for the command that opens it as a plan.</p>
{_plot(sweep)}
<p>Recomputation:{key}</p>
<table><thead>{_line(HEAD, "th")}</thead>{"".join(map(_body, sweep["rows"]))}</table>
<p>{escape(LEGEND)}</p>
</body></html>
"""
