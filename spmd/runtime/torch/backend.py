"""PyTorch's kernels as a `Backend`, on the CPU or a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

import spmd.runtime.torch.kernels  # noqa: F401  (registers them)
from spmd.errors import Error
from spmd.mesh.block import Shape
from spmd.mesh.reductions import DType
from spmd.planner.program import Compute, Move, Program
from spmd.rules.op import Attrs, Op, Site
from spmd.rules.ops.chain import fused
from spmd.runtime.backend import Backend
from spmd.runtime.binding import Watch
from spmd.runtime.collectives import Blocks
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.communicator import Communicator
from spmd.runtime.executor import Executor
from spmd.runtime.pipeline import executor_for
from spmd.runtime.torch.arrays import DeviceArray, DeviceBlocks
from spmd.runtime.torch.communicator import communicator_on
from spmd.runtime.torch.registry import KERNELS


class TorchBackend(Backend):
    """An op that has no kernel here, such as a user's, runs by its reference kernel on the host."""

    def __init__(self, device: Any) -> None:
        self.device = torch.device(device)

    def allocate(self, nbytes: int) -> Any:
        return DeviceArray(torch.empty(nbytes, dtype=torch.uint8, device=self.device))

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return DeviceArray.empty(shape, dtype, self.device)

    def pool(self, shape: Shape, dtype: DType, keeps: bool) -> Callable[[], Any]:
        return lambda: self.empty(shape, dtype)

    def from_host(self, x: Any) -> Any:
        return DeviceArray.of(x, self.device)

    def on_host(self, x: Any) -> Any:
        if self.device.type == "meta":
            raise Error("The experts' rows are counted in each run, and the meta device has no values. Use a real one.")
        return x.on_host()

    def is_view_of(self, base: Any, x: Any) -> bool:
        return base.tensor.untyped_storage() is x.tensor.untyped_storage()

    def tuned(self, op: Op, attrs: Attrs, site: Site) -> Writer | None:
        if not has_kernel(op, attrs):
            return None
        run = KERNELS[op.kernel].bound({"at": site, "device": self.device, **dict(attrs)})
        if op.view:
            return lambda x: [*map(DeviceArray, run([x.tensor], ()), site.output_dtypes)]

        def written(operands: Sequence[Any], outs: Sequence[Any]) -> None:
            for out, result in zip(outs, run(operands, outs)):
                if result is not out:
                    out.copy_(result)

        def write(commands: CommandBuffer, *arrays: DeviceArray) -> None:
            tensors = [x.tensor for x in arrays]
            if any(x.numel() for x in tensors[len(site.inputs) :]):
                commands.call(written, tensors[: len(site.inputs)], tensors[len(site.inputs) :])

        return write

    def writer(self, op: Op, attrs: Attrs, site: Site) -> Writer:
        def on_host(*arrays: DeviceArray) -> None:
            results = op.run([x.on_host() for x in arrays[: len(site.inputs)]], attrs, site)
            for out, result in zip(arrays[len(site.inputs) :], results):
                out[...] = DeviceArray.of(result, "cpu")

        return self.tuned(op, attrs, site) or (lambda commands, *arrays: commands.call(on_host, *arrays))


@contextmanager
def running(device: Any) -> Iterator[None]:
    """A plan has its own casts and gradients, and its buffers outlive the caller's modes."""
    casting = torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False)
    with torch.inference_mode(False), torch.no_grad(), casting:
        yield


def has_kernel(op: Op, attrs: Attrs = ()) -> bool:
    links = dict(attrs)["chain"].links if op.kernel is fused.kernel and attrs else ()
    return all(x.kernel in KERNELS for x in (op, *(link.op for link in links)))


class DeviceExecutor(Executor):
    """Stands in for an `Executor` on the host's arrays. Results stay on the device, and may come back as arguments."""

    def __init__(self, program: Program, communicator: Communicator, device: str) -> None:
        self.program, self.communicator = program, communicator
        own, place = communicator_on(communicator, program, device)
        self._backend = TorchBackend(place)
        self._executor = executor_for(program, self._backend, own)

    def run(self, inputs: Mapping[str, Blocks], watch: Watch | None = None) -> dict[str, Any]:
        device = self._backend.device
        given: dict[str, Any] = {
            name: x.arrays if isinstance(x, DeviceBlocks) else {rank: DeviceArray.of(x[rank], device) for rank in x}
            for name, x in inputs.items()
        }

        self._watch = watch
        with running(device):
            results = self._executor.run(given, self._watched if watch else None)
        return {name: DeviceBlocks(x) for name, x in results.items()}

    def _watched(self, step: Compute | Move, slot: int, blocks: Blocks) -> None:
        assert self._watch
        if self._backend.device.type == "cuda":
            torch.cuda.synchronize(self._backend.device)
        self._watch(step, slot, DeviceBlocks(blocks))
