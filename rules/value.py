"""The abstract array that traced functions, gradients and decompositions compute with."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Shape
from spmd.mesh.reductions import DType

if TYPE_CHECKING:
    from spmd.rules.op import Op

# An array or a `Value`. NumPy's protocols make them interchangeable, which its stubs cannot say.
Tensor = Any
# How a view is written: a function from the base and the view's new elements to the new base, the reason
# why it is read-only, or None where NumPy returns a view or a copy depending on strides.
Write = Callable[[Tensor, Tensor], Tensor] | str | None


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Recorder(Protocol):
    """Whatever is tracing now. `loops` are the repeated regions that are open."""

    loops: tuple[int, ...]

    def apply(self, op: Op, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> tuple[Value, ...]: ...

    def lift(self, operand: Any) -> Value:
        """Any array or number as a `Value`."""

    def lay_out_like(self, new: Tensor, model: Tensor) -> None: ...

    def holds_traced(self, nested: Any) -> bool: ...

    def number(self, size: Any) -> Value:
        """A symbolic size as a traced Python integer."""

    def call_without_rule(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...


RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)

# NumPy functions and ufuncs, and what each does to values. `spmd.rules.numpy_api` fills it.
NUMPY: dict[Any, Callable[..., Any]] = {}


def recorder() -> Recorder:
    if (current := RECORDER.get()) is None:
        raise Error("A traced value was used after its function was traced. Return it instead of storing it.")
    return current


def lift(operand: Any) -> Tensor:
    return recorder().lift(operand)


def implements(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Says what NumPy functions do to values. The handler returns NotImplemented for options it lacks."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        NUMPY.update(dict.fromkeys(functions, handler))
        return handler

    return register


def write_out(out: Any, result: Tensor) -> Tensor:
    if not isinstance(out, Value):
        raise Error(
            "A traced value cannot be written into an array from outside the function. "
            "Pass that array as an argument, or make it inside with np.zeros or np.zeros_like."
        )
    out[...] = result
    return out


_signature = cache(inspect.signature)


@cache
def _parameter_names(function: Any) -> list[str]:
    try:
        parameters = _signature(function).parameters.values()
    except ValueError:
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def call_numpy(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if "out" in (names := _parameter_names(function)):
        # `out` may come by position, and what follows it is then taken by name.
        at = names.index("out")
        args, kwargs = args[:at], {**dict(zip(names[at:], args[at:])), **kwargs}
    result, options = NotImplemented, {name: x for name, x in kwargs.items() if name != "out"}
    if handler := NUMPY.get(function):
        try:
            _signature(handler).bind(*args, **options)
        except TypeError:
            pass
        else:
            result = handler(*args, **options)
    if result is NotImplemented:
        result = recorder().call_without_rule(function, args, options)
    return result if kwargs.get("out") is None else write_out(kwargs["out"], result)


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Tensor]:
    def apply(*operands: Any) -> Tensor:
        result = ufunc(*(operands[::-1] if reflected else operands))
        if all(getattr(x, "weak", type(x) in (bool, int, float)) for x in operands):
            result.weak = isinstance(result, Value) and result.dtype.kind != "b"
        return result

    return apply


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Tensor], ...]:
    plain = _operator(ufunc)

    def in_place(self: Value, other: Any) -> Tensor:
        return plain(self, other) if self.is_scalar else ufunc(self, other, out=(self,))

    return plain, _operator(ufunc, reflected=True), in_place


def _method(function: Any) -> Any:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


class Value(ABC):
    """Behaves as an `ndarray` of which only the shape and dtype are known."""

    shape: Shape
    dtype: DType
    # A Python number: it takes the dtype of the array that it meets.
    weak = False
    # A NumPy scalar: `+=` makes a new one.
    is_scalar = False
    # Whether NumPy would surely store it in C order, which decides if a reshape is a view.
    in_c_order = True

    @abstractmethod
    def assign(self, new: Tensor) -> None:
        """Overwrites the elements, for every view of them."""

    @abstractmethod
    def viewed(self, read: Callable[[Value], Tensor], write: Write) -> Value:
        """`read(self)` as a view."""

    @abstractmethod
    def concrete(self, purpose: str) -> Any:
        """The elements, if they do not depend on the function's arguments."""

    @property
    @abstractmethod
    def is_constant(self) -> bool:
        """Whether `concrete` would answer."""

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
        return NUMPY[np.ufunc](ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_numpy(function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.concrete("become a plain array"), dtype)

    def __bool__(self) -> bool:
        return bool(self.concrete("decide a branch or a loop"))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return self.concrete("become a size or a Python index").__index__()

    def item(self) -> Any:
        return self.concrete("become a Python number").item()

    def tolist(self) -> Any:
        return self.concrete("become a Python list").tolist()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if self.ndim == 1 and self.is_constant:
            return iter(self.concrete("be iterated"))
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Tensor:
        return NUMPY[np.ndarray.__getitem__](self, index)

    def __setitem__(self, index: Any, new: Any) -> None:
        NUMPY[np.ndarray.__setitem__](self, index, new)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"An array has no attribute {name!r}")
        raise Error(f"ndarray.{name} has no rule, so it cannot be traced. Use NumPy's functions in its place.")

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        return NUMPY[np.astype](self, dtype, copy=copy)

    def reshape(self, *shape: Any, **options: Any) -> Tensor:
        return NUMPY[np.reshape](self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Tensor:
        return NUMPY[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self, order: str = "C") -> Tensor:
        return NUMPY[np.copy](self, order)

    def __copy__(self) -> Tensor:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.copy("K")

    def flatten(self, order: str = "C") -> Tensor:
        return self.copy().ravel(order)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self.assign(NUMPY[np.sort](self, *args, **kwargs))

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Tensor:
        return np.clip(self, min, max, **options)

    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    real, imag, conj = property(_method(np.real)), property(_method(np.imag)), _method(np.conjugate)
    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, all, any, argmax, argmin = map(_method, (np.max, np.min, np.all, np.any, np.argmax, np.argmin))
    cumsum, cumprod, argsort, round, dot = map(_method, (np.cumsum, np.cumprod, np.argsort, np.round, np.dot))
    ravel, squeeze, swapaxes, repeat = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.repeat))
    take, diagonal, trace, nonzero = map(_method, (np.take, np.diagonal, np.trace, np.nonzero))

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (np.negative, np.positive, np.absolute, np.invert))
    __lt__, __le__, __gt__, __ge__ = map(_operator, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __divmod__, __rdivmod__ = _method(np.divmod), lambda self, other: np.divmod(other, self)
    __hash__ = None  # type: ignore[assignment]
