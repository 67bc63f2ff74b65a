"""Turns a module's parameters into `DTensor`s, and keeps what is done with them afterwards right."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from spmd.errors import Error, suggest
from spmd.frontend.torch.exporting import replace_state
from spmd.frontend.torch.pretrained import is_pretrained, names_in_model, stacked_experts, with_meta_parameters
from spmd.frontend.torch.tensors import as_tensor, numpy_dtype
from spmd.mesh.block import Block
from spmd.mesh.dist_attr import DistAttr
from spmd.torch.ranks import Ranks, placements
from spmd.train.checkpoints.tensor_files import Stored
from spmd.train.hub.sources import find_weights
from spmd.train.hub.weights import left_over, renamed, stored_in

REPLACED = "replaced_by_spmd"
# From the name of a parameter or a buffer, to a block of it.
Reader = Callable[[str, Block], Any]


def refuse_sharded(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"This needs a torch.nn.Module first, not a {type(model).__name__}.")
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(x, DTensor):
            raise Error(f"{name} is already a DTensor. Give the module as it was before it was sharded.")


def shard(model: Any, ranks: Ranks, layouts: Mapping[str, DistAttr], read: Reader | None = None) -> None:
    """The values are those that `read` gives, or else rank 0's. Without either they stay on the meta device."""
    new, device = {}, ranks.device
    # By name, since a module's own order may be that of a set.
    for name, x in sorted(model.named_parameters(), key=lambda pair: pair[0]):
        block = (layout := layouts[name]).block(dist.get_rank())
        if read or x.is_meta:
            own = ranks.sharded(read(name, block).to(device) if read else x.new_empty(block.shape), layout)
        else:
            own = distribute_tensor(x.detach().to(device), ranks.device_mesh, placements(layout))
        new[id(x)] = torch.nn.Parameter(own, x.requires_grad)
    for name, x in sorted(model.named_buffers(), key=lambda pair: pair[0]):
        if read:
            new[id(x)] = read(name, Block.whole(tuple(x.shape))).to(device)
        elif not x.is_meta:
            new[id(x)] = x.to(device).contiguous()
            dist.broadcast(new[id(x)].view(-1).view(torch.uint8), 0)
    for old in replace_state(model, new).values():
        if isinstance(old, torch.nn.Parameter):
            setattr(old, REPLACED, True)
    model.register_load_state_dict_pre_hook(_distribute_state)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained = partial(_save_whole, model)


def file_reader(model: Any, weights: Any) -> Reader:
    """For a safetensors file, a folder or a Hugging Face name. One that does not fit the module is refused at once."""
    path = find_weights(str(weights))
    stored, tensors = stored_in(path), dict[str, Stored]()
    if is_pretrained(model):
        stored = renamed(stored, names_in_model(model, stored), stacked_experts(model, stored))
    everything = dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))
    first = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
    for name, x in ((name, x) for name, x in everything.items() if name in stored):
        if stored[name].shape != tuple(x.shape) or ("float" in stored[name].dtype) != x.is_floating_point():
            found = f"{stored[name].dtype}{list(stored[name].shape)}"
            raise Error(f"{path} has {name} as {found}, but the module as {x.dtype}{list(x.shape)}.")
        if (old := tensors.setdefault(first[id(x)], stored[name])) != stored[name] and not old.equals(stored[name]):
            raise Error(f"The module ties {name} to {first[id(x)]}, but in {path} they differ. Untie them.")
    if extra := left_over(stored, everything):
        raise Error(f"{path} has {extra}, for which the module has no place. Give the config that it was saved with.")
    others = dict(model.named_buffers())
    if is_pretrained(model) and any(x.is_meta and name not in tensors for name, x in others.items()):
        others = dict(with_meta_parameters(lambda: type(model)(model.config)).named_buffers())
    for name in (name for name in first.values() if name not in tensors):
        if name not in others or others[name].is_meta:
            raise Error(f"{path} has no tensor {name!r}, which the module needs. {suggest(name, stored)}")

    def read(name: str, block: Block) -> Any:
        if name not in tensors:
            return others[name].to(everything[name].dtype)
        out = np.empty(block.shape, numpy_dtype(everything[name].dtype))
        tensors[name].copy_into(out, block, Block.whole(block.global_shape))
        return as_tensor(out)

    return read


def _distribute_state(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, own in sorted(model.state_dict(prefix=prefix).items(), key=lambda pair: pair[0]):
        if isinstance(own, DTensor) and name in state and not isinstance(state[name], DTensor):
            state[name] = distribute_tensor(state[name], own.device_mesh, own.placements)


def _save_whole(model: Any, *args: Any, state_dict: Any = None, **options: Any) -> None:
    """It gathers nothing itself, since it is often called on one rank alone."""
    if state_dict is None or any(isinstance(x, DTensor) for x in state_dict.values()):
        raise Error(
            "save_pretrained needs whole weights. On every rank, gather state = {name: x.full_tensor() if "
            "isinstance(x, DTensor) else x for name, x in model.state_dict().items()}, and pass state_dict=state."
        )
    type(model).save_pretrained(model, *args, state_dict=state_dict, **options)


def check_optimizer(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups:
        if any(REPLACED in vars(x) for x in group["params"]):
            raise Error(
                "This optimizer has the parameters from before sharding, and would train nothing. Make it after."
            )
        found = [each for x in group["params"] if isinstance(x, DTensor) for each in x.placements]
        if found and group.get("fused") and isinstance(optimizer, torch.optim.SGD):
            raise Error("PyTorch has no fused SGD for sharded parameters. Make the optimizer without fused=True.")
        if isinstance(optimizer, torch.optim.Adafactor) and any(x.is_shard() for x in found):
            raise Error("PyTorch's Adafactor cannot step parameters that are split. Use AdamW, or the strategy dp.")


register_optimizer_step_pre_hook(check_optimizer)
