"""What `spmd train` was asked to do, and the mistakes in it that can be refused before any rank starts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spmd.destinations import profile_files, real, refuse_clashes, require_writable, require_writable_folder
from spmd.errors import Error
from spmd.files import is_stream
from spmd.train.checkpoints import folder as folders
from spmd.train.checkpoints.index import INDEX
from spmd.train.checkpoints.lock import LOCK
from spmd.train.defaults import hub_library
from spmd.train.hub import export as exports
from spmd.train.hub.sources import model_files
from spmd.train.strategies import Parallelism


class Reporter:
    """Where a run tells of itself. This one is silent."""

    def say(self, text: str) -> None: ...

    def show(self, lines: Iterable[str]) -> None: ...

    def progress(self, steps: int, start: int) -> AbstractContextManager[Callable[[int, str, bool], None]]:
        """Yields a function of the steps done, a status, and whether that is news which must stay on the screen."""
        return nullcontext(lambda done, status, is_news: None)


@dataclass(frozen=True)
class Job:
    """Most fields are options of the command. `given` has those of a `Recipe` that were on the command line."""

    model: str
    data: Sequence[Path]
    parallel: Parallelism
    given: Mapping[str, Any]
    planning: Mapping[str, Any]
    steps: int
    eval_data: Sequence[Path]
    eval_every: int
    log: Path | None
    save: Path | None
    save_every: int
    keep: int
    resume: Path | None
    export: Path | None
    merge: bool
    prompt: str | None
    sample_tokens: int
    check: bool
    debug_nans: bool
    profile: bool
    trace: Path | None
    virtual: bool
    # Where the torch backend runs. None stands for spmd's own.
    device: str | None = None
    reporter: Reporter = field(default_factory=Reporter)

    @property
    def resumes_in_place(self) -> bool:
        return bool(self.resume and self.save and real(self.resume) == real(self.save))

    @property
    def is_resumed(self) -> bool:
        """A scheduler runs one command both the first time and after each pre-emption."""
        return self.resume is not None and (not self.resumes_in_place or bool(folders.steps_in(self.resume)))

    def refuse_mistakes(self) -> None:
        """A result that cannot be written should not be found out after the training."""
        if self.merge and not self.export:
            raise Error("--merge says what --export writes. Give --export DIR.")
        if self.eval_every and not self.eval_data:
            raise Error("--eval-every needs a text to evaluate on. Give --eval-data FILE.")
        if self.debug_nans and (self.profile or self.trace):
            raise Error("--debug-nans reads every value, which would be all that a profile shows. Give one of them.")
        if (self.save_every or self.keep) and not self.save:
            raise Error("--save-every and --keep need a folder. Give --save DIR.")
        if self.save:
            # Without the library the checkpoint could be written, but not read.
            hub_library("safetensors")
        self._refuse_clashes()
        if self.trace:
            require_writable(self.trace, "--trace")
        log_folder = self.log.parent if self.log and not is_stream(self.log) and not self.log.exists() else None
        for flag, folder in {"--save": self.save, "--export": self.export, "--log": log_folder}.items():
            if folder:
                require_writable_folder(folder, flag)
        self.refuse_used_folders()

    def refuse_used_folders(self) -> None:
        """What this finds holds only once the job has the folders to itself."""
        if self.resume and self.is_resumed:
            folders.candidates(self.resume)
        if save := self.save:
            if (own := folders.steps_in(save)) and not self.resumes_in_place:
                raise Error(f"{save} holds checkpoints already. Add --resume {save}, or save to another folder.")
            later = range(max(own, default=0) + 1, self.steps + 1)
            if taken := [step for step in folders.named_steps(save) if step in later]:
                raise Error(f"{folders.place_of(save, taken[0])} is no checkpoint, but has the name of one. Rename it.")
        if self.export:
            exports.refuse_overwriting(self.export)

    def _refuse_clashes(self) -> None:
        written = {"--save": self.save, "--export": self.export, "--log": self.log, "--trace": self.trace}
        read = [*self.data, *self.eval_data, *model_files(self.model), *profile_files(self.planning.get("cluster"))]
        if self.resume and not self.resumes_in_place:
            read.append(self.resume)
        if self.resume and os.path.isdir(self.resume):
            read += [folders.place_of(self.resume, step) for step in folders.steps_in(self.resume)]
        refuse_clashes(written, read)
        if self.save and (self.save / INDEX).exists() and any(self.save.glob("rank-*.safetensors")):
            raise Error(f"{self.save} is one checkpoint. Give --save a folder for checkpoints.")
        for flag, path in ((flag, path) for flag, path in written.items() if path):
            for other, place in written.items():
                if place and flag != other and flag in ("--log", "--trace") and _is_inside(place, path):
                    raise Error(f"{flag} names the file {path}, which {other} needs as a folder. Give another path.")
            if owner := self._owner_of(path):
                raise Error(f"{flag} would write to {path}, which {owner} uses. Give it a path of its own.")

    def _owner_of(self, path: Path) -> str | None:
        """The option whose folder keeps this name for its own files, although it may not have them yet."""
        for flag, folder in {"--save": self.save, "--resume": self.resume, "--export": self.export}.items():
            if folder and _is_inside(path, folder):
                name = real(path).relative_to(real(folder)).parts[0]
                if flag == "--export" and name in (*exports.FILES, exports.UNFINISHED, LOCK):
                    return flag
                if flag != "--export" and (folders.STEP.fullmatch(name) or name in (folders.UNFINISHED, LOCK)):
                    return flag
        return None


def _is_inside(path: Path, folder: Path) -> bool:
    return real(folder) in real(path).parents
