"""Scalars and vectors inside a kernel. Their arithmetic is NumPy's for operands of one dtype."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from spmd.mesh.reductions import DType


class Source:
    """`width` is the number of lanes in a vector. With `contracts`, a product and a sum may round once."""

    def __init__(self, width: int, contracts: bool) -> None:
        self.width, self.flags = width, "contract " if contracts else ""
        self.lines: list[str] = []
        self._allocations: list[str] = []
        self._declarations: dict[str, None] = {}

    def value(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def labels(self, *roles: str) -> list[str]:
        return [f"{role}{len(self.lines)}" for role in roles]

    def allocate(self, kind: str) -> str:
        name = f"%a{len(self._allocations)}"
        self._allocations.append(f"{name} = alloca {kind}, align 64")
        return name

    def intrinsic(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        """Each argument is a type and a value."""
        self._declarations[f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in arguments)})"] = None
        instruction = f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.value(instruction)
        self.lines.append(instruction)
        return ""

    def text(self) -> str:
        """The function takes a table of 64-bit arguments, and returns whether it gave up."""
        body = "\n".join(["entry:", *self._allocations, *self.lines, "ret i32 0"])
        return "\n".join([f"define i32 @kernel(ptr noalias %table) nounwind {{\n{body}\n}}", *self._declarations])


CURRENT: ContextVar[Source] = ContextVar("source")


BOOL, INDEX, DOUBLE = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)


def is_native(dtype: DType) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or (dtype.kind == "f" and dtype.itemsize in (4, 8)))


def is_bfloat16(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.type.__name__ == "bfloat16"


def computed_as(dtype: DType) -> DType:
    return np.dtype(np.float32) if is_bfloat16(dtype) else dtype


def type_text(dtype: DType, is_vector: bool) -> str:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    scalar = f"i{bits}" if dtype.kind != "f" else "float" if bits == 32 else "double"
    return f"<{CURRENT.get().width} x {scalar}>" if is_vector else scalar


def _binary(floats: str, signed: str, unsigned: str = "", *, swapped: bool = False, compares: bool = False) -> Any:
    def apply(self: Number, other: Any) -> Number:
        if not isinstance(other, Number | int | float | np.generic):
            return NotImplemented
        x, y = alike(other, self) if swapped else alike(self, other)
        source, kind = CURRENT.get(), x.dtype.kind
        name = floats if kind == "f" else signed if kind == "i" else unsigned or signed
        flags = source.flags if kind == "f" and not compares else ""
        return Number(source.value(f"{name} {flags}{x.type} {x.ref}, {y.ref}"), BOOL if compares else x.dtype, x.wide)

    return apply


class Number:
    """`wide` is whether it is a vector. A scalar or a Python number beside a vector fills every lane."""

    __array_ufunc__ = None

    def __init__(self, ref: str, dtype: DType, wide: bool = False) -> None:
        self.ref, self.dtype, self.wide = ref, dtype, wide

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", swapped=True)
    # Only for integers that are not negative.
    __floordiv__ = _binary("", "udiv")
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr", "lshr")
    __lt__ = _binary("fcmp olt", "icmp slt", "icmp ult", compares=True)
    __le__ = _binary("fcmp ole", "icmp sle", "icmp ule", compares=True)
    __gt__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt", compares=True)
    __ge__ = _binary("fcmp oge", "icmp sge", "icmp uge", compares=True)
    __eq__ = _binary("fcmp oeq", "icmp eq", compares=True)
    __ne__ = _binary("fcmp une", "icmp ne", compares=True)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's numbers are not known while it is written. Use `when` or `select`.")

    def __neg__(self) -> Number:
        return self._made(f"fneg {self.type} {self.ref}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Number:
        return self ^ (~self.dtype.type(0))

    def __abs__(self) -> Number:
        return self.through("fabs") if self.dtype.kind == "f" else select(self < 0, -self, self)

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.wide)

    @property
    def suffix(self) -> str:
        """How its type is spelt in the name of an intrinsic."""
        bits = 1 if self.dtype == BOOL else 8 * self.dtype.itemsize
        return f"{f'v{CURRENT.get().width}' * self.wide}{'f' if self.dtype.kind == 'f' else 'i'}{bits}"

    def through(self, intrinsic: str) -> Number:
        ref = CURRENT.get().intrinsic(self.type, f"{intrinsic}.{self.suffix}", (self.type, self.ref))
        return Number(ref, self.dtype, self.wide)

    def to(self, dtype: Any) -> Number:
        """A cast, of any kind but from floats to integers, whose overflow LLVM leaves undefined."""
        old, new = self.dtype, np.dtype(dtype)
        if new == BOOL and old != BOOL:
            return self != 0
        if type_text(old, False) == type_text(new, False):
            return Number(self.ref, new, self.wide)
        grows = new.itemsize >= old.itemsize
        if old.kind == "f":
            assert new.kind == "f"
            name = "fpext" if grows else "fptrunc"
        elif new.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        else:
            name = "trunc" if not grows else "sext" if old.kind == "i" else "zext"
        return self._made(f"{name} {self.type} {self.ref} to {type_text(new, self.wide)}", new)

    def bits_as(self, dtype: Any) -> Number:
        dtype = np.dtype(dtype)
        return self._made(f"bitcast {self.type} {self.ref} to {type_text(dtype, self.wide)}", dtype)

    def spread(self) -> Number:
        if self.wide:
            return self
        source, kind = CURRENT.get(), type_text(self.dtype, True)
        first = source.value(f"insertelement {kind} poison, {self.type} {self.ref}, i32 0")
        ref = source.value(f"shufflevector {kind} {first}, {kind} poison, <{source.width} x i32> zeroinitializer")
        return Number(ref, self.dtype, True)

    def lane(self, number: int) -> Number:
        return Number(CURRENT.get().value(f"extractelement {self.type} {self.ref}, i32 {number}"), self.dtype)

    def rotated(self, by: int) -> Number:
        width = CURRENT.get().width
        order = ", ".join(f"i32 {(lane + by) % width}" for lane in range(width))
        return self._made(f"shufflevector {self.type} {self.ref}, {self.type} poison, <{width} x i32> <{order}>")

    def _made(self, instruction: str, dtype: DType | None = None) -> Number:
        return Number(CURRENT.get().value(instruction), dtype or self.dtype, self.wide)


def number(value: Any, dtype: Any = INDEX) -> Number:
    """A constant, unless it is a `Number` already."""
    if isinstance(value, Number):
        return value
    value = (dtype := np.dtype(dtype)).type(value).item()
    return Number(f"0x{struct.pack('>d', value).hex()}" if dtype.kind == "f" else str(int(value)), dtype)


def vector(lanes: Sequence[Number]) -> Number:
    ref, kind = "poison", type_text(lanes[0].dtype, True)
    for place, lane in enumerate(lanes):
        ref = CURRENT.get().value(f"insertelement {kind} {ref}, {lane.type} {lane.ref}, i32 {place}")
    return Number(ref, lanes[0].dtype, True)


def alike(*values: Any, wide: bool = False) -> list[Number]:
    dtype = next((x.dtype for x in values if isinstance(x, Number)), INDEX)
    numbers = [number(x, dtype) for x in values]
    assert all(x.dtype == dtype for x in numbers), [x.dtype for x in numbers]
    return [x.spread() for x in numbers] if wide or any(x.wide for x in numbers) else numbers


def select(condition: Number, x: Any, y: Any) -> Number:
    x, y = alike(x, y, wide=condition.wide)
    ref = CURRENT.get().value(f"select {condition.type} {condition.ref}, {x.type} {x.ref}, {y.type} {y.ref}")
    return Number(ref, x.dtype, x.wide)


def larger(x: Any, y: Any) -> Number:
    """`y` if either is NaN."""
    return select(x > y, x, y)


def smaller(x: Any, y: Any) -> Number:
    """`y` if either is NaN."""
    return select(x < y, x, y)


def bfloat16_bits(x: Number) -> Number:
    """The bits of a float32, rounded to the nearest bfloat16 and ties to even. Only the upper half counts."""
    bits = x.bits_as(np.uint32)
    return select(x != x, bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
