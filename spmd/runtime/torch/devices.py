"""This process's device and process group, and the cluster that a plan for them is priced on."""

from __future__ import annotations

import atexit
import os
import re
import socket
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from spmd.errors import Error
from spmd.mesh.cluster import ONE_HOST, Cluster, Link
from spmd.mesh.presets import PRESETS, usable
from spmd.runtime.communicator import Communicator

# As measured between the ops of two busy ranks on one host. gloo has sockets and threads, where MPI has shared memory.
GLOO = replace(ONE_HOST, name="cpu over gloo", within_node=Link(2e-3, 1.3e9), reduction_starts=1)
LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def own_device(device: Any, rank: int = 0) -> Any:
    """Unless the device has a number, a host's ranks take its GPUs in turn."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise Error(f"{device!r} is no device. Give cpu or cuda.") from None
    if device.type not in ("cpu", "cuda", "meta"):
        raise Error(f"spmd does not run on {device.type}. Give cpu or cuda.")
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise Error(f"PyTorch {torch.__version__} finds no GPU. Install a build for CUDA, or run on the CPU.")
        local = next((int(os.environ[name]) for name in LOCAL_RANKS if name in os.environ), rank)
        device = torch.device("cuda", local % torch.cuda.device_count() if device.index is None else device.index)
        torch.cuda.set_device(device)
    return device


def cluster_of(device: Any) -> Cluster:
    """For a GPU, the preset that has its name, or else that of an A100, with the GPU's own memory."""
    if device.type != "cuda":
        return GLOO
    gpu = torch.cuda.get_device_properties(device)
    preset = next((x for name, x in PRESETS.items() if name in re.split(r"\W", gpu.name.lower())), PRESETS["a100"])
    return replace(preset, memory=usable(gpu.total_memory), ranks_per_node=torch.cuda.device_count())


def join(device: Any, **options: Any) -> None:
    """Starts the default process group. Tensors on the host go through gloo in any case."""
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", **options)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def join_from(host: Communicator, size: int, device: Any) -> None:
    """The ranks of an MPI job find each other. The store has no password, so on one host only that can reach it."""
    (rank,), is_one_host = host.ranks, len({*getattr(host, "hosts", (0, 1))}) == 1
    name = "127.0.0.1" if is_one_host else host.announce(0, socket.gethostname())
    if rank:
        store = dist.TCPStore(name, int(host.announce(0, "")), size)
    else:
        listener = socket.create_server((name * is_one_host, 0), backlog=size)
        port = int(host.announce(0, str(listener.getsockname()[1])))
        store = dist.TCPStore(name, port, size, is_master=True, master_listen_fd=listener.detach())
    join(device, store=store, rank=rank, world_size=size)
