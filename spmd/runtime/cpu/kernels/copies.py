"""Ops that NumPy can write straight into their results: ufuncs, casts, slices and joins."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.op import Site
from spmd.rules.ops.activation import relu
from spmd.rules.ops.elementwise import UFUNCS, astype, copy
from spmd.rules.ops.window import (
    Region,
    concatenate,
    dynamic_set_slice,
    local_index,
    set_slice,
    take_slice,
    update_held,
)
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.llvm.numbers import is_bfloat16
from spmd.runtime.cpu.registry import kernel_for


def _ufunc_into(ufunc: np.ufunc, site: Site) -> Writer:
    if ufunc is np.add and all(map(is_bfloat16, site.input_dtypes)):
        return lambda commands, x, y, out: commands.combine(ufunc, x, y, out)
    return lambda commands, *arrays: commands.call(ufunc, *arrays[: ufunc.nin], out=arrays[ufunc.nin :])


for _ufunc, _op in UFUNCS.items():
    kernel_for(_op)(partial(_ufunc_into, _ufunc))


@kernel_for(relu)
def _relu_into(site: Site) -> Writer:
    return lambda commands, x, out: commands.call(np.maximum, x, x.dtype.type(0), out=out)


@kernel_for(astype)
@kernel_for(copy)
def _cast_into(site: Site) -> Writer:
    return lambda commands, x, out: commands.copy(x, out)


@kernel_for(concatenate)
def _joined_into(site: Site, *, axis: int) -> Writer:
    return lambda commands, *arrays: commands.call(np.concatenate, arrays[:-1], axis, arrays[-1])


@kernel_for(take_slice)
def _slice_view(site: Site, *, region: Region) -> Writer:
    index = local_index(region, site.inputs[0], site.outputs[0])
    return lambda x: (x[index],)


def copy_around(commands: CommandBuffer, x: Array, out: Array, index: tuple[Any, ...]) -> None:
    """Copies at least what lies outside `out[index]`."""
    spans = [range(size)[part] for size, part in zip(x.shape, index)]
    if x is out or not all(span and span.step == 1 for span in spans):
        commands.copy(x, out)
        return
    for dim, span in enumerate(spans):
        for side in (slice(span.start), slice(span.stop, None)):
            if (edge := x[(*index[:dim], side)]).size:
                commands.copy(edge, out[(*index[:dim], side)])


@kernel_for(set_slice)
def _set_slice_into(site: Site, *, region: Region) -> Writer:
    index = local_index(region, *site.inputs)

    def write(commands: CommandBuffer, x: Array, new: Array, out: Array) -> None:
        copy_around(commands, x, out, index)
        commands.copy(new, out[index])

    return write


@kernel_for(dynamic_set_slice)
def _update_into(site: Site, *, region: Region, axes: tuple[int, ...]) -> Writer:
    def write(commands: CommandBuffer, x: Array, new: Array, out: Array) -> None:
        commands.copy(x, out)
        commands.call(update_held, out, new, region, axes, site.inputs[0])

    return write
