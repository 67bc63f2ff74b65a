"""One rank of 64 takes a whole step of Llama-3 8B on the meta device. The last line is JSON.

A meta tensor has no value for the host to wait for. Every op on a CPU tensor is noted, since a GPU would take some.
"""

import json
from collections import Counter

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import spmd.torch
from spmd.train.defaults import PRESETS


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        devices = {x.device.type for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)}
        self.ops[f"{op.name()} on {'+'.join(sorted(devices))}"] += 1
        return result


dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=9, world_size=64)
with torch.device("meta"):
    config = transformers.AutoConfig.for_model(**PRESETS["llama3-8b"])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    batch = dict.fromkeys(("input_ids", "labels"), torch.zeros(16, 8192, dtype=torch.long))
spmd.torch.parallelize(model, batch, mesh="fsdp=8,tp=8", strategy="fsdp+tp+sp", cluster="h100")
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
# The first call puts the plan's constants on the device.
model(**batch).loss.backward()
model.zero_grad()
with Noting() as noted:
    (loss := model(**batch).loss).backward()
torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
optimizer.step()
shares = [x.grad.to_local().numel() / x.numel() for x in model.parameters() if x.ndim == 2]
kinds = Counter(x.kind for x in model.spmd_plan.collectives)
print(json.dumps({"loss": loss.device.type, "ops": noted.ops, "shares": [*{*shares}], "planned": kinds}))
