"""Installs the last commit into new environments, as a user would, and uses it outside the checkout.

python benchmarks/install.py [wheel] [git]

Each environment first plans with no MPI, then gets the mpich extra and trains the demo on 2 ranks. The working folder
has the user's own mesh.py, launch.py, rules.py and sim.py. Last it gets the torch extra, and runs each guide's first
example.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OWN_MODULES = ("mesh", "launch", "rules", "sim")
SCRIPT = f"""
import numpy as np, spmd
import {", ".join(OWN_MODULES)}

assert {" == ".join(f"{name}.OWNER" for name in OWN_MODULES)} == "the user"
x = np.ones((4, 4))
spmd.plan(lambda x: x @ x, x, mesh="tp=2", layouts={{"x": "_,tp"}}).check(x)
"""
# Without the checkout's own environment, whose mpirun would otherwise be found.
ENVIRONMENT = {key: x for key, x in os.environ.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV")} | {
    "PATH": os.defpath
}


def run(*line, cwd, status=0):
    done = subprocess.run([*map(str, line)], cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, timeout=900)
    require(done.returncode == status, f"{line} gave status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr if status else done.stdout


def require(holds, message):
    if not holds:
        sys.exit(message)


def requirement(source, python, folder):
    if source == "git":
        commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
        return f"git+{ROOT.as_uri()}@{commit}"
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./clone", cwd=folder)
    return next((folder / "dist").glob("*.whl"))


def try_out(source, folder):
    python, spmd, mpirun = (folder / "env" / "bin" / name for name in ("python", "spmd", "mpirun"))
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    wanted, work = requirement(source, python, folder), folder / "work"
    work.mkdir()
    for name in OWN_MODULES:
        (work / f"{name}.py").write_text('OWNER = "the user"\n')
    (work / "script.py").write_text(SCRIPT)

    run(python, "-m", "pip", "install", wanted, cwd=work)
    run(python, "-c", "import mpi4py", cwd=work, status=1)
    run(spmd, "plan", "demo", "--mesh", "tp=2", "--auto", "--html", "plan.html", cwd=work)
    run(python, "script.py", cwd=work)
    for line, status in (("train demo --mesh tp=2", 2), ("doctor", 1)):
        require("mpich" in run(spmd, *line.split(), cwd=work, status=status), f"spmd {line} gives no way to get MPI")
    print(f"{source}: plans, writes the page and runs on virtual ranks, with no MPI", flush=True)

    # As those errors advise. The name is already installed, so only the extra is fetched.
    run(python, "-m", "pip", "install", "spmd-planner[mpich]", cwd=work)
    run(spmd, "doctor", cwd=work)
    run(mpirun, "-n", 2, python, "script.py", cwd=work)
    output = run(spmd, "train", "demo", "--mesh", "tp=2", "--steps", 5, "--check", "--json", cwd=work)
    require(json.loads(output)["check"]["ok"], output)
    print(f"{source}: trains the demo on 2 MPI ranks, and every step matches one process")

    run(python, "-m", "pip", "install", "spmd-planner[torch]", "pytest", cwd=work)
    print(run(python, ROOT / "tests" / "manual.py", cwd=work), end="", flush=True)

    seconds = []
    for _ in range(11):
        start = time.perf_counter()
        run(spmd, "--help", cwd=work)
        seconds.append(time.perf_counter() - start)
    print(f"{source}: spmd --help takes {statistics.median(seconds):.2f} s", flush=True)


if __name__ == "__main__":
    require({*sys.argv[1:]} <= {"wheel", "git"}, __doc__)
    for source in sys.argv[1:] or ("wheel", "git"):
        with tempfile.TemporaryDirectory() as folder:
            try_out(source, Path(folder))
