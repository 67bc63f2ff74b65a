"""The clusters that have names. Each rate is the maker's peak times the share of it that real kernels reach."""

from __future__ import annotations

from spmd.mesh.cluster import ONE_HOST, Cluster, Device, Link

MATMUL_SHARE, MEMORY_SHARE, NVLINK_SHARE, NETWORK_SHARE = 0.75, 0.85, 0.75, 0.9
# Fused attention spends part of its time on exponentials, which the matrix units do not do.
ATTENTION = (("attention", 1.3), ("attention_grad", 1.5))


def _node_of_eight(
    name: str, flops: tuple[float, float, float], memory: float, nvlink: float, network: float
) -> Cluster:
    return Cluster(
        within_node=Link(3e-6, nvlink * NVLINK_SHARE),
        between_nodes=Link(1e-5, network * NETWORK_SHARE),
        ranks_per_node=8,
        device=Device(4e-6, memory * MEMORY_SHARE, *(peak * MATMUL_SHARE for peak in flops)),
        memory=80 * 10**9,
        overlap=True,
        slowdowns=ATTENTION,
        name=name,
    )


PRESETS = {
    cluster.name: cluster
    for cluster in (
        ONE_HOST,
        _node_of_eight("a100", (312e12, 19.5e12, 19.5e12), memory=2039e9, nvlink=300e9, network=25e9),
        _node_of_eight("h100", (989.4e12, 66.9e12, 66.9e12), memory=3350e9, nvlink=450e9, network=50e9),
    )
}
