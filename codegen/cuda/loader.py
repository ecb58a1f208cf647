"""Finding a kernel's machine code: in this process, on disk, or by compiling it."""

from __future__ import annotations

import functools
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .. import cache
from .device import api, get_device
from .skeletons import THREADS


@functools.cache
def _toolchain() -> str:
    here, device = Path(__file__).parent, get_device()
    files = [here / "loader.py", here / "intrinsics.py", here.parent / "intrinsics.py"]
    tools = [version(name) for name in ("numba", "numba-cuda", "cuda-bindings")]
    return cache.digest(
        cache.fingerprint(files), tools, device.name, device.capability, api("cuDriverGetVersion")
    )


def _compile(key: str, source: str) -> bytes:
    """The kernel's symbol, a newline, and its cubin.

    A driver would refuse PTX from a newer toolkit, so it is assembled here.
    """
    kernel = cache.run_source(key, source)["kernel"]

    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba import cuda

    major, minor = capability = get_device().capability
    signature = (cuda.types.CPointer(cuda.types.int64),)
    ptx, _ = cuda.compile_ptx(kernel, signature, cc=capability, launch_bounds=THREADS)
    linker = Linker(
        ObjectCode.from_ptx(ptx.encode()), options=LinkerOptions(arch=f"sm_{major}{minor}")
    )
    (symbol,) = re.findall(r"\.entry (\w+)", ptx)
    return f"{symbol}\n".encode() + bytes(linker.link("cubin").code)


@functools.cache
def load_kernel(source: str) -> Any:
    key = f"cuda_{cache.digest(_toolchain(), source)}"
    code = cache.load(key)
    if code is None:
        cache.save(key, code := _compile(key, source))
    symbol, _, cubin = code.partition(b"\n")
    return api("cuModuleGetFunction", api("cuModuleLoadData", cubin), symbol)
