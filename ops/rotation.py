"""The Hadamard rotation, which spreads an outlier over its neighbours before they are rounded."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from symfx.graph import Apply, Constant, Variable, operands, producer
from symfx.ir.extent import ceil_div
from symfx.util.checks import check_integer
from symfx.util.dtypes import Array

from .base import Gradients, Primitive
from .products import Dot
from .shapes import lengths
from .views import DimShuffle, broadcast_to, reshape
from .windows import Pad

__all__ = ["Hadamard", "Rotate"]

USUAL_SIGNS = "+++-+------+-+--"
"""The signs that Transformer Engine gives to all layers in all steps."""


@dataclass(frozen=True)
class Hadamard:
    """Multiplies each run of `size` terms, as a row, by `diag(signs) @ H / sqrt(size)`.

    Both operands of a product get it, so it cancels but for their rounding. `signs` is a string
    of "+" and "-", which is repeated or cut to `size`.
    """

    size: int = 16
    signs: str = USUAL_SIGNS

    def __post_init__(self) -> None:
        check_integer("a rotation's size", self.size, 2, 1024)
        if self.size & (self.size - 1):
            raise ValueError(f"a Hadamard rotation's size must be a power of two, not {self.size}")
        if not isinstance(self.signs, str) or not self.signs or self.signs.strip("+-"):
            raise ValueError(f"signs must be a string of + and -, not {self.signs!r}")

    @property
    def matrix(self) -> Array:
        """The orthogonal matrix, in float64."""
        places = np.arange(self.size)
        signs = np.resize([1.0 if sign == "+" else -1.0 for sign in self.signs], self.size)
        hadamard = (-1.0) ** np.bitwise_count(places[:, None] & places)
        return np.asarray(signs[:, None] * hadamard / math.sqrt(self.size))

    def __str__(self) -> str:
        return f"Hadamard({self.size})" if self.signs == USUAL_SIGNS else repr(self)


@dataclass(frozen=True)
class Rotate(Primitive):
    """Rotates the runs along `axis`, in float64, or with `inverse` rotates them back.

    That axis is divided into `groups`, and each is first padded with zeros to whole runs.
    """

    rotation: Hadamard
    axis: int
    groups: int = 1
    inverse: bool = False

    def _padded(self, n: int) -> int:
        return ceil_div(n // self.groups, self.rotation.size) * self.rotation.size

    def make_node(self, x: Variable) -> Apply:
        shape = list(x.type.shape)
        if (n := shape[self.axis]) is not None:
            shape[self.axis] = self._padded(n) * self.groups
        return self.node([x], x.dtype, shape)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Gradients:
        assert self.groups == 1  # Only a product that is made by hand is differentiated.
        back = Rotate(self.rotation, self.axis, inverse=not self.inverse)(g)
        return [back[(*[slice(None)] * self.axis, slice(lengths(x)[self.axis]))]]

    def simplify(self, node: Apply) -> Variable:
        (x,), (y,) = node.inputs, node.outputs
        if isinstance(view := producer(x), DimShuffle) and view.order[self.axis] != "x":
            # The runs are found in the tensor as it lies in memory.
            inner = replace(self, axis=int(view.order[self.axis]))
            transposed: Variable = view(inner(*operands(x)))
            return transposed
        size, n = self.rotation.size, x.static_shape[self.axis]
        before = math.prod(x.static_shape[: self.axis]) * self.groups
        after = math.prod(x.static_shape[self.axis + 1 :])
        lines = reshape(x, [before, n // self.groups, after])
        if self._padded(n) != n // self.groups:
            lines = Pad(((0, 1, before), (0, 1, self._padded(n)), (0, 1, after)))(lines)
        count = before * (self._padded(n) // size)
        runs = reshape(lines, [count, size, after]).astype("float64")
        matrix = self.rotation.matrix if self.inverse else self.rotation.matrix.T
        if after == 1:  # Either way, the product's rows lie in memory as those of `x` do.
            rows = reshape(runs, [count, size])
            rotated = Dot()(rows, Constant(np.ascontiguousarray(matrix.T)))
        else:
            rotated = Dot()(broadcast_to(Constant(matrix), [count, size, size]), runs)
        return reshape(rotated.astype(x.dtype), y.static_shape)

    def __str__(self) -> str:
        return f"Rotate{{{self.rotation}, axis {self.axis}}}"
