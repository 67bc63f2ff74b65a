"""Takes out of a job's output what is meant for the command that started it: who is who, and who died."""

from __future__ import annotations

import re

from spmd.launch.lifeline import INTRODUCTION

# When a rank dies, MPICH's launcher prints this banner, which names a process and no rank.
_BANNER = re.compile(
    rb"={83}\n|=   (BAD TERMINATION|PID [0-9]+ RUNNING AT|EXIT CODE:|CLEANING UP|YOU CAN IGNORE) |"
    rb"YOUR APPLICATION TERMINATED WITH |This typically refers to a problem with |Please see the FAQ page for "
)


class LauncherOutput:
    """`process`, `host` and `status` are those of the first rank to die, if the launcher has told them."""

    def __init__(self) -> None:
        self.ranks: dict[int, int] = {}
        self.process, self.host, self.status = 0, "", 0
        self._unfinished = b""

    def sift(self, data: bytes) -> bytes:
        """What to pass on. Empty `data` is the end."""
        lines, end, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        kept = b"".join(line for line in (lines + end).splitlines(keepends=True) if not self._takes(line))
        return kept if data else self._unfinished

    def _takes(self, line: bytes) -> bool:
        if found := re.search(INTRODUCTION.format("([0-9]+)", "([0-9]+)").encode(), line):
            self.ranks[int(found[1])] = int(found[2])
            return True
        if (found := re.match(rb"=   PID ([0-9]+) RUNNING AT (\S+)", line)) and not self.process:
            self.process, self.host = int(found[1]), found[2].decode(errors="replace")
        if found := re.match(rb"=   EXIT CODE: ([0-9]+)", line):
            self.status = self.status or int(found[1])
        return bool(_BANNER.match(line))
