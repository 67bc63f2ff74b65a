"""Shows that a rank's memory and communicators stay flat over many steps, and its memory over the size of the text.

    python benchmarks/long_runs.py [--steps 2000] [--text-mb 1000] [--tokenizer tokenizer.json]

It needs Linux and MPICH, and twice the text's size of room in the temporary folder.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from jobs import TEXT, TINY, train_line


def megabytes(field):
    return round(int(re.search(rf"{field}:\s*([0-9]+)", Path("/proc/self/status").read_text())[1]) / 1000, 1)


def free_communicators():
    """MPI does not say how many are in use, but MPICH has a fixed number to give out."""
    from mpi4py import MPI

    made = []
    with suppress(MPI.Exception):
        while len(made) < 100_000:
            made.append(MPI.COMM_SELF.Dup())
    for comm in made:
        comm.Free()
    return len(made)


def as_rank(folder, *args):
    """`spmd train`, which notes what this rank holds as some of the steps are logged."""
    import spmd
    from spmd.cli.main import main
    from spmd.train.run.loop import Loop

    samples, log = {}, Loop._log

    def sampling(loop, row):
        if row and row["step"] in (loop.job.steps // 10, loop.job.steps // 2, loop.job.steps):
            samples[row["step"]] = {
                "free_communicators": free_communicators(),
                "open_files": len(list(Path("/proc/self/fd").iterdir())),
                "resident_mb": megabytes("VmRSS"),
                "peak_mb": megabytes("VmHWM"),
            }
            Path(folder, f"rank-{spmd.rank()}.json").write_text(json.dumps(samples))
        log(loop, row)

    Loop._log, sys.argv[1:] = sampling, args
    main()


def measured(folder, tokenizer, *args):
    from spmd.launch.mpirun import command

    _, _, _, *train = train_line(folder, "--mesh", "tp=2", "--strategy", "tp+sp", *args)
    if tokenizer:
        shutil.copy(tokenizer, folder / "tokenizer.json")
        (folder / "config.json").write_text(json.dumps(TINY | {"vocab_size": 1 << 16}))
    line, environment = command(2, [__file__, "--as-rank", str(folder), *train])
    subprocess.run(line, env=environment, check=True, stdout=subprocess.DEVNULL)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--steps", type=int, default=2000)
    options.add_argument("--text-mb", type=int, default=1000)
    options.add_argument("--tokenizer", type=Path, help="without one, each byte is a token")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, block = Path(name), (TEXT.read_bytes() * 400)[: 10**6 - 1].decode(errors="ignore") + "\n"
        chores = "--save", folder / "saved", "--save-every", 50, "--keep", 2, "--eval-data", TEXT, "--eval-every", 50
        report = {"steps": measured(folder, None, "--steps", args.steps, *chores, "--log", folder / "log"), "text": {}}
        for size in (args.text_mb // 100 or 1, args.text_mb // 10 or 1, args.text_mb):
            with (folder / "text.txt").open("w") as file:
                file.writelines([block] * size)
            began, ranks = time.monotonic(), measured(folder, args.tokenizer, "--steps", 50, "--data", file.name)
            peak = max(samples["50"]["peak_mb"] for samples in ranks)
            report["text"][f"{size} MB"] = {"peak_mb": peak, "run_s": round(time.monotonic() - began, 1)}
    print(json.dumps(report))


if __name__ == "__main__":
    as_rank(*sys.argv[2:]) if sys.argv[1:2] == ["--as-rank"] else main()
