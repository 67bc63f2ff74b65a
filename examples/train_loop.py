"""Your own training loop in plain NumPy, with the hidden units split over two ranks.

    mpirun -n 2 python examples/train_loop.py

Without mpirun it runs on two virtual ranks.
"""

import numpy as np

import spmd


def loss(params, x, y):
    hidden = np.tanh(x @ params["w1"] + params["b1"])
    return np.mean((hidden @ params["w2"] + params["b2"] - y) ** 2)


def step(params, x, y, lr):
    value, grads = spmd.value_and_grad(loss)(params, x, y)
    return {name: params[name] - lr * grads[name] for name in params}, value


def main():
    # Every rank draws the same numbers, and keeps only its own blocks of them.
    rng = np.random.default_rng(0)
    shapes = {"w1": (4, 64), "b1": (64,), "w2": (64, 1), "b2": (1,)}
    params = {name: 0.2 * rng.normal(size=shape) for name, shape in shapes.items()}
    x = rng.normal(size=(256, 4))
    y = np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3] / 4

    mesh = spmd.ProcessMesh(tp=2)
    plan = spmd.plan(step, params, x, y, 0.1, mesh=mesh, layouts={"params.w1": "_,tp"}, donate="params")
    plan.check(params, x, y, 0.1)
    for number in range(301):
        params, value = plan(params, x, y, 0.1 / (1 + number / 300))
        # Reading a result gathers it, so every rank does that, and only the printing is left to rank 0.
        value = float(value)
        if number % 100 == 0 and spmd.rank() == 0:
            print(f"step {number:3}  loss {value:.4f}")


if __name__ == "__main__":
    main()
