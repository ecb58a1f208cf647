"""Sorting and searching, as loops of elementwise steps, which suit both targets."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Constant, Variable, as_variable
from symfx.ir.extent import DynamicDim
from symfx.util.checks import check_choice
from symfx.util.dtypes import Array

from .axes import AxisRule, kept_axes
from .base import Primitive, normal_axes
from .creation import arange, zeros_like
from .elemwise import eq, isnan, log2, minimum, switch
from .loops import Carry, Loop, Row, Step
from .shapes import lengths
from .views import broadcast_to, restore_axes, swapaxes

__all__ = ["ArgSort", "argsort", "searchsorted", "sort", "take_along_axis"]


def _precedes(a: Variable, b: Variable) -> Variable:
    """`a < b`, where NaN is the largest value."""
    return (a < b) | (isnan(b) & ~isnan(a))


@dataclass(frozen=True)
class ArgSort(Primitive):
    """The stable order along the last axis, by Batcher's bitonic network."""

    def make_node(self, x: Any) -> Apply:
        return self.node([x], "int64", x.type.shape)

    def compute(self, node: Apply, x: Array) -> Any:
        return x.argsort(kind="stable")

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, range(node.outputs[0].ndim - 1))

    def expand(self, node: Apply) -> Variable:
        (x,) = node.inputs
        n, levels = lengths(x)[-1], (x.static_shape[-1] - 1).bit_length()
        start = broadcast_to(own := arange(n), x.shape)
        if 0 in x.static_shape or not levels:
            return start
        # Every exchange puts the smaller element first, so missing ones count as infinite.
        masks = [m for k in range(levels) for m in (2 ** (k + 1) - 1, *2 ** np.arange(k)[::-1])]
        step = Step()(DynamicDim(len(masks)))
        keys, order = Carry(0)(step, x), Carry(1)(step, start)
        partner = own ^ Row()(Constant(np.array(masks, "int64")), step)
        partner = switch(partner < n, partner, own)
        key, place = keys[..., partner], order[..., partner]
        goes_first = _precedes(key, keys) | (~_precedes(keys, key) & (place < order))
        swaps = eq(goes_first, own < partner)
        nexts = [switch(swaps, key, keys), switch(swaps, place, order)]
        return Loop(step, [x, start], [keys, order], nexts).run()[1]


def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Variable:
    x = as_variable(arr)
    (axis,) = normal_axes(axis, x.ndim)
    if as_variable(indices).ndim != x.ndim:
        raise TypeError(f"take_along_axis of {x.type} needs indices of the same rank")
    others = [[b for b in range(x.ndim) if b != a] for a in range(x.ndim)]
    key = [restore_axes(arange(n), rest) for n, rest in zip(lengths(x), others, strict=True)]
    return x[*key[:axis], indices, *key[axis + 1 :]]


def argsort(a: Any, axis: int | None = -1, kind: str | None = None, order: Any = None) -> Variable:
    """Equal elements keep their order, whatever the `kind`, and NaN comes last."""
    x, axis = (as_variable(a).flatten(), 0) if axis is None else (as_variable(a), axis)
    return swapaxes(ArgSort()(swapaxes(x, axis, -1)), axis, -1)


def sort(a: Any, axis: int | None = -1, kind: str | None = None, order: Any = None) -> Variable:
    x, axis = (as_variable(a).flatten(), 0) if axis is None else (as_variable(a), axis)
    return take_along_axis(x, argsort(x, axis), axis)


def searchsorted(x: Any, v: Any, side: str = "left", sorter: Any = None) -> Variable:
    """Where each of `v` would go in the sorted vector `x`."""
    check_choice("side", side, ("left", "right"))
    x, v = as_variable(x) if sorter is None else as_variable(x)[sorter], as_variable(v)
    if x.ndim != 1:
        raise TypeError(f"searchsorted needs a vector, not {x.type}")
    n, start = lengths(x)[0], zeros_like(v, "int64")
    step = Step(reverse=True)(log2(2.0 * n.astype("float64") + 1).astype("int64"))
    below = Carry(0)(step, start)
    trial = minimum(below + 2**step, n)
    fits = _precedes(x[trial - 1], v) if side == "left" else ~_precedes(v, x[trial - 1])
    return Loop(step, [start], [below], [switch(fits, trial, below)]).run()[0]
