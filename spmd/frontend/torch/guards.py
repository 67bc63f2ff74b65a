"""What an export fixes besides the tensors' values, so that a change in it leads to a new export."""

from __future__ import annotations

import functools
import inspect
import os
import pickle
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, MethodType
from typing import Any

import numpy as np
import torch

from spmd.errors import Error, is_user_file
from spmd.frontend.numpy.introspection import names_in
from spmd.frontend.torch.tensors import checksum_of
from spmd.graph.tree import nodes
from spmd.rules.op import Function

PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device, type(None))
# Their tensors are arguments of the plan.
STATE = ("_parameters", "_buffers")
OURS = ("spmd_plan", "forward", "save_pretrained")
# Libraries read attributes that the user's code does not name, as of a config. Objects are followed this deep.
DEPTH = 3
_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class SideEffectError(Error):
    pass


def modes() -> tuple[object, ...]:
    casts = (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda"))
    return torch.is_grad_enabled(), *casts


def kind_of_call(model: Any, forward: Function, tree: Mapping[str, Any]) -> object:
    """The arguments' types and plain values, the modes, the modules' attributes, and all that the user's code names."""
    reach = _Reach(model)
    found: list[object] = [modes(), *((path, _kind(x)) for path, x in nodes(tree)), reach.value(forward)]
    for module in model.modules():
        found.append(reach.value(type(module)))
        for name, x in vars(module).items():
            if name in STATE:
                found += map(_kind, x.values())
            elif name not in OURS or module is not model:
                found.append(reach.value(x))
    return *found, *reach.named()


def _kind(x: Any) -> object:
    if isinstance(x, torch.Tensor):
        return tuple(x.shape), x.dtype, x.requires_grad, x.device, getattr(x, "placements", None)
    return (type(x), x) if isinstance(x, PLAIN) else type(x)


class _Reach:
    """Values as something to compare. Python code reads only the globals, cells and attributes that it names."""

    def __init__(self, model: Any, is_traced: bool = False) -> None:
        self.is_traced, self.names = is_traced, {"forward", "__call__", "__getattr__", "__getitem__"}
        self.seen: dict[tuple[int, int], Any] = {}
        self.state = {*map(id, (*model.modules(), *model.parameters(), *model.buffers()))}
        self.holders: dict[int, tuple[Any, set[str]]] = {}
        self.functions: dict[Any, None] = {}

    def value(self, x: Any, depth: int = DEPTH) -> object:
        if isinstance(x, PLAIN):
            return x
        if isinstance(x, dict | list | tuple | set | frozenset) and not x:
            return ()
        if id(x) in self.state:
            return type(x) if isinstance(x, torch.Tensor) else id(x)
        if (id(x), depth) in self.seen:
            return self.seen[id(x), depth][1]
        self.seen[id(x), depth] = x, None
        self.seen[id(x), depth] = x, (value := self._value(x, depth))
        return value

    def _value(self, x: Any, depth: int) -> object:
        if isinstance(x, np.ndarray | np.generic):
            return x.shape, x.dtype, hash(x.tobytes())
        if isinstance(x, torch.Tensor):
            has_values = type(x) in (torch.Tensor, torch.nn.Parameter) and not (x.is_meta or self.is_traced)
            return (_kind(x), int(checksum_of(x))) if has_values else id(x)
        if isinstance(x, dict | list | tuple | set | frozenset):
            items = x.items() if isinstance(x, dict) else enumerate(x)
            return tuple([(key, self.value(item, depth)) for key, item in items])
        if type(x) in _WRAPPED:
            return tuple([self.value(getattr(x, name), depth) for name in _WRAPPED[type(x)]])
        if inspect.isfunction(x) or (callable(x) and hasattr(x, "cache_info")):
            self.functions |= dict.fromkeys(filter(inspect.isfunction, (x, inspect.unwrap(x))))
            return id(x)
        is_namespace = inspect.ismodule(x) or isinstance(x, type)
        for holder in (x,) if inspect.ismodule(x) else x.__mro__ if isinstance(x, type) else (x, *type(x).__mro__):
            if _is_users(holder if inspect.ismodule(holder) or isinstance(holder, type) else type(holder)):
                self.holders.setdefault(id(holder), (holder, set()))
        if is_namespace or not depth or not hasattr(x, "__dict__"):
            return id(x)
        return type(x), self.value(vars(x), depth - 1)

    def named(self) -> Iterator[object]:
        """What the user's functions among the values so far can read, and so on."""
        count, opened = -1, set[Any]()
        while count != (count := len(self.functions) + len(self.holders) + len(self.names)):
            for function in [x for x in self.functions if x not in opened and is_user_file(x.__code__.co_filename)]:
                opened.add(function)
                variables, attributes = _names(function.__code__)
                self.names.update(attributes)
                cells = [_contents(cell) for cell in function.__closure__ or ()]
                defaults = function.__defaults__, function.__kwdefaults__
                yield from map(self.value, (*map(function.__globals__.get, variables), *cells, *defaults))
            for holder, done in [*self.holders.values()]:
                space = getattr(holder, "__dict__", None) or _slots(holder)
                new = [name for name in space if name not in done and (name in self.names or "getattr" in self.names)]
                done.update(new)
                yield from ((name, self.value(space[name])) for name in new if name != "__builtins__")
        yield not self.names.isdisjoint(("environ", "getenv")) and tuple(os.environ.items())


def _slots(x: Any) -> dict[str, Any]:
    return {name: getattr(x, name, None) for kind in type(x).__mro__ for name in getattr(kind, "__slots__", ())}


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@functools.lru_cache(maxsize=1 << 10)
def _is_users(namespace: Any) -> bool:
    module = namespace if inspect.ismodule(namespace) else inspect.getmodule(namespace)
    file = vars(module).get("__file__") if module else None
    return is_user_file(file) if file else not module or module.__name__ == "__main__"


@functools.lru_cache(maxsize=1 << 10)
def _names(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that it and the code inside it read, and all their names."""
    own, inner = names_in(code), [_names(x) for x in code.co_consts if isinstance(x, CodeType)]
    variables = [*own.globals, *(name for x, _ in inner for name in x)]
    return variables, [*variables, *own.attributes, *(name for _, x in inner for name in x)]


@contextmanager
def refusing_effects(model: Any) -> Iterator[None]:
    """An export runs the module once, so what it does besides computing tensors would happen only once."""

    def marks() -> dict[str, object]:
        found: dict[str, object] = {"draws from np.random": pickle.dumps(np.random.get_state())}
        reach = _Reach(model, is_traced=True)
        for path, module in model.named_modules():
            values = {name: reach.value(x) for name, x in vars(module).items() if name not in (*STATE, *OURS)}
            values |= {name: id(x) for name, x in module.named_buffers(recurse=False)}
            found |= {f"sets {path}{'.' * bool(path)}{name}": x for name, x in values.items()}
        return found | {"draws from Python's random": random.getstate()}

    before = marks()
    yield
    if changed := [what for what, mark in marks().items() if before.get(what, before) != mark]:
        raise SideEffectError(
            f"The module's forward {changed[0]}, which a plan would do only once. Write to a buffer in place, and draw "
            "random numbers with torch."
        )
