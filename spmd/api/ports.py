"""The way into and out of a plan, worked out once: a step's hundreds of arrays then pass in microseconds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from spmd.api.arguments import blocks_for
from spmd.planner.plan import Plan
from spmd.planner.sharded import ShardedArray
from spmd.planner.transport import Blocks, Transport


class Ports:
    def __init__(self, program: Plan, transport: Transport) -> None:
        self.program, self.transport = program, transport
        inputs = {name: program.slots[index] for name, index in program.inputs.items()}
        # Results take the arguments' very layouts, so that one that comes back is known by identity.
        layouts = {slot.layout: slot.layout for slot in inputs.values()}
        self._inputs = [(name, layouts[x.layout], x.dtype, name in program.donated) for name, x in inputs.items()]
        outputs = ((name, program.slots[index]) for name, index in program.outputs.items())
        self._outputs = {name: (layouts.get(x.layout, x.layout), x.dtype) for name, x in outputs}

    def ready(self, given: Mapping[str, Any]) -> tuple[dict[str, Blocks], list[str], list[str]]:
        """The blocks of the arguments that need no check and no change, those of them donated, and the others."""
        found, donated, others, transport = {}, [], [], self.transport
        for name, layout, dtype, is_donated in self._inputs:
            x: Any = given[name]
            is_placed = type(x) is ShardedArray and x._transport is transport and x.layout is layout
            if not is_placed or x.dtype != dtype or (blocks := x._held) is None:
                others.append(name)
                continue
            for block in blocks.values() if is_donated else ():
                if not block.flags.carray:
                    others.append(name)
                    break
            else:
                found[name] = blocks
                if is_donated:
                    donated.append(name)
        return found, donated, others

    def fitted(self, given: Mapping[str, Any], names: Iterable[str]) -> dict[str, Blocks]:
        """The blocks of arguments that are not `ready`: cut, moved or copied."""
        program, found = self.program, {}
        for name in names:
            slot, owned = program.slots[program.inputs[name]], name in program.donated
            found[name] = blocks_for(name, given[name], slot.layout, slot.dtype, self.transport, owned)
        return found

    def results(self, blocks: Mapping[str, Blocks], names: Iterable[str]) -> dict[str, ShardedArray]:
        transport, mesh, found = self.transport, self.program.mesh, {}
        for name in names:
            layout, dtype = self._outputs[name]
            found[name] = ShardedArray(layout, dtype, blocks[name], transport, mesh)
        return found
