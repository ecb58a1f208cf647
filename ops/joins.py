"""Joining tensors along an axis."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from symfx.graph import Apply, TensorLike, Variable
from symfx.ir.index import Index, Position, Reader
from symfx.ir.scalar import Scalar, clamp, select
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .axes import AxisRule, kept_axes
from .base import Gradients, Primitive, common_extent, normal_axes
from .casts import operands_of
from .shapes import lengths
from .views import shape_padaxis

__all__ = ["Join", "concatenate", "stack"]

MOST_PARTS = 8
"""The most parts that one node's kernel chooses among. A longer join expands to a tree of them."""


@dataclass(frozen=True)
class Join(Primitive):
    """Concatenates tensors along `axis`, in their common dtype."""

    axis: int

    @property
    def cost(self) -> int:
        return 4 * MOST_PARTS

    def make_node(self, *parts: Variable) -> Apply:
        if len({part.ndim for part in parts}) > 1:
            raise ValueError("the parts must have the same rank")
        shape: list[int | None] = []
        for axis, extents in enumerate(zip(*(part.type.shape for part in parts), strict=True)):
            if axis == self.axis:
                shape.append(None if None in extents else sum(extents))
            else:
                shape.append(common_extent(extents))
        return self.node(parts, dtypes.promote(part.dtype for part in parts), shape)

    def compute(self, node: Apply, *parts: Array) -> Array:
        return np.concatenate([part.astype(node.outputs[0].dtype) for part in parts], self.axis)

    def pullback(self, g: Variable, y: Variable, *parts: Variable) -> Gradients:
        ends = itertools.accumulate(lengths(part)[self.axis] for part in parts)
        before = (slice(None),) * self.axis
        return [g[*before, slice(*span)] for span in itertools.pairwise([0, *ends])]

    def picks_from(self, node: Apply) -> Sequence[int]:
        return range(len(node.inputs))

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, set(range(node.outputs[0].ndim)) - {self.axis})

    def expand(self, node: Apply) -> Variable | None:
        parts = node.inputs
        if len(parts) <= MOST_PARTS:
            return None
        groups = [self(*parts[i : i + MOST_PARTS]) for i in range(0, len(parts), MOST_PARTS)]
        return self(*groups)

    def element(self, node: Apply, at: Position, *parts: Reader) -> Scalar:
        """Read every part at its nearest position, and keep the last one that starts by `at`."""
        result = None
        start = 0
        for part, read in zip(node.inputs, parts, strict=True):
            length = part.static_shape[self.axis]
            if not length:
                continue
            offset = (at[self.axis] - start).scalar()
            nearest = list(at)
            nearest[self.axis] = Index.of(clamp(offset, 0, length - 1), length)
            value = read(nearest).to(node.outputs[0].dtype)
            result = value if result is None else select(offset >= 0, value, result)
            start += length
        assert result is not None
        return result

    def __str__(self) -> str:
        return f"Join{{{self.axis}}}"


def _parts(tensors: Sequence[TensorLike]) -> list[Variable]:
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise TypeError(f"expected a list of one or more tensors, not {tensors!r}")
    return operands_of(*tensors)


def concatenate(tensor_list: Sequence[TensorLike], axis: int = 0) -> Variable:
    """Join a list of tensors along an existing axis. Their other extents must be equal."""
    parts = _parts(tensor_list)
    return Join(*normal_axes(axis, parts[0].ndim))(*parts)


def stack(tensors: Sequence[TensorLike], axis: int = 0) -> Variable:
    """Join a list of tensors of one shape along a new axis, which has the number `axis`."""
    return concatenate([shape_padaxis(part, axis) for part in _parts(tensors)], axis)
