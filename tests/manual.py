"""Runs the blocks of a page of the manual in order, in the current folder.

A Python block that starts with `# NAME.py` is saved under that name. A text block is what the block before it prints,
with `...` for what is left out. `python tests/manual.py` runs each guide's first example.
"""

import contextlib
import io
import linecache
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from commands import printed

from support import ROOT, TIMEOUT, run_ranks

GUIDES = ("pytorch", "sizing", "fine-tuning", "arrays", "testing", "tutorial")
# These set up the checkout that the tests run in.
SET_UP = ("make", "source")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def command_lines(block):
    return [words for line in block.replace("\\\n", " ").splitlines() if (words := shlex.split(line, comments=True))]


def output_of(words):
    if words[0] == "spmd" and words[1] not in ("train", "check"):
        return printed(shlex.join(words[1:]))
    if words[0] == "mpirun":
        done = run_ranks(int(words[2]), *words[4:])
    else:
        line = [Path(sys.executable).with_name(words[0]), *words[1:]]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_page(page, only_first=False):
    names, output = {"__name__": "page"}, None
    for number, (kind, block) in enumerate(blocks(page)):
        if kind == "text":
            pattern = ".*".join(re.escape(" ".join(part.split())) for part in block.split("..."))
            assert re.fullmatch(pattern, " ".join(output.split())), output
            if only_first:
                break
        elif kind == "sh":
            output = "".join(output_of(words) for words in command_lines(block) if words[0] not in SET_UP)
        elif file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        elif kind == "python":
            (path := Path(f"block{number}.py").resolve()).write_text(block)
            linecache.checkcache()
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(compile(block, path, "exec"), names)
            output = stream.getvalue()
    assert output is not None


if __name__ == "__main__":
    for guide in GUIDES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            run_page(ROOT / "docs" / f"{guide}.md", only_first=True)
        print(f"the first example of {guide}.md runs", flush=True)
