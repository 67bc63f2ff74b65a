"""What `spmd train` was asked to do, and the mistakes in it that can be refused before any rank starts."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spmd.errors import Error
from spmd.report.writing import refuse_clashes, require_writable
from spmd.train import checkpoint_folder as folders
from spmd.train.export import refuse_overwriting
from spmd.train.strategies import Parallelism


@dataclass(frozen=True)
class Job:
    """Most fields are options of the command. `given` has those of a `Recipe` that were on the command line."""

    model: str
    data: Path
    parallel: Parallelism
    given: Mapping[str, Any]
    planning: Mapping[str, Any]
    steps: int
    eval_data: Path | None
    eval_every: int
    log: Path | None
    save: Path | None
    save_every: int
    keep: int
    resume: Path | None
    export: Path | None
    prompt: str | None
    sample_tokens: int
    check: bool
    debug_nans: bool
    profile: bool
    trace: Path | None
    virtual: bool

    def refuse_mistakes(self) -> None:
        """A result that cannot be written should not be found out after the training."""
        for flag, path in {"--data": self.data, "--eval-data": self.eval_data}.items():
            if path and not os.path.isfile(path):
                raise Error(f"There is no file {path}. Give {flag} a text file.")
        model = [*Path(self.model).iterdir()] if os.path.isdir(self.model) else [self.model]
        read = [self.data, self.eval_data, self.planning.get("cluster"), *(x for x in model if x != self.log)]
        refuse_clashes({"--log": self.log, "--trace": self.trace}, read)
        if self.eval_every and not self.eval_data:
            raise Error("--eval-every needs a text to evaluate on. Give --eval-data FILE.")
        if self.debug_nans and (self.profile or self.trace):
            raise Error("--debug-nans reads every value, which would be all that a profile shows. Give one of them.")
        if self.trace:
            require_writable(self.trace, "--trace")
        if (self.save_every or self.keep) and not self.save:
            raise Error("--save-every and --keep need a folder. Give --save DIR.")
        for flag, folder in {
            "--save": self.save,
            "--export": self.export,
            "--log": self.log and self.log.parent,
        }.items():
            if folder:
                _require_writable(folder, flag)
        if self.resume:
            folders.candidates(self.resume)
        if self.save and folders.steps_in(self.save) and not (self.resume and self.resume.samefile(self.save)):
            raise Error(f"{self.save} holds checkpoints already. Add --resume {self.save}, or save to another folder.")
        if self.export:
            refuse_overwriting(self.export)


def _require_writable(folder: Path, flag: str) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise Error(f"{flag} cannot write in {folder}, as {nearest} is no writable folder. Give another.")
