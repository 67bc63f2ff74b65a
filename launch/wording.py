"""Says briefly what many ranks are doing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from spmd.ranges import ranges_text


def which_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    own = {*ranks}
    return f"rank{'s' * (len(own) > 1)} {ranges_text(own, 8, ', ')}"


def who_says_what(answers: Mapping[int, str]) -> str:
    """`rank 0: this; ranks 1-3: that`."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(answers):
        groups.setdefault(answers[rank], []).append(rank)
    # Among many ranks, the odd ones out matter most.
    shown = sorted(groups, key=lambda answer: len(groups[answer]))[:6]
    listed = "; ".join(f"{which_ranks(ranks)}: {answer}" for answer, ranks in groups.items() if answer in shown)
    return listed + "; ..." * (len(groups) > len(shown))
