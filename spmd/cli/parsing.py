"""Parses a command line, and refuses one that would not do what it seems to say."""

from __future__ import annotations

import importlib
import itertools
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from spmd.errors import Error, nearest
from spmd.train.defaults import PRESETS

# The options whose value is any text.
FREE_TEXT = ("against", "prompt")

COMMANDS = ("plan", "check", "train", "sweep", "export", "rule", "reshard", "calibrate", "doctor")


def group_of(*names: str) -> Any:
    """Typer takes a hundredth of a second to read each command, so only those that are needed are given."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    summary = "Plan the sharding of a NumPy function or a model, run it under mpirun, and check it."
    app.callback(help=summary, context_settings={"help_option_names": ["-h", "--help"]})(lambda: None)
    for name in names:
        app.command()(getattr(importlib.import_module(f"spmd.cli.commands.{name}"), name))
    return typer.main.get_command(app)


def parse(command: Any, words: Sequence[str]) -> Any:
    """The context of a command with these arguments."""
    name = f"spmd {command.name}"
    try:
        context = command.make_context(name, list(words), help_option_names=["-h", "--help"])
    except typer.Exit as ended:
        sys.exit(ended.exit_code)
    except Exception as error:
        # Typer's own copy of Click does not export its usage errors.
        if not hasattr(error, "format_message"):
            raise
        raise Error(f"{error.format_message().rstrip('.')}. See {name} --help.") from None
    flags = {flag: x for x in command.params for flag in (*x.opts, *x.secondary_opts) if flag.startswith("--")}
    for flag, value in itertools.pairwise(words):
        # The parser would take the next option for the missing value. Only free text may look like one.
        if flag in flags and value in flags and not flags[flag].is_flag and flags[flag].name not in FREE_TEXT:
            raise Error(f"{flag} needs a value before {value}. See {name} --help.")
    for parameter in command.params:
        if (value := context.params.get(parameter.name)) and parameter.opts[0] in SPELLED:
            for each in value if parameter.multiple else [value]:
                SPELLED[parameter.opts[0]](str(each))
        if parameter.metavar in ("FILE", "DIR") and not parameter.multiple:
            _refuse_repeats(parameter.opts[0], words)
    return context


def _refuse_repeats(flag: str, words: Sequence[str]) -> None:
    """The parser keeps the last value, so the user would look for a file that was never written."""
    values = {value for word, value in itertools.pairwise(words) if word == flag}
    values |= {word.partition("=")[2] for word in words if word.startswith(f"{flag}=")}
    if len(values) > 1:
        raise Error(f"{flag} is given as {' and as '.join(sorted(values))}, but takes one path. Give one of them.")


# A folder with more entries than this is searched only that far.
MOST_ENTRIES = 2000


def check_target(target: str) -> None:
    """Refuses a function or a model that is not there, if something like it is."""
    if target in PRESETS or os.path.exists(target):
        return
    if match := re.fullmatch(r"(.+?)(?:\.py[:.]+|:+)(\w+)(?:\(\))?|(.+)\.py", target):
        file, name = f"{match[1] or match[3]}.py", f":{match[2]}" if match[2] else ""
        meant = file if os.path.isfile(file) else near_file(file) or near_file(file[:-3].replace(".", "/") + ".py")
        if meant and meant + name != target:
            raise Error(f"There is no {target}. Did you mean {meant}{name}?")
    elif target.endswith(".json"):
        if not os.path.exists(os.path.expanduser(target)):
            check_file(target)
            raise Error(f"There is no file or folder {target!r}. Give a saved plan, a config.json or a model's name.")
    elif "/" not in target:
        starts = [name for name in PRESETS if len(target) > 4 and name.startswith(target.lower())]
        if near := " or ".join(starts) or nearest(target, PRESETS, 0.75):
            raise Error(f"There is no model {target!r}. Did you mean {near}?")


def check_file(path: str) -> None:
    if not os.path.exists(path) and (meant := near_file(path)):
        raise Error(f"There is no file {path}. Did you mean {meant}?")


def near_file(path: str) -> str | None:
    """A file whose path differs by a slip in each part, or that lies one folder further down."""
    found = Path()
    for part in Path(path).parts:
        found /= part if os.path.exists(found / part) else nearest(part, _entries(found), 0.8) or part
    below = (Path(folder, path) for folder in _entries(Path()))
    return next((str(file) for file in itertools.chain([found], below) if os.path.isfile(file)), None)


def _entries(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in itertools.islice(entries, MOST_ENTRIES))
    except (OSError, ValueError):
        return []


SPELLED = {"target": check_target, "model": check_target, "--data": check_file, "--eval-data": check_file}
