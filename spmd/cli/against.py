"""Reads `--against`: the second plan, as changes to the first."""

from __future__ import annotations

import os
import re
import shlex
from typing import Any

from spmd.api.saving import is_saved_plan
from spmd.cli.mistakes import parse
from spmd.cli.request import Request
from spmd.errors import Error
from spmd.train.presets import PRESETS


def other_request(first: Request, text: str, command: Any) -> Request:
    """`text` is a strategy, a mesh or another target, and then any options of `command`; each may be left out."""
    try:
        words = [text] if os.path.exists(text) else shlex.split(text)
    except ValueError:
        words = []
    if not words:
        raise Error(f"Cannot read --against {text!r}. Write it like --against fsdp or --against '--mesh dp=4'.")
    if re.fullmatch(r"[A-Za-z+, ]+", words[0]) and words[0] not in PRESETS and not os.path.exists(words[0]):
        words.insert(0, "--strategy")
    elif re.match(r"\w+=\d", words[0]):
        words.insert(0, "--mesh")
    context = parse(command, [first.target] * words[0].startswith("-") + words)
    changes = {x: value for x, value in context.params.items() if context.get_parameter_source(x).name == "COMMANDLINE"}
    if unused := [name for name in changes if not hasattr(first, name)]:
        raise Error(f"--{unused[0]} does not change a plan. Put it outside --against.")
    if is_saved_plan(changes["target"]):
        return Request.of(changes)
    # A named strategy and the search take each other's place.
    if "strategy" in changes or "auto" in changes:
        changes = {"strategy": None, "auto": False} | changes
    return first.but(changes)
