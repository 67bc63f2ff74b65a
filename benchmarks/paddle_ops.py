"""PaddlePaddle's ops as the NumPy functions that a user would write for them.

Each takes the case's tensors (None where one is absent) and its attributes, and returns Paddle's outputs in
order, with None for an absent one and for a side output that has no counterpart here.
"""

import numpy as np

from spmd import nn
from spmd.frontend.numpy import layers
from spmd.rules import ops

SEED = np.array([1, 2], np.uint64)


def every_if_empty(axis):
    return tuple(axis) or None


def reduction(function):
    return lambda x, axis, keepdim, **_: function(x, axis=every_if_empty(axis), keepdims=keepdim)


def transposed(x, flag):
    return x.mT if flag and x.ndim > 1 else x


def matmul(x, y, trans_x, trans_y):
    return transposed(x, trans_x) @ transposed(y, trans_y)


def strided_slice(x, axes, starts, ends, strides=None, decrease_axis=(), **_):
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, strides or [1] * len(axes)):
        index[axis] = slice(*bounds)
    return x[tuple(index)].squeeze(tuple(decrease_axis))


def flatten(x, start_axis, stop_axis):
    start, stop = start_axis % max(x.ndim, 1), stop_axis % max(x.ndim, 1)
    return x.reshape(*x.shape[:start], -1, *x.shape[stop + 1 :])


def squeeze(x, axis):
    return x.squeeze(tuple(dim for dim in axis or range(x.ndim) if x.shape[dim] == 1))


def unsqueeze(x, axis):
    for dim in axis:
        x = np.expand_dims(x, dim)
    return x


def split(x, sections, axis):
    sections = [x.shape[axis] - sum(sections) - 1 if size == -1 else size for size in sections]
    return np.split(x, len(sections) if len({*sections}) == 1 else np.cumsum(sections)[:-1].tolist(), axis)


def arg_extreme(function):
    return lambda x, axis, keepdims, flatten: function(x, None if flatten else axis, keepdims=keepdims)


def cumsum(x, axis, flatten, exclusive, reverse):
    x, axis = (x.ravel(), 0) if flatten else (x, axis % x.ndim)
    total = ops.reduction.cumsum(x, axis=axis, reverse=reverse)
    return total - x if exclusive else total


def argsort(x, axis, descending, stable):
    return nn.top_k(x, x.shape[axis], axis, largest=descending)


def layer_norm(x, scale, bias, epsilon, begin_norm_axis):
    rows = x.reshape(*x.shape[:begin_norm_axis], -1)
    y, mean, rstd = ops.normalization.layer_norm(rows, scale, bias, eps=epsilon)
    return y.reshape(x.shape), mean, rstd**-2 - epsilon


def rms_norm(x, scale, epsilon):
    rstd = 1 / np.sqrt(np.square(x).mean(-1) + epsilon)
    return x * rstd[..., None] * scale, rstd


def cross_entropy(logits, label, soft_label, axis, ignore_index, **_):
    if soft_label:
        log_softmax = nn.log_softmax(logits, axis)
        return np.exp(log_softmax), -(label * log_softmax).sum(axis, keepdims=True)
    last = np.moveaxis(logits, axis, -1)
    loss, top, total = ops.loss.cross_entropy(last, label.squeeze(axis), ignore_index=ignore_index)
    return np.exp(logits - np.expand_dims(top + np.log(total), axis)), np.expand_dims(loss, axis)


def flash_attention(q, k, v, seed, mask, causal, **_):
    masks = [] if mask is None else [mask]
    out, log_total = ops.attention.attention(q, k, v, SEED, *masks, causal=causal, scale=q.shape[-1] ** -0.5)
    return out, None, log_total, None


def rotary(q, k, v, sin, cos, position_ids, use_neox_rotary_style, time_major, rotary_emb_base):
    def table(angles):
        rows = angles.reshape(angles.shape[-3 if angles.ndim == 4 else 0], -1, 2)[..., 0]
        return (rows if position_ids is None else np.take(rows, position_ids, 0))[..., None, :]

    tables = None if sin is None else (table(cos), table(sin))

    def turned(x):
        x = x.swapaxes(0, 1) if time_major else x
        if tables:
            x = layers.rotate(x, *tables, interleaved=use_neox_rotary_style)
        else:
            x = nn.rotary(x, position_ids, base=rotary_emb_base, interleaved=use_neox_rotary_style)
        return x.swapaxes(0, 1) if time_major else x

    return [None if x is None else turned(x) for x in (q, k, v)]


def scatter(x, index, updates, overwrite):
    x = x.copy()
    x[index] = updates if overwrite else 0
    if not overwrite:
        np.add.at(x, index, updates)
    return x


def linear_param_grad_add(x, dout, dweight, dbias, has_bias, **_):
    rows = tuple(range(x.ndim - 1))
    weight, bias = np.tensordot(x, dout, (rows, rows)), dout.sum(rows)
    weight, bias = (new if old is None else old + new for old, new in ((dweight, weight), (dbias, bias)))
    return weight, bias if has_bias else None


def check_finite_and_unscale(*tensors):
    *xs, scale = tensors
    found, *others = (np.any(~np.isfinite(x)) for x in xs)
    for other in others:
        found = np.maximum(found, other)
    return *(x / scale for x in xs), found.reshape(1)


def adam(param, grad, lr, first, second, _, power1, power2, *unused, beta1, beta2, epsilon, coeff=0.0, **attrs):
    others = {"l2": 0.0, "grad_scale": 1.0, "skip": 0.0, "beta1_power": power1[0], "beta2_power": power2[0]}
    scalars = np.stack(ops.optimizer.AdamScalars(lr[0], beta1, beta2, epsilon, coeff, **others))
    return *ops.optimizer.adam(param, grad, first, second, scalars), None, power1 * beta1, power2 * beta2, None


def norm(x, porder, axis, keepdim, asvector, **_):
    return np.linalg.vector_norm(x, ord=porder, axis=None if asvector else axis, keepdims=keepdim)


def squared_l2_norm(x, keepdim=False, **_):
    total = nn.squared_l2_norm(x)
    return total.reshape((1,) * x.ndim) if keepdim and x.ndim else total


def scale(x, scale=2.0, bias=0.0, **_):
    return x * scale + bias if bias else x * scale


REDUCE_TYPES = (np.sum, np.max, np.min, np.prod, np.mean)
FUNCTIONS = {
    **{name: reduction(getattr(np, name)) for name in ("sum", "mean", "max", "min", "amax", "amin", "prod")},
    **{name: reduction(getattr(np, name)) for name in ("all", "any")},
    **{name: getattr(np, name) for name in ("exp", "tanh", "square", "abs", "sqrt", "where", "not_equal")},
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    **{name: getattr(nn, name) for name in ("relu", "silu", "sigmoid", "softmax", "log_softmax", "swiglu")},
    "frobenius_norm": reduction(np.linalg.vector_norm),
    "reduce_base": lambda x, reduce_type, **attrs: reduction(REDUCE_TYPES[reduce_type])(x, **attrs),
    "logsumexp": lambda x, axis, keepdim, reduce_all: reduction(nn.logsumexp)(x, [] if reduce_all else axis, keepdim),
    "mean_all": np.mean,
    "p_norm": norm,
    "squared_l2_norm": squared_l2_norm,
    "argmax": arg_extreme(np.argmax),
    "argmin": arg_extreme(np.argmin),
    "cumsum": cumsum,
    "topk": lambda x, k, axis, largest, sorted: nn.top_k(x, k, axis, largest),
    "argsort": argsort,
    "less_than": np.less,
    "assign": np.positive,
    "cast": lambda x, dtype: x.astype(dtype),
    "scale": scale,
    "add_n": lambda first, *rest: sum(rest, first),
    "dropout": lambda x: nn.Random(1).dropout(x, 0.5),
    "fused_dropout_add": lambda x, y: (nn.Random(1).dropout(x, 0.5) + y, None),
    "matmul": matmul,
    "bmm": np.matmul,
    "einsum": lambda *xs, equation: np.einsum(equation, *xs),
    "fused_gemm_epilogue": lambda x, y, bias, **attrs: matmul(x, y, **attrs) + bias,
    "fused_linear_param_grad_add": linear_param_grad_add,
    "conv2d": nn.conv2d,
    "transpose": lambda x, perm: x.transpose(perm),
    "reshape": lambda x, shape: x.reshape([size or x.shape[dim] for dim, size in enumerate(shape)]),
    "flatten": flatten,
    "squeeze": squeeze,
    "unsqueeze": unsqueeze,
    "slice": strided_slice,
    "strided_slice": strided_slice,
    "split": split,
    "split_with_num": lambda x, num, axis: np.split(x, num, axis),
    "unbind": lambda x, axis: np.unstack(x, axis=axis),
    "concat": lambda *xs, axis: np.concatenate(xs, axis),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "tile": lambda x, repeat_times: np.tile(x, repeat_times),
    "expand_as": lambda x, y, target_shape: np.broadcast_arrays(x, y)[0],
    "pad": lambda x, paddings, pad_value: np.pad(x, [*zip(paddings[::2], paddings[1::2])], constant_values=pad_value),
    "roll": lambda x, shifts, axis: np.roll(x, shifts, every_if_empty(axis)),
    "triu": lambda x, diagonal: np.triu(x, diagonal),
    "tril_triu": lambda x, diagonal, lower: (np.tril if lower else np.triu)(x, diagonal),
    "one_hot": lambda x, num_classes: nn.one_hot(x, num_classes),
    "embedding": lambda x, weight, **_: nn.embedding(weight, x),
    "c_embedding": lambda weight, x, **_: nn.embedding(weight, x),
    "gather": lambda x, index, axis: np.take(x, index, axis),
    "index_select": lambda x, index, axis: np.take(x, index, axis),
    "gather_nd": lambda x, index: x[np.unstack(index, axis=-1)],
    "take_along_axis": lambda x, index, axis: np.take_along_axis(x, index, axis),
    "scatter": scatter,
    "layer_norm": layer_norm,
    "fused_rms_norm": rms_norm,
    # The rule has no attribute for the number of groups, and holds for any; one group is the hardest to split.
    "group_norm": lambda x, scale, bias: (nn.group_norm(x, 1, scale, bias), None, None),
    "cross_entropy_with_softmax": cross_entropy,
    "flash_attention": flash_attention,
    "fused_rotary_position_embedding": rotary,
    "check_finite_and_unscale": check_finite_and_unscale,
    "adam": adam,
    "adamw": adam,
}


def index_limit(case, position):
    """The bound on the values of an operand that holds indices, or None if it holds data."""
    shapes, attrs = [x and x["shape"] for x in case["inputs"]], case["attrs"]
    match case["op"], position:
        case "embedding", 0:
            return shapes[1][0]
        case (("c_embedding" | "scatter"), 1):
            return shapes[0][0]
        case (("gather" | "index_select" | "take_along_axis"), 1):
            return shapes[0][attrs["axis"]]
        case "cross_entropy_with_softmax", 1 if not attrs["soft_label"]:
            return shapes[0][attrs["axis"]]
        case "gather_nd", 1:
            return min(shapes[0])
        case "one_hot", 0:
            return attrs["num_classes"]
        case "fused_rotary_position_embedding", 5:
            return shapes[5][1]
    return None


def operand(case, position, rng):
    """Random data in the op's domain."""
    shape = case["inputs"][position]["shape"]
    if (limit := index_limit(case, position)) is not None:
        return np.asarray(rng.integers(limit, size=shape))
    if (case["op"], position) == ("where", 0) or case["op"] in ("all", "any"):
        return np.asarray(rng.random(shape) < (0.95 if case["op"] == "all" else 0.3))
    positive = case["op"] in ("sqrt", "adam", "adamw") or (case["op"], position) == ("divide", 1)
    data = np.asarray(rng.uniform(0.1, 0.9, shape) if positive else rng.normal(size=shape))
    return data.astype(np.float32) if case["op"] == "cast" else data
