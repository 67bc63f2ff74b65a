"""Under torchrun: applies each export to transformers' own model, and compares with the unsharded one."""

import copy
import json
import sys

import torch
import transformers

from spmd.export.torch import Layouts


def difference(actual, expected, floor):
    return ((actual - expected).abs().max() / max(expected.abs().max(), floor)).nan_to_num(1).item()


def compare(config, export):
    torch.manual_seed(0)
    whole = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(config))
    whole, layouts, seen = whole.double().eval(), Layouts(export), {}
    model = layouts.apply(copy.deepcopy(whole))
    with open(export) as file:
        planned = json.load(file)
    optimizers = [torch.optim.AdamW(x.parameters(), 1e-2, eps=1e-3) for x in (model, whole)]
    layouts.prepare(optimizers[0], model)
    ids, errors = torch.randint(whole.config.vocab_size, planned["inputs"]["input_ids"]["shape"]), []
    # The second step has padding, and shows that the first update was right.
    for mask in (None, (torch.arange(ids.shape[1]) < ids.shape[1] - 1 - torch.arange(len(ids))[:, None] % 5).long()):
        labels = ids if mask is None else ids.masked_fill(mask == 0, -100)
        loss, expected = (x(ids, attention_mask=mask, labels=labels, use_cache=False).loss for x in (model, whole))
        for x in (loss, expected):
            x.backward()
        # The true gradient of a key's bias is zero.
        floor = 1e-2 * max(x.grad.abs().max() for x in whole.parameters())
        errors += [
            difference(a.grad.full_tensor(), b.grad, floor) for a, b in zip(model.parameters(), whole.parameters())
        ]
        errors.append(difference(loss, expected, 0))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, x in model.named_parameters():
        seen |= {name: x.placements, f"first.{name}": optimizers[0].state[x]["exp_avg"].placements}
    spelled = {name: [f"Shard({x.dim})" if x.is_shard() else repr(x) for x in found] for name, found in seen.items()}
    return {"error": max(errors), "placements": spelled}


torch.distributed.init_process_group("gloo")
results = [compare(*pair) for pair in zip(sys.argv[1::2], sys.argv[2::2])]
if torch.distributed.get_rank() == 0:
    print(json.dumps(results))
torch.distributed.destroy_process_group()
