"""`spmd calibrate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from spmd.cli import options
from spmd.cli.output import become_ranks, say, say_json
from spmd.files import replacing
from spmd.launch.environment import launched_rank, ranks_text


def calibrate(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The profile to write, TOML or JSON.")] = Path(
        "cluster.toml"
    ),
    ranks: Annotated[int, typer.Option(min=1, help="How many ranks to start, unless under mpirun.")] = 2,
    runs: Annotated[int, typer.Option(min=1, max=200, help="How often each probe is timed.")] = 4,
    json: options.Json = False,
) -> None:
    """Measure this machine, and write a profile of it for --cluster."""
    from spmd.destinations import refuse_clashes, require_writable

    if not launched_rank():
        require_writable(out, "--out")
        refuse_clashes({"--out": out}, [])
    become_ranks(ranks, virtual=False)
    from spmd.api.host_memory import host_memory
    from spmd.launch.world import nodes_of_job
    from spmd.mesh.cluster import Cluster
    from spmd.mesh.profiles import as_profile, write_profile
    from spmd.report.text import size_text, time_text
    from spmd.sim.calibration import fit
    from spmd.train.probes import samples

    nodes, per_node = (1, 1) if launched_rank() is None else nodes_of_job()
    say(f"Timing small training runs on {ranks_text(nodes * per_node)}.")
    memory = host_memory() // per_node
    base = Cluster(memory=memory) if nodes == 1 else Cluster(ranks_per_node=per_node, memory=memory)
    cluster = fit(list(samples(nodes, per_node, runs)), base)
    if not launched_rank():
        with replacing(out) as scratch:
            write_profile(cluster, scratch)
    device, link = cluster.device, cluster.within_node
    say(f"A rank: {device.flops_32bit / 1e9:.1f} GFLOP/s in float32, {size_text(device.bandwidth)}/s of memory.")
    if per_node > 1:
        say(f"Within a node: {size_text(link.bandwidth)}/s after {time_text(link.latency)}.")
    say(f"Wrote {out}. Plan with --cluster {out}.")
    if json:
        say_json({"file": str(out), "ranks": nodes * per_node, **as_profile(cluster)})
