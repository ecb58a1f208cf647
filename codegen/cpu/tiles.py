"""The register tiles of a product: their shapes, and the step by which each kind adds its terms.

Operands are packed as *words*: one float, or a few adjacent narrow terms in an int32. A *step* adds
the products of the terms in two words to a sum.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..memory import padded
from ..syntax import Call, Expr, as_expr, choose, smaller
from .host import has, register_lanes

Step = Callable[[Expr, Expr, Expr], Expr]
"""Takes a sum and a word of each operand, and gives the new sum."""


def _instruction(function: str) -> Step:
    return lambda total, a, b: Call(function, (total, a, b), total.dtype)


_multiply_add = _instruction("multiply_add")


def _bfloat16_by_floats(total: Expr, a: Expr, b: Expr) -> Expr:
    """The sum that `vdpbf16ps` gives, which takes the later term first; but with subnormals."""
    total = _multiply_add(total, (a & -(2**16)).view("float32"), (b & -(2**16)).view("float32"))
    return _multiply_add(total, (a << 16).view("float32"), (b << 16).view("float32"))


def _bfloat16_step(total: Expr, a: Expr, b: Expr) -> Expr:
    step = _instruction("add_bfloat16_products") if has("avx512bf16") else _bfloat16_by_floats
    return step(total, a, b)


def _bfloat16_bits(x: Expr) -> Expr:
    """The upper half of a float32 that has no other bits, unless it is NaN."""
    return choose(x.eq(x), x.view("int32") >> 16, 0x7FC0).to("int16")


class Packing(NamedTuple):
    """How one matrix instruction holds its operands, and how it adds them up."""

    name: str
    term: str
    """The dtype of a packed term."""
    word: str
    total: str
    """The dtype of a sum in a register."""
    step: Step
    narrowed: Callable[[Expr], Expr] | None = None
    """Makes a term of an operand's element, where a conversion does not."""

    offset: int = 0
    """What is added to each term of the left operand, since the instruction wants it unsigned."""

    careful: Step | None = None
    """If `step` flushes subnormal numbers: the slower step for operands that come near them."""

    @property
    def group(self) -> int:
        """The number of terms in a word."""
        return np.dtype(self.word).itemsize // np.dtype(self.term).itemsize

    def term_of(self, element: Expr, is_left: bool) -> Expr:
        """The packed form of an operand's element."""
        term = self.narrowed(element) if self.narrowed else element.to(self.term)
        return term ^ -self.offset if is_left and self.offset else term

    def mask(self, count: Expr) -> Expr:
        """The bits of a word's first `count` terms."""
        bits = smaller(count, self.group) * (8 * np.dtype(self.term).itemsize)
        return ((as_expr(1) << bits) - 1).to(self.word)

    def joined(self, terms: Sequence[Expr]) -> Expr:
        """The word that holds several terms."""
        bits = 8 * np.dtype(self.term).itemsize
        wide = [
            term.view(f"u{self.term}").to(self.word) << n * bits for n, term in enumerate(terms)
        ]
        return functools.reduce(operator.or_, wide)


def _add_wide_product(total: Expr, a: Expr, b: Expr) -> Expr:
    return total + a.to(total.dtype) * b.to(total.dtype)


_PACKINGS = [
    Packing("float32", "float32", "float32", "float32", _multiply_add),
    Packing("float64", "float64", "float64", "float64", _multiply_add),
    Packing("int16", "int16", "int32", "int32", _instruction("add_int16_products")),
    # NEON adds no pairs, but widens, multiplies and adds a single term in one instruction.
    Packing("int16_singly", "int16", "int16", "int32", _add_wide_product),
    Packing("int8", "int8", "int32", "int32", _instruction("add_int8_products"), offset=128),
    Packing(
        "bfloat16", "int16", "int32", "float32", _bfloat16_step, _bfloat16_bits,
        careful=_bfloat16_by_floats,
    ),
]  # fmt: skip
PACKINGS = {packing.name: packing for packing in _PACKINGS}

LEAST_SAFE = 2.0**-56
"""Operands of 8 significant bits from this magnitude give sums of whole multiples of 2**-126."""


def packing_for(instruction: str) -> Packing:
    """How this processor holds the operands of an instruction."""
    return PACKINGS["int16_singly" if instruction == "int16" and has("neon") else instruction]


class RegisterTile(NamedTuple):
    """The sums that a product keeps in registers: `rows` by `vectors`, each of `lanes`."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        """The number of sums in each row."""
        return self.vectors * self.lanes


def _shapes() -> list[tuple[int, int]]:
    """The (rows, vectors) of the tiles that the registers hold, the usual one first.

    Each leaves room for one row of the right operand, and a broadcast of the left.
    """
    if has("avx512bw"):
        return [(8, 3), (6, 4), (12, 2), (12, 1)]
    if has("neon"):
        return [(8, 3), (6, 4)]
    return [(6, 2), (8, 1)] if has("avx") else [(4, 2)]


def tile_for(packing: Packing, columns: int | None) -> RegisterTile:
    """Choose the tile that wastes least on a result of so many columns, or the usual one for None."""
    tiles = [RegisterTile(*shape, register_lanes(packing.total)) for shape in _shapes()]
    if not columns:
        return tiles[0]

    def cost(tile: RegisterTile) -> float:
        loads_per_product = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
        return padded(columns, tile.columns) * (1 + loads_per_product / 2)

    return min(tiles, key=cost)


def most_steps() -> int:
    """The steps of one pass, so that a tile's columns stay in the first-level cache."""
    return 128 if has("avx512bw") else 256


def block_words() -> int:
    """How much of a product's right operand, or of its sums, a block holds.

    Tiles of AVX-512 need it in the second-level cache. For slower ones the third is quick enough.
    """
    return 160 * 1024 if has("avx512bw") else 272 * 1024
