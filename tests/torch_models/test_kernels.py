"""The torch backend's kernels, in every strategy of every op, against the reference kernels."""

from functools import partial

import numpy as np
import pytest
import torch

from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import dtype_named, is_float
from spmd.rules.draw import Example
from spmd.rules.op import OPS, Site
from spmd.rules.ops.attention import attention, attention_grad
from spmd.rules.strategies import legal_strategies
from spmd.runtime.commands import IMMEDIATE
from spmd.runtime.torch.backend import DeviceExecutor, TorchBackend, has_kernel
from spmd.runtime.torch.kernels import fused_attention
from spmd.sim import verify
from spmd.sim.compare import mismatch

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
ON_HOST = {"cbrt", "spacing", "modf", "divmod", "bitwise_count"}
# These serve NumPy programs alone.
ON_HOST |= {"stencil", "dynamic_slice", "dynamic_set_slice", "histogram", "unless_empty", "set_complex_part"}


def test_only_a_few_ufuncs_run_on_the_host():
    assert {name for name, op in OPS.items() if not has_kernel(op)} == ON_HOST


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", [op for op in OPS.values() if has_kernel(op) or op.elementwise], ids=str)
def test_every_strategy_matches_the_kernel(op, device):
    for case in verify.examples(op, 2 if op.elementwise else 5):
        assert verify.verify_strategies(op, case, ProcessMesh(x=3), partial(DeviceExecutor, device=device))


def narrowed(op, case, dtype):
    """As in a plan, an op's statistics stay in float32."""
    operands = [x.astype(dtype) if is_float(x.dtype) else x for x in case.operands]
    if op.name.endswith("norm_grad"):
        operands[3:] = [x.astype(np.float32) for x in operands[3:]]
    return verify.call_of(op, Example(operands, case.attrs)), operands


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.precise], ids=str)
def test_half_precision(op):
    for case in verify.examples(op, 3):
        node, operands = narrowed(op, case, dtype_named("bfloat16"))
        (whole,) = legal_strategies(node, ProcessMesh(x=1))
        runner = partial(DeviceExecutor, device=DEVICES[-1])
        results = verify.run_strategy(node, whole, operands, np.random.default_rng(0), runner)
        for (actual,), expected in zip(results, op.evaluate(operands, node.attrs)):
            assert not mismatch("result", actual.astype(operands[0].dtype), expected.astype(operands[0].dtype), floor=1)


@pytest.mark.parametrize("op", [op for op in OPS.values() if has_kernel(op) and not op.view], ids=str)
def test_no_kernel_reads_a_value_on_the_host(op):
    """A tensor on the meta device has none, and does not mix with one on the CPU."""
    backend = TorchBackend("meta")
    for case in verify.examples(op, 2):
        node = verify.call_of(op, case)
        *_, strategy = legal_strategies(node, ProcessMesh(x=2))
        blocks = [tuple(x.block(1) for x in side) for side in (strategy.inputs, strategy.outputs)]
        site = Site(*blocks, *(tuple(x.dtype for x in side) for side in (node.types, node.results)))
        arrays = map(
            backend.empty, (x.shape for x in site.inputs + site.outputs), site.input_dtypes + site.output_dtypes
        )
        backend.tuned(op, node.attrs, site)(IMMEDIATE, *arrays)


@pytest.mark.parametrize("device", DEVICES)
def test_attention_by_pytorchs_own_kernel(device):
    for case in verify.examples(attention, 12):
        operands, attrs = case.operands[:5], case.attrs | {"safe": True, "rate": 0.0, "fill": -np.inf}
        node, results = verify.call_of(attention, Example(operands, attrs)), attention(*operands, **attrs)
        runner, mesh = partial(DeviceExecutor, device=device), ProcessMesh(x=2)
        for strategy in legal_strategies(node, mesh):
            found, _ = verify.run_strategy(node, strategy, operands, np.random.default_rng(0), runner)
            assert not mismatch("result", found[0], results[0], 0.1)
        verify.verify_strategies(
            attention_grad, Example([np.sin(results[0]), *results, *operands], attrs), mesh, runner
        )
    # On a CPU every shape has a fused kernel, so no backward pass should have had to run the forward one again.
    assert device != "cpu" or {bool(x) for key, x in fused_attention._BACKWARDS.items() if key[0][2].type == "cpu"} == {
        True
    }
