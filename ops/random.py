"""Random bits from a counter, so that draws depend on neither device, threads nor fusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from symfx.graph import Apply, Variable
from symfx.ir.extent import ceil_div
from symfx.ir.index import Index, Position, Reader, ravel
from symfx.ir.scalar import Scalar, const, select
from symfx.util.dtypes import Array

from .base import Primitive
from .shapes import ShapeLike, as_shape, known_extents, static_int

__all__ = ["Dither", "RandomBits"]

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)

WORDS_PER_BLOCK = 4
"""How many uint32 words Philox gives for one value of its counter."""


def philox(counter: Sequence[Scalar], key: Sequence[Scalar]) -> list[Scalar]:
    """Compute four uint32 words from a counter of four and a key of two.

    This is Philox4x32-10 (Salmon et al. 2011).
    """
    a, b, c, d = counter
    key0, key1 = key
    for _ in range(PHILOX_ROUNDS):
        first = a.to("uint64") * PHILOX_MULTIPLIERS[0]
        second = c.to("uint64") * PHILOX_MULTIPLIERS[1]
        a = _high(second) ^ b ^ key0
        b = second.to("uint32")
        c = _high(first) ^ d ^ key1
        d = first.to("uint32")
        key0 += PHILOX_KEY_INCREMENTS[0]
        key1 += PHILOX_KEY_INCREMENTS[1]
    return [a, b, c, d]


def _high(x: Scalar) -> Scalar:
    """The upper 32 bits of a 64-bit integer."""
    return (x >> 32).to("uint32")


def _word(state: Sequence[Scalar], block: Scalar, lane: Scalar) -> Scalar:
    """Word number `lane` of one block of a draw's random bits."""
    seed, site, step = state
    # The counter's last word holds the upper bits of both the step and the block.
    last = _high(step) ^ (_high(block) << 16)
    counter = [block.to("uint32"), site.to("uint32"), step.to("uint32"), last]
    a, b, c, d = philox(counter, [seed.to("uint32"), _high(seed)])
    return select(lane < 2, select(lane.eq(0), a, b), select(lane.eq(2), c, d))


@dataclass(frozen=True)
class RandomBits(Primitive):
    """Gives `count` uint32 values from a uint64 state of (seed, site, step).

    Value `i` is word `i % 4` of Philox with the seed as key and counter (i // 4, site, step).
    """

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (1,)

    @property
    def cost(self) -> int:
        return 10_000  # It is never fused, so that one compiled kernel serves every draw.

    def make_node(self, state: Variable, count: Variable) -> Apply:
        return self.node([state, count], "uint32", [static_int(count)])

    def compute(self, node: Apply, state: Array, count: Array) -> Array:
        blocks = const(np.arange(ceil_div(int(count), WORDS_PER_BLOCK))[:, None], "int64")
        lanes = const(np.arange(WORDS_PER_BLOCK), "int64")
        words = _word([const(x, "uint64") for x in state], blocks, lanes)
        return words.evaluated().ravel()[:count]

    def element(self, node: Apply, at: Position, state: Reader, count: Reader) -> Scalar:
        (index,) = at
        seed, site, step = (state([Index(i)]) for i in range(3))
        block = index // WORDS_PER_BLOCK
        lane = index % WORDS_PER_BLOCK
        return _word([seed, site, step], block.scalar(), lane.scalar())


def dither(number: Scalar, first_key: Scalar, second_key: Scalar) -> Scalar:
    """A float32 between 0 and 1, from 31 bits of a keyed hash of an int64.

    Philox draws the keys anew in each call. For each element it would cost five times as much.
    """

    def mixed(x: Scalar) -> Scalar:
        """Hash 32 bits, with Wellons's constants, which have a low bias."""
        x = (x ^ (x >> 16)) * 0x7FEB352D
        x = (x ^ (x >> 15)) * 0x846CA68B
        return x ^ (x >> 16)

    bits = mixed(mixed(number.to("uint32") + first_key) ^ second_key)
    return (bits >> 1).to("int32").to("float32") * 2.0**-31


@dataclass(frozen=True)
class Dither(Primitive):
    """Gives the noise of stochastic rounding, from a vector of two uint32 keys and a shape."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (1,)

    @property
    def cost(self) -> int:
        return 12

    def make_node(self, keys: Variable, shape: ShapeLike) -> Apply:
        shape = as_shape(shape)
        return self.node([keys, shape], "float32", known_extents(shape))

    def compute(self, node: Apply, keys: Array, shape: Array) -> Array:
        numbers = const(np.arange(shape.prod()).reshape(shape), "int64")
        return dither(numbers, *(const(key, "uint32") for key in keys)).evaluated()

    def element(self, node: Apply, at: Position, keys: Reader, shape: Reader) -> Scalar:
        number = ravel(at, node.outputs[0].static_shape).scalar()
        return dither(number, keys([Index(0)]), keys([Index(1)]))
