"""The processor that kernels are compiled for. Numba's environment variables override it."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from ..memory import padded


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
        """The number of sums in each row."""
        return self.vectors * self.lanes


@functools.cache
def processor() -> tuple[str, str]:
    """The CPU's name and features, as LLVM spells them."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


def _has(feature: str) -> bool:
    _, features = processor()
    return f"+{feature}" in features.split(",")


def target_machine() -> llvm.TargetMachine:
    """Make LLVM's description of the processor, for code that runs in this process."""
    name, features = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        name, features, opt=3, reloc=reloc, codemodel="jitdefault", jit=True
    )


def _registers() -> tuple[int, list[tuple[int, int]]]:
    """The bytes of a vector register, and the (rows, vectors) of the tiles that the registers hold.

    Each tile leaves room for one row of the right operand, and a broadcast of the left.
    """
    if _has("avx512bw"):
        return 64, [(8, 3), (6, 4), (12, 2), (12, 1)]
    if _has("neon"):
        return 16, [(8, 3), (6, 4)]
    if _has("avx"):
        return 32, [(6, 2), (8, 1)]
    return 16, [(4, 2)]


def tile_for(dtype: str, columns: int | None) -> RegisterTile:
    """Choose the tile that wastes least on a result of so many columns, or the usual one for None."""
    register_bytes, shapes = _registers()
    lanes = register_bytes // (8 if dtype == "float64" else 4)
    group = 2 if dtype == "int16" and not _has("neon") else 1  # NEON adds no pairs.
    tiles = [RegisterTile(rows, vectors, lanes, group) for rows, vectors in shapes]
    if not columns:
        return tiles[0]

    def cost(tile: RegisterTile) -> float:
        loads_per_product = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
        return padded(columns, tile.columns) * (1 + loads_per_product / 2)

    return min(tiles, key=cost)


def block_words() -> int:
    """How much of a product's right operand, or of its sums, suits the second-level cache."""
    return 160 * 1024 if _has("avx512bw") else 80 * 1024
