"""Products, embeddings, attention, dropout and the loss on each rank's own blocks.

DTensor flattens batch and sequence for a product, and so refuses or gathers many layouts that need no communication.
It fails on a vocabulary that two axes split, and has no rule for attention on the CPU. Its dropout
there draws from each rank's own generator.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def _local(x: Any, result: Sequence[Any]) -> Any:
    """Where ranks share an operand and make different results from it, each has a part of its gradient."""
    pairs = zip(x.placements, result)
    return x.to_local(grad_placements=[Partial() if a.is_replicate() and not b.is_replicate() else a for a, b in pairs])


def _joined(local: Any, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride)


def _offset(x: Any, dim: int) -> int:
    return compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)[1][dim]


def product(x: Any, weight: Any) -> Any:
    """`x @ weight`, for a matrix `weight`."""
    last, whole = x.ndim - 1, Replicate()
    results = {(whole, whole): whole, (whole, Shard(1)): Shard(last), (Shard(last), Shard(0)): Partial()}
    results |= {(Shard(dim), whole): Shard(dim) for dim in range(last)}
    placements = [results.get(pair) for pair in zip(x.placements, weight.placements)]
    if None in placements:
        return x @ weight
    local = _local(x, placements) @ _local(weight, placements)
    return _joined(local, x.device_mesh, placements, (*x.shape[:-1], weight.shape[1]))


def embedding(ids: Any, table: Any, padding: int | None) -> Any:
    mesh, whole = table.device_mesh, Replicate()
    results = {(whole, whole): whole, (whole, Shard(0)): Partial(), (whole, Shard(1)): Shard(ids.ndim)}
    results |= {(Shard(dim), whole): Shard(dim) for dim in range(ids.ndim)}
    placements = [results.get(pair) for pair in zip(ids.placements, table.placements)]
    if None in placements:
        return functional.embedding(ids, table, padding)
    rows, own, (count, width) = _local(table, placements), ids.to_local(), table.shape
    if len(rows) == count:
        return _joined(functional.embedding(own, rows, padding), mesh, placements, (*ids.shape, width))
    start = _offset(table, 0)
    held = (own >= start) & (own < start + len(rows))
    # An id outside the vocabulary stays outside, so that it still fails.
    places = torch.where(held | (own < 0) | (own >= count), own - start, 0)
    padding = padding - start if padding is not None and start <= padding < start + len(rows) else None
    return _joined(functional.embedding(places, rows, padding) * held[..., None], mesh, placements, (*ids.shape, width))


@contextmanager
def _seeded_by_block(mesh: Any, placements: Sequence[Any]) -> Iterator[None]:
    """Ranks that hold the same block draw the same numbers, and the others different ones, however they are seeded."""
    seed = DTensor.from_local(torch.randint(1 << 31, ()).to(mesh.device_type), mesh, run_check=True).to_local().item()
    for size, place, placement in zip(mesh.shape, mesh.get_coordinate(), placements):
        seed = seed * size + place if placement.is_shard() else seed
    is_cpu = mesh.device_type == "cpu"
    device = torch.get_device_module(mesh.device_type)
    with torch.random.fork_rng([] if is_cpu else [device.current_device()], device_type=mesh.device_type):
        (torch.default_generator if is_cpu else device).manual_seed(seed)
        yield


def dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not (training and p):
        return x
    x = x.redistribute(placements=[Replicate() if each.is_partial() else each for each in x.placements])
    with _seeded_by_block(x.device_mesh, x.placements):
        return _joined(functional.dropout(x.to_local(), p), x.device_mesh, x.placements, x.shape)


def attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **options: Any
) -> Any:
    """It keeps the query's splits of the batch, and of the heads as far as they divide those of the key."""
    mesh, heads, placements = query.device_mesh, key.shape[1], []
    for size, placement in zip(mesh.shape, query.placements):
        by_head = placement == Shard(1) and heads % size == 0
        heads //= size if by_head else 1
        placements.append(placement if by_head or placement == Shard(0) else Replicate())
    q, k, v = (x.redistribute(placements=placements).to_local() for x in (query, key, value))
    if attn_mask is not None:
        mask = attn_mask.view((1,) * (query.ndim - attn_mask.ndim) + attn_mask.shape)
        mask = mask if isinstance(mask, DTensor) else DTensor.from_local(mask, mesh)
        kept = [x if x.is_shard() and mask.shape[x.dim] == query.shape[x.dim] else Replicate() for x in placements]
        attn_mask = _local(mask.redistribute(placements=kept), placements)
    with _seeded_by_block(mesh, placements) if dropout_p else nullcontext():
        local = functional.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, *args, **options)
    return _joined(local, mesh, placements, (*query.shape[:-1], value.shape[-1]))


def next_token_loss(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **_: Any,
) -> Any:
    """Stands in for transformers' loss of a causal model, and never gathers the vocabulary."""
    mesh, by_word, whole = logits.device_mesh, Shard(2), Replicate()
    logits = logits.redistribute(placements=[whole if x.is_partial() else x for x in logits.placements])
    rows = [whole if x == by_word else x for x in logits.placements]

    def over_words(part: Any, reduction: str = "sum") -> Any:
        pending = [Partial(reduction) if x == by_word else x for x in logits.placements]
        return _joined(part, mesh, pending, logits.shape[:2]).redistribute(placements=rows).to_local()

    targets = labels if shift_labels is None else shift_labels
    targets = (targets.full_tensor() if isinstance(targets, DTensor) else targets).to(logits.device)
    targets = functional.pad(targets[:, 1:], (0, 1), value=ignore_index) if shift_labels is None else targets
    counted = targets != ignore_index
    torch._assert_async((~counted | ((targets >= 0) & (targets < vocab_size))).all(), "A label is no token.")
    own = DTensor.from_local(targets, mesh).redistribute(placements=rows).to_local()
    local, places = logits.to_local().float(), own - _offset(logits, 2)
    local = local - over_words(local.detach().amax(-1), "max")[..., None]
    held = (places >= 0) & (places < local.shape[-1])
    right = local.gather(-1, (places * held)[..., None])[..., 0] * held
    losses = (over_words(local.exp().sum(-1)).log() - over_words(right)) * (own != ignore_index)
    total = _joined(losses.sum(), mesh, [Partial() if x.is_shard() else x for x in rows], ()).full_tensor()
    return total / (counted.sum() if num_items_in_batch is None else num_items_in_batch)


class LocalKernels(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(next(iter(args), None), DTensor):
            ours = {functional.scaled_dot_product_attention: attention, functional.dropout: dropout}
            function = ours.get(function, function)
        return function(*args, **(kwargs or {}))
