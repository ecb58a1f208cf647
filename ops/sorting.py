"""Sorting and searching, as loops of elementwise steps, which suit both targets."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from symfx.graph import Apply, Constant, TensorLike, Variable, as_variable
from symfx.ir.extent import DynamicDim
from symfx.util.checks import check_choice
from symfx.util.dtypes import Array

from .axes import AxisRule, kept_axes
from .base import Primitive, normal_axes
from .creation import arange, zeros_like
from .elemwise import eq, isnan, log2, minimum, switch
from .loops import Carries, Loop, Row, Step
from .shapes import lengths
from .views import broadcast_to, restore_axes, swapaxes

__all__ = ["ArgSort", "argsort", "searchsorted", "sort", "take_along_axis"]


def _precedes(a: Variable, b: Variable) -> Variable:
    """Whether `a < b`, where NaN is the largest value."""
    return (a < b) | (isnan(b) & ~isnan(a))


def _bitonic_masks(n: int) -> list[int]:
    """The stages of a bitonic network for `n` elements. In each, element `i` meets `i ^ mask`.

    Each merge starts by mirroring its two halves, so every exchange puts the smaller element
    first. The elements that `n` lacks to be a power of two can thus count as infinite.
    """
    masks = []
    for level in range((n - 1).bit_length()):
        masks.append(2 ** (level + 1) - 1)
        masks += [2**k for k in reversed(range(level))]
    return masks


@dataclass(frozen=True)
class ArgSort(Primitive):
    """Gives the stable order of the last axis. Kernels find it with Batcher's bitonic network."""

    def make_node(self, x: Variable) -> Apply:
        return self.node([x], "int64", x.type.shape)

    def compute(self, node: Apply, x: Array) -> Array:
        return x.argsort(kind="stable")

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, range(node.outputs[0].ndim - 1))

    def expand(self, node: Apply) -> Variable:
        (x,) = node.inputs
        n = lengths(x)[-1]
        own = arange(n)
        unsorted = broadcast_to(own, x.shape)
        masks = _bitonic_masks(x.static_shape[-1])
        if 0 in x.static_shape or not masks:
            return unsorted

        step = Step()(DynamicDim(len(masks)))
        carries = Carries(step)
        keys = carries(x)
        order = carries(unsorted)
        partner = own ^ Row()(Constant(np.array(masks, "int64")), step)
        partner = switch(partner < n, partner, own)
        other_keys = keys[..., partner]
        other_order = order[..., partner]
        wins_tie = ~_precedes(keys, other_keys) & (other_order < order)
        other_goes_first = _precedes(other_keys, keys) | wins_tie
        swaps = eq(other_goes_first, own < partner)
        nexts = [switch(swaps, other_keys, keys), switch(swaps, other_order, order)]
        _, final_order = Loop(step, carries.initial, carries.variables, nexts).run()
        return final_order


def take_along_axis(arr: TensorLike, indices: TensorLike, axis: int = -1) -> Variable:
    """Pick the elements of `arr` at `indices` along one axis, as in NumPy.

    `indices` has the rank of `arr`, and broadcasts against it along the other axes.
    """
    x = as_variable(arr)
    (axis,) = normal_axes(axis, x.ndim)
    if as_variable(indices).ndim != x.ndim:
        raise TypeError(f"take_along_axis of {x.type} needs indices of the same rank")
    key: list[TensorLike] = []
    for own, n in enumerate(lengths(x)):
        others = [other for other in range(x.ndim) if other != own]
        key.append(indices if own == axis else restore_axes(arange(n), others))
    return x[tuple(key)]


def _flattened_without_axis(a: TensorLike, axis: int | None) -> tuple[Variable, int]:
    """The tensor to sort, and the axis to sort it along."""
    if axis is None:
        return as_variable(a).flatten(), 0
    return as_variable(a), axis


def argsort(
    a: TensorLike, axis: int | None = -1, kind: str | None = None, order: object = None
) -> Variable:
    """The indices that sort `a` along an axis, or the flattened tensor if that is None.

    Equal elements keep their order, and NaN comes last. `kind` and `order` have no effect.
    """
    x, axis = _flattened_without_axis(a, axis)
    return swapaxes(ArgSort()(swapaxes(x, axis, -1)), axis, -1)


def sort(
    a: TensorLike, axis: int | None = -1, kind: str | None = None, order: object = None
) -> Variable:
    """Sort `a` in ascending order along an axis, or the flattened tensor if that is None.

    NaN comes last. `kind` and `order` have no effect.
    """
    x, axis = _flattened_without_axis(a, axis)
    return take_along_axis(x, argsort(x, axis), axis)


def searchsorted(
    x: TensorLike, v: TensorLike, side: str = "left", sorter: TensorLike | None = None
) -> Variable:
    """The position at which each element of `v` would be inserted in the sorted vector `x`.

    It goes before the elements that equal it, or after them if `side` is "right". NaN counts as the
    largest value. If `x` is not sorted, `sorter` holds the indices that sort it.
    """
    check_choice("side", side, ("left", "right"))
    x = as_variable(x)
    if sorter is not None:
        x = x[sorter]
    v = as_variable(v)
    if x.ndim != 1:
        raise TypeError(f"searchsorted needs a vector, not {x.type}")

    # This is a binary search, which tries one bit of each position in a step, from the highest.
    n = lengths(x)[0]
    bit_length = log2(2.0 * n.astype("float64") + 1).astype("int64")
    step = Step(reverse=True)(bit_length)
    carries = Carries(step)
    position = carries(zeros_like(v, "int64"))
    trial = minimum(position + 2**step, n)
    previous = x[trial - 1]
    fits = _precedes(previous, v) if side == "left" else ~_precedes(v, previous)
    nexts = [switch(fits, trial, position)]
    (found,) = Loop(step, carries.initial, carries.variables, nexts).run()
    return found
