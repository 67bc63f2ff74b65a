"""A communicator over `torch.distributed`'s default process group, for arrays in the host's memory."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from spmd.mesh.block import Array
from spmd.runtime.collectives import Blocks, Message, combine_by_shares
from spmd.runtime.commands import IMMEDIATE, CommandBuffer
from spmd.runtime.communicator import Communicator


class TorchCommunicator(Communicator):
    """It counts the bytes that arrive."""

    def __init__(self) -> None:
        self.rank, self.lock, self.bytes_received = dist.get_rank(), threading.RLock(), 0
        self.ranks = (self.rank,)

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], commands: CommandBuffer = IMMEDIATE
    ) -> None:
        with commands.scope():
            (outgoing, packing), (incoming, arrivals) = (self._packed(side, commands) for side in (sends, receives))
            commands.copy_each([(message.array, place) for message, place in packing])
            commands.call(self._swap, outgoing, incoming)
            commands.copy_each([(place, message.array) for message, place in arrivals if not message.take])
            for message, place in arrivals:
                if message.take:
                    message.take(place)

    def _packed(
        self, messages: Sequence[Message], commands: CommandBuffer
    ) -> tuple[dict[int, Any], list[tuple[Message, Array]]]:
        """One buffer for each peer, and each message's place in it."""
        by_peer, buffers, places = defaultdict[int, list[Message]](list), {}, []
        for message in (x for x in messages if x.array.size):
            by_peer[message.sender + message.receiver - self.rank].append(message)
        for peer, own in by_peer.items():
            ends = np.cumsum([x.array.nbytes for x in own]).tolist()
            buffers[peer] = torch.from_numpy(memory := commands.scratch(ends[-1:], np.uint8))
            views = (memory[end - x.array.nbytes : end].view(x.array.dtype) for x, end in zip(own, ends))
            places += [(x, view.reshape(x.array.shape)) for x, view in zip(own, views)]
        return buffers, places

    def _swap(self, outgoing: dict[int, Any], incoming: dict[int, Any]) -> None:
        requests = [dist.irecv(x, peer) for peer, x in incoming.items()]
        for request in requests + [dist.isend(x, peer) for peer, x in outgoing.items()]:
            request.wait()
        self.bytes_received += sum(map(len, incoming.values()))

    def combine(
        self, group: tuple[int, ...], parts: Blocks, totals: Blocks, reduction: str, commands: CommandBuffer = IMMEDIATE
    ) -> None:
        part, total = commands.flat(parts[self.rank]), totals[self.rank].reshape(-1)
        combine_by_shares(self.exchange, self.rank, group, part, total, reduction, commands)

    def announce(self, sender: int, text: str) -> str:
        dist.broadcast_object_list(texts := [text], sender)
        return texts[0]
