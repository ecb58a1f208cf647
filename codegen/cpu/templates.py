"""The CPU's templates: the loops around a kernel's scalar code."""

from __future__ import annotations

from symfx.ir.extent import DynamicDim
from symfx.ir.index import Fold, Matmul, extent, neutral, trip_count
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import in_memory

from ..emitter import KernelSource, Parameter, from_memory
from ..kernel import Kernel, reads_across, stride
from .emitter import CpuEmitter, pieces
from .matmul import CpuMatmul

LINE = 2048
"""How many results a reduction over rows holds at a time."""
LANES = 16
"""Such a line has a multiple of this many results, which fill the widest vector."""

# A transposing kernel goes in strips if it has `LARGE` iterations, and its loads are `FAR` elements
# apart. A strip has `STRIP` elements.
LARGE = 2**16
FAR = 64
STRIP = 16


def emit_kernel(kernel: Kernel, threads: int) -> KernelSource:
    """Print a kernel by the template that suits it, with units of work for so many threads."""
    if kernel.call:
        parameters = [Parameter(f"x{i}", "uint8", x) for i, x in enumerate(kernel.call.buffers)]
        body = ["pass  # the executable calls the user's kernel"]
        return KernelSource(parameters, body, units=1, scratch=0, label=kernel.label)
    code = CpuEmitter(kernel)
    if isinstance(kernel.main_reduction, Matmul):
        return CpuMatmul(code, threads).emit()
    if isinstance(kernel.main_reduction, Fold) and reads_across(kernel):
        return _fold_over_rows(code, kernel.main_reduction, threads)
    along = _transposed_axis(kernel)
    return _plain_loops(code) if along is None else _strips(code, along)


def _plain_loops(code: CpuEmitter) -> KernelSource:
    """Print the kernel's loops as they are. A unit is one iteration of its first axis."""
    kernel = code.kernel
    outer = kernel.axes[:1]
    with code.loops([*kernel.serial, *kernel.axes], dict.fromkeys(outer, "start, stop")):
        fold = kernel.main_reduction
        if isinstance(fold, Fold):
            code.bind(fold, code.fold(fold, any_order=not kernel.ordered))
        code.emit_epilogue()
    return code.finish(trip_count(outer))


def _transposed_axis(kernel: Kernel) -> Scalar | None:
    """The axis along which a large kernel's loads are adjacent, if they are far apart along its last."""
    is_elementwise = kernel.main_reduction is None and not kernel.serial
    if not is_elementwise or kernel.size < LARGE or len(kernel.axes) < 2:
        return None
    *outer, last = kernel.axes
    if extent(last) % STRIP or isinstance(extent(last), DynamicDim):
        return None
    far = [load.address for load in kernel.loads if stride(load.address, last) >= FAR]
    for axis in outer:
        if far and all(stride(address, axis) == 1 for address in far):
            return axis
    return None


def _strips(code: CpuEmitter, along: Scalar) -> KernelSource:
    """Go through the last axis in strips, so that each cache line is used up while it is at hand."""
    *outer, last = code.kernel.axes
    spans = {outer[0]: "start, stop"}
    with (
        code.loops([axis for axis in outer if axis is not along], spans),
        code.block(f"for strip in range({extent(last) // STRIP}):"),
        code.loops([along], spans),
        code.block(f"for j in range({STRIP}):"),
    ):
        code.bind(last, f"strip * {STRIP} + j")
        code.emit_epilogue()
    return code.finish(extent(outer[0]))


def _fold_over_rows(code: CpuEmitter, fold: Fold, threads: int) -> KernelSource:
    """Reduce terms that lie in successive rows. A unit is a line of totals, which advance together."""
    *outer, last = code.kernel.axes
    lines = trip_count(outer)
    across, length = pieces(extent(last), LINE, lines, threads, LANES)
    code.workspace("totals", in_memory(fold.dtype), length)
    code.argument("across", across)
    code.argument("length", length)
    total = from_memory("totals[j]", fold.dtype)

    def set_total(text: str) -> None:
        code.line(f"totals[j] = uint8({text})" if fold.dtype == "bool" else f"totals[j] = {text}")

    with code.block("for unit in range(start, stop):"):
        code.bind_flat(outer, "quotient(unit, across)")
        code.line("first = remainder(unit, across) * length")
        code.line(f"width = smaller(length, {code.number(extent(last))} - first)")
        with code.block("for j in range(width):"):
            set_total(code.value(neutral(fold.kind, fold.dtype)))
        with code.loops(fold.loops, prefix="k"), code.block("for j in range(width):"):
            code.bind(last, "first + j")
            set_total(code.next_total(fold, total))
        with code.block("for j in range(width):"):
            code.bind(last, "first + j")
            code.bind(fold, total, "total")
            code.emit_epilogue()
    return code.finish(lines * across)
