"""Finds what models write out in ATen ops, such as an RMS norm, and puts one call in its place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spmd.frontend.torch.calls import Call, ordered
from spmd.frontend.torch.masks import Masks
from spmd.mesh.reductions import is_float

SWAPPED = [0, 2, 1, 3]


def simplified(results: Sequence[Call]) -> list[Call]:
    """A value inside an idiom stays only if something else reads it."""
    new, masks = dict[Call, Call](), Masks()
    for old in ordered(results):
        call = _plain(old.reading(new.__getitem__))
        new[old] = _norm(call) or _rotation(call) or _gated(call) or _attention(call, masks) or _loss(call) or call
    return [new[x] for x in results]


def _plain(call: Call) -> Call:
    """Without what changes nothing."""
    match call:
        case Call("alias" | "clone" | "lift_fresh_copy" | "_to_copy" | "expand", [x, *_]) if x.type == call.type:
            return x
        case Call("view" | "_unsafe_view", [x, _]) if x.dtype == call.dtype:
            x = x.args[0] if x.op == "view.default" else x
            return x if x.shape == call.shape else call.made("view.default", x)
        case Call("permute", [x, dims]):
            return _permuted(x, dims)
        case Call("full_like" | "empty_like" | "rand_like" | "randn_like", [_, *others]):
            # Only the type of its operand counts, so that must get no gradient from here.
            return call.made(call.op, None, *others)
    return call


def _permuted(x: Call, dims: Sequence[int]) -> Call:
    dims = [dim % len(dims) for dim in dims]
    if x.name == "permute":
        return _permuted(x.args[0], [x.args[1][dim] for dim in dims])
    return x if dims == sorted(dims) else x.made("permute", x, dims, shape=tuple(x.shape[dim] for dim in dims))


def _either_way(call: Any, name: str) -> Iterator[tuple[Any, Any]]:
    if isinstance(call, Call) and call.name == name and call.kwargs.get("alpha", 1) == 1:
        yield from ((call.args[0], call.args[1]), (call.args[1], call.args[0])) if call.args[2:] in ((), (1,)) else ()


def _uncast(x: Any) -> Any:
    """Without a change from one float to another."""
    match x:
        case Call("_to_copy", [inner]) if is_float(inner.dtype) and is_float(x.dtype):
            return inner
    return x


def _narrow(x: Call) -> Call:
    return inner if (inner := _uncast(x)).dtype.itemsize < x.dtype.itemsize else x


def _norm(call: Call) -> Call | None:
    for x, other in _either_way(call, "mul"):
        if not (isinstance(x, Call) and isinstance(other, Call) and x.shape and x.shape == call.shape):
            continue
        match other:
            case Call("rsqrt", [total]) | Call("pow", [total, -0.5]):
                for mean, eps in _either_way(total, "add"):
                    if isinstance(eps, float) and _is_mean_square(mean, x):
                        return call.made("rms", _narrow(x), None, eps)
        match _uncast(x):
            case Call("rms", [operand, None, eps]) if other.shape == x.shape[-1:] and is_float(other.dtype):
                return call.made("rms", operand, _narrow(other), eps)
    match _uncast(call):
        case Call("rms", [operand, scale, eps]) if scale and call.dtype == operand.dtype:
            return call.made("rms", operand, scale, eps)
    return None


def _is_mean_square(mean: Any, x: Call) -> bool:
    match mean:
        case Call("mean", [square, [dim], True]) if dim in (-1, len(x.shape) - 1) and is_float(x.dtype):
            match square:
                case Call("pow", [Call() as base, 2]):
                    return _narrow(base) is _narrow(x)
                case Call("mul", [Call() as base, again]):
                    return base is again and _narrow(base) is _narrow(x)
    return False


def _rotation(call: Call) -> Call | None:
    """`x * cos + rotate_half(x) * sin`."""
    for straight, crossed in _either_way(call, "add"):
        for turned, sin in _either_way(crossed, "mul"):
            for x, cos in _either_way(straight, "mul"):
                tables = all(isinstance(y, Call) and y.shape[-1:] == call.shape[-1:] for y in (x, cos, sin))
                if tables and x.shape == call.shape and is_float(call.dtype) and _is_turned(turned, x):
                    return _rotated(call, x, cos, sin)
    return None


def _is_turned(turned: Any, x: Call) -> bool:
    def part(y: Any) -> range | None:
        match y:
            case Call("slice", [base, dim, start, end, 1]) if base is x and dim in (-1, len(x.shape) - 1):
                return range(x.shape[-1])[start:end]
            case Call("getitem", [Call("split_with_sizes", [base, sizes, dim]), index]) if base is x:
                return range(sum(sizes[:index]), sum(sizes[: index + 1])) if dim in (-1, len(x.shape) - 1) else None
        return None

    match turned:
        case Call("cat", [[Call("neg", [second]), first], dim]) if dim in (-1, len(x.shape) - 1):
            half = x.shape[-1] // 2
            return x.shape[-1] == 2 * half > 0 and (part(first), part(second)) == (range(half), range(half, 2 * half))
    return False


def _rotated(call: Call, x: Call, cos: Call, sin: Call) -> Call:
    """It comes before a transpose, so that this may cancel with that of attention."""
    last = len(x.shape) - 1
    if x.name != "permute" or x.args[1][last] != last or not len(cos.shape) == len(sin.shape) == len(x.shape):
        return call.made("rotate", x, cos, sin)
    base, dims = x.args
    tables = (_permuted(table, np.argsort(dims).tolist()) for table in (cos, sin))
    return _permuted(call.made("rotate", base, *tables, shape=base.shape), dims)


def _gated(call: Call) -> Call | None:
    for gate, value in _either_way(call, "mul"):
        match gate:
            case Call("silu", [x]) if isinstance(value, Call) and x.type == value.type:
                return call.made("swiglu", x, value)
            case Call("swiglu", [Call("getitem", [both, 0]), Call("getitem", [again, 1])]) if both is again:
                is_routed = isinstance(value, Call) and value.name == "dispatch" and value.dtype == gate.dtype
                if is_routed and both.name == "split_with_sizes" and len(both.type) == 2 and value.shape[2] == 1:
                    return call.made("scaled_swiglu", both.args[0], value) if both.args[2] in (-1, 2) else None
    return None


def _attention(call: Call, masks: Masks) -> Call | None:
    """On `[batch, seq, heads, dim]`, with each key head once, and with no mask where the rule of one is known."""
    match call:
        case Call("scaled_dot_product_attention", [q, k, v, mask, rate, causal]) if _has_plain_heads(q, k, v):
            if causal and q.shape[2] != k.shape[2]:
                return None
            if (keys := _unrepeated(k)).shape[1] == (values := _unrepeated(v)).shape[1]:
                k, v = keys, values
            terms, window, is_causal = masks.parts(mask, q.shape[2], k.shape[2]) if mask else ([], 0, False)
            shape = tuple(call.shape[dim] for dim in SWAPPED)
            operands = (*(_permuted(x, SWAPPED) for x in (q, k, v)), terms, window, causal or is_causal)
            return _permuted(call.made("attention", *operands, rate, call.kwargs["scale"], shape=shape), SWAPPED)
    return None


def _has_plain_heads(q: Call, k: Call, v: Call) -> bool:
    is_alike = all(len(x.shape) == 4 and x.size and x.shape[0] == q.shape[0] for x in (q, k, v))
    return is_alike and k.shape[1] == v.shape[1] and not q.shape[1] % k.shape[1]


def _unrepeated(x: Call) -> Call:
    match _uncast(x):
        case Call("view", [Call("expand", [Call("unsqueeze", [base, 2]), *_]) as wide]) if len(base.shape) == 4:
            batch, heads, groups, *rest = wide.shape
            if base.shape == (batch, heads, *rest) and x.shape == (batch, heads * groups, *rest):
                return base
    return x


def _loss(call: Call) -> Call | None:
    """The logits keep their dims and their half precision, which the op widens for itself."""
    match call:
        case Call("cross_entropy_loss", [Call("view", [wide]) as x, labels, None, 1 | 2 as reduction, *options]):
            if len(x.shape) == 2 and wide.shape[-1:] == x.shape[1:] and not is_float(labels.dtype):
                rows = _plain(labels.made("view.default", labels, None, shape=wide.shape[:-1]))
                return call.made("token_loss", _narrow(wide), rows, reduction, *options)
    return None
