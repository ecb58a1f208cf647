"""From a kernel's source to a cubin. Only a cache miss imports this module, and Numba."""

from __future__ import annotations

import re

from .. import cache
from .assembler import assemble
from .emitter import THREADS
from .intrinsics import cuda


def to_ptx(key: str, source: str, major: int, minor: int) -> str:
    """Compile source to PTX whose registers leave room for two blocks in a multiprocessor."""
    kernel = cache.run_source(key, source)["kernel"]
    table = cuda.types.CPointer(cuda.types.int64)
    ptx, _ = cuda.compile_ptx(kernel, (table,), cc=(major, minor), launch_bounds=(THREADS, 2))
    return str(ptx)


def compile_kernel(key: str, source: str, major: int, minor: int) -> bytes:
    """Compile source to an entry for the cache: the kernel's symbol, a newline, and its cubin."""
    ptx = to_ptx(key, source, major, minor)
    (symbol,) = re.findall(r"\.entry (\w+)", ptx)
    return f"{symbol}\n".encode() + assemble(ptx.encode(), f"sm_{major}{minor}")
