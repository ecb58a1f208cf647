"""Ops from Python functions of scalars.

The function runs on stand-ins, once for each way through its conditions. What it computes becomes
ordinary elementwise nodes, so it fuses like a built-in op.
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
from symfx.graph import Variable
from symfx.util import dtypes

MOST_PATHS = 256
_decide: ContextVar[Callable[[Variable], bool]] = ContextVar("decide")


def _lifted(function: Callable[..., Variable], plain: Any = None) -> Callable[..., Any]:
    """A function of tensors, as one of stand-ins. `plain` serves if there is none among them."""

    def call(*args: Any) -> Any:
        if not any(isinstance(x, Traced) for x in args):
            return plain(*args)
        return Traced(function(*(x.value if isinstance(x, Traced) else x for x in args)))

    return call


def _pair(function: Callable[..., Variable]) -> tuple[Any, Any]:
    return _lifted(function), _lifted(lambda a, b: function(b, a))


class Traced:
    """A scalar whose value is not known."""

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
    __lt__, __gt__ = _pair(ops.lt)
    __le__, __ge__ = _pair(ops.le)
    __eq__, __ne__ = _lifted(ops.eq), _lifted(ops.neq)
    __neg__, __pos__ = _lifted(lambda x: -_number(x)), _lifted(lambda x: x)
    __abs__, __invert__, __round__ = _lifted(ops.abs_), _lifted(ops.invert), _lifted(ops.round)

    def __bool__(self) -> bool:
        return _decide.get()(self.value)

    def __float__(self) -> float:
        raise TypeError("an elementwise function may use arithmetic, conditions, math and NumPy")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any) -> Any:
        name = _UFUNCS.get(ufunc.__name__, ufunc.__name__)
        known = method == "__call__" and hasattr(tensor, name)
        return _lifted(getattr(tensor, name))(*args) if known else NotImplemented


def _number(x: Any) -> Any:
    """In Python, True + True is 2."""
    return x.astype("int8") if isinstance(x, Variable) and x.dtype == "bool" else x


_UFUNCS = dict(subtract="sub", multiply="mul", divide="true_div", absolute="abs_", sign="sgn")
_UFUNCS |= dict(less="lt", less_equal="le", greater="gt", greater_equal="ge", rint="round")
_SAME = (
    "exp exp2 expm1 log log1p log2 log10 sqrt pow sin cos tan sinh cosh tanh erf erfc floor ceil"
)
C_MATH: dict[str, Callable[..., Variable]] = {
    **{name: getattr(tensor, name) for name in (*_SAME.split(), "trunc")},
    **{f"a{x}": getattr(tensor, f"arc{x}") for x in "sin cos tan tan2 sinh cosh tanh".split()},
    **dict(fabs=ops.abs_, lgamma=ops.gammaln),
}
"""The functions that C and Python's `math` call alike."""
_MATH: dict[str, Callable[..., Variable]] = {
    **C_MATH,
    **dict(gamma=tensor.gamma, isnan=ops.isnan, isinf=ops.isinf),
    "log": lambda x, *base: ops.log(x) / ops.log(*base) if base else ops.log(x),
    "hypot": lambda a, b: ops.sqrt(a * a + b * b),
    "isfinite": lambda x: ~(ops.isnan(x) | ops.isinf(x)),
    "copysign": lambda a, b: ops.switch((b < 0) | (ops.inv(b) < 0), -abs(a), abs(a)),
}
_TRACING = {name: _lifted(function, getattr(math, name)) for name, function in _MATH.items()}
_BUILTINS = {
    "float": _lifted(lambda x: x if x.dtype in dtypes.FLOATS else x.astype(None), float),
    "int": _lifted(lambda x: x.astype("int64"), int),
    "min": _lifted(lambda *xs: functools.reduce(lambda a, b: ops.switch(b < a, b, a), xs), min),
    "max": _lifted(lambda *xs: functools.reduce(lambda a, b: ops.switch(b > a, b, a), xs), max),
}


def _rebound(value: Any) -> Any:
    """`math`, its functions, and Python functions that use those, in forms that take stand-ins."""
    if value is math:
        return SimpleNamespace(**vars(math) | _TRACING)
    if getattr(value, "__self__", None) is math:
        return _TRACING.get(value.__name__, value)
    if not isinstance(value, FunctionType):
        return value

    def call(*args: Any, **named: Any) -> Any:
        used = {
            k: _rebound(v) for k, v in value.__globals__.items() if k in value.__code__.co_names
        }
        cells = tuple(CellType(_rebound(cell.cell_contents)) for cell in value.__closure__ or ())
        names = _BUILTINS | value.__globals__ | used
        copy = FunctionType(value.__code__, names, None, value.__defaults__, cells)
        copy.__kwdefaults__ = value.__kwdefaults__
        return copy(*args, **named)

    return call


def _explore(fn: Callable[..., Any], inputs: list[Variable]) -> Any:
    """The value of `fn`, with a `switch` for each condition that it meets."""
    paths = 0

    def follow(answers: list[bool]) -> Any:
        nonlocal paths
        met: list[Variable] = []

        def decide(condition: Variable) -> bool:
            met.append(condition)
            if paths + len(met) > MOST_PATHS:
                raise ValueError(
                    f"{fn} has over {MOST_PATHS} ways through it; a loop may not depend on a value"
                )
            return len(met) > len(answers) or answers[len(met) - 1]

        paths += 1
        token = _decide.set(decide)
        try:
            result = _rebound(fn)(*map(Traced, inputs))
        finally:
            _decide.reset(token)
        if not isinstance(result, (Traced, int, float, np.number, np.bool)):
            raise TypeError(f"{fn} must return one number, not {result!r}")
        result = (
            result.value if isinstance(result, Traced) else ops.operands_of(*inputs, result)[-1]
        )
        for k in reversed(range(len(answers), len(met))):
            other = follow([*answers, *[True] * (k - len(answers)), False])
            result = ops.switch(met[k], result, other)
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
        self.fn, self.grad = fn, grad

    def __call__(self, *inputs: Any) -> Variable:
        variables = ops.operands_of(*inputs)
        dtype, shape = dtypes.promote(x.dtype for x in variables), ops.add_all(*variables).shape
        variables = [ops.broadcast_to(x.astype(dtype), shape) for x in variables]
        result = ops.broadcast_to(_explore(self.fn, variables).astype(dtype), shape)
        return result if self.grad is None else ops.WithGradient(self.grad)(result, *variables)
