"""How a kernel's iterations are dealt out to blocks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from symfx.ir.extent import ceil_div

from ..kernel import Kernel
from .emitter import CudaEmitter

COLUMNS = 16
"""How many results a block takes, where adjacent results are adjacent in memory."""
BLOCK_WORK = 2**14
"""The most terms that a block takes while multiprocessors are idle. More repay another launch."""
MANY_BYTES = 16_000_000
"""A launch takes little time beside a kernel that moves more than this."""


class BlockMapping(NamedTuple):
    """Deals out a kernel's iterations as `parts` equal parts, of which a block does `each`.

    A part is a run of iterations; or with `by_columns`, every `parts`-th one.
    """

    parts: int
    each: int
    by_columns: bool = False

    @property
    def blocks(self) -> int:
        """The number of blocks that do all the parts."""
        return ceil_div(self.parts, self.each)

    def iterations(self, kernel: Kernel) -> int:
        """How many of a kernel's iterations a block does."""
        return self.each * (kernel.size // self.parts)


@contextmanager
def turns(code: CudaEmitter, mapping: BlockMapping, at_once: int, place: str) -> Iterator[str]:
    """Open a loop over the block's iterations, of which each turn does `at_once`.

    `place` is the thread's own among those. The loop sets `flat` to the iteration's number, and the
    context gives the test that it exists.
    """
    size = code.spell(code.kernel.size)
    parts = code.spell(mapping.parts)
    count = code.spell(mapping.iterations(code.kernel))
    with code.block(f"for turn in range(quotient({count} + {at_once - 1}, {at_once})):"):
        code.line(f"local = turn * {at_once} + {place}")
        if mapping.by_columns:
            code.line(f"key = block * {mapping.each} + remainder(local, {mapping.each})")
            code.line(f"flat = quotient(local, {mapping.each}) * {parts} + key")
            yield f"(local < {count}) & (key < {parts})"
        else:
            code.line(f"flat = block * {count} + local")
            yield f"(local < {count}) & (flat < {size})"
