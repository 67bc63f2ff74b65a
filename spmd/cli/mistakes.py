"""Turns a command line that cannot be parsed into an error that says what to type instead."""

from __future__ import annotations

import difflib
import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import typer

from spmd.errors import Error, suggest
from spmd.train.defaults import PRESETS

# What a missing argument or option might be, by its name.
EXAMPLES = {
    "target": "examples/mlp.py:mlp", "model": "demo", "--mesh": "dp=2,tp=2", "--shape": "8,16", "--seq": "128",
    "--strategy": "tp+sp", "--cluster": "h100", "--memory": "80GB", "--html": "plan.html", "--why": "0", "--rank": "0",
    "--against": "fsdp",
}  # fmt: skip
FREE_TEXT = ("against", "prompt")


def run(app: typer.Typer, words: Sequence[str] | None = None) -> None:
    """Runs the command that the words name, and exits with its status."""
    words = list(sys.argv[1:] if words is None else words) or ["--help"]
    if words == ["--version"]:
        from importlib.metadata import version

        print(f"spmd {version('spmd-planner')}")
        return
    group: Any = typer.main.get_command(app)
    if words[0] == "help":
        words = [*words[1:2], "--help"]
    if words[0] not in group.commands and words[0] not in ("-h", "--help"):
        if later := [word for word in words if word in group.commands]:
            words.remove(later[0])
            raise Error(f"The command comes first. Type: spmd {later[0]} {shlex.join(words)}")
        raise Error(f"There is no command {words[0]!r}. {suggest(words[0], group.commands)}")
    if words[0] in group.commands:
        parse(group.commands[words[0]], words[1:])
    app(words, prog_name="spmd")


def parse(command: Any, words: Sequence[str]) -> Any:
    """The context of a command with these arguments."""
    name = f"spmd {command.name}"
    try:
        context = command.make_context(name, list(words), allow_extra_args=True, help_option_names=["-h", "--help"])
    except typer.Exit as ended:
        sys.exit(ended.exit_code)
    except Exception as error:
        # Typer's own copy of Click does not export its usage errors.
        if not hasattr(error, "format_message"):
            raise
        raise Error(_unparsed(error, command, words) or f"{error.format_message()} See {name} --help.") from None
    flags = _flags(command)
    for flag, value in itertools.pairwise(words):
        # The parser would take the next option for the missing value. Only free text may look like one.
        if flag in flags and value in flags and not flags[flag].is_flag and flags[flag].name not in FREE_TEXT:
            raise Error(_needs_value(flag, flags[flag]))
    if context.args:
        raise Error(_left_over(context.args[0], command, words))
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


def _needs_value(flag: str, parameter: Any) -> str:
    return f"{flag} needs a value, as in {flag} {_example(parameter)}."


def _flags(command: Any) -> dict[str, Any]:
    return {flag: x for x in command.params for flag in (*x.opts, *x.secondary_opts) if flag.startswith("--")}


def _example(parameter: Any) -> str:
    default = parameter.default if isinstance(parameter.default, int | float) and parameter.default else None
    return EXAMPLES.get(parameter.opts[0]) or str(default or parameter.metavar or "N")


def _unparsed(error: Any, command: Any, words: Sequence[str]) -> str | None:
    flags, kind, parameter = _flags(command), type(error).__name__, getattr(error, "param", None)
    if kind == "NoSuchOption":
        typed = next((word for word in words if word.startswith(error.option_name)), error.option_name)
        return _no_option(typed.partition("=")[0], command)
    if kind == "BadOptionUsage" and (parameter := flags.get(error.option_name)):
        if parameter.is_flag:
            return f"{error.option_name} takes no value. Type it alone."
        return _needs_value(error.option_name, parameter)
    if parameter is None:
        return None
    flag = parameter.opts[0] if parameter.opts[0] in flags else None
    if kind != "MissingParameter":
        return f"{error.format_message().rstrip('.')}. Write it like {flag} {_example(parameter)}." if flag else None
    if flag:
        return f"spmd {command.name} needs {flag}. Add it, as in {flag} {_example(parameter)}."
    return f"spmd {command.name} needs a {parameter.name}, as in: spmd {command.name} {_example(parameter)}"


def _no_option(typed: str, command: Any) -> str:
    flags = _flags(command)
    name = "--" + typed.lstrip("-\N{EN DASH}\N{EM DASH}").lower().replace("_", "-")
    near = [x for x in flags if x == name] or [x for x in flags if name.startswith(x) or x.startswith(name)]
    if near := difflib.get_close_matches(name, near or flags, n=1, cutoff=0 if near else 0.7):
        return f"spmd {command.name} has no option {typed}. Did you mean {near[0]}?"
    return f"spmd {command.name} has no option {typed}. Choose from: {', '.join(flags)}."


def _left_over(word: str, command: Any, words: Sequence[str]) -> str:
    flags = _flags(command)
    if word[:1] in ("\N{EN DASH}", "\N{EM DASH}") or f"--{word.partition('=')[0]}" in flags:
        return _no_option(word.partition("=")[0], command)
    at = len(words) - 1 - list(reversed(words)).index(word)
    flag, before = ["", "", *words[:at]][-2:]
    if (option := flags.get(flag)) and not option.is_flag:
        if option.multiple and "=" in word:
            return f"Each value needs its own {flag}. Type: {flag} {before} {flag} {word}"
        if joint := {"mesh": ",", "strategy": "+"}.get(option.name):
            whole = joint.join(filter(None, (before.strip(joint), word.strip(joint))))
            return f"The value of {flag} is one word. Write it like {flag} {whole}."
    if "=" in word and "--mesh" in flags:
        return f"{word!r} follows no option. If it is the mesh, type --mesh {word}."
    if before.endswith(".py") or f"{before}-{word}" in PRESETS:
        return f"The name is one word. Type {before}{':' if before.endswith('.py') else '-'}{word}."
    if os.path.isfile(word) and "--data" in flags:
        return f"{word!r} follows no option. If it is the text, type --data {word}."
    return f"{word!r} follows no option. Leave it out, or find its option with: spmd {command.name} --help"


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
        if near := starts or difflib.get_close_matches(target.lower(), PRESETS, n=1, cutoff=0.75):
            raise Error(f"There is no model {target!r}. Did you mean {' or '.join(near)}?")


def check_file(path: str) -> None:
    if not os.path.exists(path) and (meant := near_file(path)):
        raise Error(f"There is no file {path}. Did you mean {meant}?")


def near_file(path: str) -> str | None:
    """A file whose path differs by a slip in each part, or that lies one folder further down."""
    found = Path()
    for part in Path(path).parts:
        found /= part if os.path.exists(found / part) else _nearest(part, _entries(found)) or part
    below = (Path(folder, path) for folder in _entries(Path()))
    return next((str(file) for file in itertools.chain([found], below) if os.path.isfile(file)), None)


def _entries(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in itertools.islice(entries, MOST_ENTRIES))
    except (OSError, ValueError):
        return []


def _nearest(name: str, known: Iterable[str]) -> str | None:
    lowered = {entry.lower(): entry for entry in known}
    return next((lowered[x] for x in difflib.get_close_matches(name.lower(), lowered, n=1, cutoff=0.8)), None)


SPELLED = {"target": check_target, "model": check_target, "--data": check_file, "--eval-data": check_file}
