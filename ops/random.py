"""Random bits from a counter, so that draws depend on neither device, threads nor fusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply
from symfx.ir.index import Index, Position, Reader, ravel
from symfx.ir.scalar import Scalar, const, select
from symfx.util.dtypes import Array

from .base import Primitive
from .shapes import as_shape, known_extents, static_int

__all__ = ["Dither", "RandomBits"]


def philox(counter: Sequence[Scalar], key: Sequence[Scalar]) -> list[Scalar]:
    """Philox4x32-10 (Salmon et al. 2011): four uint32 words from a counter of four and a key of two."""
    (a, b, c, d), (key0, key1) = counter, key
    for _ in range(10):
        first, second = a.to("uint64") * 0xD2511F53, c.to("uint64") * 0xCD9E8D57
        a, c = _high(second) ^ b ^ key0, _high(first) ^ d ^ key1
        b, d = second.to("uint32"), first.to("uint32")
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return [a, b, c, d]


def _high(x: Scalar) -> Scalar:
    return (x >> 32).to("uint32")


def _word(state: Sequence[Scalar], block: Scalar, lane: Scalar) -> Scalar:
    seed, site, step = state
    last = _high(step) ^ (_high(block) << 16)
    counter = [block.to("uint32"), site.to("uint32"), step.to("uint32"), last]
    a, b, c, d = philox(counter, [seed.to("uint32"), _high(seed)])
    return select(lane < 2, select(lane.eq(0), a, b), select(lane.eq(2), c, d))


@dataclass(frozen=True)
class RandomBits(Primitive):
    """`count` uint32 values from a uint64 state of (seed, site, step).

    Value `i` is word `i % 4` of Philox with the seed as key and counter (i // 4, site, step).
    """

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (1,)

    @property
    def cost(self) -> int:
        return 10_000  # never fused, so that one compiled kernel serves every draw

    def make_node(self, state: Any, count: Any) -> Apply:
        return self.node([state, count], "uint32", [static_int(count)])

    def compute(self, node: Apply, state: Array, count: Array) -> Any:
        blocks = const(np.arange(-(-int(count) // 4))[:, None], "int64")
        words = _word([const(x, "uint64") for x in state], blocks, const(np.arange(4), "int64"))
        return words.evaluated().ravel()[:count]

    def element(self, node: Apply, at: Position, state: Reader, count: Reader) -> Scalar:
        return _word(
            [state([Index(i)]) for i in range(3)], (at[0] // 4).scalar(), (at[0] % 4).scalar()
        )


def dither(number: Scalar, first_key: Scalar, second_key: Scalar) -> Scalar:
    """A float32 between 0 and 1, from 31 bits of a keyed hash of an int64.

    Philox draws the keys anew in each call. For each element it would cost five times as much.
    """

    def mixed(x: Scalar) -> Scalar:  # Wellons's constants, which have a low bias
        x = (x ^ x >> 16) * 0x7FEB352D
        x = (x ^ x >> 15) * 0x846CA68B
        return x ^ x >> 16

    bits = mixed(mixed(number.to("uint32") + first_key) ^ second_key)
    return (bits >> 1).to("int32").to("float32") * 2.0**-31


@dataclass(frozen=True)
class Dither(Primitive):
    """The noise of stochastic rounding, from two uint32 keys and a shape."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (1,)

    @property
    def cost(self) -> int:
        return 12

    def make_node(self, keys: Any, shape: Any) -> Apply:
        shape = as_shape(shape)
        return self.node([keys, shape], "float32", known_extents(shape))

    def compute(self, node: Apply, keys: Array, shape: Array) -> Any:
        numbers = const(np.arange(shape.prod()).reshape(shape), "int64")
        return dither(numbers, *(const(key, "uint32") for key in keys)).evaluated()

    def element(self, node: Apply, at: Position, keys: Reader, shape: Reader) -> Scalar:
        return dither(
            ravel(at, node.outputs[0].static_shape).scalar(), keys([Index(0)]), keys([Index(1)])
        )
