"""The processor that kernels are compiled for. Numba's environment variables override it."""

from __future__ import annotations

import functools
import os

import llvmlite.binding as llvm
import numpy as np

SUM_LANES = 16
"""A long float sum keeps this many partial sums on every processor, so that all round alike."""


@functools.cache
def processor() -> tuple[str, str]:
    """The CPU's name and features, as LLVM spells them."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    if "NUMBA_CPU_FEATURES" in os.environ or name == "generic":
        return name, os.environ.get("NUMBA_CPU_FEATURES", "")
    try:
        return name, llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems list none, and the name then implies them.
        return name, ""


def has(feature: str) -> bool:
    """Whether the processor has a feature. Every 64-bit Arm has NEON, though Apple's do not say so."""
    if feature == "neon":
        triple: str = llvm.get_process_triple()
        return triple.startswith(("aarch64", "arm64"))
    _, features = processor()
    return f"+{feature}," in f"{features},"


def target_machine() -> llvm.TargetMachine:
    """Make LLVM's description of the processor, for code that runs in this process."""
    name, features = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        name, features, opt=2, reloc=reloc, codemodel="jitdefault", jit=True
    )


def register_lanes(dtype: str = "float32") -> int:
    """How many elements a vector register holds."""
    size = 64 if has("avx512bw") else 32 if has("avx") else 16
    return size // np.dtype(dtype).itemsize
