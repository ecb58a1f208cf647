"""Loading kernels' machine code, from this process, the disk or the compiler; and launching it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from cuda.bindings import driver

from .. import cache
from ..workers import CompileJob, compile_all
from .device import api, get_device
from .emitter import THREADS
from .launch import HEADER, FusedLaunch
from .toolchain import versions

TOOLCHAIN_FILES = ("compiler.py", "intrinsics.py", "microkernel.py", "tiles.py", "definer.py")
"""The files that give generated source its meaning."""
WORTH_A_WORKER = 400
"""How many lines of source repay the start of another process."""

_functions: dict[str, driver.CUfunction] = {}  # that this process has loaded


@functools.cache
def _toolchain() -> str:
    """Hash everything but its source that decides a kernel's machine code."""
    files = cache.fingerprint(Path(__file__).parent / name for name in TOOLCHAIN_FILES)
    device = get_device()
    driver_version = api("cuDriverGetVersion")
    return cache.digest(files, versions(), device.name, device.capability, driver_version)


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


def launch_kernel(
    function: driver.CUfunction, launch: FusedLaunch, table: int, follows_launch: bool
) -> None:
    """Queue a launch. One that starts early, after another, waits for that by itself."""
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = THREADS, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = get_device().stream
    config.attrs = [early]
    config.numAttrs = 1 if launch.starts_early and follows_launch else 0
    # The driver takes a list of pointers to the kernel's arguments, and copies them at once.
    argument = np.array([table], "int64")
    pointers = np.array([argument.ctypes.data], "int64")
    api("cuLaunchKernelEx", config, function, pointers.ctypes.data, 0)
