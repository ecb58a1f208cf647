"""Theano's constructors of symbolic inputs and constants."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from symfx.graph import Constant, Shape, TensorLike, TensorType, Variable, as_variable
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
"""The types `ivector`, `dmatrix` and so on, by name. Calling a type makes a variable."""


def _constructor(kind: str, description: str) -> Callable[..., Variable]:
    """The function that makes inputs of one of the `SHAPES`."""

    def make(
        name: str | None = None, dtype: DTypeLike | None = None, shape: Shape | None = None
    ) -> Variable:
        usual = TensorType(dtype, SHAPES[kind])
        if shape is not None and not usual.admits(tuple(shape)):
            raise ValueError(f"a {kind} cannot have the shape {shape}")
        return usual(name) if shape is None else TensorType(dtype, shape)(name)

    make.__name__ = make.__qualname__ = kind
    make.__doc__ = (
        f"Make an input that is {description}, of dtype floatX by default. `shape` may fix extents."
    )
    return make


scalar = _constructor("scalar", "one number")
vector = _constructor("vector", "a vector of any length")
matrix = _constructor("matrix", "a matrix of any shape")
row = _constructor("row", "a matrix of one row")
col = _constructor("col", "a matrix of one column")
tensor3 = _constructor("tensor3", "a tensor with 3 axes")
tensor4 = _constructor("tensor4", "a tensor with 4 axes")
tensor5 = _constructor("tensor5", "a tensor with 5 axes")
tensor6 = _constructor("tensor6", "a tensor with 6 axes")
tensor7 = _constructor("tensor7", "a tensor with 7 axes")


def tensor(name: str | None = None, *, dtype: DTypeLike | None = None, shape: Shape) -> Variable:
    """Make an input of any shape, in which None is an extent that is not known yet."""
    return TensorType(dtype, shape)(name)


def constant(x: TensorLike, name: str | None = None, dtype: DTypeLike | None = None) -> Constant:
    """Make a constant from a number or an array.

    By default, a Python integer gets the smallest dtype that holds it, and a Python float floatX.
    """
    if dtype is not None:
        x = np.asarray(x).astype(dtypes.checked(dtype))
    value = as_variable(x, name)
    if not isinstance(value, Constant):
        raise TypeError(f"constant needs a number or an array, not the variable {value}")
    return value
