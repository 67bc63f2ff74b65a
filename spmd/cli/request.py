"""The options that say which plan a command wants, and the plan that they give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from spmd.api.planning import Plan
from spmd.api.saving import LoadedPlan, is_saved_plan, load_plan
from spmd.cli import search_options, targets
from spmd.errors import Error
from spmd.mesh.process_mesh import ProcessMesh, parse_mesh
from spmd.mesh.profiles import find_cluster
from spmd.report.view import View
from spmd.train.recipe import train_step
from spmd.train.sources import find_model
from spmd.train.strategies import AUTO, parallelism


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
    dropout: float = 0.0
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
        mesh, auto = parse_mesh(self.mesh), self.auto or self.strategy == AUTO
        planning |= search_options.planning(auto, self.memory, self.cluster, self.time_limit) | {"fuse": self.fuse}
        if not targets.is_function(self.target):
            return self._of_model(mesh, planning)
        if self.strategy not in (None, AUTO):
            raise Error("--strategy is for models. Give a function's layouts with --layout NAME=LAYOUT.")
        if self.accumulate or self.interleave > 1 or self.stage_layers or self.recompute != "none":
            raise Error(
                "--accumulate, --interleave, --stage-layers and --recompute are for models. "
                "In a function, use spmd.optim.accumulate, spmd.Pipeline and spmd.recompute."
            )
        layouts = self.layout, self.out_layout
        return targets.plan_function(self.target, mesh, self.arg, *layouts, self.strict, **planning)[0]

    def shown(self, made: Plan) -> View:
        """A model's step goes by the model's name."""
        is_model = not targets.is_function(self.target) and not isinstance(made, LoadedPlan)
        return replace(made._view, name=self.target) if is_model else made._view

    def _saved(self) -> Plan:
        if given := [x.name for x in fields(self)[1:] if (getattr(self, x.name) or None) != (x.default or None)]:
            flag = "--no-fuse" if given[0] == "fuse" else f"--{given[0].replace('_', '-')}"
            raise Error(f"{self.target} is a saved plan, which {flag} cannot change. Leave that out, or plan again.")
        return load_plan(self.target)

    def _of_model(self, mesh: ProcessMesh, planning: Mapping[str, Any]) -> Plan:
        if self.arg or self.layout or self.out_layout:
            raise Error("--arg, --layout and --out-layout are for functions. Give a model's layouts with --strategy.")
        parallel = parallelism(self.strategy or (AUTO if self.auto else None), mesh, self.interleave, self.stage_layers)
        model = find_model(self.target, with_weights=False).model
        dtype = self.dtype or ("bfloat16" if find_cluster(self.cluster).device.favours_half else "float32")
        settings = {"dropout": self.dropout, "micro_batches": self.accumulate, "recompute": self.recompute}
        return train_step(model, self.batch, self.seq, dtype, **settings).plan(parallel, **planning)
