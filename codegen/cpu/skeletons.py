"""The loops around a kernel's scalar code."""

from __future__ import annotations

import math

from symfx.index import extent, neutral

from ..kernel import Kernel, reads_across
from ..writer import Parameter, Routine
from .product import Product
from .writer import CpuWriter, pieces

LINE = 2048  # results that a reduction over rows holds at a time


def routine_for(kernel: Kernel, threads: int) -> Routine:
    if kernel.call:
        parameters = [Parameter(f"x{i}", "uint8", x) for i, x in enumerate(kernel.call.buffers)]
        return Routine(
            parameters, ["pass  # the executable calls the user's kernel"], 1, 0, kernel.label
        )
    w = CpuWriter(kernel)
    if kernel.anchor is None or (kernel.anchor.op == "fold" and not reads_across(kernel)):
        return _loops(w)
    return _columns(w, threads) if kernel.anchor.op == "fold" else Product(w, threads).routine()


def _loops(w: CpuWriter) -> Routine:
    kernel = w.kernel
    outer = kernel.axes[:1]
    with w.loops([*kernel.serial, *kernel.axes], dict.fromkeys(outer, "start, stop")):
        if kernel.anchor is not None:
            w.bind(kernel.anchor, w.fold(kernel.anchor, any_order=not kernel.ordered))
        w.effects()
    return w.finish(math.prod(map(extent, outer)))


def _columns(w: CpuWriter, threads: int) -> Routine:
    """A reduction whose terms lie in successive rows: a line of totals advances a row at a time."""
    anchor, (*outer, last) = w.kernel.anchor, w.kernel.axes
    assert anchor is not None
    (term,), (kind, over) = anchor.args, anchor.attr
    lines = math.prod(map(extent, outer))
    across, length = pieces(extent(last), LINE, lines, threads, 16)
    w.workspace("totals", anchor.dtype, length)
    w.argument("across", across)
    w.argument("length", length)
    with w.block("for unit in range(start, stop):"):
        w.bind_flat(outer, "quotient(unit, across)")
        w.line("first = remainder(unit, across) * length")
        w.line(f"width = smaller(length, {w.number(extent(last))} - first)")
        with w.block("for j in range(width):"):
            w.line(f"totals[j] = {w.value(neutral(kind, anchor.dtype))}")
        with w.loops(over, prefix="k"), w.block("for j in range(width):"):
            w.bind(last, "first + j")
            w.line(f"totals[j] = {w.combined(kind, 'totals[j]', term)}")
        with w.block("for j in range(width):"):
            w.bind(last, "first + j")
            w.bind(anchor, "totals[j]", "total")
            w.effects()
    return w.finish(lines * across)
