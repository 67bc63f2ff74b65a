"""The manual's code runs, its commands parse, and its links lead somewhere.

On the pages in RUN, the blocks run in order in one folder. A Python block that starts with `# NAME.py` is saved
under that name instead. A text block is what the block before it prints, with `...` for what is left out; its
numbers are not compared, since they are predictions.
"""

import ast
import contextlib
import io
import os
import re
import shlex
import sys

import numpy as np
import pytest
from commands import printed

import spmd
from spmd.cli.parsing import COMMANDS, group_of, parse
from support import ROOT, run_cli, run_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN = ("README", "tutorial", "viewing", "cli", "adding-ops", "saving", "pipeline", "scan", "architecture", "arrays")
# These set up the checkout, reach the network or train for long, and other tests do the same.
NOT_RUN = re.compile(r"(make|source|pip) |spmd train (\S+/|demo --mesh [pc]p)")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def command_lines(block):
    return [words for line in block.replace("\\\n", " ").splitlines() if (words := shlex.split(line, comments=True))]


def output_of(words):
    if words[0] == "spmd" and words[1] not in ("train", "check", "doctor"):
        return printed(shlex.join(words[1:]))
    done = run_cli(*words[1:], cwd=os.getcwd()) if words[0] == "spmd" else run_ranks(int(words[2]), *words[4:])
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def without_numbers(text):
    return " ".join(re.sub(r"\d+(\.\d+)?( ([KMGT]i)?B\b| [mu]?s\b)?", "N", text).split())


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem in RUN], ids=lambda page: page.name)
def test_the_code_on_a_page_runs_and_prints_what_the_page_says(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names, output = {"__name__": "page"}, None
    for kind, block in blocks(page):
        if kind == "text":
            pattern = ".*".join(re.escape(without_numbers(part)) for part in block.split("..."))
            assert re.fullmatch(pattern, without_numbers(output)), output
        elif kind == "sh":
            output = "".join(output_of(x) for x in command_lines(block) if not NOT_RUN.match(" ".join(x)))
        elif file := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / file[1]).write_text(block)
        elif kind == "python":
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(block, names)
            output = stream.getvalue()
    assert output is not None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_the_options_that_a_page_gives_it(page, monkeypatch):
    monkeypatch.setattr("spmd.cli.parsing.SPELLED", {})
    commands = group_of(*COMMANDS).commands
    for kind, block in blocks(page):
        if kind == "python":
            ast.parse(block)
        for words in command_lines(block) if kind in ("sh", "") and "spmd " in block else ():
            if "spmd" in words[:-1]:
                name, *arguments = words[words.index("spmd") + 1 :]
                parse(commands[name], arguments)


def test_the_reference_names_every_command_and_public_name():
    cli, api = ((ROOT / "docs" / name).read_text() for name in ("cli.md", "api.md"))
    members = [name for kind in (spmd.Plan, spmd.ShardedArray) for name in dir(kind) if not name.startswith("_")]
    members = [name for name in members if not hasattr(np.ndarray, name)]
    names = *spmd.__all__, *spmd.nn.__all__, *spmd.optim.__all__, *members
    assert [name for name in COMMANDS if f"`spmd {name}" not in cli] == []
    assert [x for x in names if not re.search(rf"[`.]{x}\b", api)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def headings(file):
        titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        file = page.parent / path if path else page
        if not file.exists() or (anchor and anchor not in headings(file)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
