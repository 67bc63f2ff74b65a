"""The way into and out of a plan, worked out once: a step's hundreds of arrays then pass in microseconds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spmd.graph.tree import is_shape_and_dtype
from spmd.planner.plan import Plan
from spmd.planner.sharded import ShardedArray
from spmd.planner.transport import Blocks, Transport

_NO_LEAVES = {dict, list, tuple, type(None)}


class Nesting:
    """Dicts, lists and tuples whose leaves are names."""

    def __init__(self, tree: Any) -> None:
        self.kind, self.keys = type(tree), tuple(tree) if isinstance(tree, dict) else None
        items = list(tree.values() if isinstance(tree, dict) else tree)
        self.names = [x if isinstance(x, str) else None for x in items]
        self.inner = [(place, Nesting(x)) for place, x in enumerate(items) if isinstance(x, dict | list | tuple)]
        self.gaps = [place for place, x in enumerate(items) if x is None]
        self.others = len(self.inner) + len(self.gaps)

    def filled(self, values: Mapping[Any, Any]) -> Any:
        items = [*map(values.get, self.names)]
        for place, inner in self.inner:
            items[place] = inner.filled(values)
        if self.keys is not None:
            return dict(zip(self.keys, items))
        return self.kind(*items) if hasattr(self.kind, "_fields") else self.kind(items)

    def collect(self, tree: Any, found: dict[Any, Any]) -> bool:
        """Whether the tree is nested just so, as far as this goes. Its leaves are then in `found`."""
        if type(tree) is not self.kind or len(tree) != len(self.names) or is_shape_and_dtype(tree):
            return False
        if self.keys is not None and tuple(tree) != self.keys:
            return False
        items = tree if self.keys is None else [*tree.values()]
        found.update(zip(self.names, items))
        found.pop(None, None)
        if not _NO_LEAVES.isdisjoint(map(type, items)) and sum(type(x) in _NO_LEAVES for x in items) != self.others:
            return False
        if self.gaps and any(items[place] is not None for place in self.gaps):
            return False
        return not self.inner or all(inner.collect(items[place], found) for place, inner in self.inner)


class Ports:
    def __init__(self, program: Plan, transport: Transport) -> None:
        self.transport, self.mesh = transport, program.mesh
        inputs = {name: program.slots[index] for name, index in program.inputs.items()}
        # Results take the arguments' very layouts, so that one that comes back is known by identity.
        layouts = {slot.layout: slot.layout for slot in inputs.values()}
        self._inputs = [(name, layouts[x.layout], x.dtype, name in program.donated) for name, x in inputs.items()]
        outputs = ((name, program.slots[index]) for name, index in program.outputs.items())
        self._outputs = [(name, layouts.get(x.layout, x.layout), x.dtype) for name, x in outputs]

    def ready(self, given: Mapping[str, Any]) -> dict[str, Blocks]:
        """The blocks of the arguments that need no check and no change."""
        found, transport = {}, self.transport
        for name, layout, dtype, is_donated in self._inputs:
            x: Any = given.get(name)
            if type(x) is not ShardedArray or x._transport is not transport or (blocks := x._held) is None:
                continue
            if x.layout is layout and x.dtype == dtype:
                for block in blocks.values():
                    if is_donated and not block.flags.carray:
                        break
                else:
                    found[name] = blocks
        return found

    def results(self, blocks: Mapping[str, Blocks]) -> dict[str, ShardedArray]:
        transport, mesh = self.transport, self.mesh
        return {
            name: ShardedArray(layout, dtype, blocks[name], transport, mesh) for name, layout, dtype in self._outputs
        }
