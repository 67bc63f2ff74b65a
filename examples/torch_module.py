"""A PyTorch module, planned from the command line or trained under torchrun.

spmd plan examples/torch_module.py:model --mesh x=2 --auto
torchrun --nproc-per-node 2 examples/torch_module.py
"""

import torch
from torch import nn

import spmd.torch

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.LayerNorm(1024), nn.Linear(1024, 10))


def model_args():
    return (torch.randn(512, 256),)


if __name__ == "__main__":
    (x,), labels = model_args(), torch.randint(10, (512,))
    model = spmd.torch.parallelize(model, (x,), mesh="x=2")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(20):
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if torch.distributed.get_rank() == 0:
        print(model.spmd_plan.summary(), f"loss {loss.item():.3f}", sep="\n")
    torch.distributed.destroy_process_group()
