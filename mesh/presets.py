"""The clusters that have names. Each rate is the maker's peak times the share of it that real kernels reach."""

from __future__ import annotations

from typing import NamedTuple

from spmd.mesh.cluster import ONE_HOST, Cluster, Device, Link


class Rates(NamedTuple):
    """FLOP/s of matrix products, and bytes per second; or the shares of them that are sustained."""

    matmul: float
    memory: float
    nvlink: float
    network: float


# docs/clusters.md says what each of these was fitted to.
A100_PEAKS, A100_SHARES = Rates(312e12, 2039e9, 300e9, 25e9), Rates(0.82, 0.64, 0.55, 0.9)
H100_PEAKS, H100_SHARES = Rates(989.4e12, 3350e9, 450e9, 50e9), Rates(0.71, 0.75, 0.75, 0.9)
SERIAL = 0.25
# Fused attention spends part of its time on exponentials, which the matrix units do not do.
ATTENTION = (("attention", 1.3), ("attention_grad", 1.5), ("masked_attention", 1.3), ("masked_attention_grad", 1.5))


def node_of_eight(name: str, peaks: Rates, shares: Rates, wide_flops: float) -> Cluster:
    """`wide_flops` is the peak in 32 and 64 bits."""
    rates, wide = Rates(*(peak * share for peak, share in zip(peaks, shares))), wide_flops * shares.matmul
    return Cluster(
        within_node=Link(3e-6, rates.nvlink),
        between_nodes=Link(1e-5, rates.network),
        ranks_per_node=8,
        device=Device(4e-6, rates.memory, rates.matmul, wide, wide, SERIAL),
        memory=80 * 10**9,
        overlap=True,
        slowdowns=ATTENTION,
        name=name,
        peak_flops=peaks.matmul,
    )


PRESETS = {
    cluster.name: cluster
    for cluster in (
        ONE_HOST,
        node_of_eight("a100", A100_PEAKS, A100_SHARES, 19.5e12),
        node_of_eight("h100", H100_PEAKS, H100_SHARES, 66.9e12),
    )
}
