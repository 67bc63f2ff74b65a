"""What an export fixes besides the tensors' values, so that a change in it leads to a new export."""

from __future__ import annotations

import dis
import inspect
import pickle
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np
import torch

from spmd.errors import Error, is_user_file
from spmd.frontend.torch.tensors import checksum_of
from spmd.graph.tree import nodes
from spmd.rules.op import Function

PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device, type(None))
# Their tensors are arguments of the plan.
STATE = ("_parameters", "_buffers")
OURS = ("spmd_plan", "forward")
# Containers and objects, such as a config, are followed this deep.
DEPTH = 3


class SideEffectError(Error):
    pass


def modes() -> tuple[object, ...]:
    casts = (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda"))
    return torch.is_grad_enabled(), *casts


def kind_of_call(model: Any, forward: Function, tree: Mapping[str, Any]) -> object:
    """The arguments' types and plain values, the modes, the modules' attributes, and the variables that they name."""
    found: list[object] = [modes(), *((path, _kind(x)) for path, x in nodes(tree))]
    functions = {getattr(forward, "__func__", forward): None}
    for module in model.modules():
        functions[type(module).forward] = None
        for name, x in vars(module).items():
            if name in STATE:
                found += map(_kind, x.values())
            elif name not in OURS:
                if isinstance(x, dict) and x:
                    # Hooks lie in dicts.
                    functions |= dict.fromkeys(filter(inspect.isfunction, x.values()))
                found.append(_value(x, DEPTH))
    for function in (x for root in functions for x in _called_by(root)):
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        found += [_value(x, DEPTH) for x in (*map(function.__globals__.get, _globals(function.__code__)), *cells)]
    return tuple(found)


def _kind(x: Any) -> object:
    if isinstance(x, torch.Tensor):
        return tuple(x.shape), x.dtype, x.requires_grad
    return (type(x), x) if isinstance(x, PLAIN) else type(x)


def _value(x: Any, depth: int, is_traced: bool = False) -> object:
    if isinstance(x, PLAIN):
        return x
    if isinstance(x, np.ndarray | np.generic):
        return x.shape, x.dtype, hash(x.tobytes())
    if isinstance(x, torch.Tensor):
        return (_kind(x), checksum_of(x)) if type(x) is torch.Tensor and x.is_cpu and not is_traced else id(x)
    if not depth or callable(x) or inspect.ismodule(x):
        return id(x)
    if isinstance(x, list | tuple | set):
        return tuple([_value(item, depth - 1, is_traced) for item in x])
    items = x if isinstance(x, dict) else getattr(x, "__dict__", {})
    return tuple([(key, _value(item, depth - 1, is_traced)) for key, item in items.items()])


@lru_cache(maxsize=1 << 10)
def _called_by(root: Any) -> list[Any]:
    """The user's own functions that it names, and so on."""
    found, pending = list[Any](), [inspect.unwrap(root)]
    for function in pending:
        if inspect.isfunction(function) and function not in found and is_user_file(function.__code__.co_filename):
            found.append(function)
            pending += map(function.__globals__.get, _globals(function.__code__))
    return found


@lru_cache(maxsize=1 << 10)
def _globals(code: CodeType) -> list[str]:
    inner = (name for x in code.co_consts if isinstance(x, CodeType) for name in _globals(x))
    return [*(x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"), *inner]


@contextmanager
def refusing_effects(model: Any) -> Iterator[None]:
    """An export runs the module once, so what it does besides computing tensors would happen only once."""

    def marks() -> dict[str, object]:
        found: dict[str, object] = {"draws from np.random": pickle.dumps(np.random.get_state())}
        for path, module in model.named_modules():
            for name, x in (*vars(module).items(), *module.named_buffers(recurse=False)):
                if name not in (*STATE, *OURS):
                    found[f"sets {path}{'.' * bool(path)}{name}"] = _value(x, DEPTH, is_traced=True)
        return found | {"draws from Python's random": random.getstate()}

    before = marks()
    yield
    if changed := [what for what, mark in marks().items() if before.get(what, before) != mark]:
        raise SideEffectError(
            f"The module's forward {changed[0]}, which a plan would do only once. Write to a buffer in place, and draw "
            "random numbers with torch."
        )
