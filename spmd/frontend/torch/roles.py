"""Reads off an exported graph what a named strategy needs: how Megatron would split each weight, and the stream."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from spmd.frontend.numpy.experts import AT_EXPERTS, AT_TOKENS
from spmd.frontend.numpy.layers import named
from spmd.frontend.torch.calls import Call
from spmd.rules.recorder import Tensor

NORMS, LINEAR = ("rms", "layer_norm"), ("linear", "grouped_matmul")


class Product(NamedTuple):
    """`outputs` is the weight's dim of output features."""

    x: Call
    weight: Call
    outputs: int
    bias: Call | None


class Roles:
    """A product that reads the residual stream splits its outputs, and the next one its inputs.

    `splits` has the parameters' layouts, with `tp` and `ep` for those axes. `streams` are the `[batch, seq, hidden]`
    sums between the sub-blocks. `routed` tells of each tensor that goes to or from the experts whether it goes to them.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        self.splits: dict[str, str] = {}
        self.streams: list[Call] = []
        self.routed = {x: True for x in calls if x.name == "dispatch"}
        self.routed |= {x.args[0]: False for x in calls if x.name == "combine"}
        self._readers = defaultdict[Call, list[Call]](list)
        for call in calls:
            for x in call.operands:
                self._readers[x].append(call)
        # For each activation, the products whose split features it still has. One of the stream has none.
        self._opened: dict[Call, frozenset[Call]] = {}
        self._heads: dict[Call, int] = {}
        # Routers, and projections to a low rank. Their results are small, and are needed whole.
        self._whole = set[Call]()
        self.products = {call: product for call in calls if (product := _product(call))}
        tables = [x for x in calls if x.name == "embedding" and _uncast(x.args[0]).parameter]
        most = max((x.args[0].shape[0] for x in tables), default=0)
        for table in (x for x in tables if x.args[0].shape[0] == most):
            self.splits[_uncast(table.args[0]).parameter], self._opened[table] = "tp,_", frozenset()
        for call in (x for x in calls if x not in self._opened):
            self._follow(call)
        for call, product in self.products.items():
            if call not in self._whole and not self._whole >= (self._opened.get(product.x) or {call}):
                self._split(call, product)

    @property
    def linear_weights(self) -> set[str]:
        """Those that only linear layers read, but for the small ones that are left whole."""
        own = {x for x in self.products if x.name in LINEAR and x not in self._whole}
        weights = {self.products[x].weight for x in own}
        return {x.parameter for x in weights if own.issuperset(self._readers[x])}

    @cached_property
    def adaptable(self) -> dict[str, Product]:
        """The matrices that only products read, and that are no routers."""
        routers = {x for x in self._whole if not any(y.name in (*NORMS, "split_with_sizes") for y in self._readers[x])}
        own = {
            x: product for x, product in self.products.items() if len(product.weight.shape) == 2 and x not in routers
        }
        return {x.weight.parameter: x for x in own.values() if own.keys() >= {*self._readers[x.weight]}}

    @cached_property
    def up_projections(self) -> set[Call]:
        """The products that read a projection to a low rank, as in latent attention."""
        norms = ((call, _source_of(product.x, "view")) for call, product in self.products.items())
        return {call for call, x in norms if x.name in NORMS and _source_of(x.args[0]) in self._whole}

    def _follow(self, call: Call) -> None:
        known = [x for x in call.operands if x in self._opened]
        opened = frozenset[Call]().union(*map(self._opened.__getitem__, known))
        if product := self.products.get(call):
            self._opened[call] = frozenset() if self._opened.get(product.x) else frozenset({call})
        elif call.name == "attention":
            q, k, v = ([*self._opened.get(x, ())] for x in call.args[:3])
            heads, keys = call.args[0].shape[2], call.args[1].shape[2]
            # With one key head the queries are split, and each rank makes the keys.
            self._heads |= dict.fromkeys(k + v, keys) | dict.fromkeys([*q, call], keys if keys > 1 else heads)
            self._opened[call] = frozenset({call})
        elif call.name in NORMS and len(call.shape) < 4 and not self._leads_to_heads(call):
            self._whole |= opened.intersection([_source_of(call.args[0])])
            self._opened[call] = frozenset()
        elif call.name in ("topk", "dispatch", "combine"):
            self._whole |= opened if call.name == "topk" else set()
            self._opened[call] = frozenset()
        elif known:
            is_joined = call.name == "add" and any(not self._opened[x] and x.shape == call.shape for x in known)
            self._opened[call] = frozenset() if is_joined else opened
            if is_joined and len(call.shape) == 3 and sum(x.shape == call.shape for x in known) == 2:
                self.streams.append(call)

    def _leads_to_heads(self, call: Call) -> bool:
        views = self._readers[call]
        are_heads = all(x.name == "view" and len(x.shape) == 4 for x in views)
        return are_heads and not any(reader in self.products for x in views for reader in self._readers[x])

    def _split(self, call: Call, product: Product) -> None:
        is_column, size = bool(self._opened[call]), product.weight.shape[-2:]
        experts = "ep," * (call.name == "grouped_matmul")
        dim = product.outputs if is_column else 1 - product.outputs
        sources = [call] if is_column else self._opened[product.x]
        heads = max(self._heads.get(x, 0) for x in sources)
        summed = [x for x in self._readers[call] if x.name == "add" and _uncast(x.args[1]).parameter]
        bias = product.bias or next((_uncast(x.args[1]) for x in summed), None)
        parts = self._parts((summed or [call])[0]) if is_column else 1
        if heads and not size[dim] % (parts * heads):
            split = "_" if heads == 1 else f"({parts})" * (parts > 1) + f"({heads}:tp)({size[dim] // parts // heads})"
        else:
            split = f"({parts})({size[dim] // parts}:tp)" if parts > 1 else "tp"
        self.splits.setdefault(product.weight.parameter, experts + (f"_,{split}" if dim else f"{split},_"))
        if bias and bias.shape[bool(experts) :] == (size[product.outputs],) and (is_column or experts):
            self.splits.setdefault(bias.parameter, experts + (split if is_column else "_"))

    def _parts(self, call: Call) -> int:
        """Into how many equal parts its features are cut, as a fused projection's are."""
        for reader in self._readers[call]:
            match reader:
                case Call("view") if reader.shape[-1:] == call.shape[-1:]:
                    return self._parts(reader)
                case Call("scaled_swiglu"):
                    return 2
                case Call("split_with_sizes", [_, sizes, dim]) if dim in (-1, len(call.shape) - 1):
                    return len(sizes) if len({*sizes}) == 1 else 1
        pieces = [x.shape[-1] for x in self._readers[call] if x.name == "slice" and x.args[4] == 1]
        return len(pieces) if len({*pieces}) == 1 and sum(pieces) == call.shape[-1] else 1


def _uncast(x: object) -> Call:
    if not isinstance(x, Call):
        return Call("", (), None)
    return _uncast(x.args[0]) if x.name in ("_to_copy", "detach") else x


def marked_routed(x: Tensor, is_dispatched: bool, place: str) -> Tensor:
    """Names it on either side of the all-to-all, so that a strategy can lay it out."""
    for side in (AT_TOKENS, AT_EXPERTS)[:: 1 if is_dispatched else -1]:
        x = named(x, f"{side}.{place}")
    return x


def _source_of(x: Call, *more: str) -> Call:
    """What it is a part or a copy of."""
    return _source_of(x.args[0], *more) if x.name in ("getitem", "split_with_sizes", "slice", "_to_copy", *more) else x


def _product(call: Call) -> Product | None:
    match call:
        case Call("linear", [x, weight, bias]):
            outputs = 0
        case Call("addmm", [bias, x, weight]):
            outputs = 1
        case Call("mm" | "matmul", [x, weight]):
            outputs, bias = 1, None
        case Call("grouped_matmul", [x, weight, transposed]) if _uncast(weight).parameter:
            return Product(x, _uncast(weight), 1 - transposed, None)
        case _:
            return None
    if (weight := _uncast(weight)).name == "permute":
        weight, outputs = _uncast(weight.args[0]), 1 - outputs
    is_fit = weight.parameter and len(weight.shape) == 2
    return Product(x, weight, outputs, _uncast(bias) if _uncast(bias).parameter else None) if is_fit else None
