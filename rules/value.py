"""The abstract array that traced functions, gradients and decompositions compute with."""

from __future__ import annotations

import dis
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import Error, is_user_file
from spmd.mesh.block import Shape
from spmd.mesh.reductions import DType
from spmd.rules.recorder import NUMPY, Tensor, recorder
from spmd.rules.symbols import Symbolic

# How a view is written: a function from the base and the view's new elements to the new base, the reason
# why it is read-only, or None where NumPy returns a view or a copy depending on strides.
Write = Callable[[Tensor, Tensor], Tensor] | str | None


class TensorType(NamedTuple):
    """One with a `density` below 1 is routed: it is `[tokens, experts, ...]`, and holds that share of those pairs."""

    shape: Shape
    dtype: DType
    density: float = 1

    @property
    def is_routed(self) -> bool:
        return self.density < 1

    @property
    def itemsize(self) -> float:
        """The bytes for each element of the shape, under an even load."""
        return self.dtype.itemsize * self.density

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def write_out(out: Any, result: Tensor) -> Tensor:
    if not isinstance(out, Value):
        raise Error(
            "A traced value cannot be written into an array from outside the function. "
            "Pass that array as an argument, or make it inside with np.zeros or np.zeros_like."
        )
    out[...] = result
    return out


# The option by which medians and quantiles may spoil their operand. They need not.
MAY_OVERWRITE = "overwrite_input"
_signature = cache(inspect.signature)


@cache
def _parameter_names(function: Any) -> list[str]:
    try:
        parameters = _signature(function).parameters.values()
    except ValueError:
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def fits(handler: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        _signature(handler).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def call_numpy(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if "out" in (names := _parameter_names(function)):
        # `out` may come by position, and what follows it is then taken by name.
        at = names.index("out")
        args, kwargs = args[:at], {**dict(zip(names[at:], args[at:])), **kwargs}
    result, options = NotImplemented, {name: x for name, x in kwargs.items() if name not in ("out", MAY_OVERWRITE)}
    if (handler := NUMPY.get(function)) and fits(handler, args, options):
        result = _handled(handler, *args, **options)
    if result is NotImplemented:
        result = recorder().call_without_rule(function, args, options)
    return result if kwargs.get("out") is None else write_out(kwargs["out"], result)


def _handled(handler: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Where a handler fails other than as NumPy would, the function must not catch that and go on."""
    try:
        return handler(*args, **options)
    except (AttributeError, KeyError, NotImplementedError, TypeError) as error:
        raise Error(f"{type(error).__name__}: {error}") from error


def is_number(x: Any) -> bool:
    """A Python number, traced or not."""
    return type(x) in (bool, int, float, complex, Symbolic) or (isinstance(x, Value) and x.weak)


def _operator(ufunc: np.ufunc, python: Callable[..., Any], reflected: bool = False) -> Callable[..., Tensor]:
    def apply(*operands: Any) -> Tensor:
        operands = operands[::-1] if reflected else operands
        if all(map(is_number, operands)):
            return recorder().arithmetic(python, ufunc, operands)
        # As NumPy does, it leaves the operator to a class that opts out of ufuncs.
        return NotImplemented if getattr(operands[-1], "__array_ufunc__", 0) is None else ufunc(*operands)

    return apply


def _operators(ufunc: np.ufunc, python: Callable[..., Any]) -> tuple[Callable[..., Tensor], ...]:
    plain = _operator(ufunc, python)

    def in_place(self: Value, other: Any) -> Tensor:
        return plain(self, other) if self.is_scalar else ufunc(self, other, out=(self,))

    return plain, _operator(ufunc, python, reflected=True), in_place


def _equality(ufunc: np.ufunc, python: Callable[..., Any]) -> Callable[..., Tensor]:
    plain = _operator(ufunc, python)

    def compare(self: Value, other: Any) -> Tensor:
        if other is None or isinstance(other, str):
            return python(0, other) if self.weak else np.full_like(self, python(0, other), bool)[()]
        return plain(self, other)

    return compare


class _Unsized(TypeError, AttributeError):
    """`len` of a number raises the one, and `hasattr` looks for the other."""


def _of_arrays(method: Callable[..., Any]) -> Any:
    """A method that a number does not have."""

    def get(self: Value) -> Any:
        if self.is_scalar:
            raise _Unsized(f"a {self.stands_for.__name__} has no {method.__name__}")
        return method.__get__(self)

    return property(get)


def _fixed(name: str, way_out: str, get: Callable[[Value], Any] | None = None) -> Any:
    """An attribute that NumPy lets a program set, which would change the array behind the back of its views."""

    def refuse(self: Value, *_: Any) -> None:
        raise Error(f"ndarray.{name} cannot be {'set' if get else 'used'} while a function is traced. {way_out}")

    return property(get or refuse, refuse)


def _part(function: Any) -> Any:
    return property(function, lambda self, new: function(self).__setitem__(..., new))


def _method(function: Any) -> Any:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


class Value:
    """Behaves as an `ndarray` of which only the shape and dtype are known, or refuses."""

    _shape: Shape
    _dtype: DType
    shape: Shape = _fixed("shape", "Write x = x.reshape(shape).", operator.attrgetter("_shape"))
    dtype: DType = _fixed("dtype", "Write x = x.astype(dtype).", operator.attrgetter("_dtype"))
    flat = _fixed("flat", "Use x.ravel() to read, and x[...] or x[np.unravel_index(i, x.shape)] to write.")
    strides = _fixed("strides", "Ranks hold blocks, with strides of their own. Use sliding_window_view for windows.")
    device = "cpu"
    # A Python number: it takes the dtype of the array that it meets.
    weak = False
    # A NumPy scalar: `+=` makes a new one.
    is_scalar = False
    # Whether NumPy would surely store it in C order, which decides if a reshape is a view.
    in_c_order = True
    # It is `x[mask]`, which answers for itself wherever it is an operand.
    is_selection = False
    _is_routed = False

    def assign(self, new: Tensor) -> None:
        """Overwrites the elements, for every view of them."""
        raise NotImplementedError

    def viewed(self, read: Callable[[Value], Tensor], write: Write) -> Value:
        """`read(self)` as a view."""
        raise NotImplementedError

    def concrete(self, purpose: str) -> Any:
        """The elements, if they do not depend on the function's arrays."""
        raise NotImplementedError

    def shown(self) -> Any:
        """`concrete`, as a read-only array that stands for these very elements."""
        raise NotImplementedError

    @property
    def is_constant(self) -> bool:
        """Whether the elements depend on no argument."""
        raise NotImplementedError

    @property
    def stands_for(self) -> type:
        """The class that the function would have here."""
        if self.weak:
            return type(self.dtype.type().item())
        return self.dtype.type if self.is_scalar else np.ndarray

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` asks for this. Only our own code is to see that it is traced.
        frame = sys._getframe(1)
        caller = frame.f_back if frame.f_globals.get("__name__") == "abc" and frame.f_back else frame
        is_ours = caller.f_globals.get("__name__", "").startswith("spmd.")
        if is_ours and not is_user_file(caller.f_code.co_filename):
            return type(self)
        # An abstract class also accepts the real class, which has the methods of both arrays and numbers.
        asked = frame.f_locals.get("cls") if caller is not frame else None
        if asked and issubclass(type(self), asked) and not issubclass(self.stands_for, asked):
            raise Error(f"Whether a traced value is {asked.__name__} cannot be told. Test np.ndim(x) instead.")
        return self.stands_for

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Value) and x.is_selection for x in inputs):
            return NotImplemented
        return _handled(NUMPY[np.ufunc], ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return (
            NotImplemented
            if any(getattr(x, "is_selection", False) for x in types)
            else call_numpy(function, args, kwargs)
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        if copy or self.is_scalar or (dtype is not None and dtype != self.dtype):
            return np.array(self.concrete("become a plain array"), dtype)
        return self.shown()

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np

    def _plain(self, purpose: str) -> Any:
        array = self.concrete(purpose)
        return array.item() if self.weak else array[()] if self.is_scalar else array

    def __str__(self) -> str:
        return str(self._plain("be printed"))

    def __format__(self, spec: str) -> str:
        return format(self._plain("be printed"), spec)

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self._plain("be a key"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain("be pickled").__reduce_ex__(protocol)

    def __round__(self, digits: int | None = None) -> Any:
        if self.is_scalar and not self.weak and digits is not None:
            return np.round(self, digits)
        return round(self._plain("become a Python number"), digits)

    def __trunc__(self) -> int:
        return math.trunc(self._plain("become a Python number"))

    def __complex__(self) -> complex:
        return complex(self.item())

    def __contains__(self, x: Any) -> bool:
        return bool(np.any(self == x))

    def __bool__(self) -> bool:
        return bool(self.concrete("decide a branch or a loop"))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return self.concrete("become a size or a Python index").__index__()

    def item(self, *index: Any) -> Any:
        return self.concrete("become a Python number").item(*index)

    def tolist(self) -> Any:
        return self.concrete("become a Python list").tolist()

    @_of_arrays
    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    @_of_arrays
    def __iter__(self) -> Iterator[Tensor]:
        # Each row is read when its turn comes, since the loop may write to the later ones.
        return (
            self[index].concrete("be iterated")[()] if self.ndim == 1 and self.is_constant else self[index]
            for index in range(len(self))
        )

    def __getitem__(self, index: Any) -> Tensor:
        return _handled(NUMPY[np.ndarray.__getitem__], self, index)

    def __setitem__(self, index: Any, new: Any) -> None:
        if self.is_scalar:
            raise TypeError(f"{self.stands_for.__name__!r} object does not support item assignment")
        if self.ndim > 1 and "shuffle" in sys._getframe(1).f_code.co_names and _is_called_from_c():
            raise Error("A traced array cannot be shuffled in place. Write x = x[rng.permutation(len(x))].")
        _handled(NUMPY[np.ndarray.__setitem__], self, index, new)

    def __getattr__(self, name: str) -> Any:
        if name in ("__len__", "__iter__"):
            raise _Unsized(f"a {self.stands_for.__name__} has no {name}")
        if name.startswith("_") or not hasattr(self.stands_for, name):
            raise AttributeError(f"An array has no attribute {name!r}")
        if self.weak:
            return getattr(self._plain("become a Python number"), name)
        raise Error(f"ndarray.{name} has no rule, so it cannot be traced. Use NumPy's functions in its place.")

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Tensor:
        if not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"Cannot cast array data from {self.dtype} to {np.dtype(dtype)} by the rule {casting!r}")
        if order == "K":
            return NUMPY[np.astype](self, dtype, copy=copy)
        if not copy and self.dtype == dtype:
            raise Error("Whether this astype copies depends on the strides. Leave out order= or copy=False.")
        return NUMPY[np.astype](self, dtype).copy(order)

    def reshape(self, *shape: Any, **options: Any) -> Tensor:
        return NUMPY[np.reshape](self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Tensor:
        return NUMPY[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self, order: str = "C") -> Tensor:
        copy = NUMPY[np.copy](self, order)
        copy.is_scalar = self.is_scalar
        return copy

    def __copy__(self) -> Tensor:
        return self if self.is_scalar else self.copy("K")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.__copy__()

    def flatten(self, order: str = "C") -> Tensor:
        return self.ravel(order).copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self.assign(NUMPY[np.sort](self, *args, **kwargs))

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Tensor:
        return np.clip(self, min, max, **options)

    def conjugate(self) -> Tensor:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self.assign(np.partition(self, *args, **kwargs))

    def view(self, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:
            raise Error("A traced array cannot be viewed as another dtype or class. Convert it with astype.")
        return self[...]

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Tensor:
        return np.compress(condition, self, *args, **kwargs)

    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    real, imag, conj = _part(_method(np.real)), _part(_method(np.imag)), conjugate
    argpartition, searchsorted = map(_method, (np.argpartition, np.searchsorted))
    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, all, any, argmax, argmin = map(_method, (np.max, np.min, np.all, np.any, np.argmax, np.argmin))
    cumsum, cumprod, argsort, round, dot = map(_method, (np.cumsum, np.cumprod, np.argsort, np.round, np.dot))
    ravel, squeeze, swapaxes, repeat = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.repeat))
    take, diagonal, trace, nonzero = map(_method, (np.take, np.diagonal, np.trace, np.nonzero))

    __add__, __radd__, __iadd__ = _operators(np.add, operator.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract, operator.sub)
    __mul__, __rmul__, __imul__ = _operators(np.multiply, operator.mul)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul, operator.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide, operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide, operator.floordiv)
    __mod__, __rmod__, __imod__ = _operators(np.remainder, operator.mod)
    __pow__, __rpow__, __ipow__ = _operators(np.power, operator.pow)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift, operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift, operator.rshift)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and, operator.and_)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or, operator.or_)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor, operator.xor)
    __neg__, __pos__ = _operator(np.negative, operator.neg), _operator(np.positive, operator.pos)
    __abs__, __invert__ = _operator(np.absolute, operator.abs), _operator(np.invert, operator.invert)
    __lt__, __le__ = _operator(np.less, operator.lt), _operator(np.less_equal, operator.le)
    __gt__, __ge__ = _operator(np.greater, operator.gt), _operator(np.greater_equal, operator.ge)
    __eq__, __ne__ = _equality(np.equal, operator.eq), _equality(np.not_equal, operator.ne)

    def __divmod__(self, other: Any) -> Tensor:
        return (self // other, self % other) if self.weak and is_number(other) else np.divmod(self, other)

    def __rdivmod__(self, other: Any) -> Tensor:
        return (other // self, other % self) if self.weak and is_number(other) else np.divmod(other, self)


def _is_called_from_c() -> bool:
    """Whether the statement that led to our caller is a call, and so not the indexing itself."""
    frame = sys._getframe(2)
    return "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
