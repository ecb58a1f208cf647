"""Converting between dtypes: explicitly, and for the Python numbers among an op's operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from symfx.graph import Apply, Constant, TensorLike, Variable, as_variable
from symfx.ir.scalar import Scalar
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .base import Gradients, Pointwise

__all__ = ["Cast", "as_float", "cast", "operands_of", "rounds_once", "widened"]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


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


def as_float(x: TensorLike) -> Variable:
    """Convert integers to the float dtype that `exp` gives them, so that a formula cannot wrap."""
    x = as_variable(x)
    return cast(x, dtypes.float_for(x.dtype))


def widened(value: Any) -> Any:
    """Convert a float16 tensor or array to float32, and leave anything else as it is."""
    return value.astype("float32") if _is_float16(value) else value


def _is_float16(value: object) -> bool:
    return isinstance(value, (Variable, np.ndarray, np.generic)) and value.dtype == "float16"


def rounds_once(formula: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a formula of several ops compute float16 arguments in float32, and round only its results.

    The formula is built twice, first to learn the results' dtypes, so it must have no side effect.
    """

    @functools.wraps(formula)
    def wrapper(*args: Any, **options: Any) -> Any:
        if not any(map(_is_float16, [*args, *options.values()])):
            return formula(*args, **options)
        with np.errstate(over="ignore"):  # Its constants may lie beyond float16.
            plain = formula(*args, **options)
        wide_options = {name: widened(value) for name, value in options.items()}
        wide: Any = formula(*map(widened, args), **wide_options)
        if isinstance(plain, Variable):
            return cast(wide, plain.dtype)
        assert isinstance(plain, (list, tuple))
        return type(plain)(cast(y, like.dtype) for y, like in zip(wide, plain, strict=True))

    return wrapper
