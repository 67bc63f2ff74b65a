"""Arrays inside a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.mesh.reductions import DType
from spmd.runtime.cpu.llvm.flow import Lanes
from spmd.runtime.cpu.llvm.numbers import BOOL, CURRENT, Number, bfloat16_bits, computed_as, is_bfloat16, number, vector


class Grid:
    """Indexing with scalars gives a scalar, and with `Lanes` in one place a vector. Nothing checks the bounds.

    Strides are in bytes. One that is a Python int is known when compiling, which lets a vector load at once.
    An array of bfloat16 has the `dtype` float32: it is widened as it is read, and rounded as it is written.
    """

    def __init__(self, address: str, dtype: DType, shape: Sequence[Number], strides: Sequence[Number | int]) -> None:
        self.address, self.shape, self.strides, self._given = address, shape, strides, dtype
        self.dtype = computed_as(dtype)
        self._stored = np.dtype(np.uint8 if dtype == BOOL else np.uint16 if is_bfloat16(dtype) else dtype)

    @staticmethod
    def on_stack(length: int, dtype: DType) -> Grid:
        address = CURRENT.get().allocate(f"[{length * dtype.itemsize} x i8]")
        return Grid(address, dtype, [number(length)], [dtype.itemsize])

    def at(self, *index: Any) -> Grid:
        """The part that these leading indices pick. A slice keeps its dim whole."""
        address, kept = self.address, []
        for dim, stride in enumerate(self.strides):
            if dim >= len(index) or isinstance(index[dim], slice):
                kept.append(dim)
            else:
                offset = number(index[dim]) * stride
                address = CURRENT.get().value(f"getelementptr i8, ptr {address}, i64 {offset.ref}")
        return Grid(address, self._given, [self.shape[dim] for dim in kept], [self.strides[dim] for dim in kept])

    def __getitem__(self, index: Any) -> Number:
        source, (line, at) = CURRENT.get(), self._line(index)
        if at is None:
            kind = Number("", self._stored).type
            return self._loaded(Number(source.value(f"load {kind}, ptr {line.address}, align 1"), self._stored))
        if line.steps_by(0):
            return line[0].spread()
        if not line.steps_by(self._stored.itemsize):
            return vector([line[each] for each in at.each])
        like, address = Number("zeroinitializer", self._stored, True), line.at(at.start).address
        if (mask := at.mask) is None:
            ref = source.value(f"load {like.type}, ptr {address}, align 1")
        else:
            arguments = ("ptr", address), ("i32", "1"), (mask.type, mask.ref), (like.type, like.ref)
            ref = source.intrinsic(like.type, f"masked.load.{like.suffix}.p0", *arguments)
        return self._loaded(Number(ref, self._stored, True))

    def _loaded(self, x: Number) -> Number:
        return (x.to(np.uint32) << 16).bits_as(self.dtype) if is_bfloat16(self._given) else x.to(self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        source, (line, at) = CURRENT.get(), self._line(index)
        x = number(value, self.dtype).to(self.dtype)
        x = (bfloat16_bits(x) >> 16 if is_bfloat16(self._given) else x).to(self._stored)
        x = x if at is None else x.spread()
        if at is not None and not line.steps_by(self._stored.itemsize):
            line = Grid(line.address, self._stored, line.shape, line.strides)
            # Backwards, so that the last lane that counts overwrites those that repeat its index.
            for lane, each in reversed(list(enumerate(at.each))):
                line[each] = x.lane(lane)
            return
        address, mask = (line.address, None) if at is None else (line.at(at.start).address, at.mask)
        if mask is None:
            source.lines.append(f"store {x.type} {x.ref}, ptr {address}, align 1")
        else:
            arguments = (x.type, x.ref), ("ptr", address), ("i32", "1"), (mask.type, mask.ref)
            source.intrinsic("void", f"masked.store.{x.suffix}.p0", *arguments)

    def _line(self, index: Any) -> tuple[Grid, Lanes | None]:
        """The dim that the lanes run along, or else the one element."""
        index = index if type(index) is tuple else (index,)
        assert len(index) == len(self.shape)
        along = next((x for x in index if isinstance(x, Lanes)), None)
        return self.at(*(slice(None) if x is along else x for x in index)), along

    def steps_by(self, stride: int) -> bool:
        return isinstance(self.strides[0], int) and self.strides[0] == stride
