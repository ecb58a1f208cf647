"""The processor that kernels are compiled for. Numba's environment variables override it."""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class RegisterTile(NamedTuple):
    """The sums that a product keeps in registers: `rows` by `vectors`, each of `lanes`.

    One instruction adds `group` terms to each.
    """

    rows: int
    vectors: int
    lanes: int
    group: int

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


def tile_for(dtype: str, columns: int | None) -> RegisterTile:
    """Fill the registers, less one row of the right operand and a broadcast of the left.

    Of the tiles that do, it takes the one that wastes least on a result of so many columns.
    """
    features = processor()[1].split(",")
    roomy = [(8, 3), (6, 4), (12, 2), (12, 1)]
    if "+avx512bw" in features:
        size, shapes = 64, roomy
    elif "+neon" in features:
        size, shapes = 16, roomy[:2]
    else:
        size, shapes = (32, [(6, 2), (8, 1)]) if "+avx" in features else (16, [(4, 2)])
    lanes = size // (8 if dtype == "float64" else 4)
    group = 2 if dtype == "int16" and "+neon" not in features else 1  # NEON adds no pairs

    def cost(tile: RegisterTile) -> float:
        loads = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
        return (columns + -columns % tile.columns) * (1 + loads / 2) if columns else 0

    return min((RegisterTile(*shape, lanes, group) for shape in shapes), key=cost)


def block_words() -> int:
    """How much of a product's right operand, or of its sums, suits the second-level cache."""
    return (160 if "+avx512bw" in processor()[1].split(",") else 80) << 10
