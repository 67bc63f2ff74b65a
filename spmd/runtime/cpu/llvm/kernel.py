"""Turns a function of `Grid`s and `Number`s into machine code, for each kind of arguments that it is given."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.reductions import DType
from spmd.runtime.commands import CommandBuffer
from spmd.runtime.cpu.llvm.compiler import compiled
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.numbers import CURRENT, DOUBLE, INDEX, Number, Source, computed_as

# Two registers of AVX2 or one of AVX-512.
VECTOR_BYTES = 64
MOST_LANES = 16


class _Layout(NamedTuple):
    """What the code depends on in an array. `step` is the last stride, if that is 0 or one element."""

    dtype: DType
    ndim: int
    step: int | None


def lanes_of(dtype: DType) -> int:
    return min(VECTOR_BYTES // dtype.itemsize, MOST_LANES)


class NativeCall(partial[int]):
    """Machine code and its table. That holds bare addresses, so the `arguments` are kept alive here."""

    arguments: Any

    @property
    def nbytes(self) -> int:
        return _nbytes(self.arguments)


def _nbytes(argument: Any) -> int:
    return sum(map(_nbytes, argument)) if isinstance(argument, list | tuple) else getattr(argument, "nbytes", 0)


class Kernel:
    """`kernel(commands, *arguments, **constants)` puts a call on the command buffer.

    Arguments are arrays, ints, floats and lists of them. The dtype `widest`, or else the first array's, sets the
    width of the vectors and is that of the floats. None, and the constants, reach the function as they are.
    If the kernel gives up, `otherwise` is called to say why.
    """

    def __init__(self, function: Callable[..., None], contracts: bool = True, widest: DType | None = None) -> None:
        self._function, self._contracts, self._widest = function, contracts, widest
        self._compiled = cache(self._compile)

    def __call__(
        self, commands: CommandBuffer, *arguments: Any, otherwise: Callable[[], object] | None = None, **constants: Any
    ) -> None:
        words: list[int] = []
        function = self._compiled(tuple([_describe(x, words) for x in arguments]), tuple(constants.items()))
        call = NativeCall(function, (ctypes.c_int64 * len(words))(*words))
        call.arguments = arguments
        commands.call((lambda: call() and otherwise()) if otherwise else call)

    def _compile(self, kinds: tuple[Any, ...], constants: tuple[tuple[str, Any], ...]) -> Callable[[Any], int]:
        real = computed_as(self._widest or next(kind.dtype for kind in kinds if isinstance(kind, _Layout)))
        source = Source(lanes_of(real), self._contracts)
        token, places = CURRENT.set(source), itertools.count()
        try:
            self._function(*(_parameter(kind, places, real) for kind in kinds), **dict(constants))
        finally:
            CURRENT.reset(token)
        return compiled(source.text())


def _describe(argument: Any, words: list[int]) -> Any:
    """Adds the argument to the table, and returns its kind."""
    if isinstance(argument, np.ndarray):
        words += argument.ctypes.data, *argument.shape, *argument.strides
        step = argument.strides[-1] if argument.ndim and argument.shape[-1] > 1 else argument.itemsize
        return _Layout(argument.dtype, argument.ndim, step if step in (0, argument.itemsize) else None)
    if isinstance(argument, list):
        return tuple([_describe(x, words) for x in argument])
    if isinstance(argument, float | np.floating):
        words += struct.unpack("q", struct.pack("d", argument))
        return float
    if argument is not None:
        words.append(argument)
        return int
    return None


def _parameter(kind: Any, places: Iterator[int], real: DType) -> Any:
    source = CURRENT.get()

    def word(type_text: str) -> str:
        place = source.value(f"getelementptr i64, ptr %table, i64 {next(places)}")
        return source.value(f"load {type_text}, ptr {place}")

    if isinstance(kind, _Layout):
        address, sizes = word("ptr"), [Number(word("i64"), INDEX) for _ in range(2 * kind.ndim)]
        strides: list[Number | int] = [*sizes[kind.ndim :]]
        if kind.ndim and kind.step is not None:
            strides[-1] = kind.step
        return Grid(address, kind.dtype, sizes[: kind.ndim], strides)
    if isinstance(kind, tuple):
        return [_parameter(each, places, real) for each in kind]
    if kind is float:
        return Number(word("double"), DOUBLE).to(real)
    return kind and Number(word("i64"), INDEX)
