"""Theano's dtype rules, as casts in front of symfx's ops.

A Python number has a dtype of its own there, and integers widen floats as they do in NumPy.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from symfx.graph import Constant, TensorLike, Variable, as_variable
from symfx.graph.operators import Operators
from symfx.util import dtypes

OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
"""The operators of variables whose operands are promoted."""

METHODS = ("dot", "clip", "flatten", "round", "sum", "prod", "mean")
"""The methods of variables that follow the function of the same name in `theano.tensor`."""

MOST_OPERANDS = 99
"""How many operands of one call are promoted, unless a function has a smaller count."""


def as_tensor(x: TensorLike, name: str | None = None, ndim: int | None = None) -> Variable:
    """Make a variable by Theano's rule: a Python float is float32 if that holds it, or else floatX.

    Leading axes of length 1 are added or dropped to give it the rank `ndim`.
    """
    result: Variable
    if type(x) is float and _fits_float32(x):
        result = Constant(np.float32(x), name)
    else:
        result = as_variable(x, name)
    if ndim is None or ndim == result.ndim:
        return result
    if ndim < result.ndim:
        return result.dimshuffle(*range(result.ndim - ndim, result.ndim))
    new_axes = ["x"] * (ndim - result.ndim)
    return result.dimshuffle(*new_axes, *range(result.ndim))


def _fits_float32(x: float) -> bool:
    with np.errstate(over="ignore"):
        return float(np.float32(x)) == x


def promoted(*values: TensorLike) -> list[Variable]:
    """The values as variables, cast to NumPy's common dtype where symfx would choose another."""
    variables = [as_tensor(x) for x in values]
    dtype = np.result_type(*(x.dtype for x in variables)).name
    if dtype == dtypes.promote(x.dtype for x in variables):
        return variables
    return [x.astype(dtype) for x in variables]


def promoting(
    function: Callable[..., Any], first: int = 0, count: int = MOST_OPERANDS
) -> Callable[..., Any]:
    """Make `function` promote `count` of its positional arguments together, from number `first`."""

    def call(*args: Any, **options: Any) -> Any:
        end = first + count
        operands = promoted(*args[first:end]) if len(args) > first else []
        return function(*args[:first], *operands, *args[end:], **options)

    call.__doc__ = function.__doc__
    return call


def apply_to_operators(tensor: Mapping[str, Any]) -> None:
    """Make the operators and methods of variables follow Theano's rules and the names in `tensor`.

    That holds only where the program calls them. symfx's own code relies on its own rules.
    """

    def wrapped(method: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **options: Any) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__")  # noqa: SLF001
            if f"{caller}.".startswith("symfx."):
                return method(*args, **options)
            return function(*args, **options)

        return call

    for operator in OPERATORS:
        for name in (f"__{operator}__", f"__r{operator}__"):
            method = getattr(Operators, name)
            setattr(Operators, name, wrapped(method, promoting(method)))
    for name in METHODS:
        setattr(Operators, name, wrapped(getattr(Operators, name), tensor[name]))
