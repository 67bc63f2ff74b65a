"""Cuts an exported graph into what comes before a stack of layers, each layer, and what follows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from spmd.frontend.torch.calls import INPUT, Call, described, ordered
from spmd.frontend.torch.exporting import Exported


class Stack(NamedTuple):
    """`streams` has the value that enters the first of the `layers`, and the one that leaves each.

    `path` is that of their list in the module. Where there is no such chain, it is empty and all is one layer.
    What is `aside` makes the outputs after the first, and may read values inside the layers.
    """

    path: str
    before: list[Call]
    layers: list[list[Call]]
    after: list[Call]
    streams: list[Call]
    aside: Sequence[Call] = ()

    def prefix(self, layer: object) -> str:
        return f"{self.path}.{layer}."

    def layer_of(self, name: str) -> int | None:
        return place[1] if (place := _place(name)) and place[0] == self.path else None

    @property
    def has_equal_layers(self) -> bool:
        return bool(self.path) and not self.aside and not any(self.kinds)

    @property
    def kinds(self) -> list[int]:
        """For each layer, the first that is equal to it."""
        first = dict[str, int]()
        return [first.setdefault(self._text(number), number) for number in range(len(self.layers))]

    def _text(self, layer: int) -> str:
        names: dict[Call, object] = {
            call: number for number, call in enumerate([self.streams[layer], *self.layers[layer]])
        }

        def name_of(call: Call) -> object:
            is_own = call.parameter.startswith(self.prefix(layer))
            return (call.parameter.removeprefix(self.prefix(layer)), call.type) if is_own else names.get(call, id(call))

        return repr([described(call, name_of) for call in self.layers[layer]])


def stack_of(exported: Exported) -> Stack:
    fixed = set[Call]()
    for call in exported.calls:
        fixed.update([call] if not (call.parameter or call.is_random) and fixed.issuperset(call.operands) else ())
    own = fixed.union(ordered(exported.outputs[:1]))
    calls = [call for call in exported.calls if call.op != INPUT and call in own]
    paths = Counter(place[0] for call in calls if call not in fixed and (place := _place(call.module)))
    chain = _chain(calls, fixed, paths.most_common(1)[0][0]) if paths else None
    return (chain or _as_one_layer(calls, fixed))._replace(aside=[x for x in exported.calls if x not in own])


def inside_layers(exported: Exported) -> dict[Call, bool]:
    """The calls in any list of layers, each with whether its result is read outside its layer."""
    places = {call: _place(call.module) for call in exported.calls if call.op != INPUT}
    leaving = {x for call in places for x in call.operands if places.get(x) != places[call]}
    leaving.update(exported.outputs, exported.written.values())
    return {call: call in leaving for call, place in places.items() if place}


def _place(module: str) -> tuple[str, int] | None:
    """The outermost list that the module lies in, and its number there."""
    parts = module.split(".")
    return next(((".".join(parts[:at]), int(x)) for at, x in enumerate(parts) if x.isdigit()), None)


def _chain(calls: Sequence[Call], fixed: set[Call], path: str) -> Stack | None:
    """Each layer must take one value from the one before it, and hand on one of the same type."""
    lasts = {place[1]: x for x in calls if x not in fixed and (place := _place(x.module)) and place[0] == path}
    ends = [lasts.get(number) for number in range(len(lasts))]
    if not ends[0] or len({repr(x and x.type) for x in ends}) > 1:
        return None
    first = [x for x in calls if x not in fixed and _place(x.module) == (path, 0)]
    entering = {x for call in first for x in call.operands if x.op != INPUT}.difference(first, fixed)
    if len(starts := [x for x in entering if x.type == ends[0].type]) != 1:
        return None
    shared, streams = fixed.union(ordered(entering)), [*starts, *filter(None, ends)]
    known, layers = {*shared}, []
    for start, end in zip(streams, [*streams[1:], calls[-1]]):
        layers.append(own := [x for x in ordered([end], known.__contains__) if x.op != INPUT])
        if any(x in known and x not in shared and x is not start for call in own for x in call.operands):
            return None
        known.update(own)
    return Stack(path, [x for x in calls if x in shared], layers[:-1], layers[-1], streams)


def _as_one_layer(calls: Sequence[Call], fixed: set[Call]) -> Stack:
    """From the first value that a parameter and an input make together, to the last that the logits are made of."""
    active = {x for x in fixed if x.op == INPUT and x.args[0].startswith("inputs.")}
    for call in calls:
        active.update([call] if not active.isdisjoint(call.operands) else ())
    values = [x for x in calls if x in active and x not in fixed and not isinstance(x.type, list)]
    head = next(x for x in reversed(values) if any(y.parameter for y in x.operands))
    start, end = values[0], next((x for x in head.operands if x in values), values[0])
    before = fixed.union(ordered([start]))
    middle = {*ordered([end])} - before
    parts = ([x for x in calls if (x in before, x in middle) == key] for key in ((1, 0), (0, 1), (0, 0)))
    return Stack("", next(parts), [next(parts)], next(parts), [start, end])
