"""The way into and out of a plan, worked out once: a step's hundreds of arrays then pass in microseconds."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from spmd.api.arguments import blocks_for
from spmd.api.lazy.array import ShardedArray
from spmd.planner.program import Program
from spmd.runtime.arrays import is_lent, moved, new_serials, own_blocks
from spmd.runtime.collectives import Blocks
from spmd.runtime.communicator import Communicator


class Ports:
    def __init__(self, program: Program, communicator: Communicator) -> None:
        self.program, self.communicator = program, communicator
        inputs = {name: program.slots[index] for name, index in program.inputs.items()}
        # Results take the arguments' very layouts, so that one that comes back is known by identity.
        layouts = {slot.layout: slot.layout for slot in inputs.values()}
        self._inputs = [(name, layouts[x.layout], x.dtype, name in program.donated) for name, x in inputs.items()]
        outputs = ((name, program.slots[index]) for name, index in program.outputs.items())
        self._outputs = {name: (layouts.get(x.layout, x.layout), x.dtype) for name, x in outputs}
        self._cuts = {
            name: [(rank, x.layout.block(rank).take) for rank in communicator.ranks if rank in x.layout.mesh]
            for name, x in inputs.items()
            if not x.layout.partial
        }

    def ready(self, given: Mapping[str, Any]) -> tuple[dict[str, Blocks], list[str], list[str]]:
        """The blocks of the arguments that need no check and no change, those of them donated, and the others."""
        found, donated, others, communicator = {}, [], [], self.communicator
        for name, layout, dtype, is_donated in self._inputs:
            x: Any = given[name]
            is_placed = type(x) is ShardedArray and x._communicator is communicator and x._layout is layout
            is_placed = is_placed and not x._is_borrowed
            if not is_placed or (x._dtype is not dtype and x._dtype != dtype) or (blocks := x._held) is None:
                others.append(name)
            elif not is_donated:
                found[name] = blocks
            elif x._loans and is_lent(x):
                others.append(name)
            else:
                for block in blocks.values():
                    if not block.flags.carray:
                        others.append(name)
                        break
                else:
                    found[name] = blocks
                    donated.append(name)
        return found, donated, others

    def fitted(self, given: Mapping[str, Any], names: Iterable[str]) -> dict[str, Blocks]:
        """The blocks of arguments that are not `ready`: cut, moved or copied."""
        program, communicator, found = self.program, self.communicator, dict[str, Blocks]()
        for name in names:
            x, slot, owned = given[name], program.slots[program.inputs[name]], name in program.donated
            if isinstance(x, np.ndarray) and (cuts := self._cuts.get(name)) is not None:
                # Cutting comes first, so that no more of a mapped file is read than the blocks.
                whole, dtype, blocks = np.asarray(x), slot.dtype, {}
                for rank, take in cuts:
                    block = take(whole)
                    is_fit = not owned and block.dtype == dtype and block.flags.aligned
                    blocks[rank] = block if is_fit else np.array(block, dtype, order="C")
                found[name] = blocks
            elif isinstance(x, ShardedArray) and x._communicator.ranks == communicator.ranks:
                held = moved(x, slot.layout)
                is_shared = owned and held is own_blocks(x) and (x._is_borrowed or is_lent(x))
                found[name] = (
                    {r: y.copy() if is_shared or not y.flags.carray else y for r, y in held.items()} if owned else held
                )
            else:
                found[name] = blocks_for(name, x, slot.layout, slot.dtype, communicator, owned)
        return found

    def results(self, blocks: Mapping[str, Blocks], names: Collection[str]) -> dict[str, ShardedArray]:
        communicator, mesh, found = self.communicator, self.program.mesh, {}
        for serial, name in enumerate(names, new_serials(communicator, len(names))):
            layout, dtype = self._outputs[name]
            found[name] = ShardedArray(layout, dtype, blocks[name], communicator, mesh, serial)
        return found
