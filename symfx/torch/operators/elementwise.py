"""Elementwise operators, with PyTorch's gradients at their kinks."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from symfx import ops
from symfx.graph import Variable
from symfx.tensor import formulas
from symfx.tensor.nnet import units
from symfx.torch.operators.table import Rule, RuleTable, is_number, scaled
from symfx.util.dtypes import FLOATS

table = RuleTable()

SAME_NAMES = (
    "ceil cos cosh erf erfc erfinv exp exp2 expm1 floor log log10 log1p log2 neg sigmoid sin sinh "
    "sqrt tan tanh trunc"
)
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in SAME_NAMES.split()},
    **{f"a{name}": getattr(ops, f"arc{name}") for name in "cos cosh sin sinh tan tanh".split()},
    "abs": ops.abs_,
    "atan2": ops.arctan2,
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": ops.and_,
    "bitwise_not": ops.invert,
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": ops.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": ops.xor,
    "digamma": ops.psi,
    "div.Tensor div.Scalar": ops.true_div,
    "floor_divide": ops.int_div,
    "lgamma": ops.gammaln,
    "logaddexp": formulas.logaddexp,
    "logical_and": ops.and_,
    "logical_not": ops.invert,
    "logical_or": ops.or_,
    "logical_xor": ops.xor,
    "mul.Tensor mul.Scalar": ops.mul,
    "reciprocal": ops.inv,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": ops.mod,
    "rsqrt": formulas.rsqrt,
    "silu": units.silu,
    "special_bessel_j0": ops.j0,
    "special_bessel_j1": ops.j1,
    "special_erfcx": ops.erfcx,
}
for _names, _function in ARITHMETIC.items():
    table(_names, "result")(_function)

for _name, _test in dict(eq=ops.eq, ne=ops.neq, lt=ops.lt, le=ops.le, gt=ops.gt, ge=ops.ge).items():
    table(f"{_name}.Tensor {_name}.Scalar", "common")(_test)
table("isnan")(ops.isnan)
table("isinf")(ops.isinf)


def _on_extents(op: Callable[..., Variable], dtype: str | None = None) -> Rule:
    """The rule for a function of Python numbers, of which some are symbolic."""
    return Rule(lambda *numbers: op(*numbers).astype(dtype) if dtype else op(*numbers), None, 0)


table.rules |= {
    operator.add: _on_extents(ops.add),
    operator.and_: _on_extents(ops.and_),
    operator.eq: _on_extents(ops.eq),
    operator.floordiv: _on_extents(ops.int_div),
    operator.ge: _on_extents(ops.ge),
    operator.gt: _on_extents(ops.gt),
    operator.le: _on_extents(ops.le),
    operator.lt: _on_extents(ops.lt),
    operator.mod: _on_extents(ops.mod),
    operator.mul: _on_extents(ops.mul),
    operator.ne: _on_extents(ops.neq),
    operator.neg: _on_extents(ops.neg),
    operator.or_: _on_extents(ops.or_),
    operator.pow: _on_extents(ops.pow),
    operator.sub: _on_extents(ops.sub),
    operator.truediv: _on_extents(lambda a, b: ops.cast(a, "float64") / b),
    math.ceil: _on_extents(ops.ceil, "int64"),
    math.floor: _on_extents(ops.floor, "int64"),
    math.trunc: _on_extents(ops.trunc, "int64"),
    torch.sym_float: _on_extents(lambda n: n, "float64"),
    torch.sym_int: _on_extents(ops.trunc, "int64"),
    torch.sym_ite: _on_extents(ops.switch),
    torch.sym_max: _on_extents(ops.maximum),
    torch.sym_min: _on_extents(ops.minimum),
    torch.sym_not: _on_extents(ops.invert),
    torch.sym_sqrt: _on_extents(ops.sqrt),
    torch.sym_sum: _on_extents(lambda terms: ops.add_all(*terms)),
}


@table("add.Tensor add.Scalar", "result")
def _add(a: Any, b: Any, alpha: Any) -> Variable:
    return ops.add(a, scaled(b, alpha))


@table("sub.Tensor sub.Scalar", "result")
def _sub(a: Any, b: Any, alpha: Any) -> Variable:
    return ops.sub(a, scaled(b, alpha))


def _towards_zero(dividend: Any, divisor: Any) -> Variable:
    a, b = ops.operands_of(dividend, divisor)
    if a.dtype in FLOATS:
        return ops.trunc(a / b)
    return a // b + (ops.neq(a % b, 0) & ((a < 0) ^ (b < 0)))


@table("div.Tensor_mode div.Scalar_mode", "result")
def _div(a: Any, b: Any, rounding_mode: str | None) -> Variable:
    if rounding_mode is None:
        return ops.true_div(a, b)
    return ops.int_div(a, b) if rounding_mode == "floor" else _towards_zero(a, b)


@table("fmod.Tensor fmod.Scalar", "result")
def _fmod(a: Variable, b: Any) -> Variable:
    """The remainder that has the sign of `a`."""
    return ops.switch(a < 0, -(-a % abs(b)), a % abs(b))


@table("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", "result")
def _pow(base: Any, exponent: Any) -> Variable:
    """PyTorch too multiplies for these exponents."""
    if is_number(exponent, 2):
        return ops.sqr(base)
    return ops.sqr(base) * base if is_number(exponent, 3) else ops.pow(base, exponent)


@table("round")
def _round(x: Variable) -> Variable:
    return ops.round(x)


@table("round.decimals")
def _round_to(x: Variable, decimals: int) -> Variable:
    power = 10.0 ** abs(decimals)
    return ops.round(x * power) / power if decimals >= 0 else ops.round(x / power) * power


@table("sign")
def _sign(x: Variable) -> Variable:
    return ops.gate(~ops.isnan(x), ops.sgn(x)) if x.dtype != "bool" else x


@table("copysign.Tensor copysign.Scalar", "result")
def _copysign(x: Variable, sign: Any) -> Variable:
    return ops.switch(_signbit(ops.cast(sign, x.dtype)), -abs(x), abs(x))


@table("signbit")
def _signbit(x: Variable) -> Variable:
    return (x < 0) | (ops.eq(x, 0) & (1 / x < 0))


@table("hypot", "result")
def _hypot(a: Variable, b: Variable) -> Variable:
    """Float64 holds the square of any float32."""
    return ops.sqrt(ops.sqr(a.astype("float64")) + ops.sqr(b.astype("float64")))


@table("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Scalar", "result")
def _left_shift(x: Variable, places: Any) -> Variable:
    return ops.mul(x, 2**places)


@table("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Scalar", "result")
def _right_shift(x: Variable, places: Any) -> Variable:
    return ops.int_div(x, 2**places)


@table("where.self")
def _where(condition: Variable, a: Variable, b: Variable, *, dtype: str) -> Variable:
    return ops.switch(condition, ops.cast(a, dtype), ops.cast(b, dtype))


@table("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Variable, mask: Variable, value: Any) -> Variable:
    return ops.switch(mask, ops.cast(value, x.dtype), x)


def _halves_in_a_tie(y: Variable, a: Variable, b: Variable, g: Variable) -> list[Variable | None]:
    """The gradients of a maximum or a minimum `y`."""
    share = ops.switch(ops.eq(a, b), g / 2, g)
    return [
        None,
        *(ops.sum_to(ops.gate(ops.eq(x, y) | ops.isnan(y), share), x.shape) for x in (a, b)),
    ]


@table("maximum", "result")
def _maximum(a: Variable, b: Variable) -> Variable:
    y = ops.maximum(a, b)
    return ops.WithGradient(_halves_in_a_tie)(y, y, a, b) if y.dtype in FLOATS else y


@table("minimum", "result")
def _minimum(a: Variable, b: Variable) -> Variable:
    y = ops.minimum(a, b)
    return ops.WithGradient(_halves_in_a_tie)(y, y, a, b) if y.dtype in FLOATS else y


@table("fmax", "result")
def _fmax(a: Variable, b: Variable) -> Variable:
    return ops.switch((a >= b) | ops.isnan(b), a, b)


@table("fmin", "result")
def _fmin(a: Variable, b: Variable) -> Variable:
    return ops.switch((a <= b) | ops.isnan(b), a, b)


# In a tie, `ops.maximum` and `ops.minimum` give the gradient to their first operand.


@table("clamp clamp.Tensor", "result")
def _clamp(x: Variable, low: Any, high: Any) -> Variable:
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@table("relu")
def _relu(x: Variable) -> Variable:
    return ops.maximum(0, x)


@table("hardtanh")
def _hardtanh(x: Variable, low: Any, high: Any) -> Variable:
    return ops.minimum(high, ops.maximum(low, x))


@table("hardsigmoid")
def _hardsigmoid(x: Variable) -> Variable:
    return _hardtanh(x + 3, 0, 6) / 6


@table("hardswish")
def _hardswish(x: Variable) -> Variable:
    return x * _hardtanh(x + 3, 0, 6) / 6


@table("leaky_relu")
def _leaky_relu(x: Variable, slope: float) -> Variable:
    return ops.switch(x > 0, x, x * slope)


@table("elu")
def _elu(x: Variable, alpha: float, scale: float, input_scale: float) -> Any:
    below = alpha * ops.expm1(scaled(ops.minimum(x, 0), input_scale))
    return scaled(ops.switch(x > 0, x, below), scale)


@table("gelu")
def _gelu(x: Variable, approximate: str) -> Variable:
    return units.gelu(x, approximate == "tanh")


@table("softplus")
def _softplus(x: Variable, beta: float, threshold: float) -> Variable:
    z = scaled(x, beta)
    return ops.switch(z > threshold, x, scaled(ops.softplus(z), 1 / beta))


@table("log_sigmoid")
def _log_sigmoid(x: Variable) -> Variable:
    return -ops.softplus(-x)


@table("mish")
def _mish(x: Variable) -> Variable:
    return x * ops.tanh(ops.softplus(x))
