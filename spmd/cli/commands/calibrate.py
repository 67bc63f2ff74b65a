"""`spmd calibrate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from spmd.cli import options
from spmd.cli.output import become_ranks, say, say_json
from spmd.errors import Error
from spmd.files import replacing
from spmd.launch.environment import launched_rank, ranks_text


def calibrate(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="With --from-run, the model that was trained.")] = None,
    from_run: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Fit --cluster to this step time, measured with these options."),
    ] = None,
    mesh: options.OptionalMesh = None,
    strategy: options.Strategy = None,
    batch: options.Batch = 4,
    seq: options.Seq = None,
    accumulate: options.Accumulate = 0,
    interleave: options.Interleave = 1,
    stage_layers: options.StageLayers = None,
    recompute: options.Recompute = "none",
    dtype: options.PlanDtype = None,
    grad_dtype: options.GradDtype = None,
    dropout: options.Dropout = None,
    freeze: options.Freeze = None,
    lora: options.Lora = 0,
    lora_alpha: options.LoraAlpha = None,
    lora_targets: options.LoraTargets = None,
    cluster: options.Cluster = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The profile to write, TOML or JSON.")] = Path(
        "cluster.toml"
    ),
    ranks: Annotated[int, typer.Option(min=1, help="How many ranks to start, unless under mpirun.")] = 2,
    runs: Annotated[int, typer.Option(min=1, max=200, help="How often each probe is timed.")] = 4,
    json: options.Json = False,
) -> None:
    """Write a profile for --cluster: of this machine, or of your software from one step that you timed."""
    values = dict(locals())
    given = {name for name in context.params if context.get_parameter_source(name).name == "COMMANDLINE"}  # type: ignore[union-attr]
    if odd := given & {"ranks", "runs"} if from_run is not None else given - {"out", "ranks", "runs", "json"}:
        name = "A model" if "model" in odd else f"--{min(odd).replace('_', '-')}"
        raise Error(f"{name} goes {'with' if from_run is None else 'without'} --from-run SECONDS. Add or remove one.")
    facts = _of_machine(out, ranks, runs) if from_run is None else _of_run(out, from_run, values, given)
    say(f"Wrote {out}. Plan with --cluster {out}.")
    if json:
        say_json({"file": str(out), **facts})


def _of_run(out: Path, seconds: float, values: dict[str, Any], given: set[str]) -> dict[str, Any]:
    from spmd.cli.request import Request
    from spmd.destinations import refuse_clashes, require_writable
    from spmd.mesh.profiles import as_profile, find_cluster, write_profile
    from spmd.report.text import time_text
    from spmd.sim.calibration import fit_to_run

    if not given >= {"model", "mesh", "batch", "seq", "cluster"}:
        raise Error("--from-run needs the run's model, --mesh, --batch, --seq and --cluster, as for spmd plan.")
    request = Request.of(values | {"target": values["model"]})
    require_writable(out, "--out")
    refuse_clashes({"--out": out}, request.inputs())
    plan = request.plan()
    cluster = fit_to_run(plan._shown.program, seconds, find_cluster(request.cluster))
    write_profile(cluster, out)
    say(f"On {request.cluster} this step would take {time_text(plan.step_s)}, not {time_text(seconds)}.")
    return {"predicted_s": plan.step_s, "measured_s": seconds, **as_profile(cluster)}


def _of_machine(out: Path, ranks: int, runs: int) -> dict[str, Any]:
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
    rates = f"{device.flops_32bit / 1e9:.1f} GFLOP/s in float32 and {device.flops_16bit / 1e9:.1f} in bfloat16"
    say(f"A rank: {rates}, {size_text(device.bandwidth)}/s of memory.")
    if per_node > 1:
        say(f"Within a node: {size_text(link.bandwidth)}/s after {time_text(link.latency)}.")
    return {"ranks": nodes * per_node, **as_profile(cluster)}
