"""Shards a module's parameters, and makes its forward and backward passes run a plan."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from spmd.api.choosing import goal_of
from spmd.errors import Error, RetraceWarning
from spmd.frontend.numpy.patterns import patterns_for
from spmd.frontend.torch.guards import kind_of_call
from spmd.frontend.torch.modules import ModuleCall, as_tree, example_tree
from spmd.frontend.torch.pretrained import is_pretrained
from spmd.frontend.torch.stacks import inside_layers
from spmd.frontend.torch.tensors import tensors_in
from spmd.mesh.dialects import DIALECTS
from spmd.planner.given import matched
from spmd.runtime.torch.devices import cluster_of
from spmd.torch.inputs import agree, require_equal
from spmd.torch.passes import Passes, Setting
from spmd.torch.ranks import Ranks, ranks_of
from spmd.torch.state import file_reader, refuse_sharded, shard
from spmd.torch.strategy import apply_strategy, strategy_named
from spmd.train.strategies import Parallelism

KEPT_PLANS = 16
# Batches of a few lengths, and the modes, are no cause for a warning.
PLANS_IN_A_ROW = 8


def parallelize(
    model: Any,
    example_inputs: Sequence[Any] | Mapping[str, Any],
    *,
    mesh: Any,
    strategy: str | None = None,
    recompute: bool | None = None,
    layouts: Mapping[str, Any] | None = None,
    weights: str | os.PathLike[str] | None = None,
    device: Any = None,
    optimizer: bool = True,
    fuse: Any = True,
    memory: int | float | str | None = None,
    cluster: Any = None,
    time_limit: float | None = None,
) -> Any:
    """Searches for the fastest way to run `model` on the mesh. Changes the module in place, and returns it.

    example_inputs: a tuple of arguments or a dict of keywords, like those of a call.
    mesh: a `ProcessMesh`, its text, or a `DeviceMesh` with named dims. It must have all the job's ranks.
    strategy: such as "fsdp+tp+sp", in place of the search.
    recompute: keep only what passes between the layers. By default, if transformers' gradient checkpointing is on.
    layouts: layouts to keep, by a parameter's name or a glob.
    weights: a safetensors file, a folder or a Hugging Face name, from which each rank reads its blocks.
    device: where the parameters go. By default where they are, or for those on the meta device, a GPU if there is one.
    optimizer: whether the plan counts Adam's memory and time. The other options are those of `spmd.plan`.
    """
    refuse_sharded(model)
    tree, ranks = example_tree(example_inputs), ranks_of(mesh, device or _device_of(model))
    parallel, read = strategy_named(strategy, ranks.mesh), file_reader(model, weights) if weights else None
    setting = setting_for(ranks, not parallel, optimizer, fuse, memory, cluster, time_limit)._replace(
        recompute=recompute
    )
    given = matched(layouts or {}, dict(model.named_parameters()), "layouts")
    forward = Forward(model, model.forward, ranks, setting, parallel, {f"params.{x}": given[x] for x in given})
    with torch.enable_grad():
        passes = forward.planned(forward.completed(tree))
    agree(passes.checksum)
    forward.layouts = passes.parameter_layouts
    shard(model, ranks, {path.removeprefix("params."): x for path, x in forward.layouts.items()}, read)
    model.forward, model.spmd_plan = forward, passes.plan
    with torch.enable_grad():
        forward.keep(forward.completed(tree), passes)
    return model


def _device_of(model: Any) -> Any:
    device = next((x.device for x in (*model.parameters(), *model.buffers())), torch.device("cpu"))
    return device if device.type != "meta" else "cuda" if torch.cuda.is_available() else "cpu"


def setting_for(
    ranks: Ranks,
    auto: bool,
    optimizer: bool = True,
    fuse: Any = True,
    memory: Any = None,
    cluster: Any = None,
    time_limit: float | None = None,
) -> Setting:
    goal = goal_of(auto, memory, cluster or cluster_of(ranks.device), time_limit)
    dialect = DIALECTS["torch"]._replace(only_ends=True) if auto else None
    return Setting(ranks.mesh, patterns_for(fuse), goal._replace(dialect=dialect), optimizer)


class Forward:
    """Plans anew for each kind of call. The parameters keep their `layouts`."""

    def __init__(
        self,
        model: Any,
        own: Any,
        ranks: Ranks,
        setting: Setting,
        parallel: Parallelism | None,
        layouts: Mapping[str, Any],
        never_caches: bool = False,
    ) -> None:
        self.model, self.own, self.ranks, self.setting = model, own, ranks, setting
        self.parallel, self.layouts, self.never_caches = parallel, layouts, never_caches
        self._passes: dict[object, Passes] = {}
        self._plans_in_a_row = 0
        self._keywords = inspect.signature(own).parameters if is_pretrained(model) else {}
        functools.update_wrapper(self, self.own, updated=())

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        """A copy of the module, as for an average of its weights, must run on its own parameters."""
        memo[id(self.model.spmd_plan)] = self.model.spmd_plan
        model, own = copy.deepcopy((self.model, self.own), memo)
        return Forward(model, own, self.ranks, self.setting, self.parallel, self.layouts, self.never_caches)

    def completed(self, tree: dict[str, Any]) -> dict[str, Any]:
        """transformers makes a key-value cache by default, of which one who trains or scores has no use."""
        if "use_cache" in self._keywords:
            if tree.get("use_cache") or tree.get("past_key_values") is not None:
                raise Error("A sharded model has no key-value cache. Pass use_cache=False, or load the model whole.")
            if self.never_caches or self.model.training or tree.get("labels") is not None:
                return tree | {"use_cache": False}
        return tree

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tree = as_tree(args, self.completed(kwargs))
        device = next((x.device for x in self.model.parameters()), self.ranks.device)
        if not (passes := self._passes.pop(key := kind_of_call(self.model, self.own, tree), None)):
            self.keep(tree, passes := self.planned(tree))
            self.model.spmd_plan = self.model.spmd_plan or passes.plan
        else:
            self._passes[key], self._plans_in_a_row = passes, 0
        seed = agree(passes.checksum, int(torch.randint(2**62, (), device="cpu")) if passes.is_random else 0)
        inputs = {path: self._taken(x, device) for path, x in tensors_in(tree).items()}
        require_equal(inputs)
        return passes(self.model, inputs, seed, device)

    def _stays_split(self, x: Any) -> bool:
        return isinstance(x, DTensor) and not x.requires_grad and self.ranks.layout_of(x) is not None

    def _taken(self, x: Any, device: Any) -> Any:
        return x if self._stays_split(x) else (x.full_tensor() if isinstance(x, DTensor) else x).to(device)

    def planned(self, tree: dict[str, Any]) -> Passes:
        call = ModuleCall(self.model, self.own, tree, self.ranks.device)
        is_asked = self.model.training and getattr(self.model, "is_activation_checkpointing", False)
        if is_asked if self.setting.recompute is None else self.setting.recompute:
            call.dropped = inside_layers(call.exported)
        layouts = apply_strategy(call, self.parallel) if self.parallel else {}
        shares = {path: x for path, x in tensors_in(tree, "inputs").items() if self._stays_split(x)}
        layouts |= {path: self.ranks.layout_of(x) for path, x in shares.items()}
        return Passes(call, self.setting, layouts | dict(self.layouts), self.ranks)

    def keep(self, tree: dict[str, Any], passes: Passes) -> None:
        self._passes = dict([*self._passes.items(), (kind_of_call(self.model, self.own, tree), passes)][-KEPT_PLANS:])
        self._plans_in_a_row += 1
        if self._plans_in_a_row == PLANS_IN_A_ROW:
            warnings.warn(
                "Each call of the module is planned anew, which is slow. Pad batches to a few shapes, and keep what "
                "changes from step to step in a buffer or a tensor argument.",
                RetraceWarning,
                stacklevel=5,
            )
