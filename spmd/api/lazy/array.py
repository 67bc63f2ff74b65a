"""`ShardedArray`: NumPy's interface on an array that is spread over the ranks of a mesh."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

from spmd.api.lazy import recording, rows
from spmd.api.lazy.forms import sliced
from spmd.api.lazy.functions import AT_ONCE
from spmd.api.lazy.recording import apply, apply_ufunc, assign, copied, root_of, scalar, stored, whole
from spmd.api.lazy.tape import Lazy, located
from spmd.errors import Error
from spmd.mesh.block import Array, Shape
from spmd.mesh.dist_attr import DistAttr
from spmd.rules.recorder import RECORDER
from spmd.rules.value import MAY_OVERWRITE, Value, fits
from spmd.runtime.arrays import own_blocks
from spmd.runtime.collectives import Blocks

# What NumPy raises for bad input. A handler for one of these still catches ours, which also name the user's line.
FAULTS = (ArithmeticError, IndexError, TypeError, ValueError)


def _call(x: Lazy, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop(MAY_OVERWRITE, None)
    try:
        handler = None if RECORDER.get() else AT_ONCE.get(function)
        if handler and fits(handler, args, kwargs) and (found := handler(*args, **kwargs)) is not NotImplemented:
            return found
        return apply(root_of(x)._tape, function, args, kwargs)
    except FAULTS as error:
        raise located(error) from None


def _ufunc(x: Lazy, ufunc: np.ufunc, operands: tuple[Any, ...], frame: FrameType) -> Any:
    try:
        if not RECORDER.get() and (found := apply_ufunc(x._tape, ufunc, operands, frame)) is not NotImplemented:
            return found
    except FAULTS as error:
        raise located(error) from None
    others = (getattr(type(y), "__array_ufunc__", 0) for y in operands if not isinstance(y, Lazy | np.ndarray))
    return NotImplemented if any(other != 0 for other in others) else _call(x, ufunc, *operands)


def _into(out: Any, ufunc: np.ufunc, operands: tuple[Any, ...], frame: FrameType) -> Any:
    if RECORDER.get() or not out.ndim or (result := _ufunc(out, ufunc, operands, frame)) is NotImplemented:
        return _call(out, ufunc, *operands, out=(out,))
    if result.dtype != out.dtype and not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise located(TypeError(f"Cannot cast the result of {ufunc.__name__} from {result.dtype} to {out.dtype}"))
    if result.shape != out.shape and np.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise located(ValueError(f"an output of shape {out.shape} does not match the broadcast shape {result.shape}"))
    try:
        assign(out, result, None if isinstance(result, Lazy) else frame)
    except FAULTS as error:
        raise located(error) from None
    return out


def _unary(ufunc: np.ufunc) -> Any:
    return lambda self: _ufunc(self, ufunc, (self,), sys._getframe(1))


def _binary(ufunc: np.ufunc) -> Any:
    return lambda self, other: _ufunc(self, ufunc, (self, other), sys._getframe(1))


def _operators(ufunc: np.ufunc) -> tuple[Any, Any, Any]:
    def in_place(self: Any, other: Any) -> Any:
        # A result with no dims stands for the number that the function returned, which others may hold too.
        if not self.ndim and self._base is None:
            return ufunc(self, other)
        return _into(self, ufunc, (self, other), sys._getframe(1))

    return _binary(ufunc), lambda self, other: _ufunc(self, ufunc, (other, self), sys._getframe(1)), in_place


def _equality(ufunc: np.ufunc) -> Any:
    def compare(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return np.full_like(self, ufunc is np.not_equal, bool)
        return _ufunc(self, ufunc, (self, other), sys._getframe(1))

    return compare


@cache
def _by_name(name: str) -> Callable[..., Any]:
    """A method of `ndarray` as a function, which serves traced values too."""

    def function(x: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    function.__name__ = f"ndarray.{name}"
    function.writes = name in ("fill", "partition", "put", "sort")  # type: ignore[attr-defined]
    return function


def _method(name: str) -> Any:
    return lambda self, *args, **kwargs: _call(self, _by_name(name), self, *args, **kwargs)


def _function(function: Any) -> Any:
    return lambda self, *args, **kwargs: _call(self, function, self, *args, **kwargs)


def _of_whole(name: str) -> Any:
    """A method that gives all the elements."""
    return lambda self, *args, **kwargs: getattr(whole(self), name)(*args, **kwargs)


def _part(function: Any) -> Any:
    return property(_function(function), lambda self, new: function(self).__setitem__(..., new))


def _is_mask(x: Any) -> bool:
    return isinstance(x, Lazy | np.ndarray) and x.dtype == bool and x.ndim > 0


def _with_positions(index: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    """With arrays in place of lists, and the positions where a mask is true in place of that mask."""
    entries: list[Any] = [
        np.array(x, None if len(x) else np.intp) if isinstance(x, list | tuple | range) else x for x in index
    ]
    spans = [x.ndim if _is_mask(x) else int(x is not None and x is not ...) for x in entries]
    found, dim = list[Any](), 0
    for x, span in zip(entries, spans):
        if _is_mask(x) and x.shape != shape[dim : dim + span]:
            raise IndexError(f"boolean index of shape {x.shape} did not match indexed array of shape {shape}")
        if isinstance(x, slice):
            found.append(slice(*(end if end is None else operator.index(end) for end in (x.start, x.stop, x.step))))
        else:
            found += np.nonzero(x) if _is_mask(x) else [x]
        dim += len(shape) - sum(spans) if x is ... else span
    return tuple(found)


def _refuse_shuffle(caller: FrameType) -> None:
    """NumPy's has no hook. It swaps rows as those of a list, and since ours are views, it would lose some."""
    code = caller.f_code
    if "shuffle" in code.co_names and dis.opname[code.co_code[caller.f_lasti]] != "STORE_SUBSCR":
        raise Error("shuffle cannot swap the rows of a sharded array. Write x[:] = x[rng.permutation(len(x))].")


class ShardedArray(Lazy):
    """Its ops are recorded, and run when a value is needed. Every rank must do the same ops, in one order.

    `shape`, `ndim` and `dtype` are those of the whole array. `np.array`, `item`, `float`, `int` and `bool` gather
    it, and so does `np.asarray`, whose result is read-only. `local` is read-only if another rank holds a copy, or if
    the array is a view.
    """

    __hash__ = None  # type: ignore[assignment]
    device = "cpu"

    def _stored(self) -> Any:
        return stored(self)

    def _awaited(self) -> Blocks | None:
        if self._base is not None:
            return own_blocks(stored(self))
        if self._number is not None:
            self._tape.run()
        return self._held

    @property
    def shape(self) -> Shape:
        return self._form.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        if self._base is None and self._has_views:
            raise Error("The shape of a sharded array that has had views cannot be set. Write x = x.reshape(shape).")
        if (view := self.reshape(shape))._base is not root_of(self):
            raise located(AttributeError("Incompatible shape for in-place modification. Use reshape() to make a copy."))
        if self._base is not None:
            self._form = view._form
            return
        new, self._has_views = stored(view), False
        self._held, self._layout, self._serial, self._form, self._loans = (
            new._held,
            new._layout,
            new._serial,
            new._form,
            (),
        )

    @property
    def layout(self) -> DistAttr:
        """It is chosen when the ops that make the array run."""
        return self._layout if self._base is None and self._number is None and self._layout else stored(self)._layout

    @property
    def blocks(self) -> Blocks:
        """The blocks in this process, by rank: one under MPI, all of them on virtual ranks. A view's are copies."""
        own_blocks(x := stored(self))
        if x._number is not None:
            x._tape.snapshot(x)
        return x._lent(is_writable=x is self)

    @property
    def base(self) -> Any:
        return self._base

    @property
    def strides(self) -> tuple[int, ...]:
        """Those that NumPy would have."""
        if self._form.model is None:
            raise Error("The strides of a result of transposed arrays are not known. Ask for those of its .copy().")
        return self._form.model.strides

    @property
    def flags(self) -> Any:
        is_c, is_f = self._form.kind[2], self._form.model is not None and self._form.model.flags.f_contiguous
        facts = {"c_contiguous": is_c, "f_contiguous": is_f, "contiguous": is_c, "aligned": True}
        facts |= {"fnc": is_f and not is_c, "forc": is_f or is_c}
        return _Flags(**facts, writeable=not self._form.is_read_only, owndata=self._base is None)

    @property
    def flat(self) -> Any:
        return _Flat(self)

    @flat.setter
    def flat(self, new: Any) -> None:
        _Flat(self)[:] = new

    def __repr__(self) -> str:
        where = (
            f"layout={str(self._layout)!r}, mesh={self._layout.mesh!r}"
            if self._held is not None
            else f"mesh={self._mesh!r}"
        )
        return f"ShardedArray({self.dtype}{list(self.shape)}, {where})"

    def __str__(self) -> str:
        x, options = self, np.get_printoptions()
        if self.size <= options["threshold"]:
            return str(whole(self))
        edge = options["edgeitems"]
        for dim in (dim for dim, size in enumerate(self.shape) if size > 2 * edge + 1):
            lead = (slice(None),) * dim
            x = np.concatenate([x[(*lead, slice(edge + 1))], x[(*lead, slice(x.shape[dim] - edge, None))]], dim)  # type: ignore[assignment]
        return np.array2string(np.asarray(x), threshold=0)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __copy__(self) -> Any:
        if self._base is not None or self._held is None:
            return stored(copied(self))
        with self._communicator.lock:
            blocks = {rank: block.copy() for rank, block in own_blocks(self).items()}
        # It may have been donated meanwhile, by a thread that runs a plan on other virtual ranks.
        own_blocks(self)
        return ShardedArray(self._layout, self._dtype, blocks, self._communicator, self._mesh, self._serial)

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Ranks cannot be pickled, so it comes back as a plain array."""
        return whole(self).__reduce_ex__(protocol)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Gathering a ShardedArray always copies.")
        found = np.asarray(whole(self), dtype)
        # Where NumPy would give the array itself, a write to the copy would be lost.
        found.flags.writeable = bool(copy) or found.dtype != self.dtype
        return found

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Value) for x in inputs):
            return NotImplemented
        if method == "__call__" and not options:
            return _ufunc(self, ufunc, inputs, sys._getframe(1))
        out = options.get("out", (None,))[0]
        if method == "__call__" and len(options) == ufunc.nout == 1 and isinstance(out, Lazy):
            return _into(out, ufunc, inputs, sys._getframe(1))
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        if isinstance(out, np.ndarray) or (method == "at" and isinstance(inputs[0], np.ndarray)):
            if len(options) > 1 or method != "__call__" or any(x is out for x in inputs):
                return recording.on_gathered(root_of(self)._tape, function, inputs, options, is_expected=True)
            np.copyto(out, np.asarray(_ufunc(self, ufunc, inputs, sys._getframe(1))))
            return out
        if method == "at":
            index = inputs[1] if type(inputs[1]) is tuple else (inputs[1],)
            inputs = inputs[0], _with_positions(index, inputs[0].shape), *inputs[2:]
        return _call(self if out is None else out, function, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not all(issubclass(kind, Lazy | np.ndarray) for kind in types):
            return NotImplemented
        return _call(self, function, *args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        if RECORDER.get():
            return _call(self, operator.getitem, self, index)
        entries = index if type(index) is tuple else (index,)
        try:
            if (form := sliced(self._form, entries)) is None:
                if len(entries) == 1 and _is_mask(entries[0]):
                    return rows.selected(self, entries[0])
                return _call(self, operator.getitem, self, _with_positions(entries, self.shape))
            view = recording.view_of(self, form)
            if form.shape or any(x is ... for x in entries):
                return view
            recording.count_element(view._tape)
            return scalar(view)
        except FAULTS as error:
            raise located(error) from None

    def __setitem__(self, index: Any, new: Any) -> None:
        if RECORDER.get():
            return _call(self, operator.setitem, self, index, new)
        entries = index if type(index) is tuple else (index,)
        try:
            if (form := sliced(self._form, entries)) is not None:
                view = recording.view_of(self, form)
                if not form.shape:
                    recording.count_element(view._tape)
                elif type(index) is int and isinstance(new, Lazy) and new._base is view._base:
                    _refuse_shuffle(sys._getframe(1))
                return assign(view, new, sys._getframe(1))
            new = np.asarray(new, self.dtype) if isinstance(new, list | tuple) else new
            if len(entries) > 1 or not _is_mask(mask := entries[0]):
                _call(self, operator.setitem, self, _with_positions(entries, self.shape), new)
            elif np.ndim(new) <= self.ndim - mask.ndim or len(new) == 1:
                new = new[0] if np.ndim(new) > self.ndim - mask.ndim else new
                _call(self, operator.setitem, self, mask, new if np.ndim(new) else np.array(new, self.dtype))
            else:
                rows.assign_selected(self, mask, new)
        except FAULTS as error:
            raise located(error) from None

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        # np.iterable asks for an iterator, perhaps on one rank alone, so nothing runs before the first item.
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    def item(self, *index: Any) -> Any:
        if not index and self.size != 1:
            raise located(ValueError("can only convert an array of size 1 to a Python scalar"))
        if not self.shape:
            return scalar(self).item()
        index = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index or (0,)
        return self[
            index if len(index) == self.ndim else np.unravel_index(range(self.size)[index[0]], self.shape)
        ].item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or self._dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self[()], digits)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise located(ValueError("The truth value of this array is ambiguous. Use a.any() or a.all()"))
        return bool(self.item())

    def __pow__(self, other: Any) -> Any:
        # NumPy's operator is not always its ufunc: it takes a square root for 0.5, which differs at -inf.
        if type(other) in (int, float) and self._dtype.kind in "fc" and other in (2, 0.5):
            return _ufunc(self, np.square if other == 2 else np.sqrt, (self,), sys._getframe(1))
        return _ufunc(self, np.power, (self, other), sys._getframe(1))

    def copy(self, order: str = "C") -> Any:
        if order == "C" and not RECORDER.get():
            return copied(self, sys._getframe(1))
        return _call(self, np.copy, self, order)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return _call(self, np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, operator.index(axis), *args, **kwargs)

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(self, np.compress, condition, self, *args, **kwargs)

    def dot(self, b: Any, out: Any = None) -> Any:
        return np.dot(self, b, out)

    def setflags(self, *args: Any, **kwargs: Any) -> None:
        raise Error("The flags of a sharded array cannot be set.")

    def resize(self, *args: Any, **kwargs: Any) -> None:
        raise Error("A sharded array cannot be resized in place. Write x = np.resize(x, shape).")

    T, mT = property(_function(np.transpose)), property(_function(np.matrix_transpose))
    real, imag = _part(np.real), _part(np.imag)
    ravel, nonzero, argsort, choose = map(_function, (np.ravel, np.nonzero, np.argsort, np.choose))
    tolist, tobytes, tofile, dump, dumps = map(_of_whole, ("tolist", "tobytes", "tofile", "dump", "dumps"))

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    _, __rpow__, __ipow__ = _operators(np.power)
    __divmod__, __rdivmod__, _ = _operators(np.divmod)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (np.negative, np.positive, np.absolute, np.invert))
    __lt__, __le__, __gt__, __ge__ = map(_binary, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = map(_equality, (np.equal, np.not_equal))
    del _


_METHODS = """all any argmax argmin argpartition astype byteswap clip conj conjugate cumprod cumsum diagonal fill
    flatten max mean min partition prod put repeat round searchsorted squeeze std sum swapaxes take trace transpose var
    view"""
for _name in _METHODS.split():
    setattr(ShardedArray, _name, _method(_name))


class _Flags(SimpleNamespace):
    def __getitem__(self, name: str) -> Any:
        return getattr(self, name.lower())

    __setattr__ = __setitem__ = ShardedArray.setflags


class _Flat:
    """`x.flat`."""

    def __init__(self, x: Any) -> None:
        self.base = x

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Any]:
        return (self.base[index] for index in np.ndindex(self.base.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.base.__array__(dtype, copy).ravel()

    def __getitem__(self, index: Any) -> Any:
        return self.base.flatten()[index]

    def __setitem__(self, index: Any, new: Any) -> None:
        flat = self.base.flatten()
        # NumPy repeats values that are too few.
        flat[index] = np.resize(new, flat[index].shape) if np.ndim(new) and np.shape(new) != flat[index].shape else new
        self.base[...] = flat.reshape(self.base.shape)
