"""Saves a plan as JSON, and loads it as a plan that runs without its function."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from spmd.api.custom_ops import CustomOp
from spmd.api.lowered import Lowered
from spmd.api.origin import Origin
from spmd.api.versions import Version
from spmd.errors import Error, suggest
from spmd.files import FilePath, read_text, write_text
from spmd.frontend.numpy.function import name_of
from spmd.graph.ir import WRITTEN, evaluate
from spmd.graph.tree import leaves, map_leaves
from spmd.planner import program as data
from spmd.planner.chosen import Chosen
from spmd.planner.pipeline.parts import finished
from spmd.planner.saved.reading import from_content
from spmd.planner.saved.schema import FORMAT, MAX_BYTES
from spmd.planner.saved.writing import Saved, as_text
from spmd.rules.op import Op


def save_plan(origin: Origin, path: FilePath, sizes: Mapping[str, int] | None = None) -> None:
    text = as_text(origin.saved if isinstance(origin, FromFile) and not sizes else _saved(origin, dict(sizes or {})))
    write_text(_as_path(path), text)


def _saved(origin: Origin, sizes: dict[str, int]) -> Saved:
    for name, size in sizes.items():
        if name not in origin.nominal:
            raise Error(f"The plan has no symbolic size {name!r}. {suggest(str(name), origin.nominal)}")
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 0:
            raise Error(f"The size {name} is {size!r}. Give a whole number.")
    if missing := {name: size for name, size in origin.nominal.items() if name not in sizes}:
        raise Error(f"Layouts are chosen for fixed sizes. Say which to save the plan for, as in sizes={missing}.")
    traced, lowered = origin.for_saving({name: int(size) for name, size in sizes.items()})
    traced = replace(traced, graph=lowered.graph)
    sources = {node.rewrite: node.source for node in lowered.graph.nodes if node.rewrite}
    rewrites = tuple(data.Fusion(pattern, source) for (pattern, _), source in sources.items())
    return Saved(name_of(origin.function), origin.names, traced, lowered.chosen.lowered, origin.fuses, rewrites)


def is_saved_plan(path: FilePath) -> bool:
    """Whether a file says that it is one, however damaged the rest may be."""
    try:
        return os.path.isfile(path) and bool(re.search(rf'"format"\s*:\s*"{FORMAT}"', read_text(Path(path), MAX_BYTES)))
    except Error:
        return False


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise Error(f"{path!r} is no path. Give the name of a file, such as 'plan.json'.")
    return Path(path)


def _by_name(ops: Any) -> dict[str, Op]:
    given = list(ops) if isinstance(ops, Iterable) else [ops]
    if not all(isinstance(x, CustomOp) for x in given):
        raise Error(f"ops is {ops!r}. Give a list of functions that were declared with spmd.op.")
    return {x._op.name: x._op for x in given}


class FromFile(Origin):
    """Its sizes are fixed, and its check compares with the saved ops run in one process."""

    def __init__(self, saved: Saved, comm: Any) -> None:
        super().__init__(_in_one_process(saved), saved.arguments, saved.traced, saved.lowered.mesh, comm, saved.fuse)
        self.saved, lowered = saved, saved.lowered
        finish = partial(self._finished, graph=saved.traced.graph)
        program = finished(lowered, finish) if lowered.staging else finish(lowered)
        chosen = Chosen(lowered, replace(program, fused=saved.rewrites + program.fused))
        loaded = Lowered(saved.traced.graph, lambda: self.communicator, chosen)
        self.first = Version(saved.traced, lambda sizes: loaded)


def _in_one_process(saved: Saved) -> Callable[..., Any]:
    graph = saved.traced.graph

    def function(*args: Any) -> Any:
        given = leaves(dict(zip(saved.arguments, args)))
        values = evaluate(
            graph, {name: np.array(given[name], graph.types[x].dtype) for name, x in graph.inputs.items()}
        )
        for name, var in graph.outputs.items():
            if name.startswith(WRITTEN):
                given[name.removeprefix(WRITTEN)][...] = values[var]
        return map_leaves(lambda _, name: values[graph.outputs[name]], saved.traced.results)

    function.__name__ = saved.name
    return function


def loaded(path: FilePath, ops: Iterable[CustomOp], comm: Any) -> Origin:
    declared, text = _by_name(ops), read_text(_as_path(path), MAX_BYTES)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON ({error}). Correct it, or save the plan again.") from None
    try:
        return FromFile(from_content(content, declared), comm)
    except Error as error:
        raise Error(f"{path}: {error.message}") from None
