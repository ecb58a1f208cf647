"""Finding kernels' machine code: in this process, on disk, or by compiling it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from .. import cache
from ..workers import compile_all
from .device import api, get_device
from .launch import HEADER, FusedLaunch

_functions: dict[str, Any] = {}


@functools.cache
def _toolchain() -> str:
    here, device = Path(__file__).parent, get_device()
    names = "compiler.py", "intrinsics.py", "microkernel.py", "tiles.py", "../intrinsics.py"
    tools = [version(name) for name in ("numba", "numba-cuda", "cuda-bindings")]
    files = cache.fingerprint(here / name for name in names)
    return cache.digest(files, tools, device.name, device.capability, api("cuDriverGetVersion"))


def job_of(launch: FusedLaunch) -> tuple[str, str, int, int]:
    source = f"{HEADER}\n\n{launch.source()}"
    return f"cuda_{cache.digest(_toolchain(), source)}", source, *get_device().capability


def load_kernels(launches: Sequence[FusedLaunch]) -> list[Any]:
    jobs = list(map(job_of, launches))
    codes = compile_all(
        f"{__package__}.compiler", [job for job in jobs if job[0] not in _functions]
    )
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    for (key, *_), launch in zip(jobs, launches, strict=True):
        if key not in _functions:
            symbol, _, cubin = codes[key].partition(b"\n")
            function = api("cuModuleGetFunction", api("cuModuleLoadData", cubin), symbol)
            api("cuFuncSetAttribute", function, attribute, launch.shared_bytes)
            _functions[key] = function
    return [_functions[key] for key, *_ in jobs]
