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
from symfx.formats import Format
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import Graph
from symfx.util.dtypes import Array


class Sample(NamedTuple):
    """What rounding did at one site in one step.

    Shares are of all the values, and the other figures are of the finite ones.
    """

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
    """A quantizer's input, and then its format's run-time parameters and scales."""
    assert isinstance(node.op, ops.Quantize)
    return [node.inputs[0], *node.op.runtime_params(node)]


def sample(step: int, format: Format, x: Array, y: Array, params: Sequence[Array]) -> Sample:
    """Measure what rounding `x` to `y` did, given the format's run-time parameters and scales."""
    x, y = x.astype("float64"), y.astype("float64")
    limit = format.largest_for(*params)
    is_beyond = abs(x) > limit
    if not getattr(format, "signed", True):
        is_beyond |= x < 0

    def share(chosen: Array) -> float:
        return int(chosen.sum()) / max(1, x.size)

    sizes = abs(x[np.isfinite(x)])
    return Sample(
        step=step,
        limit=float(limit.max(initial=0)),
        peak=float(sizes.max(initial=0)),
        overflow=share(is_beyond & (x != y)),
        underflow=share((x != 0) & (y == 0) & ~is_beyond),
        nonfinite=share(~np.isfinite(y)),
        snr=_signal_to_noise(x, y),
        exponents=_exponents(sizes[sizes > 0]),
    )


def _signal_to_noise(x: Array, y: Array) -> float:
    """The ratio in decibels, over the elements that are finite both before and after rounding."""
    finite = np.isfinite(x) & np.isfinite(y)
    values, errors = x[finite], x[finite] - y[finite]
    signal, noise = float(values @ values), float(errors @ errors)
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal else -math.inf


def _exponents(sizes: Array) -> dict[int, int]:
    """Count positive numbers by floor(log2(size))."""
    least = -1074  # This is the exponent of the least float64.
    counts = np.bincount(np.frexp(sizes)[1] - 1 - least)
    return {int(place) + least: int(counts[place]) for place in np.flatnonzero(counts)}
