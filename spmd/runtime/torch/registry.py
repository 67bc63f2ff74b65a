"""Which ops have an ATen kernel, and what the kernels share. None of them makes the host wait for the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from spmd.errors import Error
from spmd.mesh.block import Block
from spmd.rules.op import Function, Op, parameters_of

# The elements of a temporary: on a CPU what stays in cache, elsewhere enough to hide the start of a kernel.
CPU_STRIP, DEVICE_STRIP = 1 << 17, 1 << 26


class Kernel(NamedTuple):
    """It returns its results. It may name the op's attributes, `at`, `device`, and `out` to write results there.

    If it `widens`, it gets half precision as float32.
    """

    function: Function
    widens: bool

    def bound(self, offered: Mapping[str, Any]) -> Callable[..., Sequence[Any]]:
        """A function of the operands, and of the results' memory or None."""
        parameters = parameters_of(self.function)
        names = {x.name for x in parameters if x.kind is x.KEYWORD_ONLY}
        takes_all = parameters[-1].kind is parameters[-1].VAR_KEYWORD
        function = partial(self.function, **{name: x for name, x in offered.items() if takes_all or name in names})

        def run(operands: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
            given = map(wide, operands) if self.widens else operands
            results = function(*given, out=outs[0] if len(outs) == 1 else outs) if "out" in names else function(*given)
            return [results] if isinstance(results, torch.Tensor) else results

        return run


# By the op's reference kernel, which its variants share.
KERNELS: dict[Function, Kernel] = {}


def kernel(*ops: Op, widens: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        KERNELS.update({op.kernel: Kernel(function, widens) for op in ops})
        return function

    return register


def wide(x: Any) -> Any:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


def require(holds: Any, message: str, kind: type[Error] = Error) -> None:
    """Off the CPU this is an assertion on the device, as for PyTorch's own indices."""
    if not holds.is_cpu:
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise kind(message)


def strips(*tensors: Any) -> Iterator[Sequence[Any]]:
    """Cuts them along their first dim, so that a temporary like the first stays small."""
    first = tensors[0]
    rows = (CPU_STRIP if first.is_cpu else DEVICE_STRIP) // max(math.prod(first.shape[1:]), 1)
    return zip(*(x.split(max(rows, 1)) for x in tensors))


def rows_of(x: Any) -> Any:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def indices(block: Block, dim: int, device: Any) -> Any:
    """As `Block.indices`."""
    (_, start, stop), *inner = block.dims[dim]
    found = torch.arange(start, stop, device=device)
    for size, start, stop in inner:
        found = (found[:, None] * size + torch.arange(start, stop, device=device)).flatten()
    return found


def located(block: Block, dim: int, index: Any) -> tuple[Any, Any]:
    """As `Block.locate`."""
    rest, held, place, stride = index.long(), (index >= 0) & (index < block.global_shape[dim]), 0, 1
    for size, start, stop in reversed(block.dims[dim]):
        rest, digit = rest // max(size, 1), rest % max(size, 1)
        held, place = held & (digit >= start) & (digit < stop), place + (digit - start) * stride
        stride *= stop - start
    return place * held, held
