"""A thread's work on one stage of a product, as LLVM IR: on tensor cores, or by multiply-adds.

Its sums are an array in registers, whose elements are called *cells*. With exact sums, the second
half of that holds the carries. Addresses in shared memory have 32 bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from llvmlite import ir

from .definer import float_suffix
from .emitter import THREADS, WARP
from .tiles import CARRY, CHUNK_BYTES, TENSOR_TYPES, BlockTile, Panel

I16, I32, I64 = map(ir.IntType, (16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
LETTERS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}
"""The letter by which inline assembly asks for a register of each type."""


def ptx(
    builder: ir.IRBuilder, text: str, results: list[ir.Type], *args: ir.Value, pure: bool = False
) -> list[ir.Value]:
    """Emit inline assembly, and return its results. In `text`, they are numbered before `args`.

    Unless it is `pure`, it may touch memory, and so keeps its place.
    """
    if len(results) > 1:
        returned = ir.LiteralStructType(results)
    else:
        returned = results[0] if results else ir.VoidType()
    constraints = [f"={LETTERS[kind]}" for kind in results] + [LETTERS[arg.type] for arg in args]
    if not pure:
        constraints.append("~{memory}")
    signature = ir.FunctionType(returned, [arg.type for arg in args])
    value = builder.asm(signature, text, ",".join(constraints), args, side_effect=not pure)
    if len(results) > 1:
        return [builder.extract_value(value, i) for i in range(len(results))]
    return [value]


def instruction(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Emit one instruction that computes a value from registers alone."""
    registers = ", ".join(f"${i}" for i in range(len(args) + 1))
    (value,) = ptx(builder, f"{name} {registers};", [result], *args, pure=True)
    return value


class UInt32:
    """An unsigned 32-bit value, with operators that emit code."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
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


def _address(panel: Panel, stage: UInt32, row: UInt32, chunk: UInt32) -> ir.Value:
    """The address of a chunk, less `panel.start`, which an instruction can add for free."""
    permuted = chunk ^ (row // (8 // panel.ways) % panel.ways)
    return (stage + (row * panel.chunks + permuted) * CHUNK_BYTES).value


def chunk_address(
    panel: Panel, builder: ir.IRBuilder, stage: ir.Value, row: ir.Value, chunk: ir.Value
) -> ir.Value:
    """The address in shared memory of one chunk of a panel's row."""
    place = _address(panel, *(UInt32(builder, x) for x in (stage, row, chunk)))
    return builder.add(place, I32(panel.start))


def count_of_sums(tile: BlockTile) -> int:
    """The number of cells that each thread has."""
    return tile.rows * tile.columns * tile.planes // THREADS


def sum_type(tile: BlockTile) -> ir.Type:
    """The type of a thread's array of cells."""
    return ir.ArrayType(F64 if tile.dtype == "float64" else F32, count_of_sums(tile))


def multiply(
    tile: BlockTile, builder: ir.IRBuilder, sums: ir.Value, stage: ir.Value, thread: ir.Value
) -> ir.Value:
    """Add the terms of one stage to a thread's sums, and return the new sums."""
    cells = [builder.extract_value(sums, i) for i in range(count_of_sums(tile))]
    step = _on_tensor_cores if tile.on_tensor_cores else _by_multiply_adds
    step(tile, builder, cells, UInt32(builder, stage), UInt32(builder, thread))
    for i, cell in enumerate(cells):
        sums = builder.insert_value(sums, cell, i)
    return sums


def _warp_corner(tile: BlockTile, thread: UInt32) -> tuple[UInt32, UInt32, UInt32]:
    """A warp's first row and its first column, in squares of 8, and its group."""
    down, across = tile.warps
    height, width = tile.warp_shape
    warp = thread // WARP
    top = warp % down * (height // 8)
    first = warp // down % across * (width // 8)
    return top, first, warp // (down * across)


def _on_tensor_cores(
    tile: BlockTile, builder: ir.IRBuilder, cells: list[ir.Value], stage: UInt32, thread: UInt32
) -> None:
    """Update the cells with `mma`. Positions count squares of 8 by 8, which `ldmatrix` loads."""
    left, right = tile.panels
    height, width = tile.warp_shape
    top, first, group = _warp_corner(tile, thread)
    # Each 8 lanes of a warp name the lines of one of four squares, which these two bits pick.
    line = thread % 8
    low = thread // 8 % 2
    high = thread // 16 % 2

    def fragment(panel: Panel, i: UInt32, k: UInt32, more_i: int, more_k: int) -> list[ir.Value]:
        """Load four squares, of which this lane's is at (i + more_i, k + more_k)."""
        if panel.along_terms:
            row, chunk, more_rows = i, k + more_k, more_i
            name = "ldmatrix.sync.aligned.m8n8.x4.shared.b16"
        else:
            row, chunk, more_rows = k, i + more_i, more_k
            name = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
        offset = panel.start + 8 * more_rows * panel.chunks * CHUNK_BYTES
        address = _address(panel, stage, row * 8 + line, chunk)
        return ptx(builder, f"{name} {{$0, $1, $2, $3}}, [$4+{offset}];", [I32] * 4, address)

    slices = range(0, tile.depth // 8, 2 * tile.splits)
    for number, k in enumerate(slices, 1):
        rows = [fragment(left, top + low, group * 2 + high, i, k) for i in range(0, height // 8, 2)]
        at = 0
        for j in range(0, width // 8, 2):
            columns = fragment(right, first + high, group * 2 + low, j, k)
            for b, a in itertools.product((columns[:2], columns[2:]), rows):
                cells[at : at + 4] = _mma(tile, builder, a, b, cells[at : at + 4])
                at += 4
        if tile.carry_every and (number % tile.carry_every == 0 or number == len(slices)):
            _carry(builder, cells)


def _mma(
    tile: BlockTile,
    builder: ir.IRBuilder,
    a: list[ir.Value],
    b: list[ir.Value],
    sums: list[ir.Value],
) -> list[ir.Value]:
    """Add to a warp's 16 by 8 sums the product of 16 by 16 and 16 by 8 operands."""
    kind = TENSOR_TYPES[tile.instruction]
    for left, right in [(a[:2], b[:1]), (a[2:], b[1:])] if tile.in_halves else [(a, b)]:
        numbers = itertools.count()
        groups = [[f"${next(numbers)}" for _ in own] for own in (sums, left, right, sums)]
        registers = ", ".join(f"{{{', '.join(group)}}}" for group in groups)
        name = f"mma.sync.aligned.m16n8k{8 * len(right)}.row.col.f32.{kind}.{kind}.f32"
        sums = ptx(builder, f"{name} {registers};", [F32] * 4, *left, *right, *sums)
    return sums


def _fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return instruction(builder, f"fma.rn.{float_suffix(a)}", a.type, a, b, c)


def _carry(builder: ir.IRBuilder, cells: list[ir.Value]) -> None:
    """Move the multiples of `CARRY` out of the sums, since tensor cores truncate those above 2**24.

    The carries are floats, which unlike integers keep a NaN.
    """
    half = len(cells) // 2
    rounder = F32(1.5 * 2**23)  # Adding this, and taking it away again, rounds to an integer.
    for i in range(half):
        carry = builder.fsub(_fma(builder, cells[i], F32(1 / CARRY), rounder), rounder)
        cells[i] = _fma(builder, carry, F32(-CARRY), cells[i])
        cells[half + i] = builder.fadd(cells[half + i], carry)


def _thread_lines(tile: BlockTile, thread: UInt32) -> tuple[list[UInt32], list[UInt32], UInt32]:
    """A thread's rows, its columns and its group. Neighbours read different banks."""

    def lines(place: UInt32, count: int, own: int, panel: Panel) -> list[UInt32]:
        if panel.along_terms:
            return [place + i * count for i in range(own)]
        return [place * 4 + (i // 4 * 4 * count + i % 4) for i in range(own)]

    left, right = tile.panels
    height, width = tile.thread_shape
    down = tile.rows // height
    across = tile.columns // width
    row = thread // across % down
    column = thread % across
    group = thread // (across * down)
    return lines(row, down, height, left), lines(column, across, width, right), group


def _by_multiply_adds(
    tile: BlockTile, builder: ir.IRBuilder, cells: list[ir.Value], stage: UInt32, thread: UInt32
) -> None:
    """Update a thread's cells, with one chunk of `n` terms at a time."""
    left, right = tile.panels
    rows, columns, group = _thread_lines(tile, thread)
    n = tile.chunk
    registers = ", ".join(f"${i}" for i in range(n))
    load = f"ld.shared.v{n}.{float_suffix(cells[0])}"

    def chunk(panel: Panel, row: UInt32, place: UInt32) -> list[ir.Value]:
        text = f"{load} {{{registers}}}, [${n}+{panel.start}];"
        return ptx(builder, text, [cells[0].type] * n, _address(panel, stage, row, place))

    def block(panel: Panel, own: list[UInt32], k: UInt32) -> list[Sequence[ir.Value]]:
        """Load the thread's values for each term of the chunk numbered `k`."""
        if panel.along_terms:
            return list(zip(*(chunk(panel, i, k) for i in own), strict=True))
        return [[x for i in own[::n] for x in chunk(panel, k * n + t, i // n)] for t in range(n)]

    for k in range(0, tile.depth // n, tile.splits):
        a = block(left, rows, group + k)
        b = block(right, columns, group + k)
        for t, i, j in itertools.product(range(n), range(len(rows)), range(len(columns))):
            at = i * len(columns) + j
            cells[at] = _fma(builder, a[t][i], b[t][j], cells[at])


def _cell_places(tile: BlockTile, thread: UInt32) -> tuple[list[tuple[UInt32, UInt32]], UInt32]:
    """The row and the column in the tile of each of a thread's sums, and the thread's group."""
    if not tile.on_tensor_cores:
        rows, columns, group = _thread_lines(tile, thread)
        return list(itertools.product(rows, columns)), group
    # Of each 16 by 8 results of `mma`, a thread has two adjacent ones in two rows that are 8 apart.
    top, first, group = _warp_corner(tile, thread)
    row = top * 8 + thread % WARP // 4
    column = first * 8 + thread % 4 * 2
    height, width = tile.warp_shape
    moves = itertools.product(range(0, width, 8), range(0, height, 16), (0, 8), (0, 1))
    return [(row + (i + lower), column + (j + right)) for j, i, lower, right in moves], group


def spill(
    tile: BlockTile, builder: ir.IRBuilder, sums: ir.Value, target: ir.Value, thread: ir.Value
) -> None:
    """Write the sums to `target[plane, row, column]`, so that the epilogue need not know of cells."""
    places, group = _cell_places(tile, UInt32(builder, thread))
    planes = range(0, tile.planes, tile.splits)
    for cell, (plane, (i, j)) in enumerate(itertools.product(planes, places)):
        index = ((group + plane) * tile.rows + i) * tile.pitch + j
        builder.store(builder.extract_value(sums, cell), builder.gep(target, [index.value]))
