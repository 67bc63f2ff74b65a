"""On gloo ranks: ways to train a model with `Layouts`, each beside the unsharded model.

    torch_cases.py FOLDER [GLOB]

FOLDER holds the exports. The last line gives, for each case, the largest difference or the error that it raised.
"""

import copy
import fnmatch
import gc
import json
import sys
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from torch import distributed, optim
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from spmd.export.torch import Layouts

FOLDER = Path(sys.argv[1])
ADAMW = partial(optim.AdamW, lr=1e-2, eps=1e-3)


def fresh(export, before=lambda model: None, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(FOLDER / export.split("-")[0])
    whole = transformers.AutoModelForCausalLM.from_config(config, **options).train()
    before(whole)
    layouts = Layouts(FOLDER / f"{export}.json", "cpu")
    return layouts, layouts.apply(copy.deepcopy(whole)), whole


planned_once = cache(fresh)


def models(export, **options):
    """The layouts, the model under them, and the unsharded model. One that is not changed serves many cases."""
    if options:
        return fresh(export, **options)
    layouts, model, whole = planned_once(export)
    model.train().zero_grad()
    model.load_state_dict(whole.state_dict())
    return layouts, model, copy.deepcopy(whole)


def batch(seed):
    return torch.randint(61, (4, 8), generator=torch.Generator().manual_seed(seed))


def loss_of(model, ids, **options):
    return model(**{"input_ids": ids, "labels": ids, "use_cache": False} | options).loss


def gathered(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def difference(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return max((gathered(a) - b).abs().max().nan_to_num(1).item() for a, b in pairs)


def plain_step(model, optimizer, seed):
    loss_of(model, batch(seed)).backward()
    optimizer.step()


def trained(export, make=ADAMW, step=plain_step, prepare=True, **options):
    """How far apart the weights are after three steps."""
    layouts, *both = models(export, **options)
    optimizers = [make(x.parameters()) for x in both]
    if prepare:
        layouts.prepare(optimizers[0], both[0])
    for model, optimizer in zip(both, optimizers):
        for seed in range(3):
            step(model, optimizer, seed)
            optimizer.zero_grad()
    for name, x in both[0].named_parameters() if prepare else ():
        state = optimizers[0].state[x]
        assert not state or state["exp_avg"].placements == layouts.placements(f"first.{name}"), name
    return difference(*(x.parameters() for x in both))


def clipped(clip, model, optimizer, seed):
    for part in (seed, seed + 10):
        loss_of(model, batch(part)).backward()
    clip(model.parameters())
    optimizer.step()


def scaled(model, optimizer, seed):
    scaler = torch.amp.GradScaler("cpu")
    # The second step overflows, in a row of the embedding that only one rank holds.
    scaler.scale(loss_of(model, batch(seed))).backward()
    if seed == 1:
        grad = next(model.parameters()).grad
        if not isinstance(grad, DTensor) or distributed.get_rank() == 0 or grad.placements[0].is_replicate():
            (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0] = torch.inf
    scaler.step(optimizer)


def with_defaults(model, optimizer, seed):
    model(batch(seed), labels=batch(seed)).loss.backward()
    optimizer.step()


def checkpointing(reentrant, model):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def freeze_some(model):
    for x in list(model.parameters())[::2]:
        x.requires_grad_(False)


def own_batch(call):
    layouts, model, _ = models("llama-zero")
    call(layouts, model, distributed.get_rank())
    return 1


def optimizer_made_first():
    layouts, _, whole = models("llama-zero")
    both = copy.deepcopy(whole), whole
    optimizers = [ADAMW(x.parameters()) for x in both]
    layouts.apply(both[0])
    for model, optimizer in zip(both, optimizers):
        plain_step(model, optimizer, 0)
    return difference(*(x.parameters() for x in both))


def resumed(order, make=ADAMW):
    """A new optimizer takes over after one step. It is prepared before or after it is loaded."""
    layouts, *both = models("llama-zero")
    for model in both:
        prepare = partial(layouts.prepare, model=model) if model is both[0] else lambda x: x
        first, second = prepare(make(model.parameters())), make(model.parameters())
        plain_step(model, first, 0)
        first.zero_grad()
        for action in (prepare, lambda x, old=first: x.load_state_dict(old.state_dict()))[::order]:
            action(second)
        plain_step(model, second, 1)
    return difference(*(x.parameters() for x in both))


def saved(export, gather=True):
    _, model, whole = models(export)
    state = {name: x.full_tensor() for name, x in model.state_dict().items()} if gather else None
    model.save_pretrained(FOLDER / f"saved-{export}", state_dict=state)
    distributed.barrier()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / f"saved-{export}")
    return difference(loaded.parameters(), whole.parameters())


def loaded():
    _, model, whole = models("llama-fsdp")
    with torch.no_grad():
        for x in whole.parameters():
            x.mul_(2)
    model.load_state_dict(whole.state_dict())
    return difference(model.parameters(), whole.parameters())


def generated():
    _, *both = models("llama-tp")
    return difference(*([x.eval().generate(batch(0), max_new_tokens=2, do_sample=False)] for x in both))


def applied_twice():
    layouts, model, _ = models("llama-zero")
    layouts.apply(model)
    return 1


def foreign_optimizer():
    layouts, model, whole = models("llama-zero")
    layouts.prepare(ADAMW(whole.parameters()), model)
    return 1


CASES = {
    "own batches": partial(own_batch, lambda _, model, rank: loss_of(model, batch(rank))),
    "own batches of other lengths": partial(own_batch, lambda _, model, rank: loss_of(model, batch(0)[:, rank:])),
    "own labels": partial(own_batch, lambda _, model, rank: loss_of(model, batch(0), labels=batch(rank))),
    "own batches, sharded": partial(own_batch, lambda layouts, _, rank: layouts.shard(batch(rank), "input_ids")),
    "checkpointing": partial(trained, "llama-fsdp", before=partial(checkpointing, False)),
    "checkpointing, reentrant": partial(trained, "llama-fsdp", before=partial(checkpointing, True)),
    "frozen": partial(trained, "llama-fsdp", before=freeze_some),
    "eager attention": partial(trained, "llama-tp", attn_implementation="eager"),
    "default arguments": partial(trained, "llama-tp", step=with_defaults),
    "optimizer made first": optimizer_made_first,
    "prepared, then loaded": partial(resumed, 1),
    "loaded, then prepared": partial(resumed, -1),
    "fused, prepared, then loaded": partial(resumed, 1, partial(ADAMW, fused=True)),
    "save_pretrained": partial(saved, "llama-fsdp", gather=False),
    "save_pretrained, gathered": partial(saved, "llama-fsdp"),
    "save_pretrained, gathered and tied": partial(saved, "qwen2-tp"),
    "load_state_dict": loaded,
    "generate": generated,
    "applied twice": applied_twice,
    "another model's optimizer": foreign_optimizer,
    "RMSprop prepared": partial(trained, "llama-zero", optim.RMSprop),
}
for export in ("llama-zero", "qwen2-zero", "qwen2-fsdp", "qwen2-tp"):
    for option in ("fused", "foreach", "amsgrad", "maximize"):
        CASES[f"{option}, {export}"] = partial(trained, export, partial(ADAMW, **{option: True}))
    CASES[f"fused, unprepared, {export}"] = partial(trained, export, partial(ADAMW, fused=True), prepare=False)
    CASES[f"L2, {export}"] = partial(trained, export, partial(optim.Adam, lr=1e-2, eps=1e-3, weight_decay=0.1))
    for name, make in {
        "SGD": partial(optim.SGD, lr=0.1, momentum=0.9),
        "fused SGD": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
        "RMSprop": partial(optim.RMSprop, eps=1e-2),
        "Adagrad": partial(optim.Adagrad, eps=1e-2),
        "Adafactor": optim.Adafactor,
    }.items():
        CASES[f"{name}, {export}"] = partial(trained, export, make, prepare=False)
    for name, clip in {
        "norm": partial(clip_grad_norm_, max_norm=0.1),
        "foreach": partial(clip_grad_norm_, max_norm=0.1, foreach=True),
        "largest": partial(clip_grad_norm_, max_norm=0.01, norm_type="inf"),
        "value": partial(clip_grad_value_, clip_value=1e-3),
    }.items():
        CASES[f"accumulated, clipped by {name}, {export}"] = partial(trained, export, step=partial(clipped, clip))
    CASES[f"GradScaler, {export}"] = partial(trained, export, step=scaled)
    CASES[f"GradScaler, fused, {export}"] = partial(trained, export, partial(ADAMW, fused=True), step=scaled)


def outcome(case):
    try:
        return case()
    except Exception as error:
        return f"{type(error).__module__}.{type(error).__name__}: {error}"


gc.freeze()
distributed.init_process_group("gloo")
outcomes = {name: outcome(case) for name, case in CASES.items() if fnmatch.fnmatch(name, [*sys.argv, "*"][2])}
distributed.all_gather_object(everyone := [None] * distributed.get_world_size(), outcomes)
if distributed.get_rank() == 0:
    print(json.dumps(everyone), flush=True)
distributed.destroy_process_group()
