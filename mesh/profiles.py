"""Clusters by name or from a profile, a TOML or JSON file; and sizes of memory as people write them.

A profile is a TOML or JSON file of at most 1 MiB. Every key is optional; what is left out comes from `base`. Rates are
what one rank sustains.

```toml
version = 2
base = "h100"          # "cpu" by default
ranks_per_node = 4
memory = "94GB"        # per rank: the default cap of a search
overlap = true         # collectives can run while ops do
switch_rate = 2.75e11  # the bytes of an all-reduce that a node's switch adds in a second; 0 if it cannot
is_switched = true     # false if a rank has one link to each other rank of its node
is_segmented = false   # true if a job takes equally many ranks of each node
imbalance = 1.1        # the busiest rank's rows for its experts, over the mean

[device]
latency = 4e-6         # seconds to start an op
bandwidth = 2.8e12     # bytes per second
flops_16bit = 6e14     # also flops_8bit, flops_32bit and flops_64bit
expert_latency = 5e-5  # seconds to start one expert's product
serial = 0.25          # the share of the shorter of arithmetic and traffic that the longer does not hide

[within_node]
latency = 3e-6
bandwidth = 3.4e11     # bytes per second in each direction

[between_nodes]
bandwidth = 12.5e9

[slowdowns]            # by the name of a built-in op; 1 by default
attention = 1.3

[peaks]                # the maker's; also flops_8bit, bandwidth and link
flops_16bit = 9.894e14
```

A rate above its peak is refused. Version 1 has no `[peaks]`, so such a file is then taken to be of other hardware.
"""

from __future__ import annotations

import dataclasses
import json
import numbers
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from spmd.errors import Error, suggest
from spmd.files import read_json, read_text, refuse_deep, write_text
from spmd.mesh.cluster import ONE_HOST, Cluster, Peaks
from spmd.mesh.presets import PRESETS
from spmd.mesh.process_mesh import MAX_RANKS
from spmd.schemas import Schema, validated

VERSION = 2
MAX_PROFILE_BYTES = 1 << 20
SMALLEST, LARGEST = 1e-12, 1e21
ADVICE = "Correct it; a number has no quotes."
TABLES = ("device", "within_node", "between_nodes")
KEYS = ("ranks_per_node", "overlap", "switch_rate", "is_switched", "is_segmented", "imbalance")
MAY_BE_ZERO = ("latency", "flops_8bit", "expert_latency")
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
    switch_rate: Annotated[float, msgspec.Meta(ge=0, le=LARGEST)] | None = None
    is_switched: bool | None = None
    is_segmented: bool | None = None
    imbalance: Annotated[float, msgspec.Meta(ge=1, le=MAX_RANKS)] | None = None
    peaks: dict[str, Any] = {}
    device: dict[str, Any] = {}
    within_node: dict[str, Any] = {}
    between_nodes: dict[str, Any] = {}
    slowdowns: dict[str, Any] = {}


def cluster_from(content: dict[str, Any], name: str) -> Cluster:
    if type(version := content.get("version")) is int and not 1 <= version <= VERSION:
        raise Error(f"version is {version}, but this spmd reads up to version {VERSION}. Correct it, or upgrade spmd.")
    profile = validated(content, Profile, ADVICE)
    if (base := PRESETS.get(profile.base.lower())) is None:
        raise Error(f"base is {profile.base!r}, which is no preset. {suggest(profile.base, PRESETS)}")
    if not content.keys() - {"version"}:
        raise Error('It describes nothing. Start from a preset with base = "h100", or run spmd calibrate.')
    changes = {key: x for key in KEYS if (x := getattr(profile, key)) is not None}
    for table in (*TABLES, "peaks", "slowdowns"):
        # One by one, since msgspec's message would leave out the key.
        given = {key: validated(x, float, ADVICE, f"{table}.{key}") for key, x in getattr(profile, table).items()}
        known = vars(getattr(base, table)) if table in TABLES else base.peaks._fields if table == "peaks" else None
        for key, value in given.items():
            if known and key not in known:
                raise Error(f"{table} has the unknown key {key!r}. {suggest(key, known)}")
            if not (SMALLEST <= value <= LARGEST or (known and key in MAY_BE_ZERO and not value)):
                raise Error(f"{table}.{key} is {value:g}. Give a number from {SMALLEST} to {LARGEST}.")
        old = getattr(base, table)
        if table == "device" and "flops_16bit" in given:
            given.setdefault("flops_8bit", old.flops_8bit * given["flops_16bit"] / old.flops_16bit)
        if table in TABLES:
            changes[table] = dataclasses.replace(old, **given)
        else:
            changes[table] = old._replace(**given) if known else tuple(sorted((dict(old) | given).items()))
    changes["memory"] = base.memory if profile.memory is None else parse_bytes(profile.memory)
    cluster = dataclasses.replace(base, name=name, **changes)
    if (excess := above_peak(cluster)) and profile.version > 1:
        raise Error(f"{excess} Give what a rank sustains, or for other hardware, its own [peaks].")
    # Version 1 had no way to give peaks, so such a file is for other hardware than its base.
    return dataclasses.replace(cluster, peaks=Peaks()) if excess else cluster


def above_peak(cluster: Cluster) -> str:
    """Says which rate is above the maker's peak, if one is."""
    device = cluster.device
    rates = Peaks(device.flops_16bit, device.flops_8bit, device.bandwidth, cluster.within_node.bandwidth)
    names = "device.flops_16bit", "device.flops_8bit", "device.bandwidth", "within_node.bandwidth"
    found = [*zip(names, rates, cluster.peaks)]
    for op, slowdown in (pair for pair in cluster.slowdowns if pair[1] < 1):
        found += [(f"{name} over slowdowns.{op}", rate / slowdown, peak) for name, rate, peak in found[:3]]
    return next((f"{x} is {rate:.4g}, above the peak of {peak:.4g}." for x, rate, peak in found if rate > peak > 0), "")


def as_profile(cluster: Cluster) -> dict[str, Any]:
    limit = {"memory": cluster.memory} if cluster.memory else {}
    tables = {key: vars(getattr(cluster, key)) for key in TABLES} | {"slowdowns": dict(cluster.slowdowns)}
    if any(cluster.peaks):
        tables["peaks"] = {key: x for key, x in cluster.peaks._asdict().items() if x}
    rounded = {name: {key: float(f"{x:.4g}") for key, x in table.items()} for name, table in tables.items()}
    return {"version": VERSION, **{key: getattr(cluster, key) for key in KEYS}, **limit, **rounded}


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
