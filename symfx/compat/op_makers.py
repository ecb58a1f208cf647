"""The classes of those built-in ops that programs make for themselves. Each gives a function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import symfx.tensor as T
from symfx import ops
from symfx.compat.promotion import as_tensor
from symfx.graph import TensorLike, Variable

Made = Callable[..., Any]


def class_of(function: Made, *parameters: str) -> Callable[..., Made]:
    """The class of an op whose `parameters` are keywords of `function`."""

    def make(*values: Any, **options: Any) -> Made:
        if len(values) > len(parameters):
            raise TypeError(f"symfx supports only these arguments of the op: {parameters}")
        return functools.partial(function, **dict(zip(parameters, values, strict=False)), **options)

    return make


def dimshuffle(
    x: TensorLike, input_broadcastable: Any, new_order: Sequence[Any], inplace: bool = True
) -> Variable:
    """What the op `DimShuffle` computes."""
    return as_tensor(x).dimshuffle(*new_order)


def solve(
    A: TensorLike, b: TensorLike, A_structure: str = "general", lower: bool = False
) -> Variable:
    """What the op `Solve` computes. Of a triangular matrix, only that triangle is read."""
    triangle = {"lower_triangular": T.tril, "upper_triangular": T.triu}.get(A_structure, as_tensor)
    return T.slinalg.solve(triangle(A), b)


@dataclass
class PoolOp:
    """The op `Pool` of Theano 0.9 and later, which takes its window when it is called."""

    ignore_border: bool = False
    mode: str = "max"
    ndim: int = 2
    openmp: Any = None

    def __post_init__(self) -> None:
        if self.ignore_border not in (True, False):
            raise NotImplementedError("symfx does not support a window in Pool(...); use pool_2d")

    def __call__(self, x: TensorLike, ws: Any, stride: Any = None, pad: Any = None) -> Variable:
        pool = {2: ops.pool_2d, 3: ops.pool_3d}[self.ndim]
        return pool(x, ws, self.ignore_border, stride, pad or (0,) * self.ndim, self.mode)
