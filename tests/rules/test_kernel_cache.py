import os
import subprocess
import sys

from support import TIMEOUT

SCRIPT = """
import numpy as np, spmd
x = np.random.default_rng(0).normal(size=(300, 300))
assert np.array_equal(np.asarray(spmd.plan(lambda x: x * x + x, x, mesh="x=1")(x)), x * x + x)
"""


def run_with_cache(folder):
    line, environment = [sys.executable, "-c", SCRIPT], os.environ | {"SPMD_CACHE": str(folder)}
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=TIMEOUT)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path):
    run_with_cache(tmp_path)
    (file,) = (tmp_path / "kernels").iterdir()
    whole, written = file.read_bytes(), file.stat().st_ino
    run_with_cache(tmp_path)
    assert file.stat().st_ino == written
    file.write_bytes(whole[:100] + bytes(100) + whole[200:])
    run_with_cache(tmp_path)
    assert file.read_bytes() == whole


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    run_with_cache(tmp_path / "file")
