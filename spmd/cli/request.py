"""The options that say which plan a command wants, and the plan that they give."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from spmd.api.planning import Plan, load_plan
from spmd.api.saving import FromFile, is_saved_plan
from spmd.cli import options, targets
from spmd.cli.parsing import parse
from spmd.destinations import profile_files
from spmd.errors import Error
from spmd.mesh.process_mesh import ProcessMesh, parse_mesh
from spmd.mesh.profiles import find_cluster
from spmd.report.view import View
from spmd.train.defaults import PRESETS
from spmd.train.hub.sources import find_model, model_files
from spmd.train.run.recipe import train_step
from spmd.train.step import TrainStep
from spmd.train.strategies import AUTO, Parallelism, parallelism

FOR_MODELS = {
    ("batch", "seq", "dtype", "grad_dtype"): "give shapes and dtypes, as in --arg x=8,16:float64",
    ("dropout",): "use spmd.nn.Random",
    ("freeze", "lora", "lora_alpha", "lora_targets"): "leave those arguments out of the gradient",
    ("accumulate", "interleave", "stage_layers", "recompute"): (
        "use spmd.optim.accumulate, spmd.Pipeline and spmd.recompute"
    ),
}


@dataclass(frozen=True)
class Request:
    """Each field is the argument or option of `spmd plan` that has its name."""

    target: str
    mesh: str | None = None
    arg: list[str] | None = None
    layout: list[str] | None = None
    out_layout: list[str] | None = None
    strict: bool = False
    strategy: str | None = None
    batch: int = 4
    seq: int | None = None
    accumulate: int = 0
    interleave: int = 1
    stage_layers: str | None = None
    recompute: str = "none"
    dtype: str | None = None
    grad_dtype: str | None = None
    dropout: float | None = None
    freeze: list[str] | None = None
    lora: int = 0
    lora_alpha: float | None = None
    lora_targets: list[str] | None = None
    fuse: bool = True
    auto: bool = False
    memory: str | None = None
    cluster: str | None = None
    time_limit: float | None = None

    @staticmethod
    def of(values: Mapping[str, Any]) -> Request:
        """From a command's parameters; those that do not bear on the plan are left out."""
        return Request(values["target"]).but(values)

    def but(self, values: Mapping[str, Any]) -> Request:
        return replace(self, **{x.name: values[x.name] for x in fields(self) if x.name in values})

    def plan(self, **planning: Any) -> Plan:
        """`planning` goes to `spmd.plan`, beside what the options say."""
        if is_saved_plan(self.target):
            return self._saved()
        if self.mesh is None:
            raise Error(f"Planning {self.target} needs a mesh. Add one, as in --mesh dp=2,tp=2.")
        of_target = self._of_function if targets.is_function(self.target) else self._of_model
        return of_target(parse_mesh(self.mesh), planning)

    def inputs(self) -> list[Path]:
        """The files and folders that the plan is made from."""
        if targets.is_function(self.target):
            read = [Path(targets.file_and_name(self.target)[0])]
        else:
            read = [Path(self.target)] if is_saved_plan(self.target) else model_files(self.target)
        return read + profile_files(self.cluster)

    def shown(self, made: Plan) -> View:
        """The plan's view. From here on, a model's step goes by the model's name."""
        if not targets.is_function(self.target) and not isinstance(made._source, FromFile):
            made._view = replace(made._view, name=self.target)
        return made._view

    def _given(self, names: Collection[str]) -> str | None:
        """The first of these options that is not at its default."""
        given = (
            x.name for x in fields(self) if x.name in names and (getattr(self, x.name) or None) != (x.default or None)
        )
        return next(("--no-fuse" if name == "fuse" else f"--{name.replace('_', '-')}" for name in given), None)

    def _planning(self, is_searched: bool) -> dict[str, Any]:
        auto = self.auto or is_searched
        return options.planning(auto, self.memory, self.cluster, self.time_limit) | {"fuse": self.fuse}

    def _saved(self) -> Plan:
        if flag := self._given(vars(self).keys() - {"target"}):
            raise Error(f"{self.target} is a saved plan, which {flag} cannot change. Leave that out, or plan again.")
        return load_plan(self.target)

    def _of_function(self, mesh: ProcessMesh, planning: Mapping[str, Any]) -> Plan:
        if self.strategy and self.strategy.strip().lower() != AUTO:
            raise Error("--strategy is for models. Give a function's layouts with --layout NAME=LAYOUT.")
        for names, instead in FOR_MODELS.items():
            if flag := self._given(names):
                raise Error(f"{flag} is for models. For a function, {instead}.")
        given, options = (self.arg, self.layout, self.out_layout), self._planning(bool(self.strategy)) | dict(planning)
        return targets.plan_function(self.target, mesh, *given, self.strict, **options)[0]

    def _of_model(self, mesh: ProcessMesh, planning: Mapping[str, Any]) -> Plan:
        if flag := self._given(("arg", "layout", "out_layout")):
            raise Error(f"{flag} is for functions. For a model, give --strategy, --batch and --seq.")
        step, parallel = self.training(mesh)
        return step.plan(parallel, **self._planning(parallel.auto) | dict(planning))

    def training(self, mesh: ProcessMesh) -> tuple[TrainStep, Parallelism]:
        """Of a model."""
        parallel = parallelism(self.strategy or (AUTO if self.auto else None), mesh, self.interleave, self.stage_layers)
        self._planning(parallel.auto)
        model = find_model(self.target, with_weights=False).for_length(self.seq).model
        dtype = self.dtype or ("bfloat16" if find_cluster(self.cluster).device.favours_half else "float32")
        settings: dict[str, Any] = {"micro_batches": self.accumulate, "recompute": self.recompute}
        settings |= {"grad_dtype": self.grad_dtype, "lora": self.lora, "lora_alpha": self.lora_alpha}
        settings["lora_targets"] = self.lora_targets or ()
        return train_step(model, self.batch, self.seq, dtype, self.dropout, self.freeze or (), **settings), parallel


def other_request(first: Request, text: str, command: Any) -> Request:
    """`text` is a strategy, a mesh or another target, and then any options of `command`; each may be left out."""
    try:
        words = [text] if os.path.exists(text) else shlex.split(text)
    except ValueError:
        words = []
    if not words:
        raise Error(f"Cannot read --against {text!r}. Write it like --against fsdp or --against '--mesh dp=4'.")
    if re.fullmatch(r"[A-Za-z+:, ]+", words[0]) and words[0] not in PRESETS and not os.path.exists(words[0]):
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
