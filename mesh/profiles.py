"""Clusters by name or from a profile, a TOML or JSON file; and sizes of memory as people write them."""

from __future__ import annotations

import dataclasses
import json
import numbers
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from spmd.errors import Error, suggest
from spmd.files import read_json, read_text, refuse_deep, write_text
from spmd.mesh.cluster import ONE_HOST, Cluster, Device, Link
from spmd.mesh.process_mesh import MAX_RANKS
from spmd.schemas import Schema, validated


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


# Each rate is the maker's peak times the share of it that real kernels reach.
PRESETS = {
    cluster.name: cluster
    for cluster in (
        ONE_HOST,
        node_of_eight("a100", A100_PEAKS, A100_SHARES, 19.5e12),
        node_of_eight("h100", H100_PEAKS, H100_SHARES, 66.9e12),
    )
}


VERSION = 1
MAX_PROFILE_BYTES = 1 << 20
SMALLEST, LARGEST = 1e-12, 1e21
ADVICE = "Correct it; a number has no quotes."
TABLES = ("device", "within_node", "between_nodes")
UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgtp")
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_bytes(size: Any, what: str = "memory") -> int:
    """Reads a number of bytes, or text such as `80GB` or `1.5 GiB`."""
    count = float(size) if isinstance(size, numbers.Real) and not isinstance(size, bool) and size < LARGEST else 0.0
    if isinstance(size, str):
        match = re.fullmatch(r"\s*((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e\+?[0-9]{1,2})?)\s*([a-z]*)\s*", size.lower())
        count = float(match[1]) * UNITS.get(match[2], 0) if match else 0.0
    if not 1 <= count < LARGEST:
        raise Error(f"Cannot read {size!r} as {what}. Give a positive number of bytes, or a size like 80GB or 512MiB.")
    return round(count)


def find_cluster(name: str | os.PathLike[str] | Cluster | None) -> Cluster:
    if name is None or isinstance(name, Cluster):
        return name or ONE_HOST
    if not isinstance(name, str | os.PathLike):
        raise Error(f"cluster={name!r} is no name or path. Give {', '.join(PRESETS)}, or a TOML or JSON file.")
    if isinstance(name, str) and name.lower() in PRESETS:
        return PRESETS[name.lower()]
    if not os.path.isfile(name):
        raise Error(f"The cluster {str(name)!r} is no preset and no file. {suggest(str(name), PRESETS)}")
    path = Path(name)
    content = _parsed(path)
    try:
        return cluster_from(content, path.stem)
    except Error as error:
        raise Error(f"{path}: {error.message}") from None


def _parsed(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_PROFILE_BYTES)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return read_json(path)
    try:
        content = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML ({error}). Correct it.") from None
    refuse_deep(content, path)
    return content


class Profile(Schema):
    """What it leaves out is as in the preset `base`."""

    version: int = VERSION
    base: str = ONE_HOST.name
    ranks_per_node: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)] | None = None
    memory: float | str | None = None
    overlap: bool | None = None
    device: dict[str, Any] = {}
    within_node: dict[str, Any] = {}
    between_nodes: dict[str, Any] = {}
    slowdowns: dict[str, Any] = {}


def cluster_from(content: dict[str, Any], name: str) -> Cluster:
    if type(version := content.get("version")) is int and version != VERSION:
        raise Error(f"version is {version}, but this spmd reads version {VERSION}. Correct it, or upgrade spmd.")
    profile = validated(content, Profile, ADVICE)
    if (base := PRESETS.get(profile.base.lower())) is None:
        raise Error(f"base is {profile.base!r}, which is no preset. {suggest(profile.base, PRESETS)}")
    if not content.keys() - {"version"}:
        raise Error('It describes nothing. Start from a preset with base = "h100", or run spmd calibrate.')
    changes = {key: x for key in ("ranks_per_node", "overlap") if (x := getattr(profile, key)) is not None}
    for table in (*TABLES, "slowdowns"):
        # One by one, since msgspec's message would leave out the key.
        given = {key: validated(x, float, ADVICE, f"{table}.{key}") for key, x in getattr(profile, table).items()}
        known = vars(getattr(base, table)) if table in TABLES else None
        for key, value in given.items():
            if known and key not in known:
                raise Error(f"{table} has the unknown key {key!r}. {suggest(key, known)}")
            if not (SMALLEST <= value <= LARGEST or (key, value) == ("latency", 0)):
                raise Error(f"{table}.{key} is {value:g}. Give a number from {SMALLEST} to {LARGEST}.")
        old = getattr(base, table)
        changes[table] = dataclasses.replace(old, **given) if known else tuple(sorted((dict(old) | given).items()))
    changes["memory"] = base.memory if profile.memory is None else parse_bytes(profile.memory)
    return dataclasses.replace(base, name=name, **changes)


def as_profile(cluster: Cluster) -> dict[str, Any]:
    limit = {"memory": cluster.memory} if cluster.memory else {}
    tables = {key: vars(getattr(cluster, key)) for key in TABLES} | {"slowdowns": dict(cluster.slowdowns)}
    rounded = {name: {key: float(f"{x:.4g}") for key, x in table.items()} for name, table in tables.items()}
    return {
        "version": VERSION,
        "ranks_per_node": cluster.ranks_per_node,
        **limit,
        "overlap": cluster.overlap,
        **rounded,
    }


def write_profile(cluster: Cluster, path: Path) -> None:
    """As JSON if the name ends in .json, else as TOML."""
    content, lines = as_profile(cluster), []
    for key, value in content.items():
        if isinstance(value, dict):
            names = {name: name if name.isidentifier() else json.dumps(name) for name in value}
            lines += ["", f"[{key}]", *(f"{names[name]} = {number:.4g}" for name, number in value.items())]
        else:
            lines.append(f"{key} = {json.dumps(value)}")
    text = json.dumps(content, indent=2) if path.suffix.lower() == ".json" else "\n".join(lines)
    write_text(path, text + "\n")
