"""Runs a command in this process, which is far quicker than starting one."""

import contextlib
import io
import json
import shlex

import pytest

import spmd
from spmd.cli.main import run


def printed(line):
    """The output of a command that succeeds."""
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as ended:
        run(shlex.split(line))
    assert not ended.value.code, output.getvalue()
    return output.getvalue()


def facts(line):
    return json.loads(printed(f"{line} --json").splitlines()[-1])


def refusal(line):
    with pytest.raises(spmd.Error) as refused:
        run(shlex.split(line))
    return refused.value.message
