"""Writes complex arithmetic, as in the rotary positions of Llama 4, as real arithmetic, which has gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.frontend.torch.aten import aten, unsupported
from spmd.frontend.torch.calls import INPUT, Call, ordered
from spmd.rules.ops.creation import Literal
from spmd.rules.value import TensorType

# These make or take complex tensors alone, so none is left after `with_real_parts`.
ONLY_COMPLEX = ("view_as_complex", "view_as_real", "polar", "complex", "_conj", "conj_physical", "_conj_physical")
# Each of these does to both parts what it does to the whole.
_PART_BY_PART = {
    *("alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "view", "_unsafe_view", "squeeze", "unsqueeze"),
    *("expand", "permute", "select", "slice", "index", "index_select", "gather", "flip", "repeat", "cat"),
    *("neg", "sum", "mean"),
}
Parts = tuple[Call, Call]

aten("real")(lambda z: z.real)
aten("imag")(lambda z: z.imag)


def with_real_parts(results: Sequence[Call]) -> list[Call]:
    new: dict[Call, Any] = {}
    for old in ordered(results):
        if old.name == "view_as_real":
            parts = (x.made("unsqueeze", x, shape=(*x.shape, 1)) for x in new[old.args[0]])
            new[old] = old.made("cat", [*parts], -1)
        elif _is_complex(old):
            new[old] = _parts(old, new)
        elif any(map(_is_complex, old.operands)):
            raise _refusal(old)
        else:
            new[old] = old.reading(new.__getitem__)
    for x in filter(_is_complex, results):
        raise Error("The module returns or stores a complex tensor. Give torch.view_as_real of it.", x.source)
    return [new[x] for x in results]


def _is_complex(x: Any) -> bool:
    return isinstance(x, Call) and isinstance(x.type, TensorType) and x.dtype.kind == "c"


def _refusal(call: Call) -> Error:
    return Error(unsupported(f"aten.{call.op} of complex tensors").message, call.source)


def _parts(call: Call, new: dict[Call, Any]) -> Parts:
    kind = TensorType(call.shape, np.finfo(call.dtype).dtype)

    def made(op: str, *args: Any) -> Call:
        shapes = [x.shape for x in args if isinstance(x, Call)] if op in ("mul", "add", "sub", "cos", "sin") else []
        return call.made(op, *args, shape=np.broadcast_shapes(*shapes) if shapes else call.shape, dtype=kind.dtype)

    def of(x: Any) -> Any:
        """A real operand has an imaginary part of 0."""
        return new[x] if _is_complex(x) else (new[x], 0.0) if isinstance(x, Call) else (x.real, x.imag)

    match call:
        case Call("constant", [value]):
            return made("constant", Literal(value.array.real)), made("constant", Literal(value.array.imag))
        case Call(op=op) if op == INPUT:
            return made("real", call), made("imag", call)
        case Call("view_as_complex", [x]):
            return made("select", new[x], -1, 0), made("select", new[x], -1, 1)
        case Call("complex", [real, imaginary]):
            return made("expand", new[real]), made("expand", new[imaginary])
        case Call("polar", [size, angle]):
            return made("mul", new[size], made("cos", new[angle])), made("mul", new[size], made("sin", new[angle]))
        case Call("_conj" | "conj_physical" | "_conj_physical", [z]):
            return new[z][0], made("neg", new[z][1])
        case Call("mul", [x, y]):
            (a, b), (c, d) = of(x), of(y)
            if b == 0 or d == 0:
                return made("mul", a, c), made("mul", a, d) if b == 0 else made("mul", b, c)
            return made("sub", made("mul", a, c), made("mul", b, d)), made("add", made("mul", a, d), made("mul", b, c))
        case Call("add" | "sub", [x, y, *factor]) if factor in ([], [1]) and call.kwargs.get("alpha", 1) == 1:
            real, imaginary = (made("expand", made(call.name, *pair)) for pair in zip(of(x), of(y)))
            return real, imaginary
    values = call.args[0] if call.name == "cat" else call.args[:1]
    if call.name not in _PART_BY_PART or call.op == "view.dtype" or not all(map(_is_complex, values)):
        raise _refusal(call)
    real, imaginary = (call.reading(lambda x, n=n: new[x][n] if _is_complex(x) else new[x], type=kind) for n in (0, 1))  # type: ignore[misc]
    return real, imaginary
