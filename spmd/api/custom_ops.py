"""Users' own ops: one declaration, and one call that proves it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from spmd.errors import Error, suggest
from spmd.mesh.reductions import REDUCTIONS
from spmd.rules.draw import Example
from spmd.rules.op import Op
from spmd.rules.signature import Rule, parse
from spmd.sim import verify as proofs

EXAMPLES = 6


class CustomOp:
    """Call it like its kernel. Declare its gradient with `@my_op.gradient`."""

    def __init__(self, declared: Op) -> None:
        self._op = declared
        functools.update_wrapper(self, declared.kernel)

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        try:
            hash(tuple(x for x in attrs.values() if not isinstance(x, list)))
        except TypeError:
            raise Error(f"The keywords of {self._op} must be plain constants. Pass arrays as operands.") from None
        return self._op(*operands, **attrs)

    def gradient(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Declares `function(dy, *operands)` in NumPy. It returns a gradient, or None, for each operand.

        After a `*` it may name the op's keywords, and `out` for the op's result.
        """
        return self._op.gradient(function)


def op(
    signature: str,
    *,
    summed: str = "",
    reduction: str = "sum",
    whole: str = "",
    linear: str = "",
    sizes: Mapping[str, int] | None = None,
    dtype: Any = None,
) -> Callable[[Callable[..., Any]], CustomOp]:
    """Declares an op around its NumPy kernel, which takes arrays by position and constants by keyword.

    signature: the factors of each operand and result, as in `"... m k, k n -> ... m n"`.
    summed: the factors that may be split, leaving a partial `reduction` in the results that lack them.
    whole: the factors that must not be split although every result has them.
    linear: `"x, w"` if it is linear in one operand at a time, `"x + y"` if in both together.
    sizes: the sizes of factors that no operand tells.
    dtype: the results' dtype, by default the operands' common one.
    """
    if not isinstance(signature, str):
        raise Error("spmd.op needs a signature, as in @spmd.op('m k, k n -> m n', summed='k').")
    if reduction not in REDUCTIONS:
        raise Error(f"{reduction!r} is no reduction. {suggest(reduction, REDUCTIONS)}")
    operands, _ = parse(signature)

    def declare(kernel: Callable[..., Any]) -> CustomOp:
        try:
            inspect.signature(kernel).bind_partial(*operands)
        except TypeError:
            raise Error(f"The signature {signature!r} has more operands than {kernel.__name__} takes.") from None
        rule = Rule(signature, summed, reduction, whole=whole, sizes=dict(sizes or {}))
        return CustomOp(
            Op(
                kernel.__name__,
                kernel,
                rule,
                linear,
                lambda *given: np.result_type(*given) if dtype is None else dtype,
            )
        )

    return declare


def verify(declared: CustomOp, *operands: Any, **attrs: Any) -> int:
    """Runs every strategy of the op on virtual ranks, and checks its gradient by finite differences.

    It uses the operands given, or else random floats. It returns how many strategies ran, or raises
    `CheckError` with a counter-example.
    """
    if not isinstance(declared, CustomOp):
        raise Error(f"{declared!r} was not declared with spmd.op. To check a planned function, use plan.check.")
    arrays = tuple(np.asarray(x) for x in operands)
    cases = [arrays] if arrays else [case.operands for case in proofs.examples(declared._op, EXAMPLES)]
    return proofs.verify(declared._op, [Example(case, attrs) for case in cases])
