"""Clusters of common GPUs: the makers' peaks, and the shares of them that training sustains.

These constants come from:

- the A100's first three shares: fitted to the runs of 2021 and 2022, with that time's kernels
- the other shares of products: chosen to match the recent runs, and kernels on an H200
- the H100's links: an all-reduce has a bus bandwidth of 480 GB/s in a node and 340 on 256 GPUs, and a gather 370 in a
  node; measurements in nccl-tests' issue 212 and NCCL's issue 1218. The other links are estimates from those.
- latency of an op; within a node; between nodes: 4, 3, 10 us; estimates, of the size of those in NCCL's `tuning.cc`
- `serial`; slowdown of attention, forward and backward: 0.25; 1.3, 1.5; the kernels on the H200
- `imbalance`, `expert_latency`: 1.1, 50 us for each expert's product; chosen to match the recent runs with experts
"""

from __future__ import annotations

from typing import NamedTuple

from spmd.mesh.cluster import ONE_HOST, Cluster, Device, Link, Peaks


class Gpu(NamedTuple):
    """`wide_flops` is the peak in 32 and 64 bits, and `network` a GPU's bytes per second out of its node.

    `size` is its memory as the maker names it. `switch_rate` is an all-reduce's bytes per second in the switch.
    """

    peaks: Peaks
    shares: Peaks
    wide_flops: float
    network: float
    size: int
    switch_rate: float = 0.0
    ranks_per_node: int = 8
    is_switched: bool = True


HOPPER = Peaks(0.7, 0.64, 0.75, 0.82)
GPUS = {
    "a100": Gpu(Peaks(312e12, 0, 2039e9, 300e9), Peaks(0.82, 0, 0.64, 0.55), 19.5e12, 25e9, 80),
    "h100": Gpu(Peaks(989.4e12, 1978.9e12, 3350e9, 450e9), HOPPER, 66.9e12, 50e9, 80, 275e9),
    "h200": Gpu(Peaks(989.4e12, 1978.9e12, 4800e9, 450e9), HOPPER, 66.9e12, 50e9, 141, 275e9),
    "b200": Gpu(Peaks(2250e12, 4500e12, 7700e9, 900e9), Peaks(0.61, 0.58, 0.75, 0.82), 80e12, 50e9, 180, 480e9),
    "gb200": Gpu(Peaks(2450e12, 4900e12, 8000e9, 900e9), Peaks(0.63, 0.61, 0.75, 0.82), 80e12, 50e9, 186, 480e9, 72),
    "mi300x": Gpu(
        Peaks(1307e12, 2610e12, 5300e9, 448e9), Peaks(0.45, 0.45, 0.75, 0.7), 163.4e12, 50e9, 192, is_switched=False
    ),
}
NETWORK_SHARE, SERIAL = 0.85, 0.25
IMBALANCE, EXPERT_LATENCY = 1.1, 5e-5
# Fused attention spends part of its time on exponentials, which the matrix units do not do.
ATTENTION = (("attention", 1.3), ("attention_grad", 1.5), ("masked_attention", 1.3), ("masked_attention_grad", 1.5))
# A GPU of "80 GB" has 85.5e9 bytes. The context and NCCL's buffers take some, and the allocator leaves gaps.
BYTES_PER_GB, RESERVED, GAPS = 85.5e9 / 80, 5e9, 0.05


def usable(total: float) -> int:
    return int((total - RESERVED) * (1 - GAPS))


def cluster_of(name: str, gpu: Gpu) -> Cluster:
    rates, wide = Peaks(*(x * y for x, y in zip(gpu.peaks, gpu.shares))), gpu.wide_flops * gpu.shares.flops_16bit
    return Cluster(
        within_node=Link(3e-6, rates.link),
        between_nodes=Link(1e-5, gpu.network * NETWORK_SHARE),
        ranks_per_node=gpu.ranks_per_node,
        device=Device(4e-6, rates.bandwidth, rates.flops_16bit, wide, wide, SERIAL, rates.flops_8bit, EXPERT_LATENCY),
        memory=usable(gpu.size * BYTES_PER_GB),
        overlap=True,
        slowdowns=ATTENTION,
        name=name,
        peaks=gpu.peaks,
        switch_rate=gpu.switch_rate,
        is_switched=gpu.is_switched,
        is_segmented=gpu.ranks_per_node > 8,
        imbalance=IMBALANCE,
    )


PRESETS = {ONE_HOST.name: ONE_HOST} | {name: cluster_of(name, gpu) for name, gpu in GPUS.items()}
