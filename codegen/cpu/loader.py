"""Finding machine code for a kernel: in this process, on disk, or by compiling it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm

from symfx.graph import Variable

from .. import cache
from ..emitter import KernelSource
from ..printer import lines_of
from ..syntax import Routine
from ..workers import CompileJob, compile_all
from .host import processor, target_machine
from .llvm.translation import kernel_module, routine_module

WORTH_A_WORKER = 10_000
"""How many lines of LLVM repay the start of another process."""

_addresses: dict[str, int] = {}  # of the symbols that this process has loaded


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    machine = target_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@functools.cache
def _toolchain() -> str:
    """Hash everything but its source that decides a kernel's machine code."""
    folder = Path(__file__).parent
    files = [folder / "compiler.py", folder / "host.py", *sorted(folder.glob("llvm/*.py"))]
    tools = version("llvmlite"), llvm.get_process_triple()
    return cache.digest(cache.fingerprint(files), tools, processor())


def load(symbol: str, code: bytes) -> int:
    """Load an object file, and return the address of its symbol."""
    if symbol not in _addresses:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        _addresses[symbol] = _engine().get_function_address(symbol)
    return _addresses[symbol]


def definition(kernel: KernelSource, name: str = "kernel") -> str:
    """Print a kernel as the function that does the units in `range(start, stop)`."""
    return kernel.define(name, "start, stop")


def _key_of(code: KernelSource | Routine, text: str) -> str:
    kinds = [(name, dtype, isinstance(value, Variable)) for name, dtype, value in code.parameters]
    return f"cpu_{cache.digest(_toolchain(), text, kinds)}"


def load_kernels(kernels: Sequence[KernelSource]) -> list[int]:
    """Return the address of each kernel's entry point. The routines that they invoke load first."""
    jobs: dict[str, tuple[str, Callable[[], str]]] = {}  # the key and the module of each symbol
    for routine in {each.name: each for kernel in kernels for each in kernel.routines}.values():
        if routine.name not in _addresses:
            key = _key_of(routine, "\n".join([routine.name, *lines_of(routine.body)]))
            jobs[routine.name] = key, functools.partial(routine_module, routine)
    keys = [_key_of(kernel, kernel.text) for kernel in kernels]
    for key, kernel in zip(keys, kernels, strict=True):
        if key not in _addresses:
            jobs[key] = key, functools.partial(kernel_module, key, kernel.parameters, kernel.body)

    codes = {key: cache.load(key) for key, _ in jobs.values()}
    missing = [CompileJob(key, module(), []) for key, module in jobs.values() if not codes[key]]
    compiled = compile_all(f"{__package__}.compiler", missing, WORTH_A_WORKER)
    for symbol, (key, _) in jobs.items():
        load(symbol, codes[key] or compiled[key])
    return [_addresses[key] for key in keys]
