"""Applies an export to a PyTorch model, with DTensor."""

from __future__ import annotations

import hashlib
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from spmd.errors import Error
from spmd.export.reading import Export, Source
from spmd.export.torch_kernels import LocalKernels, embedding, next_token_loss, product

__all__ = ["Layouts"]

# The modules that multiply by their weight, and whether they transpose it first.
PRODUCTS = {"Linear": True, "Conv1D": False}
MOMENTS = {"exp_avg": "first", "exp_avg_sq": "second", "max_exp_avg_sq": "second"}
# The parameters that `apply` has taken out of their models, by id, while anything still holds them.
_REPLACED: WeakValueDictionary[int, Any] = WeakValueDictionary()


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
        device_type = device_type or ("cuda" if torch.cuda.is_available() else "cpu")
        self.mesh = DeviceMesh(device_type, torch.tensor(export.ranks).view(export.shape), mesh_dim_names=export.names)

    def placements(self, name: str) -> tuple[Any, ...]:
        dims = {axis: dim for dim, axes in enumerate(self._export.find(name).splits) for axis in axes}
        return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in self._export.names)

    def shard(self, tensor: Any, name: str) -> Any:
        """Lays out a `DTensor`, or a whole tensor that is the same on every rank. Gradients flow through it."""
        _check_same_on_all_ranks(tensor)
        return self._placed(tensor, name)

    def apply(self, model: Any) -> Any:
        """Lays out the parameters, from the first rank's values, and the activations around their modules."""
        named = dict(model.named_parameters())
        self._export.check_parameters({name: x.shape for name, x in named.items()})
        if any(isinstance(x, DTensor) for x in named.values()):
            raise Error("This model is already sharded. Apply layouts once, to a whole model.")
        sharded = {
            x: torch.nn.Parameter(distribute_tensor(x.data, self.mesh, self.placements(name)), x.requires_grad)
            for name, x in named.items()
        }
        _REPLACED.update({id(x): x for x in sharded})
        laid_out = {name.partition(":")[0] for name in self._export.sections["activations"]}
        for path, module in model.named_modules():
            for key, parameter in list(module.named_parameters(recurse=False)):
                module.register_parameter(key, sharded[parameter])
            for key, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, key, distribute_tensor(buffer, self.mesh))
            # A batch comes in by the model, or by a part of it that starts with an embedding.
            if module is model or isinstance(module, torch.nn.Embedding):
                module.register_forward_pre_hook(_check_same_on_all_ranks, with_kwargs=True)
            module.register_forward_pre_hook(self._distribute_arguments, with_kwargs=True)
            if path in laid_out:
                module.forward = partial(self._forward, path, module, module.forward)
            elif type(module).__name__.endswith("Attention") or isinstance(module, torch.nn.Dropout):
                module.forward = partial(_on_local_blocks, module.forward)
        model.register_load_state_dict_pre_hook(_distribute_state)
        if hasattr(model, "loss_function"):
            model.loss_function = next_token_loss
        if hasattr(model, "save_pretrained"):
            model.save_pretrained = partial(_save_whole, model)
            model.base_model.register_forward_pre_hook(_without_cache, with_kwargs=True)
        return model

    def prepare(self, optimizer: Any, model: Any) -> Any:
        """Gives an Adam or AdamW its moments in the plan's layouts, which may be finer than the parameters'."""
        if not isinstance(optimizer, torch.optim.Adam):
            raise Error(f"The plan has layouts for Adam and AdamW. Use {type(optimizer).__name__} without prepare.")
        _check_optimizer(optimizer)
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

    def _placed(self, tensor: Any, name: str) -> Any:
        return self._distributed(tensor).redistribute(placements=self.placements(name))

    def _distributed(self, tensor: Any) -> Any:
        return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, self.mesh)

    def _distribute_arguments(self, module: Any, args: Any, kwargs: Any) -> Any:
        """Masks and positions are whole on every rank, and must be `DTensor`s where they meet one."""
        if any(isinstance(x, DTensor) for x in (*tree_leaves((args, kwargs)), *module.parameters(recurse=False))):
            return tree_map_only(torch.Tensor, self._distributed, (args, kwargs))
        return None

    def _forward(self, path: str, module: Any, forward: Any, x: Any) -> Any:
        points = self._export.sections["activations"]

        def placed(tensor: Any, role: str) -> Any:
            return self._placed(tensor, name) if (name := f"{path}:{role}") in points else tensor

        kind, bias = type(module).__name__, getattr(module, "bias", None)
        is_product = kind in PRODUCTS

        def run(x: Any, stored: Any) -> Any:
            weight = placed(stored, "weight")
            if is_product:
                return product(x, weight.t() if PRODUCTS[kind] else weight)
            if kind == "Embedding" and module.max_norm is None and not module.scale_grad_by_freq:
                return embedding(x, weight, module.padding_idx)
            # When a checkpoint runs this again, `stored` is not the parameter but a detached copy.
            parameter, module._parameters["weight"] = module.weight, weight
            try:
                return forward(x)
            finally:
                module._parameters["weight"] = parameter

        # This repeats the gather but not the product: a checkpoint stops once it has what autograd saves.
        is_dropped = f"{path}:weight" in points and points[f"{path}:weight"].again
        operands = placed(x, "input"), module.weight
        y = placed(checkpoint(run, *operands, use_reentrant=False) if is_dropped else run(*operands), "output")
        if not is_product or bias is None:
            return y
        # The backward pass of this reduces the bias's gradient, which could not be clipped as a partial sum.
        return placed(y + bias.redistribute(placements=bias.placements).to(y.dtype), "output")


def _on_local_blocks(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with LocalKernels():
        return forward(*args, **kwargs)


def _check_same_on_all_ranks(*given: Any) -> None:
    """Each rank takes its block out of a plain tensor, so of batches that differ most would be dropped."""
    digest = hashlib.sha256()
    for x in tree_leaves(given):
        if isinstance(x, torch.Tensor) and not isinstance(x, DTensor):
            digest.update(repr(x.shape).encode())
            digest.update(x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
        elif isinstance(x, int | float):
            digest.update(repr(x).encode())
    digests = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(digests, digest.digest())
    if len({*digests}) > 1:
        raise Error(
            "The ranks were given different inputs. Each takes its own part of the batch, so pass the whole batch "
            "on every rank: use no DistributedSampler, and seed the shuffling alike."
        )


def _without_cache(module: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("use_cache") or kwargs.get("past_key_values") is not None:
        raise Error("A sharded model has no key-value cache. To generate, save_pretrained and load the whole model.")
    return args, kwargs | {"use_cache": False}


def _check_optimizer(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups:
        if any(id(x) in _REPLACED for x in group["params"]):
            raise Error("This optimizer has the parameters from before apply, and would train nothing. Make it after.")
        placements = [each for x in group["params"] if isinstance(x, DTensor) for each in x.placements]
        if placements and group.get("fused") and isinstance(optimizer, torch.optim.SGD):
            raise Error("PyTorch has no fused SGD for sharded parameters. Make the optimizer without fused=True.")
        if isinstance(optimizer, torch.optim.Adafactor) and any(x.is_shard() for x in placements):
            raise Error("PyTorch's Adafactor cannot step parameters that are split. Use AdamW, or export dp layouts.")


register_optimizer_step_pre_hook(_check_optimizer)


def _unfuse(optimizer: Any, args: Any, kwargs: Any) -> None:
    """A fused step would update a copy of each moment that is not laid out as its parameter is."""
    for group in optimizer.param_groups:
        moments = ((x, optimizer.state.get(x, {}).get("exp_avg")) for x in group["params"])
        if group["fused"] and any(isinstance(m, DTensor) and m.placements != x.placements for x, m in moments):
            group["fused"] = False
        if not group["fused"] and getattr(optimizer, "found_inf", None) is not None:
            raise Error("A GradScaler cannot step a fused Adam with split moments. Make it without fused=True.")


def _distribute_state(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, own in model.state_dict(prefix=prefix).items():
        if name in state and not isinstance(state[name], DTensor):
            state[name] = distribute_tensor(state[name], own.device_mesh, own.placements)


def _save_whole(model: Any, *args: Any, state_dict: Any = None, **options: Any) -> None:
    """It gathers nothing itself, since it is often called on one rank alone."""
    if state_dict is None or any(isinstance(x, DTensor) for x in state_dict.values()):
        raise Error(
            "save_pretrained needs whole weights. On every rank, gather "
            "state = {name: x.full_tensor() for name, x in model.state_dict().items()}, and pass state_dict=state."
        )
    type(model).save_pretrained(model, *args, state_dict=state_dict, **options)
