"""Theano's constructors of symbolic inputs and constants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from symfx.graph import Constant, Shape, TensorType, Variable, as_variable
from symfx.util import dtypes

SHAPES: dict[str, Shape] = {
    "scalar": (),
    "vector": (None,),
    "matrix": (None, None),
    "row": (1, None),
    "col": (None, 1),
    **{f"tensor{rank}": (None,) * rank for rank in (3, 4, 5, 6, 7)},
}
PREFIXES = {"b": "int8", "w": "int16", "i": "int32", "l": "int64", "f": "float32", "d": "float64"}
TYPED = {
    prefix + kind: TensorType(dtype, shape)
    for prefix, dtype in PREFIXES.items()
    for kind, shape in SHAPES.items()
}
"""`ivector`, `dmatrix` and so on. Calling a type makes a variable."""


def _constructor(kind: str) -> Callable[..., Variable]:
    def make(name: str | None = None, dtype: Any = None) -> Variable:
        return TensorType(dtype, SHAPES[kind])(name)

    make.__name__, make.__doc__ = kind, f"A symbolic {kind}, of dtype floatX by default."
    return make


scalar, vector, matrix, row, col, tensor3, tensor4, tensor5, tensor6, tensor7 = map(
    _constructor, SHAPES
)


def constant(x: Any, name: str | None = None, dtype: Any = None) -> Constant:
    """A Python integer gets the smallest dtype that holds it, and a Python float gets floatX."""
    value = as_variable(x if dtype is None else np.asarray(x).astype(dtypes.checked(dtype)), name)
    if not isinstance(value, Constant):
        raise TypeError(f"constant needs a number or an array, not the variable {value}")
    return value
