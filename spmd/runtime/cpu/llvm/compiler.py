"""Compiles LLVM IR for this processor, keeps the machine code on disk, and loads it."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

# With the interpreter's lock held, so that a NumPy loop within a kernel can raise.
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SPMD_CACHE") or Path(caches, "spmd")) / "kernels"


@cache
def processor_features() -> frozenset[str]:
    from llvmlite import binding

    return frozenset(name for name, is_there in binding.get_host_cpu_features().items() if is_there)


class _Compiler:
    def __init__(self) -> None:
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        processor, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        self.llvm, self.identity = binding, f"{binding.llvm_version_info} {processor} {features}"
        self.machine = binding.Target.from_default_triple().create_target_machine(processor, features, jit=True)
        self.engine = binding.create_mcjit_compiler(binding.parse_assembly(""), self.machine)
        self.loaded: dict[str, Any] = {}

    def function(self, text: str) -> Callable[[Any], int]:
        name = "spmd_" + hashlib.sha256(f"{self.identity}\n{text}".encode()).hexdigest()[:32]
        if name not in self.loaded:
            path = cache_folder() / f"{name}.o"
            if not (code := _read(path)):
                _write(path, code := self._compile(text.replace("@kernel", f"@{name}")))
            self.engine.add_object_file(self.llvm.ObjectFileRef.from_data(code))
            self.engine.finalize_object()
            self.loaded[name] = _SIGNATURE(self.engine.get_function_address(name))
        return self.loaded[name]

    def _compile(self, text: str) -> bytes:
        module = self.llvm.parse_assembly(text)
        module.triple, module.data_layout = self.machine.triple, str(self.machine.target_data)
        module.verify()
        # The loops are vectors already, and unrolling them would only take time.
        tuning = self.llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = False
        builder = self.llvm.create_pass_builder(self.machine, tuning)
        builder.getModulePassManager().run(module, builder)
        return self.machine.emit_object(module)


def _read(path: Path) -> bytes:
    """Nothing, unless the file is whole."""
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    code = stored[:-_DIGEST_BYTES]
    return code if _digest(path, code) == stored[-_DIGEST_BYTES:] else b""


def _write(path: Path, code: bytes) -> None:
    # Where nothing can be written, each process compiles for itself.
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, path.name).write_bytes(code + _digest(path, code))
            os.replace(Path(folder, path.name), path)


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


_compiler, _lock = cache(_Compiler), threading.Lock()


def compiled(text: str) -> Callable[[Any], int]:
    with _lock:
        return _compiler().function(text)
