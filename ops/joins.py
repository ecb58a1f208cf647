"""Joining tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Variable
from symfx.ir.index import Index, Position, Reader
from symfx.ir.scalar import Scalar, clamp, select
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .axes import AxisRule, kept_axes
from .base import Primitive, common_extent, normal_axes
from .elemwise import operands_of
from .shapes import lengths
from .views import shape_padaxis

__all__ = ["Join", "concatenate", "stack"]

WIDEST = 8  # parts that one kernel chooses among


@dataclass(frozen=True)
class Join(Primitive):
    axis: int

    @property
    def cost(self) -> int:
        return 4 * WIDEST

    def make_node(self, *parts: Any) -> Apply:
        if len({part.ndim for part in parts}) > 1:
            raise ValueError("the parts must have the same rank")
        shape = [
            common_extent(extents)
            if axis != self.axis
            else None
            if None in extents
            else sum(extents)
            for axis, extents in enumerate(zip(*(part.type.shape for part in parts), strict=True))
        ]
        return self.node(parts, dtypes.promote(part.dtype for part in parts), shape)

    def compute(self, node: Apply, *parts: Array) -> Any:
        return np.concatenate([part.astype(node.outputs[0].dtype) for part in parts], self.axis)

    def pullback(self, g: Variable, y: Variable, *parts: Variable) -> Sequence[Any]:
        ends = itertools.accumulate(lengths(part)[self.axis] for part in parts)
        before = (slice(None),) * self.axis
        return [g[*before, slice(*span)] for span in itertools.pairwise([0, *ends])]

    def picks_from(self, node: Apply) -> Sequence[int]:
        return range(len(node.inputs))

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, set(range(node.outputs[0].ndim)) - {self.axis})

    def expand(self, node: Apply) -> Variable | None:
        parts = node.inputs
        if len(parts) <= WIDEST:
            return None
        groups = [self(*parts[i : i + WIDEST]) for i in range(0, len(parts), WIDEST)]
        return self(*groups)

    def element(self, node: Apply, at: Position, *parts: Reader) -> Scalar:
        result, start = None, 0
        for part, read in zip(node.inputs, parts, strict=True):
            if n := part.static_shape[self.axis]:
                offset = (at[self.axis] - start).scalar()
                inner = [
                    *at[: self.axis],
                    Index.of(clamp(offset, 0, n - 1), n),
                    *at[self.axis + 1 :],
                ]
                value = read(inner).to(node.outputs[0].dtype)
                result = value if result is None else select(offset >= 0, value, result)
                start += n
        assert result is not None
        return result

    def __str__(self) -> str:
        return f"Join{{{self.axis}}}"


def _parts(tensors: Sequence[Any]) -> list[Variable]:
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise TypeError(f"expected a list of one or more tensors, not {tensors!r}")
    return operands_of(*tensors)


def concatenate(tensor_list: Sequence[Any], axis: int = 0) -> Variable:
    parts = _parts(tensor_list)
    result: Variable = Join(*normal_axes(axis, parts[0].ndim))(*parts)
    return result


def stack(tensors: Sequence[Any], axis: int = 0) -> Variable:
    return concatenate([shape_padaxis(part, axis) for part in _parts(tensors)], axis)
