"""`x[mask]` in a plan. Its length is not known, so it serves only where that does not matter."""

from __future__ import annotations

from functools import cache
from typing import Any, NoReturn

import numpy as np

from spmd.errors import Error
from spmd.mesh.reductions import identity as neutral_of
from spmd.rules.ops.elementwise import cast, identity
from spmd.rules.ops.reduction import unless_empty
from spmd.rules.recorder import Tensor
from spmd.rules.value import Value

_MASKED = (np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all)
_EXTREMES = {np.max: "max", np.amax: "max", np.min: "min", np.amin: "min"}


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Error(
        "The shape of x[mask] depends on the mask's values, so a plan can only reduce it, or assign it under the same "
        "mask. Keep the shape with np.where(mask, x, 0), or use spmd.asarray in place of a plan."
    )


class Selection(Value):
    """The `values` where the `mask`, which covers their first dims, is true."""

    is_selection = True
    shape = property(_refuse)
    concrete = shown = viewed = _refuse
    is_constant = False

    def __init__(self, values: Tensor, mask: Tensor) -> None:
        self.values, self.mask, self._dtype = values, mask, values.dtype

    @property
    def ndim(self) -> int:
        return self.values.ndim - self.mask.ndim + 1

    @property
    def where(self) -> Tensor:
        return self.mask.reshape(self.mask.shape + (1,) * (self.ndim - 1))

    def under(self, mask: Tensor) -> Tensor:
        """Its values. The others are replaced, so that they give no warning and no NaN in a gradient."""
        if not _are_equal(self.mask, mask):
            _refuse()
        return np.where(self.where, self.values, self.dtype.type(1))

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Tensor:
        return Selection(cast(self.under(self.mask), dtype), self.mask)

    def copy(self, order: str = "C") -> Tensor:
        return Selection(self.values, self.mask)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if method != "__call__" or ufunc.signature or ufunc.nout > 1 or (out and not isinstance(out[0], Selection)):
            _refuse()
        result = self._elementwise(ufunc, inputs, options)
        if not out:
            return result
        out[0].values = result.under(out[0].mask).astype(out[0].dtype, casting="same_kind")
        return out[0]

    def _elementwise(self, function: Any, operands: Any, options: Any) -> Selection:
        if any(np.ndim(x) != self.ndim if isinstance(x, Selection) else np.ndim(x) >= self.ndim for x in operands):
            _refuse()
        return Selection(
            function(*(x.under(self.mask) if isinstance(x, Selection) else x for x in operands), **options), self.mask
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.ndim:
            return self.ndim
        if function in (np.clip, np.round) or (function is np.where and len(args) == 3):
            return self._elementwise(function, args, kwargs)
        options = dict(kwargs)
        axis = options.pop("axis", args[1] if args[1:] else None)
        if (
            args[0] is not self
            or args[2:]
            or axis not in (None, 0)
            or not options.keys() <= {"dtype", "ddof", "initial"}
        ):
            _refuse()
        values, axes = self.under(self.mask), None if axis is None else tuple(range(self.mask.ndim))
        if function in _MASKED:
            return function(values, axes, where=self.where, **options)
        if function is np.count_nonzero:
            return np.sum(values != 0, axes, where=self.where)
        if function not in _EXTREMES:
            _refuse()
        found = function(
            values, axes, where=self.where, **{"initial": neutral_of(_EXTREMES[function], self.dtype)} | options
        )
        return found if "initial" in options else unless_empty(found, self.mask.any())


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """Whether the same ops make both from the same values, as for the two masks in `x[x > 0] = f(x[x > 0])`."""
    makers = {var: (node, place) for node in a.tracer.nodes for place, var in enumerate(node.outputs)}
    carried = {var for scan in a.tracer.scans for carry in scan.carries for var in carry}

    @cache
    def equal(x: int, y: int) -> bool:
        for first, second in ((x, y), (y, x)):
            if x != y and first in makers and makers[first][0].op is identity and first not in carried:
                return equal(makers[first][0].inputs[0], second)
        if x == y or x not in makers or y not in makers:
            return x == y
        (one, here), (other, there) = makers[x], makers[y]
        is_alike = (one.op, one.attrs, here, len(one.inputs)) == (other.op, other.attrs, there, len(other.inputs))
        return is_alike and one.op is not identity and all(map(equal, one.inputs, other.inputs))

    return equal(a.variable, b.variable)
