"""Every declared op gets these tests."""

import numpy as np
import pytest

import spmd.graph.ir  # noqa: F401
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import is_float
from spmd.report import ops_page
from spmd.rules.draw import Example
from spmd.rules.op import OPS
from spmd.rules.ops.chain import fused
from spmd.rules.ops.elementwise import detach
from spmd.rules.ops.reduction import add_squares
from spmd.rules.strategies import legal_strategies
from spmd.sim import verify
from spmd.sim.compare import mismatch
from support import ROOT

ALL = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@ALL
def test_every_strategy_matches_the_kernel(op):
    cases = list(verify.examples(op, 6))
    ran = sum(verify.verify_strategies(op, case, ProcessMesh(x=3)) for case in cases)
    ran += verify.verify_strategies(op, cases[0], ProcessMesh(x=2, y=2))
    # These are made after the layouts are chosen, so their rules split nothing.
    assert ran > len(cases) + 1 or op in (fused, add_squares, OPS["projected_loss"])


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.backward and op is not detach], ids=str)
def test_gradient_matches_finite_differences(op):
    for case in verify.examples(op, 8):
        verify.verify_gradient(op, case)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("op", [op for op in OPS.values() if op.precise], ids=str)
def test_tuned_kernel_matches_the_plain_one_in_lower_precision(op, dtype):
    for operands, attrs in verify.examples(op, 4):
        node = verify.call_of(op, Example([x.astype(dtype) if is_float(x.dtype) else x for x in operands], attrs))
        arrays = [x.astype(kind.dtype) for x, kind in zip(operands, node.types)]
        (whole,) = legal_strategies(node, ProcessMesh(x=1))
        results = verify.run_strategy(node, whole, arrays, np.random.default_rng(0))
        for (actual,), expected in zip(results, op.evaluate(arrays, node.attrs)):
            assert not mismatch("result", actual, expected, floor=1e-1)


def test_the_page_of_ops_is_current():
    assert (ROOT / "docs" / "ops.md").read_text() == ops_page.page(), "regenerate it with the command in its header"
