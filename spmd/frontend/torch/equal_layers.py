"""Exports equal layers once.

A layer's forward always runs, but if it asks torch for just what an earlier layer did, it is given that layer's
results, and nothing is traced. So equality is observed, not guessed from classes and attributes.
"""

from __future__ import annotations

import enum
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from spmd.frontend.torch.guards import PLAIN, modes
from spmd.frontend.torch.tensors import tensors_in
from spmd.graph.tree import map_leaves

FEWEST = 3
ENTER, REPEAT = "enter.default", "repeat_layer.default"
_CONSTANTS = (*PLAIN, type(...), torch.layout, torch.memory_format, enum.Enum)


@torch.library.custom_op("spmd::enter", mutates_args=())  # type: ignore[untyped-decorator]
def enter(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The inputs of a body that `repeat` refers to."""
    return [*map(torch.empty_like, tensors)]


@torch.library.custom_op("spmd::repeat_layer", mutates_args=())  # type: ignore[untyped-decorator]
def repeat(
    tensors: list[torch.Tensor], entered: list[torch.Tensor], results: list[torch.Tensor], first: str, path: str
) -> list[torch.Tensor]:
    """What `results` would be with `tensors` in place of `entered`. They were traced in the module `first`."""
    return [*map(torch.empty_like, results)]


enter.register_fake(lambda tensors: [*map(torch.empty_like, tensors)])
repeat.register_fake(lambda tensors, entered, results, first, path: [*map(torch.empty_like, results)])


class NotRepeatable(Exception):
    """The module must be exported in another way."""


class _Number(NamedTuple):
    """Of a tensor in a layer: first those that it is given, then those that it makes."""

    value: int


class _Body(NamedTuple):
    """Each step is a request to torch and its answer."""

    path: str
    tensors: list[Any]
    steps: list[tuple[object, Any]]


def _converted(x: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(x, kind):
        return function(x)
    if isinstance(x, list | tuple) and not isinstance(x, torch.Size):
        return type(x)([_converted(item, kind, function) for item in x])
    return {key: _converted(item, kind, function) for key, item in x.items()} if isinstance(x, dict) else x


class _Layer(TorchFunctionMode):  # type: ignore[misc]
    """Records a new body, or else answers from the `bodies` that have been asked the same so far."""

    def __init__(self, given: Sequence[Any], bodies: list[_Body], is_new: bool) -> None:
        super().__init__()
        self.handles, self.bodies, self.is_new, self.count = [*given], bodies, is_new, 0
        self.numbers = {id(x): number for number, x in enumerate(given)}
        self.made = {id(x): number for number, x in enumerate(bodies[0].tensors)}
        self.failure: NotRepeatable | None = None

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        operands = list[Any]()
        request = function, self._key((args, kwargs or {}), operands), modes()
        if self.is_new:
            args, kwargs = _converted((args, kwargs or {}), torch.Tensor, self._traced)
            self.bodies[0].steps.append((request, _converted(function(*args, **kwargs), torch.Tensor, self._noted)))
        self.bodies = [x for x in self.bodies if self.count < len(x.steps) and x.steps[self.count][0] == request]
        if not self.bodies:
            raise self._failed()
        answer, self.count = self.bodies[0].steps[self.count][1], self.count + 1
        if answer is None and not operands and not self.is_new:
            # Such a call sets a mode.
            return function(*args, **(kwargs or {}))
        return _converted(answer, _Number, self._handle)

    def _failed(self) -> NotRepeatable:
        self.failure = NotRepeatable()
        return self.failure

    def _key(self, x: Any, operands: list[Any]) -> object:
        if isinstance(x, torch.Tensor) and id(x) in self.numbers:
            operands.append(x)
            return self.numbers[id(x)]
        if isinstance(x, list | tuple | dict | slice):
            items = x.items() if isinstance(x, dict) else (x.start, x.stop, x.step) if isinstance(x, slice) else x
            return type(x), [self._key(item, operands) for item in items]
        if not isinstance(x, _CONSTANTS):
            raise self._failed()
        # By its text, since 0.0 equals -0.0.
        return repr(x)

    def _traced(self, x: Any) -> Any:
        return self.bodies[0].tensors[self.numbers[id(x)]]

    def _noted(self, x: Any) -> _Number:
        if id(x) not in self.made:
            self.made[id(x)] = len(self.bodies[0].tensors)
            self.bodies[0].tensors.append(x)
        return _Number(self.made[id(x)])

    def _handle(self, number: _Number) -> Any:
        if number.value == len(self.handles):
            self.handles.append(x := self.bodies[0].tensors[number.value])
            self.numbers[id(x)] = number.value
        return self.handles[number.value]


class EqualLayers:
    """The calls of layers are numbered. Those that are `distinct` are known to differ from all before them.

    `mismatch` is the first other call that did.
    """

    def __init__(self, model: Any, distinct: Collection[int]) -> None:
        self.layers, self.distinct = dict(_layers_in(model, "")), distinct
        self.mismatch: int | None = None
        self._bodies: dict[object, list[_Body]] = {}
        self._calls, self._is_inside = 0, False

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        own = {layer: vars(layer).get("forward") for layer in self.layers}
        for layer, path in self.layers.items():
            layer.forward = functools.wraps(layer.forward)(functools.partial(self._call, layer, path, layer.forward))
        try:
            yield
        finally:
            for layer, forward in own.items():
                del layer.forward
                vars(layer).update({"forward": forward} if forward else {})
        if self.mismatch is not None:
            raise NotRepeatable

    def _call(self, layer: Any, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return forward(*args, **kwargs)
        number, self._calls = self._calls, self._calls + 1
        found = (*tensors_in([args, kwargs]).values(), *layer.parameters(), *layer.buffers())
        given = [*{id(x): x for x in found}.values()]
        key = type(layer), *((x.shape, x.stride(), x.dtype, x.requires_grad) for x in given)
        bodies = self._bodies.setdefault(key, [])
        if is_new := not bodies or number in self.distinct:
            bodies.append(_Body(path, _tracked_like(enter(given), given), []))
        self._is_inside = True
        try:
            with _Layer(given, bodies[-1:] if is_new else bodies, is_new) as mode:
                returned = forward(*args, **kwargs)
        finally:
            self._is_inside = False
            if mode.failure and self.mismatch is None:
                self.mismatch = number
        if not (body := next((x for x in mode.bodies if len(x.steps) == mode.count), None)):
            self.mismatch = number if self.mismatch is None else self.mismatch
            raise NotRepeatable
        numbers = {mode.numbers[id(x)] for x in tensors_in([returned]).values()}.difference(range(len(given)))
        entered, results = body.tensors[: len(given)], [body.tensors[n] for n in sorted(numbers)]
        storages = [x.untyped_storage() for x in (*entered, *results)]
        if len({*map(id, storages)}) < len(storages):
            # A later write to one would have to reach the other.
            raise NotRepeatable
        new = dict(zip(sorted(numbers), _tracked_like(repeat(given, entered, results, body.path, path), results)))
        return map_leaves(lambda _, x: new.get(mode.numbers.get(id(x), -1), x), returned)


def _tracked_like(tensors: Sequence[Any], models: Sequence[Any]) -> list[Any]:
    return [x.detach() if x.requires_grad and not model.requires_grad else x for x, model in zip(tensors, models)]


def _layers_in(module: Any, path: str) -> Iterator[tuple[Any, str]]:
    """The outermost modules with parameters that have enough siblings of their class in a list."""
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    counts = Counter(map(type, module.children()))
    for name, child in module.named_children():
        is_called = not isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
        if is_list and is_called and counts[type(child)] >= FEWEST and next(child.parameters(), None) is not None:
            yield child, path + name
        else:
            yield from _layers_in(child, f"{path}{name}.")
