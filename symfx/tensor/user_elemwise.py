"""Ops from Python functions of scalars.

The function is traced: it runs on `Traced` values, once for each path through its conditions. What
it computes becomes ordinary elementwise nodes, so it fuses like a built-in op.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from symfx import ops, tensor
from symfx.graph import TensorLike, Variable
from symfx.util import dtypes

MOST_PATHS = 256
_decide: ContextVar[Callable[[Variable], bool]] = ContextVar("decide")
"""Says which way a condition goes on the path that is being traced."""


def _lifted(function: Callable[..., Variable], plain: Any = None) -> Callable[..., Any]:
    """Turn a function of tensors into one of traced values. `plain` serves if none is traced."""

    def call(*args: Any) -> Any:
        if not any(isinstance(x, Traced) for x in args):
            return plain(*args)
        operands = [x.value if isinstance(x, Traced) else x for x in args]
        return Traced(function(*operands))

    return call


def _pair(function: Callable[..., Variable]) -> tuple[Any, Any]:
    """The methods for an operator with a traced value on its left, and with one on its right."""
    return _lifted(function), _lifted(lambda a, b: function(b, a))


class Traced:
    """Stands for a scalar while a function is traced. Its operators build nodes."""

    def __init__(self, value: Variable) -> None:
        self.value = value

    __add__, __radd__ = _pair(lambda a, b: ops.add(_number(a), _number(b)))
    __sub__, __rsub__ = _pair(lambda a, b: ops.sub(_number(a), _number(b)))
    __mul__, __rmul__ = _pair(ops.mul)
    __truediv__, __rtruediv__ = _pair(ops.true_div)
    __floordiv__, __rfloordiv__ = _pair(ops.int_div)
    __mod__, __rmod__ = _pair(ops.mod)
    __pow__, __rpow__ = _pair(ops.pow)
    __and__, __rand__ = _pair(ops.and_)
    __or__, __ror__ = _pair(ops.or_)
    __xor__, __rxor__ = _pair(ops.xor)
    __lshift__, __rlshift__ = _pair(lambda a, b: ops.mul(a, 2**b))
    __rshift__, __rrshift__ = _pair(lambda a, b: ops.int_div(a, 2**b))
    __lt__, __gt__ = _pair(ops.lt)
    __le__, __ge__ = _pair(ops.le)
    __eq__ = _lifted(ops.eq)
    __ne__ = _lifted(ops.neq)
    __neg__ = _lifted(lambda x: -_number(x))
    __pos__ = _lifted(lambda x: x)
    __abs__ = _lifted(ops.abs_)
    __invert__ = _lifted(ops.invert)
    __round__ = _lifted(ops.round)

    def __bool__(self) -> bool:
        return _decide.get()(self.value)

    def __float__(self) -> float:
        raise TypeError("an elementwise function may use arithmetic, conditions, math and NumPy")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any) -> Any:
        name = _UFUNCS.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or not hasattr(tensor, name):
            return NotImplemented
        return _lifted(getattr(tensor, name))(*args)


def _number(x: Any) -> Any:
    """Cast a boolean tensor to integers, since in Python True + True is 2."""
    return x.astype("int8") if isinstance(x, Variable) and x.dtype == "bool" else x


_UFUNCS = {
    "absolute": "abs_",
    "divide": "true_div",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "rint": "round",
    "sign": "sgn",
    "subtract": "sub",
}
"""The NumPy functions that have another name in `symfx.tensor`."""

_SAME_NAME = (
    "ceil", "cos", "cosh", "erf", "erfc", "exp", "exp2", "expm1", "floor", "log", "log10", "log1p",
    "log2", "pow", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
_OTHER_NAME = {
    "acos": "arccos",
    "acosh": "arccosh",
    "asin": "arcsin",
    "asinh": "arcsinh",
    "atan": "arctan",
    "atan2": "arctan2",
    "atanh": "arctanh",
    "fabs": "abs_",
    "lgamma": "gammaln",
}
C_MATH: dict[str, Callable[..., Variable]] = {
    **{name: getattr(tensor, name) for name in _SAME_NAME},
    **{name: getattr(tensor, ours) for name, ours in _OTHER_NAME.items()},
}
"""The op for each function that C and Python's `math` call by the same name."""

_MATH: dict[str, Callable[..., Variable]] = {
    **C_MATH,
    "gamma": ops.gamma,
    "isnan": ops.isnan,
    "isinf": ops.isinf,
    "log": lambda x, *base: ops.log(x) / ops.log(*base) if base else ops.log(x),
    "hypot": lambda a, b: ops.sqrt(a * a + b * b),
    "isfinite": tensor.isfinite,
    # The reciprocal shows the sign of a zero.
    "copysign": lambda a, b: ops.switch((b < 0) | (ops.inv(b) < 0), -abs(a), abs(a)),
}
_TRACING = {name: _lifted(function, getattr(math, name)) for name, function in _MATH.items()}
"""The functions of `math`, in forms that also take traced values."""

_BUILTINS = {
    "float": _lifted(lambda x: x if x.dtype in dtypes.FLOATS else x.astype("floatX"), float),
    "int": _lifted(lambda x: x.astype("int64"), int),
    "min": _lifted(lambda *xs: functools.reduce(lambda a, b: ops.switch(b < a, b, a), xs), min),
    "max": _lifted(lambda *xs: functools.reduce(lambda a, b: ops.switch(b > a, b, a), xs), max),
}


def _rebound(value: Any) -> Any:
    """Adapt `math`, one of its functions, or a Python function, so that it takes traced values.

    A Python function is copied, with its globals and its closure adapted in turn. That waits until
    it is called, since it may refer to itself.
    """
    if value is math:
        return SimpleNamespace(**vars(math) | _TRACING)
    if getattr(value, "__self__", None) is math:
        return _TRACING.get(value.__name__, value)
    if not isinstance(value, FunctionType):
        return value

    def call(*args: Any, **named: Any) -> Any:
        namespace = _BUILTINS | value.__globals__
        for name in value.__code__.co_names:
            if name in value.__globals__:
                namespace[name] = _rebound(value.__globals__[name])
        cells = tuple(CellType(_rebound(cell.cell_contents)) for cell in value.__closure__ or ())
        copy = FunctionType(value.__code__, namespace, None, value.__defaults__, cells)
        copy.__kwdefaults__ = value.__kwdefaults__
        return copy(*args, **named)

    return call


def trace(fn: Callable[..., Any], inputs: list[Variable]) -> Variable:
    """Trace every path through `fn`, and join their results with a `switch` for each condition."""
    paths = 0

    def follow(answers: list[bool]) -> Variable:
        """Trace all the paths on which the first conditions have these answers."""
        nonlocal paths
        met: list[Variable] = []

        def decide(condition: Variable) -> bool:
            met.append(condition)
            if paths + len(met) > MOST_PATHS:
                raise ValueError(
                    f"{fn} has over {MOST_PATHS} ways through it; a loop may not depend on a value"
                )
            if len(met) <= len(answers):
                return answers[len(met) - 1]
            return True

        paths += 1
        token = _decide.set(decide)
        try:
            returned = _rebound(fn)(*map(Traced, inputs))
        finally:
            _decide.reset(token)
        if isinstance(returned, Traced):
            result = returned.value
        elif isinstance(returned, (int, float, np.number, np.bool)):
            result = ops.operands_of(*inputs, returned)[-1]
        else:
            raise TypeError(f"{fn} must return one number, not {returned!r}")

        # Each condition beyond the answers was taken to be true, so its other branch remains.
        taken = answers + [True] * (len(met) - len(answers))
        for k in reversed(range(len(answers), len(met))):
            otherwise = follow([*taken[:k], False])
            result = ops.switch(met[k], result, otherwise)
        return result

    return follow([])


class elementwise:
    """An op from a Python function of scalars, which may use arithmetic, `if`, `math` and NumPy.

    It broadcasts, and returns its inputs' common dtype. `grad(*inputs, g)` gives each input's
    gradient as a tensor; without it, the function itself is differentiated.

    >>> leaky = elementwise(lambda x: x if x > 0 else x / 4)
    >>> leaky([-2.0, 3.0]).eval()
    array([-0.5,  3. ], dtype=float32)
    """

    def __init__(self, fn: Callable[..., Any], grad: Callable[..., Any] | None = None) -> None:
        if not callable(fn) or not (grad is None or callable(grad)):
            raise TypeError(f"elementwise needs functions, not {fn!r} and {grad!r}")
        self.fn = fn
        self.grad = grad

    def __call__(self, *inputs: TensorLike) -> Variable:
        """Apply the function to each element of the inputs."""
        variables = ops.operands_of(*inputs)
        dtype = dtypes.promote(x.dtype for x in variables)
        shape = ops.add_all(*variables).shape
        variables = [ops.broadcast_to(x.astype(dtype), shape) for x in variables]
        result = ops.broadcast_to(trace(self.fn, variables).astype(dtype), shape)
        return result if self.grad is None else ops.WithGradient(self.grad)(result, *variables)
