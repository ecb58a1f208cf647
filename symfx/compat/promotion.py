"""Theano's dtype rules, as casts in front of symfx's ops.

A Python number has a dtype of its own there, and integers widen floats as they do in NumPy.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from symfx.graph import Constant, Variable, as_variable
from symfx.graph.operators import Operators
from symfx.util import dtypes

OPERATORS = "add sub mul truediv floordiv mod pow and or xor".split()


def as_tensor(x: Any, name: str | None = None, ndim: int | None = None) -> Variable:
    """A Python float is float32 if that holds it, and otherwise floatX."""
    with np.errstate(over="ignore"):
        is_single = type(x) is float and float(np.float32(x)) == x
    result = Constant(np.float32(x), name) if is_single else as_variable(x, name)
    if ndim is None or ndim == result.ndim:
        return result
    extra = ndim - result.ndim
    return result.dimshuffle(*["x"] * extra, *range(max(0, -extra), result.ndim))


def promoted(*values: Any) -> list[Variable]:
    variables = [as_tensor(x) for x in values]
    dtype = np.result_type(*(x.dtype for x in variables)).name
    widened = dtype != dtypes.promote(x.dtype for x in variables)
    return [x.astype(dtype) if widened else x for x in variables]


def promoting(function: Callable[..., Any], first: int = 0, count: int = 99) -> Callable[..., Any]:
    """`function`, with `count` operands from the `first` promoted together."""

    def call(*args: Any, **options: Any) -> Any:
        operands = promoted(*args[first:][:count]) if args[first:] else []
        return function(*args[:first], *operands, *args[first + count :], **options)

    return call


def apply_to_operators(tensor: Mapping[str, Any]) -> None:
    """Make methods follow the functions of `tensor`, in the program's code and not in symfx's."""

    def wrapped(method: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **options: Any) -> Any:
            is_ours = f"{sys._getframe(1).f_globals.get('__name__')}.".startswith("symfx.")
            return (method if is_ours else function)(*args, **options)

        return call

    for name in (f"__{side}{name}__" for name in OPERATORS for side in ("", "r")):
        method = getattr(Operators, name)
        setattr(Operators, name, wrapped(method, promoting(method)))
    for name in ("dot", "clip", "flatten", "round", "sum", "prod", "mean"):
        setattr(Operators, name, wrapped(getattr(Operators, name), tensor[name]))
