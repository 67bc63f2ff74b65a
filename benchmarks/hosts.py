"""Trains on 4 ranks over 2 hosts with `--check`, then again while the link between them is cut.

    sudo .venv/bin/python benchmarks/hosts.py [--timeout 5] [--kill]

Each host is a set of Linux namespaces with its own name, network and /dev/shm. One veth pair joins them, and nothing
joins them to this machine's network. MPICH's launcher reaches the second through a stand-in for ssh.
"""

import argparse
import json
import os
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from jobs import Job, has_ended, train_line

from spmd.launch.mpirun import find_launcher

ADDRESSES = {"host-a": "10.77.0.1", "host-b": "10.77.0.2"}
KINDS = "--net", "--uts", "--ipc", "--mount"


class Hosts(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.keepers = folder, {}

    def start(self):
        names = self.folder / "names"
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{x} {name}\n" for name, x in ADDRESSES.items()))
        for name in ADDRESSES:
            mounts = f"--bind {names} /etc/hosts", "-t tmpfs tmpfs /dev/shm", "-t sysfs sysfs /sys"
            setup = f"hostname {name}; {''.join(f'mount {mount}; ' for mount in mounts)}echo ready; cat"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.keepers[name] = self.enter_context(subprocess.Popen(["unshare", *KINDS, "sh", "-ec", setup], **pipes))
            assert self.keepers[name].stdout.readline() == b"ready\n", "namespaces need root"
        self.run("host-a", f"ip link add wire type veth peer name wire netns {self.keepers['host-b'].pid}")
        for name, address in ADDRESSES.items():
            self.run(name, f"ip link set lo up; ip addr add {address}/24 dev wire; ip link set wire up")
        (self.folder / "hostfile").write_text("".join(f"{name}:2\n" for name in ADDRESSES))
        ssh = "#!/bin/sh", 'while [ "$1" != host-b ]; do shift; done', "shift", " ".join(["exec", *self.on("host-b")])
        (self.folder / "ssh").write_text("\n".join(ssh) + ' sh -c "$*"\n')
        (self.folder / "ssh").chmod(0o755)

    def on(self, name):
        return ["nsenter", "--target", str(self.keepers[name].pid), *KINDS]

    def run(self, name, script):
        return subprocess.run([*self.on(name), "sh", "-ec", script], check=True, capture_output=True, text=True).stdout

    def train(self, *args):
        launcher = f"{find_launcher()[0]} -f {self.folder}/hostfile -launcher ssh -launcher-exec {self.folder}/ssh"
        line = train_line(self.folder, "--mesh", "dp=2,tp=2", "--strategy", "dp+tp", *args)
        return Job([*self.on("host-a"), *line], os.environ | {"SPMD_MPIRUN": launcher})

    def bytes_sent(self):
        return json.loads(self.run("host-a", "ip -json -stats link show wire"))[0]["stats64"]["tx"]["bytes"]


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--timeout", type=float, default=5)
    options.add_argument("--steps", type=int, default=5)
    options.add_argument("--kill", action="store_true", help="also kill a rank of the second host")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as folder, Hosts(Path(folder)) as hosts:
        hosts.start()
        with hosts.train("--steps", args.steps, "--check") as job:
            assert job.end() is not None and job.stdout, job.stderr
            report = {"check": job.report.get("check") or job.report, "bytes_over_tcp": hosts.bytes_sent()}
        log = Path(folder, "log.jsonl")
        with hosts.train("--steps", 10**6, "--log", log, "--timeout", args.timeout) as job:
            job.wait_for(lambda: log.exists() and log.read_text().count("\n") > 2)
            ranks = job.ranks()
            hosts.run("host-b", "ip link set wire down")
            began, status = time.monotonic(), job.end(args.timeout + 30)
            report |= {"status": status, "ended_after_s": round(time.monotonic() - began, 1), "said": job.stderr}
            while not all(map(has_ended, ranks.values())) and time.monotonic() < began + args.timeout + 10:
                time.sleep(0.05)
            report["ranks_left"] = [rank for rank, pid in ranks.items() if not has_ended(pid)]
            report["files_left"] = [file for name in ADDRESSES for file in hosts.run(name, "ls /dev/shm").split()]
        if args.kill:
            log.unlink()
            hosts.run("host-b", "ip link set wire up")
            with hosts.train("--steps", 10**6, "--log", log) as job:
                job.wait_for(lambda: log.exists() and log.read_text())
                os.kill(job.ranks()[3], signal.SIGKILL)
                report["after_killing_rank_3"] = job.end(10) and job.stderr
    print(json.dumps(report))


if __name__ == "__main__":
    main()
