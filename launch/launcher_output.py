"""Takes out of a job's output the banner that MPICH's launcher prints when a rank dies."""

from __future__ import annotations

import re

_BANNER = re.compile(
    rb"={83}\n|=   (BAD TERMINATION|PID [0-9]+ RUNNING AT|EXIT CODE:|CLEANING UP|YOU CAN IGNORE) |"
    rb"YOUR APPLICATION TERMINATED WITH |This typically refers to a problem with |Please see the FAQ page for "
)


class LauncherOutput:
    """`host` and `status` are those of the first banner. Its process id is often that of another rank of the host."""

    def __init__(self) -> None:
        self.host, self.status = "", 0
        self._unfinished = b""

    def sift(self, data: bytes) -> bytes:
        """What to pass on. Empty `data` is the end."""
        lines, end, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        kept = b"".join(line for line in (lines + end).splitlines(keepends=True) if not self._takes(line))
        return kept if data else self._unfinished

    def _takes(self, line: bytes) -> bool:
        if found := re.match(rb"=   PID [0-9]+ RUNNING AT (\S+)", line):
            self.host = self.host or found[1].decode(errors="replace")
        if found := re.match(rb"=   EXIT CODE: ([0-9]+)", line):
            self.status = self.status or int(found[1])
        return bool(_BANNER.match(line))
