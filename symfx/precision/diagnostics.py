"""What rounding does to each site's values.

A program of its own computes them, before a step and without updating anything, so training
gives the same bits whether or not it is watched.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.formats import FixedPoint, Format, SharedScale
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import Graph
from symfx.util.dtypes import Array


class Sample(NamedTuple):
    """One site in one step. Shares are of all its values; the rest is of the finite ones."""

    step: int
    limit: float  # the largest value that the format holds, at its current range or largest scale
    peak: float  # before rounding
    overflow: float  # the share beyond the format's range
    underflow: float  # the share that was not zero, and became zero
    nonfinite: float  # the share that is NaN or infinite after rounding
    snr: float  # in decibels; infinite if nothing changed
    exponents: dict[int, int]  # how many values had each floor(log2 |x|) before rounding


def quantizers(graph: Graph, last: bool = False) -> dict[str, Apply]:
    """The node of each site, in execution order: the first if it rounds twice, or the `last`."""
    nodes: dict[str, Apply] = {}
    for node in graph.toposort():
        if isinstance(node.op, ops.Quantize) and node.op.site is not None and node.op.counts:
            if last:
                nodes.pop(node.op.site.name, None)
            nodes.setdefault(node.op.site.name, node)
    return nodes


def rounded_from(node: Apply) -> list[Variable]:
    """A quantizer's input, and its grid or scale."""
    assert isinstance(node.op, ops.Quantize)
    return [node.inputs[0], *node.op.grid(node)]


def sample(step: int, format: Format, x: Array, y: Array, grid: Sequence[Array]) -> Sample:
    """`y` is `x`, rounded."""
    x, y, limit = x.astype("float64"), y.astype("float64"), np.array(format.largest)
    if isinstance(format, SharedScale):  # the scale is rounded, too
        limit = grid[0].astype("float64") * format.element.largest * (1 + 2.0**-22)
    elif isinstance(format, FixedPoint):
        bits, range = map(int, grid)
        limit = np.array(math.ldexp(2 ** (bits - format.signed) - 1, range + format.signed - bits))
    beyond = (abs(x) > limit) | ((x < 0) & (not getattr(format, "signed", True)))
    finite = np.isfinite(x) & np.isfinite(y)
    before, after = x[finite], y[finite]
    signal, noise = float(before @ before), float((before - after) @ (before - after))
    sizes = abs(x[np.isfinite(x)])
    counts = np.bincount(np.frexp(sizes[sizes > 0])[1] + 1074)
    cases = beyond & (x != y), (x != 0) & (y == 0) & ~beyond, ~np.isfinite(y)
    overflow, underflow, nonfinite = (int(case.sum()) / max(1, x.size) for case in cases)
    return Sample(
        step,
        float(limit.max(initial=0)),
        float(sizes.max(initial=0)),
        overflow,
        underflow,
        nonfinite,
        math.inf if not noise else 10 * math.log10(signal / noise) if signal else -math.inf,
        {int(e) - 1075: int(counts[e]) for e in np.flatnonzero(counts)},
    )
