"""Theano's dtype rules, as casts in front of symfx's ops.

A Python number has a dtype of its own there, and integers widen floats as they do in NumPy.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import symfx.ops
import symfx.tensor
from symfx.graph import Constant, TensorLike, Variable, as_variable
from symfx.graph.operators import Operators
from symfx.util import dtypes

OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
"""The operators of variables whose operands are promoted."""

COMPARISONS = ("lt", "le", "gt", "ge")
"""The comparison operators, whose operands are promoted too. They have no reflected form."""

UFUNCS = {
    "absolute": "abs_", "divide": "true_div", "floor_divide": "int_div", "greater": "gt",
    "greater_equal": "ge", "less": "lt", "less_equal": "le", "multiply": "mul", "negative": "neg",
    "remainder": "mod", "rint": "round_half_to_even", "subtract": "sub",
}  # fmt: skip
"""The names in `theano.tensor` of those of NumPy's ufuncs that are called otherwise there."""

NATIVE = {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"}
"""The names in `symfx.tensor` of the operators that it has under no name of NumPy's."""

METHODS = (
    "dot",
    "clip",
    "flatten",
    "round",
    "sum",
    "prod",
    "mean",
    "var",
    "std",
    "zeros_like",
    "ones_like",
)
"""The methods of variables that follow the function of the same name in `theano.tensor`."""

MOST_OPERANDS = 99
"""How many operands of one call are promoted, unless a function has a smaller count."""


def as_tensor(x: TensorLike, name: str | None = None, ndim: int | None = None) -> Variable:
    """Make a variable by Theano's rule: a Python float is float32 if that holds it, or else floatX.

    A list of numbers has the dtype that NumPy gives it.
    Leading axes of length 1 are added or dropped to give it the rank `ndim`.
    """
    result: Variable
    if type(x) is float and _fits_float32(x):
        result = Constant(np.float32(x), name)
    elif isinstance(x, (list, tuple)) and _is_plain(x):
        result = Constant(np.asarray(x), name)
    else:
        result = as_variable(x, name)
    if ndim is None or ndim == result.ndim:
        return result
    if ndim < result.ndim:
        return result.dimshuffle(*range(result.ndim - ndim, result.ndim))
    new_axes = ["x"] * (ndim - result.ndim)
    return result.dimshuffle(*new_axes, *range(result.ndim))


def _is_plain(x: Any) -> bool:
    """Whether nested lists hold no variable."""
    return all(map(_is_plain, x)) if isinstance(x, (list, tuple)) else not isinstance(x, Variable)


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


def promoting_factors(product: Callable[..., Any]) -> Callable[..., Any]:
    """Make a product cast its two factors first of all, so that a gradient reaches one of integers."""

    def call(*args: Any, **options: Any) -> Any:
        factors = promoted(*args[:2])
        floats = [x.dtype for x in factors if x.dtype in dtypes.FLOATS]
        factors = [x.astype(floats[0]) if floats and x.dtype not in floats else x for x in factors]
        return product(*factors, *args[2:], **options)

    call.__doc__ = product.__doc__
    return call


def on_floats(function: Callable[..., Variable]) -> Callable[..., Variable]:
    """Make a function of one tensor take integers as floats that hold them."""

    def call(x: TensorLike) -> Variable:
        value = as_tensor(x)
        is_float = value.dtype in dtypes.FLOATS
        return function(value if is_float else value.astype(np.result_type(value.dtype, "float32")))

    call.__doc__ = function.__doc__
    return call


def _is_called_by_symfx() -> bool:
    """Whether the function that asks was called by symfx's own code."""
    caller = sys._getframe(2).f_globals.get("__name__")  # noqa: SLF001
    return f"{caller}.".startswith("symfx.")


def apply_to_operators(tensor: Mapping[str, Any]) -> None:
    """Make the operators and methods of variables follow Theano's rules and the names in `tensor`.

    That holds only where the program calls them. symfx's own code relies on its own rules.
    """

    def wrapped(method: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **options: Any) -> Any:
            if _is_called_by_symfx():
                return method(*args, **options)
            return function(*args, **options)

        return call

    for operator in OPERATORS:
        for name in (f"__{operator}__", f"__r{operator}__"):
            method = getattr(Operators, name)
            setattr(Operators, name, wrapped(method, promoting(method)))
    apply = symfx.ops.Elemwise.__call__
    symfx.ops.Elemwise.__call__ = wrapped(apply, promoting(apply, first=1, count=1))  # type: ignore[method-assign]
    for name in COMPARISONS:
        setattr(Operators, f"__{name}__", wrapped(getattr(Operators, f"__{name}__"), tensor[name]))
    for name in METHODS:
        setattr(Operators, name, wrapped(getattr(Operators, name), tensor[name]))

    def array_ufunc(
        self: Variable, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
    ) -> Any:
        """Make `np.sqrt(x)` symbolic. `array += x` gives a variable, and leaves the array as it was."""
        name = UFUNCS.get(ufunc.__name__, ufunc.__name__)
        if name in ("equal", "not_equal"):  # `==` compares identity.
            return (inputs[0] is inputs[1]) == (name == "equal")
        fills_another = out is not None and out[0] is not inputs[0]
        if method != "__call__" or options or fills_another or name not in tensor:
            return NotImplemented
        if _is_called_by_symfx():
            return getattr(symfx.tensor, NATIVE.get(name, name))(*inputs)
        return tensor[name](*inputs)

    Operators.__array_ufunc__ = array_ufunc  # type: ignore[assignment]
