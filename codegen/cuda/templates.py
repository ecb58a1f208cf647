"""The GPU's templates for elementwise kernels and reductions.

Shapes and the device choose each layout by rule, since a choice by timing would change sums
between runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from symfx.ir.extent import ceil_div, is_dynamic
from symfx.ir.index import RECURRENCE, SHORT, Fold, RunningTotal, neutral, trip_count
from symfx.util.dtypes import in_memory

from ..emitter import KernelSource, from_memory
from ..kernel import Kernel, reads_across
from ..syntax import Assign, Name
from .emitter import LANES, THREADS, WARP, CudaEmitter, floor_power_of_two, typical, verbatim
from .matmul import CudaMatmul

COLUMNS = 16
"""How many results a block takes, where adjacent results are adjacent in memory."""
MOST_TERMS_BY_COLUMNS = 4096
"""The longest reduction that is done in that way."""
MOST_TERMS_OF_A_WARP = 2048
"""The longest reduction that one warp does. A longer one gets a whole block."""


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


def emit_kernel(
    kernel: Kernel, multiprocessors: int, mapping: BlockMapping | None = None
) -> KernelSource:
    """Print a kernel by the template that suits it. The kernels of a chain are given one `mapping`."""
    code = CudaEmitter(kernel)
    if kernel.main_reduction is None:
        return _elementwise(code, multiprocessors, mapping)
    if isinstance(kernel.main_reduction, Fold):
        return _reduction(code, kernel.main_reduction, mapping)
    return CudaMatmul(code, multiprocessors).emit()


@contextmanager
def _turns(code: CudaEmitter, mapping: BlockMapping, at_once: int, place: str) -> Iterator[str]:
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


def _elementwise(
    code: CudaEmitter, multiprocessors: int, mapping: BlockMapping | None
) -> KernelSource:
    """Give each thread one iteration at a time, or a vector of them."""
    kernel = code.kernel
    if mapping is None:
        # Threads take more each only once there is enough for every multiprocessor.
        size = typical(kernel.axes)
        all_threads = THREADS * multiprocessors
        lanes = LANES if code.has_vectors() and size >= all_threads else 1
        turns = 2 if size >= 4 * LANES * all_threads else 1
        mapping = BlockMapping(kernel.size, turns * THREADS * lanes)
    else:
        lanes = LANES if code.has_vectors() and _suits_vectors(mapping, kernel) else 1

    with _turns(code, mapping, THREADS * lanes, f"thread * {lanes}") as exists:
        with code.block(f"if {exists}:"):
            code.bind_flat(kernel.axes, verbatim("flat"))
            if lanes > 1:
                code.emit_vector_epilogue(code.spell(kernel.axes[-1]))
            else:
                with code.loops(kernel.serial):
                    code.emit_epilogue()
    return code.finish(mapping.blocks)


def _suits_vectors(mapping: BlockMapping, kernel: Kernel) -> bool:
    """Whether a block's iterations form whole vectors, and if they are a run, a long enough one."""
    if mapping.by_columns:
        return mapping.parts % LANES == 0
    count = mapping.iterations(kernel)
    return count % LANES == 0 and count > THREADS


def _threads_per_result(kernel: Kernel, fold: Fold, mapping: BlockMapping | None) -> int:
    """How many threads share the terms of a result. It is a power of two."""
    order_matters = fold.is_float and fold.kind in ("sum", "prod")
    if fold.kind == RECURRENCE or (kernel.ordered and order_matters):
        return 1
    terms = typical(fold.loops)
    if mapping is not None:
        return floor_power_of_two(min(THREADS // mapping.iterations(kernel), terms // 2))
    if reads_across(kernel) and terms <= MOST_TERMS_BY_COLUMNS:
        return THREADS // COLUMNS
    return THREADS if terms > MOST_TERMS_OF_A_WARP or not kernel.axes else WARP


def _reduction(code: CudaEmitter, fold: Fold, mapping: BlockMapping | None) -> KernelSource:
    """Let several threads, its *lanes*, share the terms of each result, and combine in a fixed tree."""
    kernel = code.kernel
    lanes = _threads_per_result(kernel, fold, mapping)
    at_once = THREADS // lanes
    mapping = mapping or BlockMapping(kernel.size, at_once)
    if reads_across(kernel):  # Adjacent threads take adjacent results.
        code.line(f"lane = quotient(thread, {at_once})")
        place = f"remainder(thread, {at_once})"
        distance = at_once
    else:
        code.line(f"lane = remainder(thread, {lanes})")
        place = f"quotient(thread, {lanes})"
        distance = 1
    code.shared("partial", in_memory(fold.dtype), THREADS)
    busy = _busy_lanes(code, fold, lanes)

    with _turns(code, mapping, at_once, place) as exists:
        total = code.declare("total", code.value(neutral(fold.kind, fold.dtype)))
        with code.block(f"if (lane < {busy}) & {exists}:"):
            code.bind_flat(kernel.axes, verbatim("flat"))
            terms = code.spell(trip_count(fold.loops))
            with code.block(f"for part in range(quotient({terms} + {busy} - 1 - lane, {busy})):"):
                code.line(f"term = part * {busy} + lane")
                code.bind_flat(fold.loops, verbatim("term"))
                code.add(Assign(total, code.next_total(fold, total)))
        if lanes > 1:
            _combine_lanes(code, fold, total, lanes, distance)
        with code.block(f"if (lane == 0) & {exists}:", {fold: "total"}):
            code.bind_flat(kernel.axes, verbatim("flat"))
            code.emit_epilogue()
        if lanes == 2:  # The next turn would write what this one read last.
            code.line("cuda.syncthreads()")
    return code.finish(mapping.blocks)


def _busy_lanes(code: CudaEmitter, fold: Fold, lanes: int) -> str:
    """Spell how many lanes take terms. While a varying number is short, one takes them all in order."""
    terms = trip_count(fold.loops)
    if is_dynamic(terms) and fold.is_float:
        return code.argument("busy", 1 if terms <= SHORT else lanes).text
    return str(lanes)


def _combine_lanes(code: CudaEmitter, fold: Fold, total: Name, lanes: int, distance: int) -> None:
    """Halve the lanes until lane 0 has the result. Adjacent lanes lie `distance` threads apart."""
    with code.block(f"for level in range({lanes.bit_length() - 1}):"):
        code.line(f"half = {lanes // 2} >> level")
        with code.block("if (lane >= half) & (lane < 2 * half):"):
            code.line(f"partial[thread] = {in_memory(fold.dtype)}(total)")
        code.line("cuda.syncthreads()")
        with code.block("if lane < half:"):
            other = RunningTotal(fold.dtype)
            element = verbatim(f"partial[thread + half * {distance}]", in_memory(fold.dtype))
            code.bind(other, from_memory(element, fold.dtype), "other")
            code.add(Assign(total, code.combined(fold.kind, total, other)))
