"""Random programs as the function of a scan give the values and gradients of the same loop written out."""

import numpy as np
import pytest
import random_programs
from random_draws import filled, random_layout

import spmd


def check(seed):
    program = random_programs.Program(seed)
    d, mesh, (first, *others) = program.draw, program.mesh, program.arrays
    xs, kind = d.floats((3, *first.shape)), d.choice(["plain", "recomputed", "nested"])
    # Each round of a scan draws other numbers than each call in a loop does.
    if any("Random" in step[0].__code__.co_names for step in program.steps):
        return

    def loss(scan, first, xs, others):
        def step(carry, x):
            total, result = program.loss(np.tanh(carry + x), *others)
            return np.sin(filled(result, first.shape)), total

        def twice(carry, x):
            carry, totals = scan(step, carry, np.stack([x, -x]))
            return carry, totals.sum()

        last, totals = scan({"plain": step, "recomputed": spmd.recompute(step), "nested": twice}[kind], first, xs)
        return last.sum() + (totals * np.arange(1.0, 4)).sum()

    def written_out(f, carry, xs):
        ys = []
        for x in xs:
            carry, y = f(carry, x)
            ys.append(y)
        return carry, np.stack(ys)

    def both(scan):
        return lambda first, xs, others: spmd.value_and_grad(lambda *args: loss(scan, *args), (0, 1, 2))(
            first, xs, others
        )

    layouts = {"first": random_layout(d, mesh, first.shape), "xs": random_layout(d, mesh, xs.shape)}
    options = {"auto": True, "time_limit": 0.01} if len(mesh.names) == 1 and d.integer(0, 1) else {}
    found = spmd.plan(both(spmd.scan), first, xs, others, mesh=mesh, layouts=layouts, **options)(first, xs, others)
    wanted = both(written_out)(first, xs, others)
    for ours, theirs in zip(*([value, a, b, *rest] for value, (a, b, rest) in (found, wanted)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8, err_msg=f"seed {seed}")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("first", [0, 15])
def test_values_and_gradients(first):
    for seed in range(first, first + 15):
        check(seed)
