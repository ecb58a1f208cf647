"""Finding machine code for a kernel: in this process, on disk, or by compiling it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from .. import cache
from ..emitter import KernelSource
from ..workers import compile_all
from .host import processor, target_machine

HEADER = "from symfx.codegen.cpu.intrinsics import *\n"
_addresses: dict[str, int] = {}


@functools.cache
def _engine() -> Any:
    machine = target_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@functools.cache
def _toolchain() -> str:
    here = Path(__file__).parent
    files = [
        here / "compiler.py",
        here / "intrinsics.py",
        here / "microkernel.py",
        here.parent / "intrinsics.py",
    ]
    tools = version("numba"), version("llvmlite"), llvm.get_process_triple()
    return cache.digest(cache.fingerprint(files), tools, processor())


def load(key: str, code: bytes) -> int:
    """The address of the symbol `key` in an object file."""
    if key not in _addresses:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        _addresses[key] = _engine().get_function_address(key)
    return _addresses[key]


def load_kernels(routines: Sequence[KernelSource]) -> list[int]:
    """The address of each routine's code."""
    jobs = []
    for routine in routines:
        source = f"{HEADER}\n{routine.define('kernel', 'start, stop')}"
        kinds = [
            (p.dtype, p.dtype is not None and isinstance(p.value, int)) for p in routine.parameters
        ]
        jobs.append((f"cpu_{cache.digest(_toolchain(), source, kinds)}", source, kinds))
    codes = compile_all(
        f"{__package__}.compiler", [job for job in jobs if job[0] not in _addresses]
    )
    return [_addresses.get(key) or load(key, codes[key]) for key, *_ in jobs]
