"""Finding kernels' machine code: in this process, on disk, or by compiling it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from cuda.bindings import driver

from .. import cache
from ..workers import CompileJob, compile_all
from .device import api, get_device
from .launch import HEADER, FusedLaunch

TOOLCHAIN_FILES = ("compiler.py", "intrinsics.py", "microkernel.py", "tiles.py", "definer.py")
"""The files that give generated source its meaning."""
WORTH_A_WORKER = 400
"""How many lines of source repay the start of another process."""

_functions: dict[str, driver.CUfunction] = {}  # that this process has loaded


@functools.cache
def _toolchain() -> str:
    """Hash everything but its source that decides a kernel's machine code."""
    files = cache.fingerprint(Path(__file__).parent / name for name in TOOLCHAIN_FILES)
    tools = [version(name) for name in ("numba", "numba-cuda", "cuda-bindings")]
    device = get_device()
    return cache.digest(files, tools, device.name, device.capability, api("cuDriverGetVersion"))


def job_of(launch: FusedLaunch) -> CompileJob:
    """Describe how to compile a launch's kernel for this device."""
    source = f"{HEADER}\n\n{launch.source()}"
    return CompileJob(f"cuda_{cache.digest(_toolchain(), source)}", source, get_device().capability)


def load_kernels(launches: Sequence[FusedLaunch]) -> list[driver.CUfunction]:
    """Return the driver's handle for each launch's kernel."""
    jobs = [job_of(launch) for launch in launches]
    missing = [job for job in jobs if job.key not in _functions]
    codes = compile_all(f"{__package__}.compiler", missing, WORTH_A_WORKER)
    for job, launch in zip(jobs, launches, strict=True):
        if job.key not in _functions:
            _functions[job.key] = _load(codes[job.key], launch.shared_bytes)
    return [_functions[job.key] for job in jobs]


def _load(code: bytes, shared_bytes: int) -> driver.CUfunction:
    """Load what `compile_kernel` has made, and allow it so much shared memory."""
    symbol, _, cubin = code.partition(b"\n")
    function = api("cuModuleGetFunction", api("cuModuleLoadData", cubin), symbol)
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    api("cuFuncSetAttribute", function, attribute, shared_bytes)
    return function
