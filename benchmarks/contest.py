"""What the benchmarks against peers share: the peers' interpreters, and rounds in which contestants take turns."""

import json
import os
import subprocess
import sys
from pathlib import Path


def peer_python(name):
    """Each peer has an environment under $PEERS, by default ~/peers."""
    python = Path(os.environ.get("PEERS", Path.home() / "peers"), name, "bin", "python")
    if not python.exists():
        sys.exit(f"{python} is missing. Make that environment, or set PEERS to the folder that has it.")
    return str(python)


def on_two_ranks(*python_args):
    """A contestant: its command line and its environment."""
    from spmd.launch.mpirun import command

    return command(2, [*map(str, python_args)])


def in_peer(name, *python_args):
    return [peer_python(name), *map(str, python_args)], None


def last_json(name, line, environment):
    done = subprocess.run(line, env=environment, capture_output=True, text=True)
    # Now and then PyTorch's ranks abort as they shut down, after they have reported.
    if not done.stdout.rstrip().endswith("}"):
        sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def best_rounds(contestants, rounds, run=last_json):
    """Each contestant's report with the least `step_ms`. They alternate, so that a slow spell falls on all alike."""
    best = {}
    for number in range(rounds):
        for name, contestant in contestants.items():
            report = run(name, *contestant)
            best[name] = min(best.get(name, report), report, key=lambda x: x["step_ms"])
            print(f"round {number + 1}  {name:24} {report['step_ms']:9.2f} ms", flush=True)
    return best
