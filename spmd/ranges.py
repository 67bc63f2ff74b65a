"""Whole numbers, such as ranks or layers, written as ranges."""

from __future__ import annotations

from collections.abc import Iterable


def ranges_text(numbers: Iterable[int], most: int, separator: str = ",") -> str:
    """Like `0-3,7`. After `most` ranges it ends in `...`."""
    runs: list[list[int]] = []
    for number in sorted({*numbers}):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = [f"{first}-{last}" if last > first else str(first) for first, last in runs[:most]]
    return separator.join(texts + ["..."] * (len(runs) > most))
