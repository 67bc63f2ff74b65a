"""Runs a launcher to its end. It passes signals on, names a rank that was killed, and leaves no process behind."""

from __future__ import annotations

import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from spmd.errors import Error
from spmd.launch.host import stop_requests
from spmd.launch.lifeline import Lifelines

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


# How long the launcher gets to end a job that has failed. With a host out of reach it would wait for ever.
CLEANUP_SECONDS = 2


class Job:
    """`write` takes the ranks' output. Their errors go there too if `stderr` is `subprocess.STDOUT`."""

    def __init__(
        self,
        ranks: int,
        line: Sequence[str],
        environment: Mapping[str, str],
        write: Callable[[bytes], object],
        stderr: int | None = None,
        folder: Path | None = None,
    ) -> None:
        self._ranks, self._selector, self._write = ranks, selectors.DefaultSelector(), write
        self._lifelines, self._said, self._has_output = Lifelines(self._selector), LauncherOutput(), True
        # In a session of its own the launcher does not see Ctrl-C, at which some would kill the ranks.
        self.launcher = subprocess.Popen(
            line,
            env={**environment, **self._lifelines.environment},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
        )
        assert self.launcher.stdout
        self._output = self.launcher.stdout
        self._selector.register(self._output, selectors.EVENT_READ, self._forward)

    def wait(self, until: Callable[[], object]) -> int | None:
        """The job's exit status, or None if `until()` holds while all its ranks are well."""
        lifelines = self._lifelines
        self._serve(lambda: self._has_ended() or lifelines.status or lifelines.killed or until())
        if not (self._has_ended() or lifelines.status or lifelines.killed):
            return None
        self._serve(lambda: self._has_ended() and not self._has_output and not lifelines, CLEANUP_SECONDS)
        status = self.launcher.poll() or int(bool(lifelines.killed))
        return lifelines.status or (status if status >= 0 else 128 - status)

    def death(self) -> str | None:
        """Says which rank died without a word, if one did."""
        if self._lifelines.status or not (self._lifelines.killed or self._said.host):
            return None
        who, number = self._dead_rank(), (self._said.status or abs(self.launcher.poll() or 0)) & 127
        if number == signal.SIGKILL:
            return f"{who} was killed by SIGKILL, which ends the job. The system does that when memory runs out."
        if number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT):
            return f"{who} was killed by {signal.Signals(number).name}, which ends the job."
        return f"{who} was killed, or was stopped by an error in MPI, which ends the job."

    def _dead_rank(self) -> str:
        # The launcher kills the others too, so the first line to go dead tells only if every rank has one.
        if self._lifelines.accepted == self._ranks and self._lifelines.killed:
            return f"Rank {self._lifelines.killed[0]}"
        return f"A rank on {self._said.host}" if self._said.host else "A rank"

    def close(self) -> None:
        """Ends whatever is left of the job."""
        self._write = lambda _: None
        if not self._has_ended() or self._lifelines:
            self._lifelines.cut()
            self._serve(self._has_ended, 1 if self._lifelines else 0)
            # The launcher's helpers kill their ranks when they lose it, so they get a moment longer.
            self.launcher.kill()
            self._serve(lambda: not self._lifelines and not self._has_output, 1)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.launcher.pid, signal.SIGKILL)
        self.launcher.wait()
        for resource in (self._lifelines, self._output, self._selector):
            resource.close()

    def _has_ended(self) -> bool:
        return self.launcher.poll() is not None

    def _serve(self, until: Callable[[], object], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not until() and time.monotonic() < deadline:
            for key, _ in self._selector.select(0.1 if self._has_output else 0.005):
                key.data()

    def _forward(self) -> None:
        if not (data := os.read(self._output.fileno(), 1 << 20)):
            self._selector.unregister(self._output)
            self._has_output = False
        self._write(self._said.sift(data))


def supervise(ranks: int, line: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the job's exit status. A signal asks the ranks to stop; a second Ctrl-C kills them."""

    def write(data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    with stop_requests() as signals, closing(Job(ranks, line, environment, write)) as job:
        if (status := job.wait(until=lambda: signals)) is None:
            if sys.stderr.isatty():
                print("\nStopping. Press Ctrl-C again to end the job at once.", file=sys.stderr)
            # Every launcher passes this one on. It kills a rank that has nothing to save.
            job.launcher.send_signal(signal.SIGUSR1)
            status = job.wait(until=lambda: False)
            return 128 + signals[0] if job.death() or (status or 0) > 128 else status or 0
        if death := job.death():
            raise Error(death)
        return status
