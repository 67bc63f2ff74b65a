"""Fits a cluster's figures to the measured times of the steps of some plans."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spmd.errors import Error
from spmd.mesh.cluster import Cluster, Device, Link
from spmd.mesh.profiles import above_peak
from spmd.planner.costs import step_seconds, step_work
from spmd.planner.program import Compute, Move, Program
from spmd.sim.timeline import BETWEEN_NODES, WITHIN_NODE, lane_of, timeline_of

# A step on fewer bytes than this shows only the time that it takes to start.
TINY = 1 << 14
# However much the other terms explain, a rate is fitted to at least this share of the time.
LEAST_SHARE = 0.1
# A run may be this many times slower or faster than its preset. The halvings leave an error below 0.01%.
MOST_FACTOR, HALVINGS = 30.0, 18
# All software takes its matrix products from the same libraries. If they are slower by a factor, attention and the
# ops that are bound by memory or by their start are slower by this power of it.
OTHER_OPS = 4


class Sample(NamedTuple):
    program: Program
    step: Compute | Move
    seconds: float


def fit(samples: Sequence[Sample], base: Cluster) -> Cluster:
    """Half precision only gives its rate of products. What no sample shows stays as it is in `base`."""
    halves = [x for x in samples if _is_half(x.program) and isinstance(x.step, Compute) and x.step.op.flops]
    samples = [x for x in samples if not _is_half(x.program)]
    samples = [x for x in samples if not x.step.is_view and not (isinstance(x.step, Move) and x.step.bucketed)]
    ops = [sample for sample in samples if isinstance(sample.step, Compute)]
    links = {
        lane: _link([x for x in samples if lane_of(x.step, base) == lane], base, link)
        for lane, link in ((WITHIN_NODE, base.within_node), (BETWEEN_NODES, base.between_nodes))
    }
    cluster = dataclasses.replace(
        base,
        device=_device(ops, halves, base.device),
        within_node=links[WITHIN_NODE],
        between_nodes=links[BETWEEN_NODES],
    )
    totals: dict[str, np.ndarray] = {}
    for program, step, seconds in ops:
        assert isinstance(step, Compute)
        predicted = step_seconds(dataclasses.replace(program, cluster=cluster), step) / cluster.slowdown(step.op.name)
        totals[step.op.name] = totals.get(step.op.name, 0) + np.array([seconds, predicted])
    slowdowns = tuple(sorted((name, float(measured / predicted)) for name, (measured, predicted) in totals.items()))
    return dataclasses.replace(cluster, slowdowns=slowdowns)


def seconds_on(program: Program, cluster: Cluster) -> float:
    return timeline_of(dataclasses.replace(program, cluster=cluster.for_job(program.mesh.size))).seconds


def fit_to_run(program: Program, seconds: float, base: Cluster) -> Cluster:
    """With ops so much slower or faster that a plan takes the measured `seconds`. The links stay."""

    def scaled(factor: float) -> Cluster:
        rest, device = factor ** (OTHER_OPS if factor < 1 else 1), vars(base.device)
        changes = {key: x * factor for key, x in device.items() if key.startswith("flops")}
        changes |= {key: x / rest for key, x in device.items() if key.endswith("latency")}
        changes["bandwidth"], changes["serial"] = device["bandwidth"] * rest, device["serial"] * rest / factor
        slowdowns = tuple((op, x * factor / rest) for op, x in base.slowdowns)
        return dataclasses.replace(base, device=dataclasses.replace(base.device, **changes), slowdowns=slowdowns)

    slow, fast = 1 / MOST_FACTOR, MOST_FACTOR
    if not seconds_on(program, scaled(fast)) <= seconds <= seconds_on(program, scaled(slow)):
        raise Error(
            f"No speed of the ops makes this step take {seconds:g} s; on {base.name} it would take "
            f"{seconds_on(program, base):.3g} s. Check the seconds, the batch and the layout."
        )
    for _ in range(HALVINGS):
        middle = (slow * fast) ** 0.5
        slow, fast = (middle, fast) if seconds_on(program, scaled(middle)) > seconds else (slow, middle)
    if excess := above_peak(cluster := scaled((slow * fast) ** 0.5)):
        raise Error(f"A step of {seconds:g} s implies that {excess} Check the batch, --dtype and --cluster.")
    return cluster


def _rate(amounts: np.ndarray, seconds: np.ndarray, explained: np.ndarray) -> float:
    return float(amounts.sum() / max((seconds - explained).sum(), LEAST_SHARE * seconds.sum()))


def _is_half(program: Program) -> bool:
    return program.slots[next(iter(program.inputs.values()))].itemsize == 2


def _device(ops: Sequence[Sample], halves: Sequence[Sample], base: Device) -> Device:
    def columns(samples: Sequence[Sample]) -> np.ndarray:
        return np.array([(*step_work(x.program, x.step), x.seconds) for x in samples if isinstance(x.step, Compute)]).T

    def of_products(samples: Sequence[Sample]) -> float:
        flops, touched, seconds = (found := columns(samples))[:, found[0] > 0]
        return _rate(flops, seconds, latency + touched / bandwidth)

    flops, touched, seconds = columns(ops)
    latency = float(np.median(seconds[touched < TINY]))
    bandwidth = _rate(touched[flops == 0], seconds[flops == 0], np.array(latency))
    single = of_products(ops)
    return Device(latency, bandwidth, of_products(halves or ops), single, single * base.flops_64bit / base.flops_32bit)


def _link(moves: Sequence[Sample], base: Cluster, fallback: Link) -> Link:
    """A collective's time is linear in the latency and in the time per byte. Unit links give the coefficients."""

    def coefficients(latency: float, bandwidth: float) -> np.ndarray:
        unit = dataclasses.replace(base, within_node=Link(latency, bandwidth), between_nodes=Link(latency, bandwidth))
        return np.array([step_seconds(dataclasses.replace(x.program, cluster=unit), x.step) for x in moves])

    if not moves:
        return fallback
    starts, sizes, seconds = coefficients(1, np.inf), coefficients(0, 1), np.array([x.seconds for x in moves])
    latency = statistics.median((seconds / starts)[sizes < TINY].tolist() or [fallback.latency])
    return Link(latency, _rate(sizes, seconds, latency * starts))
