"""Applies an export to a PyTorch model. Its passes then run as under `spmd.torch.parallelize`."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from spmd.errors import Error
from spmd.export.reading import Export, Source
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.notation import parse_layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.torch.inputs import require_equal
from spmd.torch.parallel import Forward, setting_for
from spmd.torch.ranks import placements, ranks_of
from spmd.torch.state import check_optimizer, refuse_sharded, shard

__all__ = ["Layouts"]

MOMENTS = {"exp_avg": "first", "exp_avg_sq": "second", "max_exp_avg_sq": "second"}


class Layouts:
    """What `spmd export --to torch` wrote. Every rank makes one, after `init_process_group`."""

    def __init__(self, source: Source, device_type: str | None = None) -> None:
        self._export = export = Export(source, "torch")
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 0
        if ranks != len(export.ranks):
            raise Error(
                f"The plan is for {len(export.ranks)} ranks, and the process group has {ranks}. Start it with "
                f"torchrun --nproc-per-node {len(export.ranks)}, and call torch.distributed.init_process_group first."
            )
        mesh = ProcessMesh(export.ranks, **dict(zip(export.names, export.shape)))
        self._ranks = ranks_of(mesh, device_type or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.mesh = self._ranks.device_mesh

    def _layout(self, name: str) -> DistAttr:
        shape, splits, _ = self._export.find(name)
        return parse_layout(",".join("+".join(axes) or "_" for axes in splits) or "...", self._ranks.mesh, shape)

    def placements(self, name: str) -> tuple[Any, ...]:
        return (*placements(self._layout(name)),)

    def shard(self, tensor: Any, name: str) -> Any:
        """Lays out a `DTensor`, or a whole tensor that is the same on every rank. Gradients flow through it."""
        require_equal({name: tensor.to(self._ranks.device)})
        return self._placed(tensor, name)

    def _placed(self, tensor: Any, name: str) -> Any:
        whole = tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, self.mesh)
        return whole.redistribute(placements=self.placements(name))

    def apply(self, model: Any) -> Any:
        """Lays out the parameters, from the first rank's values. The rest is planned when the model is called."""
        refuse_sharded(model)
        self._export.check_parameters({name: x.shape for name, x in model.named_parameters()})
        layouts = {name: self._layout(name) for name, _ in model.named_parameters()}
        shard(model, self._ranks, layouts)
        # The moments may be split more finely than the parameters, so the plan cannot count them.
        setting, given = setting_for(self._ranks, True, False), {f"params.{name}": x for name, x in layouts.items()}
        model.forward = Forward(model, model.forward, self._ranks, setting, None, given, never_caches=True)
        model.spmd_plan = None
        return model

    def prepare(self, optimizer: Any, model: Any) -> Any:
        """Gives an Adam or AdamW its moments in the plan's layouts, which may be finer than the parameters'."""
        if not isinstance(optimizer, torch.optim.Adam):
            raise Error(f"The plan has layouts for Adam and AdamW. Use {type(optimizer).__name__} without prepare.")
        check_optimizer(optimizer)
        names = {x: name for name, x in model.named_parameters() if isinstance(x, DTensor)}
        if not any(x in names for group in optimizer.param_groups for x in group["params"]):
            raise Error("The optimizer has no sharded parameter of this model. Call apply on its model first.")
        for group in optimizer.param_groups:
            for x in (x for x in group["params"] if x.requires_grad and x in names):
                state = optimizer.state[x]
                state.setdefault(
                    "step", torch.zeros((), device=x.device if group["fused"] or group["capturable"] else "cpu")
                )
                for key in list(MOMENTS)[: 3 if group["amsgrad"] else 2]:
                    moment = state[key] if key in state else torch.zeros_like(x)
                    state[key] = self._placed(moment, f"{MOMENTS[key]}.{names[x]}")
        optimizer.register_step_pre_hook(_unfuse)
        return optimizer


def _unfuse(optimizer: Any, args: Any, kwargs: Any) -> None:
    """A fused step would update a copy of each moment that is not laid out as its parameter is."""
    for group in optimizer.param_groups:
        moments = ((x, optimizer.state.get(x, {}).get("exp_avg")) for x in group["params"])
        if group["fused"] and any(isinstance(m, DTensor) and m.placements != x.placements for x, m in moments):
            group["fused"] = False
        if not group["fused"] and getattr(optimizer, "found_inf", None) is not None:
            raise Error("A GradScaler cannot step a fused Adam with split moments. Make it without fused=True.")
