"""Finding machine code for a kernel: in this process, on disk, or by compiling it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm

from .. import cache
from ..emitter import KernelSource
from ..workers import CompileJob, compile_all
from .host import processor, target_machine

HEADER = "from symfx.codegen.cpu.intrinsics import *\n"

TOOLCHAIN_FILES = ("compiler.py", "intrinsics.py", "microkernel.py", "../intrinsics.py")
"""The files that give generated source its meaning."""

_addresses: dict[str, int] = {}  # of the symbols that this process has loaded


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    machine = target_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@functools.cache
def _toolchain() -> str:
    """Hash everything but its source that decides a kernel's machine code."""
    files = cache.fingerprint(Path(__file__).parent / name for name in TOOLCHAIN_FILES)
    tools = version("numba"), version("llvmlite"), llvm.get_process_triple()
    return cache.digest(files, tools, processor())


def load(key: str, code: bytes) -> int:
    """Load an object file, and return the address of its symbol `key`."""
    if key not in _addresses:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        _addresses[key] = _engine().get_function_address(key)
    return _addresses[key]


def definition(kernel: KernelSource, name: str = "kernel") -> str:
    """Print a kernel as the function that does the units in `range(start, stop)`."""
    return kernel.define(name, "start, stop")


def _job_of(kernel: KernelSource) -> CompileJob:
    source = f"{HEADER}\n{definition(kernel)}"
    kinds = []
    for parameter in kernel.parameters:
        in_workspace = parameter.dtype is not None and isinstance(parameter.value, int)
        kinds.append((parameter.dtype, in_workspace))
    return CompileJob(f"cpu_{cache.digest(_toolchain(), source, kinds)}", source, [kinds])


def load_kernels(kernels: Sequence[KernelSource]) -> list[int]:
    """Return the address of each kernel's entry point."""
    jobs = [_job_of(kernel) for kernel in kernels]
    missing = [job for job in jobs if job.key not in _addresses]
    codes = compile_all(f"{__package__}.compiler", missing)
    for job in missing:
        load(job.key, codes[job.key])
    return [_addresses[job.key] for job in jobs]
