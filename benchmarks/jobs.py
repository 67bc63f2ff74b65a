"""What the scripts that disturb `spmd train` share: a tiny model, and a running job's ranks."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

TINY = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 256, "n_positions": 16}
TEXT = Path(__file__).parent.parent / "spmd" / "train" / "data" / "demo.txt"


def train_line(folder, *args):
    (config := folder / "config.json").write_text(json.dumps(TINY))
    fixed = "--data", TEXT, "--sample-tokens", 0, "--dropout", 0.1, "--json"
    return [sys.executable, "-m", "spmd", "train", *map(str, (config, *fixed, *args))]


def has_ended(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    return True


class Job:
    def __init__(self, line, environment=None):
        self._streams = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(line, env=environment, stdout=self._streams[0], stderr=self._streams[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for stream in self._streams:
            stream.close()

    def descendants(self):
        found = [self.process.pid]
        for pid in found:
            with suppress(OSError):
                for listing in Path(f"/proc/{pid}/task").glob("*/children"):
                    found += map(int, listing.read_text().split())
        return found[1:]

    def ranks(self):
        """The process of each rank that has started."""
        found = {}
        for pid in self.descendants():
            with suppress(OSError):
                pattern = rb"(?:^|\0)(?:PMI_RANK|OMPI_COMM_WORLD_RANK)=([0-9]+)"
                if rank := re.search(pattern, Path(f"/proc/{pid}/environ").read_bytes()):
                    found.setdefault(int(rank[1]), pid)
        return found

    def wait_for(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The job did not get that far: {self.stdout}{self.stderr}")
            time.sleep(0.002)

    def end(self, seconds=300):
        """Its exit status, or None if it has not ended in time."""
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(seconds)

    @property
    def stdout(self):
        return Path(f"/proc/self/fd/{self._streams[0].fileno()}").read_text()

    @property
    def stderr(self):
        return Path(f"/proc/self/fd/{self._streams[1].fileno()}").read_text()

    @property
    def report(self):
        return json.loads(self.stdout.splitlines()[-1])
