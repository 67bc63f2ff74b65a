"""`parallel_cases.py MESH FOLDER NAME...`. Rank 0 prints how each case ended, as JSON.

Without torchrun it exports each architecture once, and then forks the ranks of each of several meshes.
"""

import copy
import gc
import json
import os
import shutil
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
from torch.utils.data import DistributedSampler
from transformers import AutoConfig, AutoModelForCausalLM

import spmd
from spmd.mesh.process_mesh import parse_mesh
from spmd.runtime.torch.communicator import of_default_group
from spmd.torch import local_batch, parallel, parallelize

MESH, FOLDER, *NAMES = sys.argv[1:]
# Bytes are dear and ops are slow there, so that even a small model is worth splitting.
CLUSTER = Path(FOLDER, "cluster.toml")
NAMED, EXPORTS = {"strategy": "fsdp+tp+sp"}, {}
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


@contextmanager
def exported_once(calls):
    """For several plans of one model. An export takes most of the time."""
    export = parallel.ModuleCall

    def first(*arguments):
        calls[:] = calls or [export(*arguments)]
        return copy.copy(calls[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel, "ModuleCall", first)
        yield


def architecture(name, *strategies):
    plain, batch = architectures.built(name)
    models = []
    # A model with no attention has nothing for tp to split.
    named = {"strategy": "fsdp", "mesh": f"fsdp={dist.get_world_size()}"} if name == "resnet" else NAMED
    with exported_once(EXPORTS.setdefault(name, [])):
        for options in [{"strategy": x} for x in strategies] or ({"time_limit": 0.1}, named):
            options = {"mesh": MESH, "cluster": CLUSTER, "optimizer": False} | options
            models.append(parallelize(copy.deepcopy(plain), batch, **options))
    (wanted := plain(**batch)).loss.backward()
    for model in models:
        assert [n for n, _ in model.named_parameters()] == [n for n, _ in plain.named_parameters()]
        with counted() as received:
            (found := model(**batch)).loss.backward()
        assert type(found) is type(wanted) and type(found.loss) is torch.Tensor
        assert_close([found.loss], [wanted.loss])
        assert_close([found.logits], [wanted.logits])
        assert_close(grads(model), grads(plain))
        assert_close([found.loss, *by_name(model)], [wanted.loss, *by_name(plain)])
        assert_receives_its_plan(model, received)


def by_name(model):
    return [x for _, x in sorted(model.named_buffers(), key=lambda pair: pair[0])]


def mlp(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 15), nn.GELU(), *more, nn.Linear(15, 3)), torch.randn(8, 6)


def case_training_with_a_smaller_last_batch():
    model, batch = architectures.built("qwen3")
    models = pair(model, batch, layouts=SPLIT)
    for each in models:
        adam = torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-4, fused=True)
        for rows in (4, 4, 3):
            each(**{name: x[:rows] for name, x in batch.items()}).loss.backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.5)
            adam.step()
            adam.zero_grad()
    assert_close(*([*each.parameters()] for each in models))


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


def case_a_distributed_samplers_batch_stays_split():
    model, batch = architectures.built("llama")
    plain, rows = copy.deepcopy(model), [*DistributedSampler(range(architectures.BATCH), shuffle=False)]
    own = local_batch({name: x[rows] for name, x in batch.items()})
    model = parallelize(model, own, mesh=MESH, strategy="fsdp")
    found, wanted = model(**own).loss, plain(**batch).loss
    (found + wanted).backward()
    assert_close([found, *grads(model)], [wanted, *grads(plain)])
    assert not [x for x in model.spmd_plan.collectives if x.tensor.startswith("inputs")]


def case_the_collectives_that_nccl_would_run():
    communicator = of_default_group(torch.device("cpu"))
    communicator.gathers_and_scatters = True
    try:
        architecture("gpt2", "tp+sp", "fsdp")
    finally:
        communicator.gathers_and_scatters = False


def case_a_model_that_exports_in_the_order_of_a_set():
    architecture("gemma3", "fsdp")


def case_experts_with_their_balancing_loss():
    plain, batch = architectures.built("mixtral")
    if dist.get_rank() == 0:
        plain.save_pretrained(Path(FOLDER, "mixtral"))
    dist.barrier()
    model = parallelize(
        copy.deepcopy(plain).to("meta"), batch, mesh=MESH, strategy="ep", weights=Path(FOLDER, "mixtral")
    )
    found, wanted = model(**batch).loss, plain(**batch).loss
    (found + wanted).backward()
    assert_close([found, *grads(model)], [wanted, *grads(plain)])
    assert model.model.layers[0].mlp.experts.down_proj.placements == (Shard(0),)


def case_a_nan_survives_a_maximum_over_ranks():
    model = parallelize(Largest(), (x := torch.zeros(8, 4),), mesh=MESH, strategy="dp")
    x[-1, 0] = x[0, 1] = torch.nan
    assert model(x).isnan().tolist() == [True, True, False, False]


class Largest(nn.Module):
    def forward(self, x):
        return x.amax(0)


def case_a_model_on_the_meta_device_reads_its_blocks():
    plain, batch = architectures.built("qwen3")
    if dist.get_rank() == 0:
        plain.save_pretrained(Path(FOLDER, "qwen3"), max_shard_size="30KB")
    dist.barrier()

    def empty(**changes):
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(Path(FOLDER, "qwen3"), **changes))

    model = parallelize(empty(use_cache=True), batch, mesh=MESH, strategy="fsdp", weights=Path(FOLDER, "qwen3"))
    assert_close([model(**batch).loss, *model.parameters()], [plain(**batch).loss, *plain.parameters()])
    one = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    for changes, cause in (
        (one, "has no place"),
        ({"attention_bias": True}, "has no tensor"),
        ({"head_dim": 4}, " as "),
    ):
        with pytest.raises(spmd.Error, match=cause):
            parallelize(empty(**changes), batch, mesh=MESH, weights=Path(FOLDER, "qwen3"))


def case_a_model_with_no_weights_is_filled_afterwards():
    (plain, x), (model, _) = mlp(), mlp()
    model = parallelize(model.to("meta"), (x,), mesh=MESH, strategy="fsdp").to_empty(device="cpu")
    model.load_state_dict(plain.state_dict())
    assert_close([model(x)], [plain(x)])


def case_gradient_checkpointing_drops_what_is_inside_the_layers():
    model, batch = architectures.built("qwen3")
    batch = {name: x.repeat(16, 1) for name, x in batch.items()}
    kept = parallelize(copy.deepcopy(model), batch, mesh=MESH, strategy="fsdp", optimizer=False)
    model.gradient_checkpointing_enable()
    models = pair(model, batch, strategy="fsdp")
    for each in models:
        each(**batch).loss.backward()
    assert_close(*map(grads, models))
    assert model.spmd_plan.peak_bytes < 0.9 * kept.spmd_plan.peak_bytes


def case_the_optimizers_memory_counts():
    peaks = []
    for optimizer in (False, True):
        model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
        parallelize(model, (torch.ones(2, 256),), mesh=MESH, strategy="dp", optimizer=optimizer)
        peaks.append(model.spmd_plan.peak_bytes)
    assert peaks[1] - peaks[0] >= 2 * sum(x.nbytes for x in model.parameters()) * 0.9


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


def real(name):
    """Three steps beside the unsharded model, then a checkpoint that a mesh of another shape loads."""
    kind, fused, batch = architectures.pretrained(name)
    config = AutoConfig.from_pretrained(name, dtype=torch.float32)

    def sharded(mesh, **options):
        with torch.device("meta"):
            return parallelize(kind.from_config(config).eval(), batch, mesh=mesh, weights=name, **options)

    def losses(model, fused):
        adam = torch.optim.AdamW(model.parameters(), 1e-5, fused=fused)
        for _ in range(3):
            (loss := model(**batch).loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
            adam.zero_grad()
            yield loss

    with exported_once([]):
        model, other = sharded(MESH, time_limit=0.1), sharded(f"fsdp={dist.get_world_size()},tp=1", strategy="fsdp")
    with counted() as received:
        found = [*losses(model, fused)]
    assert_receives_its_plan(model, [x / 3 for x in received])
    dcp.save(model.state_dict(), storage_writer=dcp.FileSystemWriter(folder := Path(FOLDER, name), sync_files=False))
    dcp.load(other.state_dict(), checkpoint_id=folder)
    assert all(torch.equal(whole(x), whole(y)) for x, y in zip(model.parameters(), other.parameters()))
    del model, other
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        assert_close(found, [*losses(kind.from_pretrained(name, dtype=torch.float32), fused=True)])
        assert abs(found[2] - found[0]) > 1e-3 * found[0]


def outcome(name):
    try:
        if name.split(":")[0] in architectures.NAMES:
            architecture(*name.split(":"))
        else:
            real(name) if "/" in name else globals()[f"case_{name}"]()
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return "ok"


def run_cases():
    outcomes = {name: outcome(name) for name in NAMES}
    if dist.get_rank() == 0:
        print(json.dumps(outcomes), flush=True)
    dist.destroy_process_group()


def run_forked(rank, ranks):
    dist.init_process_group("gloo", f"file://{FOLDER}/store-{ranks}", rank=rank, world_size=ranks)
    run_cases()


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(50_000)
    if "RANK" in os.environ:
        run_cases()
        sys.exit()
    for name in NAMES:
        model, batch = architectures.built(name)
        EXPORTS[name] = [parallel.ModuleCall(model, model.forward, batch)]
    gc.freeze()
    for MESH in MESH.split():  # noqa: B020
        torch.multiprocessing.start_processes(run_forked, (n := parse_mesh(MESH).size,), n, start_method="fork")
