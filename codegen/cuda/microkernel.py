"""A thread's work on one stage of a product, as LLVM IR: on tensor cores, or by multiply-adds.

Its sums are an array in registers. With exact sums, the second half of that holds the carries.
Addresses in shared memory have 32 bits.
"""

from __future__ import annotations

import itertools
from typing import Any

from llvmlite import ir

from symfx.util.dtypes import HALF

from .tiles import CARRY, BlockTile, Panel

I32, F32, F64 = ir.IntType(32), ir.FloatType(), ir.DoubleType()
LETTERS = {I32: "r", F32: "f", F64: "d", ir.IntType(64): "l", ir.IntType(16): "h"}


def ptx(builder: Any, text: str, results: list[Any], *args: Any, pure: bool = False) -> list[Any]:
    """Inline assembly. In `text`, the results are numbered first."""
    returned = ir.LiteralStructType(results) if results[1:] else (results or [ir.VoidType()])[0]
    letters = [f"={LETTERS[kind]}" for kind in results] + [LETTERS[arg.type] for arg in args]
    signature = ir.FunctionType(returned, [arg.type for arg in args])
    value = builder.asm(
        signature, text, ",".join(letters + ["~{memory}"] * (not pure)), args, not pure
    )
    return (
        [builder.extract_value(value, i) for i in range(len(results))] if results[1:] else [value]
    )


class UInt32:
    """An unsigned 32-bit value, with operators that emit code."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value if value.type == I32 else builder.trunc(value, I32)

    def _apply(self, name: str, other: UInt32 | int) -> UInt32:
        operand = other.value if isinstance(other, UInt32) else I32(other)
        return UInt32(self.builder, getattr(self.builder, name)(self.value, operand))

    def __add__(self, other: UInt32 | int) -> UInt32:
        return self._apply("add", other)

    def __mul__(self, other: int) -> UInt32:
        return self._apply("mul", other)

    def __floordiv__(self, other: int) -> UInt32:
        return self._apply("udiv", other)

    def __mod__(self, other: int) -> UInt32:
        return self._apply("urem", other)

    def __xor__(self, other: UInt32) -> UInt32:
        return self._apply("xor", other)


def _address(panel: Panel, stage: UInt32, row: UInt32, chunk: UInt32) -> Any:
    permuted = chunk ^ row // (8 // panel.ways) % panel.ways
    return (stage + (row * panel.chunks + permuted) * 16).value


def chunk_address(panel: Panel, builder: Any, stage: Any, row: Any, chunk: Any) -> Any:
    place = _address(panel, *(UInt32(builder, x) for x in (stage, row, chunk)))
    return builder.add(place, I32(panel.start))


def count_of_sums(tile: BlockTile) -> int:
    return tile.rows * tile.columns * tile.planes // 256


def sum_type(tile: BlockTile) -> Any:
    return ir.ArrayType(F64 if tile.dtype == "float64" else F32, count_of_sums(tile))


def multiply(tile: BlockTile, builder: Any, sums: Any, stage: Any, thread: Any) -> Any:
    cells = [builder.extract_value(sums, i) for i in range(count_of_sums(tile))]
    step = _on_tensor_cores if tile.dtype == HALF else _by_multiply_adds
    step(tile, builder, cells, UInt32(builder, stage), UInt32(builder, thread))
    for i, cell in enumerate(cells):
        sums = builder.insert_value(sums, cell, i)
    return sums


def _warp_corner(tile: BlockTile, thread: UInt32) -> tuple[UInt32, UInt32, UInt32]:
    """A warp's first row and column, in squares of 8, and its group."""
    (down, across), warp = tile.warps, thread // 32
    top, first = (
        warp % down * (tile.rows // down // 8),
        warp // down % across * (tile.columns // across // 8),
    )
    return top, first, warp // (down * across)


def _on_tensor_cores(
    tile: BlockTile, builder: Any, cells: list[Any], stage: UInt32, thread: UInt32
) -> None:
    (left, right), (top, first, group) = tile.panels, _warp_corner(tile, thread)
    squares = [
        range(0, side // warps // 8, 2) for side, warps in zip(tile[1:3], tile.warps, strict=True)
    ]
    line, low, high = thread % 8, thread // 8 % 2, thread // 16 % 2

    def fragment(panel: Panel, i: UInt32, k: UInt32, more_i: int, more_k: int) -> list[Any]:
        """Four squares of 8; each group of 8 lanes names one, at (i, k) in units of squares."""
        row, chunk, more_rows = (
            (i, k + more_k, more_i) if panel.along_terms else (k, i + more_i, more_k)
        )
        offset = panel.start + 8 * more_rows * panel.chunks * 16
        name = f"ldmatrix.sync.aligned.m8n8.x4{'' if panel.along_terms else '.trans'}.shared.b16"
        address = _address(panel, stage, row * 8 + line, chunk)
        return ptx(builder, f"{name} {{$0, $1, $2, $3}}, [$4+{offset}];", [I32] * 4, address)

    mma = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
    mma += " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    slices = range(0, tile.depth // 8, 2 * tile.splits)
    for number, k in enumerate(slices, 1):
        rows = [fragment(left, top + low, group * 2 + high, i, k) for i in squares[0]]
        places = itertools.count(0, 4)
        for j in squares[1]:
            b = fragment(right, first + high, group * 2 + low, j, k)
            for half, a in itertools.product((b[:2], b[2:]), rows):
                at = next(places)
                cells[at : at + 4] = ptx(builder, mma, [F32] * 4, *a, *half, *cells[at : at + 4])
        if tile.carry_every and (number % tile.carry_every == 0 or number == len(slices)):
            _carry(builder, cells)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    kind = "f32" if a.type == F32 else "f64"
    return ptx(builder, f"fma.rn.{kind} $0, $1, $2, $3;", [a.type], a, b, c, pure=True)[0]


def _carry(builder: Any, cells: list[Any]) -> None:
    """Tensor cores truncate sums above 2**24, so keep them small. Floats, unlike integers, keep NaN."""
    half, rounder = len(cells) // 2, F32(1.5 * 2**23)
    for i in range(half):
        carry = builder.fsub(_fma(builder, cells[i], F32(1 / CARRY), rounder), rounder)
        cells[i] = _fma(builder, carry, F32(-CARRY), cells[i])
        cells[half + i] = builder.fadd(cells[half + i], carry)


def _thread_lines(tile: BlockTile, thread: UInt32) -> tuple[list[UInt32], list[UInt32], UInt32]:
    """A thread's four rows, its four columns and its group. Neighbours read different banks."""
    across, down = tile.columns // 4, tile.rows // 4
    places = thread // across % down, thread % across
    rows, columns = (
        [place + i * count if panel.along_terms else place * 4 + i for i in range(4)]
        for place, count, panel in zip(places, (down, across), tile.panels, strict=True)
    )
    return rows, columns, thread // (across * down)


def _by_multiply_adds(
    tile: BlockTile, builder: Any, cells: list[Any], stage: UInt32, thread: UInt32
) -> None:
    (*lines, group), n, kind = _thread_lines(tile, thread), tile.chunk, cells[0].type
    registers = ", ".join(f"${i}" for i in range(n))

    def chunk(panel: Panel, row: UInt32, place: UInt32) -> list[Any]:
        text = f"ld.shared.v{n}.f{128 // n} {{{registers}}}, [${n}+{panel.start}];"
        return ptx(builder, text, [kind] * n, _address(panel, stage, row, place))

    def block(panel: Panel, own: list[UInt32], k: UInt32) -> list[Any]:
        """For each of `n` terms, four values."""
        if panel.along_terms:
            return list(zip(*(chunk(panel, i, k) for i in own), strict=True))
        return [[x for i in own[::n] for x in chunk(panel, k * n + t, i // n)] for t in range(n)]

    for k in range(0, tile.depth // n, tile.splits):
        a, b = (block(*pair, group + k) for pair in zip(tile.panels, lines, strict=True))
        for t, i, j in itertools.product(range(n), range(4), range(4)):
            cells[4 * i + j] = _fma(builder, a[t][i], b[t][j], cells[4 * i + j])


def spill(tile: BlockTile, builder: Any, sums: Any, target: Any, thread: Any) -> None:
    """Write the sums to `target[plane, row, column]`, so that effects need know nothing of this."""
    thread = UInt32(builder, thread)
    if tile.dtype == HALF:
        top, first, group = _warp_corner(tile, thread)
        row, column = top * 8 + thread % 32 // 4, first * 8 + thread % 4 * 2
        height, width = (side // warps for side, warps in zip(tile[1:3], tile.warps, strict=True))
        moves = itertools.product(range(0, width, 8), range(0, height, 16), (0, 8), (0, 1))
        places = [(row + (i + lower), column + (j + right)) for j, i, lower, right in moves]
    else:
        rows, columns, group = _thread_lines(tile, thread)
        places = list(itertools.product(rows, columns))
    planes = range(0, tile.planes, tile.splits)
    for cell, (plane, (i, j)) in enumerate(itertools.product(planes, places)):
        index = ((group + plane) * tile.rows + i) * tile.pitch + j
        builder.store(builder.extract_value(sums, cell), builder.gep(target, [index.value]))
