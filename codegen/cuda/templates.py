"""Elementwise kernels and reductions.

Shapes and the device choose each layout by rule, since a choice by timing would change sums
between runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from symfx.ir.extent import ceil_div
from symfx.ir.index import RECURRENCE, Fold, RunningTotal, extent, neutral

from ..emitter import KernelSource
from ..kernel import Kernel, reads_across
from .emitter import LANES, THREADS, CudaEmitter, typical
from .matmul import CudaMatmul

COLUMNS = 16  # that a block takes, where adjacent results are adjacent in memory


class BlockMapping(NamedTuple):
    """A kernel's iterations as `keys` equal parts, of which a block does `each`.

    A part is a run of iterations; or `by_columns`, every `keys`-th one.
    """

    keys: int
    each: int
    by_columns: bool = False

    @property
    def blocks(self) -> int:
        return ceil_div(self.keys, self.each)


def emit_kernel(
    kernel: Kernel, multiprocessors: int, share: BlockMapping | None = None
) -> KernelSource:
    w = CudaEmitter(kernel)
    if kernel.is_matmul:
        return CudaMatmul(w, multiprocessors).routine()
    return (
        _elementwise(w, multiprocessors, share)
        if kernel.main_reduction is None
        else _reduction(w, share)
    )


@contextmanager
def _turns(w: CudaEmitter, share: BlockMapping, at_once: int, place: str) -> Iterator[str]:
    """A loop over the block's iterations. It sets `flat`, and gives the test that it exists."""
    size, keys, each = w.number(w.kernel.size), w.number(share.keys), share.each
    count = w.number(each * (w.kernel.size // share.keys))
    with w.block(f"for turn in range(quotient({count} + {at_once - 1}, {at_once})):"):
        w.line(f"local = turn * {at_once} + {place}")
        if share.by_columns:
            w.line(f"key = block * {each} + remainder(local, {each})")
            w.line(f"flat = quotient(local, {each}) * {keys} + key")
            yield f"(local < {count}) & (key < {keys})"
        else:
            w.line(f"flat = block * {count} + local")
            yield f"(local < {count}) & (flat < {size})"


def _elementwise(w: CudaEmitter, multiprocessors: int, share: BlockMapping | None) -> KernelSource:
    kernel, size = w.kernel, typical(w.kernel.axes)
    wide = w.has_vectors()
    if share is None:
        wide &= size >= THREADS * multiprocessors
        turns = 2 if size >= 4 * LANES * THREADS * multiprocessors else 1
        share = BlockMapping(kernel.size, turns * THREADS * (LANES if wide else 1))
    elif share.by_columns:
        wide &= share.keys % LANES == 0
    else:
        count = share.each * (kernel.size // share.keys)
        wide &= count % LANES == 0 and count > THREADS
    lanes = LANES if wide else 1
    with _turns(w, share, THREADS * lanes, f"thread * {lanes}") as exists, w.block(f"if {exists}:"):
        w.bind_flat(kernel.axes, "flat")
        if wide:
            w.emit_vector_epilogue(w.value(kernel.axes[-1]))
        else:
            with w.loops(kernel.serial):
                w.emit_epilogue()
    return w.finish(share.blocks)


def _lanes(kernel: Kernel, share: BlockMapping | None) -> int:
    """How many threads share the terms of a result."""
    assert isinstance(kernel.main_reduction, Fold)
    terms = typical(kernel.main_reduction.loops)
    kind = kernel.main_reduction.kind
    if kind == RECURRENCE or (
        kernel.ordered and kernel.main_reduction.is_float and kind in ("sum", "prod")
    ):
        return 1
    if share is None:
        along = THREADS if terms > 2048 or not kernel.axes else 32
        return THREADS // COLUMNS if reads_across(kernel) and terms <= 4096 else along
    results = share.each * (kernel.size // share.keys)
    return 1 << max(1, min(THREADS // results, terms // 2)).bit_length() - 1


def _reduction(w: CudaEmitter, share: BlockMapping | None) -> KernelSource:
    """Threads share the terms of each result, then combine in a fixed tree."""
    kernel, main_reduction = w.kernel, w.kernel.main_reduction
    assert isinstance(main_reduction, Fold)
    term, kind, over, dtype = (
        main_reduction.term,
        main_reduction.kind,
        main_reduction.loops,
        main_reduction.dtype,
    )
    lanes = _lanes(kernel, share)
    at_once = THREADS // lanes
    share = share or BlockMapping(kernel.size, at_once)
    if reads_across(kernel):  # adjacent threads take adjacent results
        lane, place, distance = (
            f"quotient(thread, {at_once})",
            f"remainder(thread, {at_once})",
            at_once,
        )
    else:
        lane, place, distance = f"remainder(thread, {lanes})", f"quotient(thread, {lanes})", 1
    w.line(f"lane = {lane}")
    w.shared("partial", dtype.replace("bool", "uint8"), THREADS)
    with _turns(w, share, at_once, place) as exists:
        w.line(f"total = {w.value(neutral(kind, dtype))}")
        with w.block(f"if {exists}:"):
            w.bind_flat(kernel.axes, "flat")
            terms = w.number(math.prod(map(extent, over)))
            with w.block(f"for part in range(quotient({terms} + {lanes - 1} - lane, {lanes})):"):
                w.line(f"term = part * {lanes} + lane")
                w.bind_flat(over, "term")
                w.line(f"total = {w.combined(kind, 'total', term)}")
        if lanes > 1:
            _combine_lanes(w, kind, dtype, lanes, distance)
        with w.block(f"if (lane == 0) & {exists}:", {main_reduction: "total"}):
            w.bind_flat(kernel.axes, "flat")
            w.emit_epilogue()
        if lanes == 2:  # the next turn would write what this one read last
            w.line("cuda.syncthreads()")
    return w.finish(share.blocks)


def _combine_lanes(w: CudaEmitter, kind: str, dtype: str, lanes: int, distance: int) -> None:
    with w.block(f"for level in range({lanes.bit_length() - 1}):"):
        w.line(f"half = {lanes // 2} >> level")
        with w.block("if (lane >= half) & (lane < 2 * half):"):
            w.line(f"partial[thread] = {dtype.replace('bool', 'uint8')}(total)")
        w.line("cuda.syncthreads()")
        with w.block("if lane < half:"):
            other = RunningTotal(dtype)
            text = f"partial[thread + half * {distance}]" + " != 0" * (dtype == "bool")
            w.bind(other, text, "other")
            w.line(f"total = {w.combined(kind, 'total', other)}")
