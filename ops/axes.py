"""How an op maps a batch axis: an axis along which its work falls into independent parts.

Data parallelism gives each rank a part of such an axis. A loop uses the same rules to compute a
node for all its steps at once, with the steps as the batch.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from symfx.graph import Apply, Op, Variable

__all__ = ["NEW_AXIS", "AxisRule", "broadcast_axes", "kept_axes", "reduced_axes"]

NEW_AXIS = -1
"""The number of an axis in front of axis 0, which a tensor does not have yet.

The count goes on downwards: axis -2 lies in front of that one, which then has length 1.
"""


class AxisRule(NamedTuple):
    """One way in which a batch axis passes through a node.

    The rows of a matrix product are `AxisRule({0: 0}, 0)`: axis 0 of the first input becomes axis 0
    of the output, and the other input is the same for the whole batch.
    """

    inputs: Mapping[int, int]
    """The batch axis of each input that has one, by the input's position."""

    output: int | None
    """The output's batch axis, or None if the node reduces over the batch."""

    shape: int | None = None
    """The position of an input that holds the output's shape, and so changes with the batch."""

    counter: int | None = None
    """The position of an index that counts along the batch, as `arange(n)` does in `x[arange(n), y]`."""

    op: Op | None = None
    """In a rule for `NEW_AXIS`, the op that takes tensors with that axis."""


def broadcast_axes(inputs: Mapping[int, Variable], ndim: int, axis: int) -> dict[int, int]:
    """For tensors that broadcast to rank `ndim`, the axis of each that runs along `axis`.

    A tensor that is stretched along that axis is left out.
    """
    found = {}
    for position, x in inputs.items():
        own = axis - (ndim - x.ndim)
        if axis == NEW_AXIS or (own >= 0 and x.static_shape[own] != 1):
            found[position] = own
    return found


def kept_axes(node: Apply, axes: Iterable[int], shape: int | None = None) -> Iterator[AxisRule]:
    """The rules for axes that have one number in the output and in the inputs that it reads."""
    sources = node.op.sources(node, 0)
    for axis in axes:
        yield AxisRule(dict.fromkeys(sources, axis), axis, shape)


def reduced_axes(node: Apply, axes: Iterable[int]) -> Iterator[AxisRule]:
    """The rules of a node that reduces its first input over `axes`."""
    ndim = node.inputs[0].ndim
    kept = sorted(set(range(ndim)).difference(axes))
    for axis in range(ndim):
        yield AxisRule({0: axis}, kept.index(axis) if axis in kept else None)
