"""The processor that kernels are compiled for. Numba's environment variables override it."""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class Tile(NamedTuple):
    """The sums that a product keeps in registers: `rows` by `vectors`, each of `lanes`."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


@functools.cache
def processor() -> tuple[str, str]:
    """The CPU's name and features, as LLVM spells them."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


def target_machine() -> Any:
    name, features = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, 3, reloc, "jitdefault", jit=True)


def tile_for(itemsize: int) -> Tile:
    """Fill the registers, less one row of the right operand and a broadcast of the left."""
    features = processor()[1].split(",")
    if "+avx512f" in features:
        return Tile(8, 3, 64 // itemsize)
    if "+avx" in features:
        return Tile(6, 2, 32 // itemsize)
    return Tile(8, 3, 16 // itemsize) if "+neon" in features else Tile(4, 2, 16 // itemsize)


@functools.cache
def thread_count() -> int:
    text = os.environ.get("NUMBA_NUM_THREADS")
    if not text:
        affinity = getattr(os, "sched_getaffinity", None)
        return len(affinity(0)) if affinity else os.cpu_count() or 1
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"NUMBA_NUM_THREADS must be a positive integer, not {text!r}")
    return int(text)
