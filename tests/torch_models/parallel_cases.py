"""Runs under torchrun: `parallel_cases.py MESH FOLDER NAME...`. Rank 0 prints how each case ended, as JSON."""

import copy
import json
import sys
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import architectures
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import spmd
from spmd.torch import parallelize

MESH, FOLDER, *NAMES = sys.argv[1:]
# Bytes are dear and ops are slow there, so that even a small model is worth splitting.
CLUSTER = Path(FOLDER, "cluster.toml")
SPLIT = {"*.weight": f"{MESH.partition('=')[0]},..."}


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_close(found, wanted, tolerance=1e-4):
    """Relative to the largest of all the wanted tensors."""
    found, wanted = ([x if x is None else whole(x).detach().double() for x in side] for side in (found, wanted))
    assert [x is None for x in found] == [x is None for x in wanted]
    largest = max(x.abs().max() for x in wanted if x is not None)
    for x, y in zip(found, wanted):
        assert x is None or (x.shape == y.shape and (x - y).abs().max() <= tolerance * largest)


def grads(model):
    return [x.grad for x in model.parameters()]


def pair(model, inputs, **options):
    plain = copy.deepcopy(model)
    return parallelize(model, inputs, mesh=MESH, cluster=CLUSTER, time_limit=0.3, optimizer=False, **options), plain


@contextmanager
def counted():
    """Yields a list for the bytes that each of the library's calls receives, an all-reduce's as in a ring."""

    def others(group):
        return 1 - 1 / dist.get_world_size(group)

    sizes = {
        "all_reduce": lambda x, group, async_op: 2 * x.nbytes * others(group),
        "all_gather_single": lambda whole, own, group, async_op: whole.nbytes - own.nbytes,
        "reduce_scatter_single": lambda own, whole, group, async_op: whole.nbytes - own.nbytes,
        "batch_isend_irecv": lambda posts: sum(x.tensor.nbytes for x in posts if x.op is dist.irecv),
    }
    received = []

    def noting(name, function, *args, **options):
        # The checks before a call are no part of its plan, and block.
        received.extend([sizes[name](*args, **options)] if options.get("async_op") or "batch" in name else [])
        return function(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in sizes:
            patch.setattr(dist, name, partial(noting, name, getattr(dist, name)))
        yield received


def assert_receives_its_plan(model, received):
    dist.all_reduce(most := torch.tensor(float(sum(received))), dist.ReduceOp.MAX)
    assert 0 < float(most) == pytest.approx(model.spmd_plan.bytes_received, rel=0.02)


def architecture(name, strategy=None):
    model, batch = architectures.built(name)
    model, plain = pair(model, batch, strategy=strategy)
    assert [n for n, _ in model.named_parameters()] == [n for n, _ in plain.named_parameters()]
    with counted() as received:
        found, wanted = model(**batch), plain(**batch)
        for result in (found, wanted):
            result.loss.backward()
    assert type(found) is type(wanted) and type(found.loss) is torch.Tensor
    assert_close([found.loss], [wanted.loss])
    assert_close([found.logits], [wanted.logits])
    assert_close(grads(model), grads(plain))
    assert_close([found.loss, *model.buffers()], [wanted.loss, *plain.buffers()])
    assert_receives_its_plan(model, received)


def mlp(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 15), nn.GELU(), *more, nn.Linear(15, 3)), torch.randn(8, 6)


def training(**optimizer):
    model, batch = architectures.built("qwen3")
    models = pair(model, batch, layouts=SPLIT)
    for each in models:
        adam = torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-4, **optimizer)
        for rows in (4, 4, 3):
            each(**{name: x[:rows] for name, x in batch.items()}).loss.backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.5)
            adam.step()
            adam.zero_grad()
    assert_close(*([*each.parameters()] for each in models))


def case_training_with_a_smaller_last_batch():
    training()


def case_training_with_a_fused_optimizer():
    training(fused=True)


def case_a_loss_outside_and_a_gradient_for_the_input():
    model, x = mlp()
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    models = pair(model, (x,), layouts=SPLIT)
    for each, own in zip(models, inputs):
        # Two calls before the backward pass, and a write to a result.
        (each(own).mul_(2).square().sum() + each(-own).sum()).backward()
    assert_close(*([own.grad, *grads(each)] for each, own in zip(models, inputs)))


def case_a_gradient_for_the_logits_beside_the_loss():
    model, batch = architectures.built("gpt2")
    models = pair(model, batch)
    for each in models:
        result = each(**batch)
        (result.loss + whole(result.logits).square().mean()).backward()
    assert_close(*map(grads, models))


def case_dropout_and_modes():
    model, x = mlp(nn.Dropout(0.5))
    model, plain = pair(model, (x,), layouts=SPLIT)
    torch.manual_seed(dist.get_rank())
    first, second = model(x), model(x)
    dist.broadcast(of_rank_0 := first.detach().clone(), 0)
    assert torch.equal(first, of_rank_0) and not torch.equal(first, second)
    first.sum().backward()
    # The output is linear in the last weight, so this holds only if the backward pass has the same mask.
    last = [whole(model[-1].weight), whole(model[-1].weight.grad), whole(model[-1].bias)]
    assert_close([(last[0] * last[1]).sum() + len(x) * last[2].sum()], [first.sum()])
    state = torch.get_rng_state()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close([found := model.eval()(x)], [plain.eval()(x)])
            assert not found.requires_grad
    assert torch.equal(state, torch.get_rng_state())


def case_autocast():
    model, x = mlp()
    models = pair(model, (x,), layouts=SPLIT)
    with torch.autocast("cpu", torch.bfloat16):
        found, wanted = (each(x) for each in models)
    assert found.dtype == wanted.dtype == torch.bfloat16
    for y in (found, wanted):
        y.float().square().sum().backward()
    assert_close([found], [wanted], 2e-2)
    assert_close(*map(grads, models), 2e-2)


GAIN = 1.0


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused, self.frozen = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6).requires_grad_(False)
        self.scale, self.shift, self.calls = 1.0, torch.zeros(6), None

    def forward(self, x, power=1):
        if self.calls is not None:
            self.calls += 1
        return {"y": self.frozen(self.used(x)) ** power * self.scale * GAIN + self.shift, "note": "text"}


def case_changes_between_calls():
    torch.manual_seed(0)
    x = torch.randn(8, 6)
    models = pair(Odd(), (x,))
    changes = (
        lambda model: None,
        lambda model: setattr(model, "scale", 3.0),
        lambda model: model.shift.add_(1),
        lambda model: globals().update(GAIN=2.0),
        lambda model: model.used.register_forward_hook(lambda module, args, y: -y),
        lambda model: model.frozen.requires_grad_(),
    )
    for power, change in enumerate(changes):
        results = [(change(each), each(x, power=1 + power % 2))[1] for each in models]
        for result in results:
            assert result["note"] == "text"
            result["y"].sum().backward()
        assert_close(*([result["y"]] for result in results))
        assert_close(*map(grads, models))


def case_a_copy_runs_on_its_own_parameters():
    model, x = mlp()
    models = pair(model, (x,), layouts=SPLIT)
    copies = [*map(copy.deepcopy, models)]
    for each in models:
        each(x).square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    for found, wanted in (models, copies):
        assert_close([found(x)], [wanted(x)])


def case_each_rank_feeds_its_share():
    model, x = mlp()
    mesh, plain = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("x",)), copy.deepcopy(model)
    share = DTensor.from_local(x.chunk(dist.get_world_size())[dist.get_rank()], mesh, [Shard(0)])
    assert_close([parallelize(model, (share,), mesh=mesh)(share)], [plain(x)])


def case_a_checkpoint_loads_into_other_layouts():
    (model, x), (other, _) = mlp(), mlp()
    nn.init.normal_(other[0].weight)
    model, other = parallelize(model, (x,), mesh=MESH, layouts=SPLIT), parallelize(other, (x,), mesh=MESH)
    dcp.save(model.state_dict(), checkpoint_id=Path(FOLDER, "checkpoint"))
    dcp.load(other.state_dict(), checkpoint_id=Path(FOLDER, "checkpoint"))
    assert_close([other(x)], [model(x)])


def case_refusals():
    def refused(message, function, *args, **options):
        with pytest.raises(spmd.Error, match=message):
            function(*args, **options)

    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    class Spectral(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x.T @ x)

    model, x = mlp()
    (counting := Odd()).calls = 0
    refused("must not branch", parallelize, Branching(), (x,), mesh=MESH)
    refused(r"parallel_cases.py:\d+: spmd has no rule for aten._linalg_eigh", parallelize, Spectral(), (x,), mesh=MESH)
    refused("sets calls", parallelize, counting, (x,), mesh=MESH)
    refused("has 64 ranks", parallelize, model, (x,), mesh="x=64")
    refused("no strategy zero", parallelize, model, (x,), mesh=f"dp={dist.get_world_size()}", strategy="zero")
    early = torch.optim.SGD(model.parameters(), 0.1)
    parallelize(model, (x,), mesh=MESH)
    refused("Make it after", early.step)
    refused("already a DTensor", parallelize, model, (x,), mesh=MESH)
    refused("different inputs", model, x + dist.get_rank())
    refused("different shapes", model, x[dist.get_rank() :])


def outcome(name):
    try:
        architecture(*name.split(":")) if name.split(":")[0] in architectures.NAMES else globals()[f"case_{name}"]()
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return "ok"


if __name__ == "__main__":
    outcomes = {name: outcome(name) for name in NAMES}
    if dist.get_rank() == 0:
        print(json.dumps(outcomes))
    dist.destroy_process_group()
