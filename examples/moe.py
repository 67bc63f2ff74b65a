"""A mixture-of-experts layer in plain NumPy. The search splits the experts, and sends them tokens by all-to-all.

spmd plan  examples/moe.py:moe --mesh ep=4 --auto
spmd check examples/moe.py:moe --mesh ep=4 --auto
"""

import numpy as np

CAPACITY_FACTOR = 2


def moe(x, router, w_in, w_out):
    """Each token of `x[group, token, hidden]` goes to its best expert, unless that is full for the group."""
    experts = router.shape[1]
    capacity = CAPACITY_FACTOR * x.shape[1] // experts
    scores = np.exp(x @ router)
    chosen = (scores.argmax(-1)[..., None] == np.arange(experts)).astype(x.dtype)
    places = (np.cumsum(chosen, 1) * chosen)[..., None] == np.arange(1, capacity + 1)
    dispatch = places.astype(x.dtype)  # [group, token, expert, place]
    queues = np.einsum("gtep,gth->egph", dispatch, x)
    wide = np.maximum(np.einsum("egph,ehw->egpw", queues, w_in), 0)
    answers = np.einsum("egpw,ewh->egph", wide, w_out)
    gates = scores.max(-1, keepdims=True) / scores.sum(-1, keepdims=True)
    return x + gates * np.einsum("gtep,egph->gth", dispatch, answers)


def moe_args():
    rng = np.random.default_rng(0)
    shapes = (8, 64, 256), (256, 8), (8, 256, 512), (8, 512, 256)
    return [(rng.normal(size=shape) / 16).astype(np.float32) for shape in shapes]
