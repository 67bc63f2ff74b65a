"""Applies an export to a PyTorch model, with DTensor."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, zeros
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from spmd.errors import Error
from spmd.export.reading import Export, Source
from spmd.export.torch_kernels import LocalAttention, embedding, next_token_loss, product

__all__ = ["Layouts"]

# The modules that multiply by their weight, and whether they transpose it first.
PRODUCTS = {"Linear": True, "Conv1D": False}
MOMENTS = {"exp_avg": "first", "exp_avg_sq": "second"}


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
        return self._distributed(tensor).redistribute(placements=self.placements(name))

    def apply(self, model: Any) -> Any:
        """Lays out the parameters, from the first rank's values, and the activations around their modules."""
        named = dict(model.named_parameters())
        self._export.check_parameters({name: x.shape for name, x in named.items()})
        sharded = {
            id(x): torch.nn.Parameter(distribute_tensor(x.data, self.mesh, self.placements(name)), x.requires_grad)
            for name, x in named.items()
        }
        laid_out = {name.partition(":")[0] for name in self._export.sections["activations"]}
        for path, module in model.named_modules():
            for key, parameter in list(module.named_parameters(recurse=False)):
                module.register_parameter(key, sharded[id(parameter)])
            for key, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, key, distribute_tensor(buffer, self.mesh))
            module.register_forward_pre_hook(self._distribute_arguments, with_kwargs=True)
            if path in laid_out:
                module.forward = partial(self._forward, path, module, module.forward)
            elif type(module).__name__.endswith("Attention"):
                module.forward = partial(_with_local_attention, module.forward)
        if hasattr(model, "loss_function"):
            model.loss_function = next_token_loss
        return model

    def prepare(self, optimizer: Any, model: Any) -> Any:
        """Gives a new Adam or AdamW its moments in the plan's layouts, which may be finer than the parameters'."""
        trained = {id(x) for group in optimizer.param_groups for x in group["params"] if x.requires_grad}
        for name, x in model.named_parameters():
            for key, moment in MOMENTS.items() if id(x) in trained else ():
                placements = self.placements(f"{moment}.{name}")
                optimizer.state[x][key] = zeros(x.shape, dtype=x.dtype, device_mesh=self.mesh, placements=placements)
                optimizer.state[x]["step"] = torch.tensor(0.0)
        return optimizer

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
            return self.shard(tensor, name) if (name := f"{path}:{role}") in points else tensor

        kind, bias = type(module).__name__, getattr(module, "bias", None)
        is_product = kind in PRODUCTS

        def run(x: Any, stored: Any) -> Any:
            weight = placed(stored, "weight")
            if is_product:
                return product(x, weight.t() if PRODUCTS[kind] else weight)
            if kind == "Embedding" and module.max_norm is None and not module.scale_grad_by_freq:
                return embedding(x, weight, module.padding_idx)
            module._parameters["weight"] = weight
            try:
                return forward(x)
            finally:
                module._parameters["weight"] = stored

        # This repeats the gather but not the product: a checkpoint stops once it has what autograd saves.
        is_dropped = f"{path}:weight" in points and points[f"{path}:weight"].again
        operands = placed(x, "input"), module.weight
        y = placed(checkpoint(run, *operands, use_reentrant=False) if is_dropped else run(*operands), "output")
        return placed(y + bias.to(y.dtype), "output") if is_product and bias is not None else y


def _with_local_attention(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with LocalAttention():
        return forward(*args, **kwargs)
