"""The executor runs a program on any backend and communicator."""

from collections import Counter

import numpy as np

import spmd
from spmd.runtime.backend import Backend
from spmd.runtime.executor import Executor
from spmd.sim.virtual import VirtualCommunicator
from support import kinds


class Counting(VirtualCommunicator):
    def __init__(self, ranks):
        super().__init__(ranks)
        self.calls = Counter()

    def all_gather(self, *args):
        self.calls["all_gather"] += 1
        super().all_gather(*args)

    def reduce_scatter(self, *args):
        self.calls["reduce_scatter"] += 1
        super().reduce_scatter(*args)


def test_reference_kernels_and_a_communicators_own_collectives():
    def mlp(x, up, down):
        return spmd.nn.gelu(x @ up) @ down

    args = dict(zip(("x", "up", "down"), map(np.random.default_rng(0).standard_normal, [(6, 6), (6, 60), (60, 6)])))
    layouts = {"x": "tp,_", "up": "_,tp", "down": "tp,_"}
    plan = spmd.plan(mlp, *args.values(), mesh="tp=3", layouts=layouts, out_layouts="tp,_", fuse=False)
    blocks = {name: dict(enumerate(np.split(x, 3, layouts[name].split(",").index("tp")))) for name, x in args.items()}
    communicator = Counting(range(3))
    (result,) = Executor(plan._lowered.program, Backend(), communicator).run(blocks).values()
    np.testing.assert_allclose(np.concatenate([result[rank] for rank in range(3)]), mlp(**args), atol=1e-12)
    assert communicator.calls.keys() == {*kinds(plan)} == {"all_gather", "reduce_scatter"}
