"""Twenty float64 steps of Adam and AdamW beside `torch.optim` and `paddle.optimizer`, for each option they share.

    python benchmarks/adam_peers.py

The peers' environments are $PEERS/torch and $PEERS/paddle (default ~/peers). Ours runs eagerly, and planned on
three ranks. The last line is JSON: for each case and peer, the largest difference over the largest change.
"""

import json
import math
import subprocess
import sys

import numpy as np
from contest import peer_python

STEPS, LR = 20, 0.01
SHAPES = {"w": (5, 3), "bias": (3,), "head": (2, 7)}
# With weight decay, Paddle and torch themselves differ by about 1e-8.
BOUNDS = {"torch": 1e-12, "paddle": 1e-7}
FLOAT32_BOUND, IN_FLOAT32 = 1e-4, {("float16 with masters", "torch"), ("merged", "paddle")}
CASES = {
    "adam": {},
    "betas and epsilon": {"beta1": 0.7, "beta2": 0.95, "epsilon": 1e-2},
    "adamw": {"weight_decay": 0.1},
    "l2": {"l2": 0.1},
    "clip": {"weight_decay": 0.1, "clip": 4.0, "epsilon": 0.1},
    "groups": {"weight_decay": 0.1, "bias": {"weight_decay": 0.0, "beta1": 0.5}},
    "per-parameter rate": {"bias": {"lr_scale": 3.0}},
    "frozen": {"weight_decay": 0.1, "frozen": "head"},
    "no gradient in some steps": {"weight_decay": 0.1, "gaps": "head"},
    "warm-up and cosine": {"warmup": 5},
    "rate as a changing tensor": {"changing": True},
    "merged": {"merged": True},
    "float16 with masters": {"weight_decay": 0.1, "half": True},
}


def arrays(seed, case):
    rng = np.random.default_rng(seed)
    drawn = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
    return {name: x.astype(np.float16) for name, x in drawn.items()} if case.get("half") else drawn


def gradients(step, case):
    return {name: x for name, x in arrays(1 + step, case).items() if name != case.get("gaps") or step % 3}


def changed_rate(step):
    return LR * (1 + math.sin(step))


def ours(case, planned):
    import spmd
    from spmd.optim import Adam, Schedule

    shared = {
        k: x for k, x in case.items() if k in ("beta1", "beta2", "epsilon", "weight_decay", "l2", "clip", "merged")
    }
    groups = {"bias": case.get("bias", {})} | ({case["frozen"]: {"frozen": True}} if "frozen" in case else {})

    def optimizer(rate):
        return Adam(Schedule(LR, case["warmup"], STEPS) if "warmup" in case else rate, groups=groups, **shared)

    def update(params, grads, state, rate):
        return optimizer(rate).update(params, grads, state)

    params, plans = arrays(0, case), {}
    state = optimizer(LR).init(params)
    for step in range(STEPS):
        args = params, (grads := gradients(step, case)), state, changed_rate(step) if "changing" in case else LR
        if planned and len(grads) not in plans:
            plans[len(grads)] = spmd.plan(update, *args, mesh="x=3", layouts={"params.w": "x,_", "params.head": "_,x"})
        params, state = plans.get(len(grads), update)(*args)
    return {name: np.asarray(x) for name, x in (params | state["master"]).items()}


def with_torch(case):
    import torch

    # Torch has no master weights, so it is given the same numbers in float32.
    dtype = torch.float32 if case.get("half") else torch.float64
    params = {
        n: torch.tensor(x, dtype=dtype, requires_grad=n != case.get("frozen")) for n, x in arrays(0, case).items()
    }
    own, betas = case.get("bias", {}), (case.get("beta1", 0.9), case.get("beta2", 0.999))
    bias = {
        "params": [params["bias"]],
        "lr": LR * own.get("lr_scale", 1),
        "betas": (own.get("beta1", betas[0]), betas[1]),
    }
    bias |= {"weight_decay": own["weight_decay"]} if "weight_decay" in own else {}
    optimizer = (torch.optim.AdamW if "weight_decay" in case else torch.optim.Adam)(
        [{"params": [params["w"], params["head"]]}, bias],
        lr=LR,
        betas=betas,
        eps=case.get("epsilon", 1e-8),
        weight_decay=case.get("weight_decay", case.get("l2", 0)),
        foreach=case.get("merged", False),
    )
    rates, schedule = torch.optim.lr_scheduler, None
    if warmup := case.get("warmup"):
        phases = [
            rates.LinearLR(optimizer, 1 / warmup, 1, warmup - 1),
            rates.CosineAnnealingLR(optimizer, STEPS - warmup),
        ]
        schedule = rates.SequentialLR(optimizer, phases, [warmup])
    for step in range(STEPS):
        optimizer.zero_grad()
        for name, grad in gradients(step, case).items():
            params[name].grad = torch.tensor(grad, dtype=dtype) if params[name].requires_grad else None
        for group in optimizer.param_groups if "changing" in case else ():
            group["lr"] = torch.tensor(changed_rate(step), dtype=dtype)
        if "clip" in case:
            torch.nn.utils.clip_grad_norm_(params.values(), case["clip"])
        optimizer.step()
        if schedule:
            schedule.step()
    return {name: x.detach().numpy() for name, x in params.items()}


def with_paddle(case):
    import paddle

    if case.get("half"):
        return None
    # Its multi-tensor update lacks float64.
    own, params, dtype = case.get("bias", {}), {}, "float32" if "merged" in case else "float64"
    for name, x in arrays(0, case).items():
        attr = paddle.ParamAttr(
            initializer=paddle.nn.initializer.Assign(x.astype(dtype)),
            learning_rate=own.get("lr_scale", 1.0) if name == "bias" else 1.0,
            trainable=name != case.get("frozen"),
        )
        params[name] = paddle.create_parameter(x.shape, dtype, attr=attr)
    rate = LR
    if warmup := case.get("warmup"):
        cosine = paddle.optimizer.lr.CosineAnnealingDecay(LR, STEPS - warmup)
        rate = paddle.optimizer.lr.LinearWarmup(cosine, warmup, LR / warmup, LR * (warmup + 1) / warmup)
    settings = {key: case[key] for key in ("beta1", "beta2", "epsilon", "weight_decay") if key in case}
    settings |= {"weight_decay": paddle.regularizer.L2Decay(case["l2"])} if "l2" in case else {}
    settings |= {"grad_clip": paddle.nn.ClipGradByGlobalNorm(case["clip"])} if "clip" in case else {}
    settings |= {"use_multi_tensor": True} if "merged" in case else {}
    groups = list(params.values())
    if "weight_decay" in own:
        groups = [{"params": [params["w"], params["head"]]}, {"params": [params["bias"]], **own}]
    kind = paddle.optimizer.AdamW if "weight_decay" in case else paddle.optimizer.Adam
    optimizer = kind(rate, parameters=groups, **settings)
    for step in range(STEPS):
        optimizer.clear_grad(set_to_zero=False)
        sum((params[name] * paddle.to_tensor(x, dtype)).sum() for name, x in gradients(step, case).items()).backward()
        if "changing" in case:
            optimizer.set_lr(changed_rate(step))
        optimizer.step()
        if warmup:
            rate.step()
    return {name: x.numpy() for name, x in params.items()}


def as_peer(peer):
    results = {name: {"torch": with_torch, "paddle": with_paddle}[peer](case) for name, case in CASES.items()}
    print(json.dumps(results, default=np.ndarray.tolist))


def ask(peer):
    python = peer_python(peer)
    done = subprocess.run([python, __file__, peer], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{peer} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    peers, report, ok = {peer: ask(peer) for peer in BOUNDS}, {}, True
    for name, case in CASES.items():
        runs, start = [ours(case, planned) for planned in (False, True)], arrays(0, case)
        change = max(np.abs(runs[0][key] - start[key]).max() for key in SHAPES)

        def apart(a, b, change=change):
            return float(max(np.abs(a[key] - np.array(b[key])).max() for key in SHAPES) / change)

        report[name] = {p: max(apart(run, x[name]) for run in runs) for p, x in peers.items() if x[name]}
        ok &= all(
            x < (FLOAT32_BOUND if (name, peer) in IN_FLOAT32 else BOUNDS[peer]) for peer, x in report[name].items()
        )
        report[name]["eager_vs_planned"] = apart(*runs)
        print(f"{name:28}", "  ".join(f"{key} {x:.1e}" for key, x in report[name].items()))
    print(json.dumps({"ok": ok, "differences": report}))
    sys.exit(not ok)


if __name__ == "__main__":
    as_peer(sys.argv[1]) if sys.argv[1:] else main()
