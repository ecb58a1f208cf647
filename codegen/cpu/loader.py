"""Finding machine code for a kernel: in this process, on disk, or by compiling it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from .. import cache
from ..writer import Routine
from .host import processor, target_machine

_addresses: dict[str, int] = {}


@functools.cache
def _engine() -> Any:
    machine = target_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@functools.cache
def _toolchain() -> str:
    here = Path(__file__).parent
    files = [here / "compiler.py", here / "intrinsics.py", here.parent / "intrinsics.py"]
    tools = version("numba"), version("llvmlite"), llvm.get_process_triple()
    return cache.digest(cache.fingerprint(files), tools, processor())


def load(key: str, build: Callable[[], bytes]) -> int:
    """The address of the symbol `key` in the object file that `build` returns."""
    if key not in _addresses:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(build()))
        _engine().finalize_object()
        _addresses[key] = _engine().get_function_address(key)
    return _addresses[key]


def load_kernel(source: str, routine: Routine) -> int:
    kinds = [
        (p.dtype, p.dtype is not None and isinstance(p.value, int)) for p in routine.parameters
    ]
    key = f"cpu_{cache.digest(_toolchain(), source, kinds)}"

    def build() -> bytes:
        code = cache.load(key)
        if code is None:
            from .compiler import compile_kernel

            cache.save(key, code := compile_kernel(key, source, kinds))
        return code

    return load(key, build)
