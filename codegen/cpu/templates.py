"""The loops around a kernel's scalar code."""

from __future__ import annotations

import math

from symfx.ir.extent import which_dynamic
from symfx.ir.index import Fold, Load, extent, neutral
from symfx.ir.scalar import Scalar, find
from symfx.util.dtypes import in_memory

from ..emitter import KernelSource, Parameter
from ..kernel import Kernel, reads_across, stride
from .emitter import CpuEmitter, pieces
from .matmul import CpuMatmul

LINE = 2048  # results that a reduction over rows holds at a time
LARGE, FAR, STRIP = 2**16, 64, 16  # in elements


def emit_kernel(kernel: Kernel, threads: int) -> KernelSource:
    if kernel.call:
        parameters = [Parameter(f"x{i}", "uint8", x) for i, x in enumerate(kernel.call.buffers)]
        return KernelSource(
            parameters, ["pass  # the executable calls the user's kernel"], 1, 0, kernel.label
        )
    w = CpuEmitter(kernel)
    if (along := _transposed_axis(kernel)) is not None:
        return _strips(w, along)
    if kernel.main_reduction is None or (
        isinstance(kernel.main_reduction, Fold) and not reads_across(kernel)
    ):
        return _loops(w)
    return (
        _columns(w, threads)
        if isinstance(kernel.main_reduction, Fold)
        else CpuMatmul(w, threads).routine()
    )


def _loops(w: CpuEmitter) -> KernelSource:
    kernel = w.kernel
    outer = kernel.axes[:1]
    with w.loops([*kernel.serial, *kernel.axes], dict.fromkeys(outer, "start, stop")):
        if isinstance(kernel.main_reduction, Fold):
            w.bind(
                kernel.main_reduction, w.fold(kernel.main_reduction, any_order=not kernel.ordered)
            )
        w.emit_epilogue()
    return w.finish(math.prod(map(extent, outer)))


def _transposed_axis(kernel: Kernel) -> Scalar | None:
    """The axis along which a large kernel's loads are adjacent, if they are far apart along its last."""
    if (
        kernel.main_reduction is not None
        or kernel.serial
        or kernel.size < LARGE
        or len(kernel.axes) < 2
    ):
        return None
    *outer, last = kernel.axes
    far = [x.address for x in find(Load, kernel.values) if stride(x.address, last) >= FAR]
    fitting = (axis for axis in outer if far and all(stride(x, axis) == 1 for x in far))
    return (
        next(fitting, None)
        if extent(last) % STRIP == 0 and not any(which_dynamic([extent(last)]))
        else None
    )


def _strips(w: CpuEmitter, along: Scalar) -> KernelSource:
    """The last axis goes in strips, so that each cache line is used up while it is at hand."""
    *outer, last = w.kernel.axes
    spans = {outer[0]: "start, stop"}
    with w.loops([axis for axis in outer if axis is not along], spans):
        with w.block(f"for strip in range({extent(last) // STRIP}):"), w.loops([along], spans):
            with w.block(f"for j in range({STRIP}):"):
                w.bind(last, f"strip * {STRIP} + j")
                w.emit_epilogue()
    return w.finish(extent(outer[0]))


def _columns(w: CpuEmitter, threads: int) -> KernelSource:
    """A reduction whose terms lie in successive rows: a line of totals advances a row at a time."""
    main_reduction, (*outer, last) = w.kernel.main_reduction, w.kernel.axes
    assert isinstance(main_reduction, Fold)
    term, kind, over = main_reduction.term, main_reduction.kind, main_reduction.loops
    lines = math.prod(map(extent, outer))
    across, length = pieces(extent(last), LINE, lines, threads, 16)
    w.workspace("totals", in_memory(main_reduction.dtype), length)
    is_bool = main_reduction.dtype == "bool"
    total, store = (
        "totals[j]" + " != 0" * is_bool,
        "totals[j] = " + ("uint8({})" if is_bool else "{}"),
    )
    w.argument("across", across)
    w.argument("length", length)
    with w.block("for unit in range(start, stop):"):
        w.bind_flat(outer, "quotient(unit, across)")
        w.line("first = remainder(unit, across) * length")
        w.line(f"width = smaller(length, {w.number(extent(last))} - first)")
        with w.block("for j in range(width):"):
            w.line(store.format(w.value(neutral(kind, main_reduction.dtype))))
        with w.loops(over, prefix="k"), w.block("for j in range(width):"):
            w.bind(last, "first + j")
            w.line(store.format(w.combined(kind, total, term)))
        with w.block("for j in range(width):"):
            w.bind(last, "first + j")
            w.bind(main_reduction, total, "total")
            w.emit_epilogue()
    return w.finish(lines * across)
