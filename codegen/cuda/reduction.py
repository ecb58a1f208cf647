"""The GPU's template for a long reduction, and cutting one with few results into two stages.

Shapes and the device choose each layout by rule, since a choice by timing would change sums
between runs.
"""

from __future__ import annotations

from dataclasses import dataclass

from symfx.graph import TensorType
from symfx.ir.extent import ceil_div, is_dynamic
from symfx.ir.index import (
    RECURRENCE,
    SHORT,
    Fold,
    Index,
    Load,
    LoopIndex,
    RunningTotal,
    extent,
    neutral,
    ravel,
    trip_count,
)
from symfx.util.dtypes import in_memory

from ..emitter import KernelSource, from_memory
from ..kernel import Kernel, Store, reads_across
from ..syntax import Assign, Name
from .emitter import LANES, THREADS, WARP, CudaEmitter, floor_power_of_two, typical, verbatim
from .mapping import BLOCK_WORK, COLUMNS, BlockMapping, turns

MOST_TERMS_OF_A_WARP = 2048
"""The longest reduction that one warp does. A longer one gets a whole block."""
BLOCKS_EACH = 8
"""How many blocks a multiprocessor needs, to have enough loads under way."""
SLICE_WORK = 2**12
"""The fewest terms that a block of a first stage takes."""


@dataclass(eq=False)
class FirstStage(Kernel):
    """Reduces each slice of a fold's terms by itself. Its store's address reads the loop `slices`."""

    slices: LoopIndex = LoopIndex(1)


def in_two_stages(kernel: Kernel, multiprocessors: int) -> FirstStage | None:
    """Cut a reduction that would leave the GPU idle, and return its first stage.

    The kernel itself becomes the second stage, which combines the slices and has the epilogue.
    """
    fold = kernel.main_reduction
    if not isinstance(fold, Fold) or _is_serial(kernel, fold):
        return None
    at_once = THREADS // _threads_per_result(kernel, fold, None)
    blocks = ceil_div(kernel.size, at_once)
    work = min(at_once, kernel.size) * trip_count(fold.loops)
    count = min(BLOCKS_EACH * multiprocessors // blocks, work // SLICE_WORK)
    if work <= BLOCK_WORK or count < 2:
        return None

    own, each = LoopIndex(count), LoopIndex(count)
    parts = TensorType(fold.dtype, [count * kernel.size])("slices")

    def address(slices: LoopIndex) -> Index:
        nest = [slices, *kernel.axes]
        return ravel([Index(0, {loop: 1}) for loop in nest], [extent(loop) for loop in nest])

    store = Store(parts, address(own).scalar(), fold)
    first = FirstStage(kernel.axes, [store], main_reduction=fold, nodes=kernel.nodes, slices=own)
    first.repeats = kernel.repeats
    part = Load(parts, address(each).scalar(), fold.dtype)
    kernel.replace_main_reduction(Fold(fold.kind, part, [each], is_main=True))
    return first


def _is_serial(kernel: Kernel, fold: Fold) -> bool:
    """Whether one thread must take all the terms of a result, in order."""
    order_matters = fold.is_float and fold.kind in ("sum", "prod")
    return fold.kind == RECURRENCE or (kernel.ordered and order_matters)


def _threads_per_result(kernel: Kernel, fold: Fold, mapping: BlockMapping | None) -> int:
    """How many threads share the terms of a result. It is a power of two."""
    if _is_serial(kernel, fold):
        return 1
    terms = typical(fold.loops)
    if mapping is not None:
        return floor_power_of_two(min(THREADS // mapping.iterations(kernel), terms // LANES))
    if reads_across(kernel):
        columns = WARP if terms > MOST_TERMS_OF_A_WARP else COLUMNS
        return THREADS // min(columns, floor_power_of_two(2 * typical(kernel.axes) - 1))
    if terms > MOST_TERMS_OF_A_WARP or not kernel.axes:
        return THREADS
    return min(WARP, floor_power_of_two(terms // LANES))


def emit_reduction(code: CudaEmitter, fold: Fold, mapping: BlockMapping | None) -> KernelSource:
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

    # A thread takes `width` terms in a row, and slices take turns as lanes do.
    width = LANES if code.has_lanes(fold.loops[-1]) and fold.kind != RECURRENCE else 1
    busy = _busy_lanes(code, fold, lanes)
    first, step, slices = "lane", busy, 1
    if isinstance(kernel, FirstStage):
        slices = extent(kernel.slices)
        blocks = code.spell(mapping.blocks)
        code.line(f"piece, block = quotient(block, {blocks}), remainder(block, {blocks})")
        code.bind(kernel.slices, verbatim("piece"))
        first, step = f"(piece * {lanes} + lane)", f"({code.spell(slices)} * {lanes})"

    with turns(code, mapping, at_once, place) as exists:
        total = code.declare("total", code.value(neutral(fold.kind, fold.dtype)))
        with code.block(f"if (lane < {busy}) & {exists}:"):
            code.bind_flat(kernel.axes, verbatim("flat"))
            runs = code.spell(trip_count(fold.loops) // width)
            with code.block(f"for part in range(quotient({runs} + {step} - 1 - {first}, {step})):"):
                code.line(f"term = (part * {step} + {first}) * {width}")
                code.bind_flat(fold.loops, verbatim("term"))
                code.take_terms(fold, total, width)
        _combine_lanes(code, fold, total, lanes, distance)
        with code.block(f"if (lane == 0) & {exists}:", {fold: "total"}):
            code.bind_flat(kernel.axes, verbatim("flat"))
            code.emit_epilogue()
    return code.finish(slices * mapping.blocks)


def _busy_lanes(code: CudaEmitter, fold: Fold, lanes: int) -> str:
    """Spell how many lanes take terms. While a varying number is short, one takes them all in order."""
    terms = trip_count(fold.loops)
    if is_dynamic(terms) and fold.is_float:
        return code.argument("busy", 1 if terms <= SHORT else lanes).text
    return str(lanes)


def _combine_lanes(code: CudaEmitter, fold: Fold, total: Name, lanes: int, distance: int) -> None:
    """Halve the lanes until lane 0 has the result. Adjacent lanes lie `distance` threads apart.

    Totals pass between warps through shared memory, and within one by shuffles.
    """
    held = in_memory(fold.dtype)

    def take(element: str) -> None:
        with code.block("if lane < half:"):
            other = RunningTotal(fold.dtype)
            code.bind(other, from_memory(verbatim(element, held), fold.dtype), "other")
            code.add(Assign(total, code.combined(fold.kind, total, other)))

    in_warp = min(lanes, max(1, WARP // distance))
    if levels := (lanes // in_warp).bit_length() - 1:
        code.shared("partial", held, THREADS)
        with code.block(f"for level in range({levels}):"):
            code.line(f"half = {lanes // 2} >> level")
            with code.block("if (lane >= half) & (lane < 2 * half):"):
                code.line(f"partial[thread] = {held}(total)")
            code.line("cuda.syncthreads()")
            take(f"partial[thread + half * {distance}]")
        if levels == 1:  # The next turn would write what this one has just read.
            code.line("cuda.syncthreads()")
    if in_warp > 1:
        with code.block(f"for level in range({in_warp.bit_length() - 1}):"):
            code.line(f"half = {in_warp // 2} >> level")
            code.line(f"neighbour = from_later_thread({held}(total), half * {distance})")
            take("neighbour")
