"""Kills a rank, or fills the disk, at seeded random moments of a run that saves at every step, and resumes it.

    python benchmarks/faults.py [--kills 100] [--full-disks 20] [--seed 0]

It needs Linux. The disk is a small tmpfs in a mount namespace of the script's own. Where that cannot be had, a limit
on the size of one rank's files stands in for it.

hangs: the job was not over 10 s after the fault.
lost: the resumed run did not start from the last committed step.
wrong: its losses or its last checkpoint differ in a bit from those of an undisturbed run.
unexplained: the job ended with status 0, or without exactly one message that names the rank or the full disk.
unnamed: the rank was killed before all ranks had imported spmd, so the message names only its host.
left_behind: a process or a shared-memory file of the job outlived it.
"""

import argparse
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from jobs import Job, has_ended, train_line

HANG_SECONDS, DISK_BYTES, MORE_STEPS = 10, 4 << 20, 3
OWN_MOUNTS = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
COUNTED = "hangs", "lost", "wrong", "unexplained", "left_behind"


def saving_line(home, folder, steps, keep):
    saving = "--save", folder, "--resume", folder, "--save-every", 1, "--keep", keep
    return train_line(home, "--mesh", "tp=2", "--strategy", "tp+sp", "--steps", steps, *saving)


def newest(folder):
    return max((int(path.name[5:]) for path in folder.glob("step-????????")), default=0)


def files(folder, step):
    return {path.name: path.read_bytes() for path in (folder / f"step-{step:08d}").iterdir()}


def shared_files(pids):
    found = set()
    for pid in pids:
        with suppress(OSError):
            found.update(re.findall(r"/dev/shm/\S+", Path(f"/proc/{pid}/maps").read_text()))
    return found


def fill(disk):
    """Each save frees the oldest checkpoint, so this is done again and again."""
    assert os.path.ismount(disk) and shutil.disk_usage(disk).total <= DISK_BYTES
    with suppress(OSError), (disk / "ballast").open("ab", buffering=0) as file:
        while file.write(bytes(1 << 16)):
            pass


def disturb(home, disk, rng, is_kill):
    """Returns what went wrong, and the last step that is known to have been committed."""
    folder, victim = disk / "saved", rng.randrange(2)
    with Job(saving_line(home, folder, 10**6, keep=rng.choice([1, 2]))) as job:
        job.wait_for(lambda: len(job.ranks()) == 2)
        ranks, processes, committed = job.ranks(), job.descendants(), 0
        if is_kill and rng.random() < 0.15:
            time.sleep(rng.uniform(0, 1))
        else:
            committed = rng.randint(1, 10)
            job.wait_for(lambda: newest(folder) >= committed)
        shared = shared_files(ranks.values())
        time.sleep(rng.uniform(0, 0.02))
        # A save is a small part of such a short step, so some of the moments are aimed at one.
        if committed and rng.random() < 0.4:
            job.wait_for((folder / ".unfinished").exists)
        committed, began = max(committed, newest(folder)), time.monotonic()
        if is_kill:
            os.kill(ranks[victim], signal.SIGKILL)
        elif not os.path.ismount(disk):
            resource.prlimit(ranks[victim], resource.RLIMIT_FSIZE, (rng.randrange(30_000),) * 2)
        while job.end(0.002) is None and time.monotonic() < began + HANG_SECONDS:
            if not is_kill and os.path.ismount(disk):
                fill(disk)
        status, seconds = job.process.poll(), time.monotonic() - began
        who = f"Rank {victim}" if committed else f"(Rank {victim}|A rank on \\S+)"
        cause = f"{who} was killed by SIGKILL" if is_kill else "No space left|File too large"
        outcome = {
            "hangs": status is None,
            "unexplained": not status or job.stderr.count("error:") != 1 or not re.search(cause, job.stderr),
            "left_behind": not all(map(has_ended, processes)) or any(map(os.path.exists, shared)),
            "unnamed": "A rank on" in job.stderr,
            "during_saves": is_kill and (folder / ".unfinished").exists(),
            "before_the_first_save": not newest(folder),
        }
        if any(outcome.get(name) for name in COUNTED):
            print(f"rank {victim}: {outcome}\n{job.stderr}", file=sys.stderr)
        return outcome, max([committed, *map(int, re.findall(r"saved .*step-([0-9]+)", job.stdout))]), seconds


def run(home, kills, full_disks, seed):
    disk, counts, endings, slowest = home / "disk", Counter(), [], 0.0
    folder = disk / "saved"
    for number in range(kills + full_disks):
        outcome, committed, seconds = disturb(home, disk, random.Random(f"{seed} {number}"), number < kills)
        (disk / "ballast").unlink(missing_ok=True)
        found, slowest = newest(folder), max(slowest, seconds)
        with Job(saving_line(home, folder, found + MORE_STEPS, keep=1)) as job:
            outcome["lost"] = job.end() != 0 or found < committed or job.report["first_step"] != found + 1
            if not outcome["lost"]:
                endings.append((found, job.report["losses"], files(folder, found + MORE_STEPS)))
        counts.update(name for name, happened in outcome.items() if happened)
        shutil.rmtree(folder)
    last = max((found for found, _, _ in endings), default=0) + MORE_STEPS
    with Job(saving_line(home, home / "undisturbed", last, keep=0)) as job:
        assert job.end() == 0, job.stderr
        for found, *ending in endings:
            end = found + MORE_STEPS
            counts["wrong"] += ending != [job.report["losses"][found:end], files(home / "undisturbed", end)]
    return {
        "trials": kills + full_disks,
        **{name: counts[name] for name in (*COUNTED, "during_saves", "before_the_first_save", "unnamed")},
        "full_disks": full_disks,
        "disk": "tmpfs" if os.path.ismount(disk) else "file size limit",
        "slowest_end_s": round(slowest, 2),
    }


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--kills", type=int, default=100)
    options.add_argument("--full-disks", type=int, default=20)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--own-mounts", action="store_true", help=argparse.SUPPRESS)
    args = options.parse_args()
    if not args.own_mounts and shutil.which("unshare") and subprocess.run([*OWN_MOUNTS, "true"]).returncode == 0:
        os.execvp("unshare", [*OWN_MOUNTS, sys.executable, *sys.argv, "--own-mounts"])
    with tempfile.TemporaryDirectory() as home:
        (disk := Path(home, "disk")).mkdir()
        if args.own_mounts:
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", disk], check=True)
        try:
            report = run(Path(home), args.kills, args.full_disks, args.seed)
        finally:
            if args.own_mounts:
                subprocess.run(["umount", "--lazy", disk])
    print(json.dumps(report))
    sys.exit(any(report[name] for name in COUNTED))


if __name__ == "__main__":
    main()
