"""The facts that `spmd sweep --json` prints, as a table, and as one HTML page with a plot."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from spmd.report.page import frame, outer_page
from spmd.report.text import WIDTH, Heading, size_text, time_text, wrapped
from spmd.report.view import View

Facts = Mapping[str, Any]
TEXTS = ("mesh", "micro", "recompute")
SHORT = {"recompute": "redo", "selective": "sel.", "alternate": "alt.", "tokens/s": "tok/s"}
LEGEND = {
    "mesh": "A mesh's last axis lies within a node.",
    "micro": "micro: micro-batches x sequences on a rank, v chunks on a stage, and ep ranks that split the experts.",
    "free": "free: the GiB that are left.",
    "comm": "comm: the share of the step in communication that no op hides.",
}


def title(sweep: Facts) -> str:
    tokens = f", {sweep['batch']} x {sweep['seq']} tokens a step" if "batch" in sweep else ""
    return f"{sweep['model']} on {sweep['gpus']} x {sweep['cluster']}{tokens}"


def subtitle(sweep: Facts) -> str:
    limit = f" within {size_text(sweep['memory'])}" if sweep["memory"] else ""
    dtype = f" in {sweep['dtype']}" if "dtype" in sweep else ""
    return f"Predicted{dtype}{limit}: the fastest {len(sweep['rows'])} of {sweep['shapes']} mesh shapes."


def _short(number: float) -> str:
    power = sum(number >= 999.5 * 1000**step for step in range(3))
    return f"{number / 1000**power:.3g}{('', 'k', 'M', 'G')[power]}"


def cells(row: Facts) -> dict[str, str]:
    """By their headings. A function's rows have no micro-batches and no tokens."""
    found, is_model = {"": str(row["row"]), "mesh": row["mesh"]}, "strategy" in row
    if is_model:
        notes = [f"v{row['interleave']}"] * (row["interleave"] > 1) + [f"ep{row['ep']}"] * (row["ep"] > 1)
        notes += ["fsdp"] * row["strategy"].startswith("fsdp")
        found["micro"] = " ".join([f"{row['micro_batches']}x{row['micro_batch_size']}", *notes])
        found["recompute"] = row["recompute"]
    found["step"] = time_text(row["step_s"])
    found |= {"tokens/s": _short(row["tokens_per_s"]), "MFU": f"{row['mfu']:.0%}"} if is_model else {}
    found["GiB"] = f"{row['peak_bytes'] / 2**30:.1f}"
    found |= {"free": f"{row['headroom_bytes'] / 2**30:.1f}"} if row["headroom_bytes"] is not None else {}
    shares = {"bubble": row["bubble_s"], "comm": row["exposed_s"]} if is_model else {"comm": row["exposed_s"]}
    return found | {name: f"{seconds / (row['step_s'] or 1):.0%}" for name, seconds in shares.items()}


def sweep_lines(sweep: Facts) -> list[str]:
    """The columns are set close. If the meshes leave them no room, words are cut short, and then columns left out."""
    rows = [{name: name for name in cells(sweep["rows"][0])}, *map(cells, sweep["rows"])]
    for left_out in ((), ("tokens/s",), ("tokens/s", "bubble"), ("tokens/s", "bubble", "comm")):
        widths = {name: max(len(row[name]) for row in rows) for name in rows[0] if name not in left_out}
        if sum(widths.values()) + len(widths) > WIDTH + 1:
            rows = [{name: SHORT.get(cell, cell) for name, cell in row.items()} for row in rows]
            widths = {name: max(len(row[name]) for row in rows) for name in widths}
        if sum(widths.values()) + len(widths) <= WIDTH + 1:
            break
    lines = [" ".join((str.ljust if x in TEXTS else str.rjust)(row[x], n) for x, n in widths.items()) for row in rows]
    return [Heading(title(sweep)), subtitle(sweep), "", *lines, "", *wrapped(_legend(sweep), "")]


def _legend(sweep: Facts) -> str:
    return " ".join(text for name, text in LEGEND.items() if name in cells(sweep["rows"][0]))


PLOT_WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 960, 440, 84, 24, 20, 48
COLOURS = {"none": "#3973cf", "selective": "#238b7c", "alternate": "#c06f0c", "full": "#b8405e"}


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
        tip = escape("\n".join(f"{name or 'row'}: {cell}" for name, cell in cells(row).items()))
        dot = f'<circle cx="{x(size)}" cy="{y(seconds)}" r="9" fill="{COLOURS[row.get("recompute", "none")]}"/>'
        label = f'<text x="{x(size)}" y="{y(seconds) + 3.5}">{row["row"]}</text>'
        parts.append(f'<a href="#row{row["row"]}"><title>{tip}</title>{dot}{label}</a>')
    return f'<svg viewBox="0 0 {PLOT_WIDTH} {HEIGHT}" aria-label="Step time against memory">{"".join(parts)}</svg>'


def _cells(row: Facts, is_head: bool = False) -> str:
    """A narrow screen has no room for columns, and so gives each cell its heading."""
    return "".join(
        f'<span class="{"text" * (name in TEXTS)}" data-name="{name}">{escape(name if is_head else x)}</span>'
        for name, x in cells(row).items()
    )


def _row(row: Facts, view: View | None) -> str:
    advice = "" if view else "<p>This file lacks this row's plan. Raise --plans, or add --html FILE to the command.</p>"
    plan = f'<p id="row{row["row"]}"><code>{escape(row["command"])}</code></p>{advice}{frame(view) if view else ""}'
    return f'<details><summary class="cells">{_cells(row)}</summary>{plan}</details>'


def sweep_page(sweep: Facts, views: Sequence[View]) -> str:
    """`views` are the plans of the first rows."""
    key = "".join(f'<i style="background:{colour}"></i>{name}' for name, colour in COLOURS.items())
    rows = "".join(itertools.starmap(_row, itertools.zip_longest(sweep["rows"], views)))
    body = f"""<p>{escape(subtitle(sweep))} The line joins the rows that no other beats in both time and memory.
Pick one to open its plan.</p>
<div class="plot">{_plot(sweep)}</div>
<p>Recomputation:{key}</p>
<div class="cells head">{_cells(sweep["rows"][0], True)}</div>{rows}
<p>{escape(_legend(sweep))}</p>"""
    return outer_page(title(sweep), body)
