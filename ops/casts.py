"""Converting between dtypes: explicitly, and for the Python numbers among an op's operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from symfx.graph import Apply, Constant, TensorLike, Variable, as_variable
from symfx.ir.scalar import Scalar
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .base import Gradients, Pointwise

__all__ = ["Cast", "cast", "operands_of"]


@dataclass(frozen=True)
class Cast(Pointwise):
    """Converts each element to `dtype`, as NumPy's `astype` does."""

    dtype: str

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [self.dtype]

    def compute(self, node: Apply, *arrays: Array) -> Array:
        return arrays[0].astype(self.dtype)

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,)

    def formula(self, x: Scalar) -> Scalar:
        return x.to(self.dtype)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Gradients:
        return [g]

    def __str__(self) -> str:
        return f"Cast{{{self.dtype}}}"


def cast(x: TensorLike, dtype: DTypeLike | None) -> Variable:
    """Convert `x` to `dtype` as NumPy's `astype` does: floats become integers by truncation."""
    dtype = dtypes.checked(dtype)
    if dtypes.is_weak(x):
        return Constant(np.array(x).astype(dtype))
    x = as_variable(x)
    return x if x.dtype == dtype else Cast(dtype)(x)


def operands_of(*values: TensorLike) -> list[Variable]:
    """Convert values to variables. Python numbers take the dtype of the tensors beside them."""
    given = [value if dtypes.is_weak(value) else as_variable(value) for value in values]
    strong = [x.dtype for x in given if isinstance(x, Variable)]
    beside = dtypes.promote(strong) if strong else None
    with np.errstate(over="ignore"):
        return [
            x if isinstance(x, Variable) else Constant(np.array(x, dtypes.literal_dtype(x, beside)))
            for x in given
        ]
