"""Elementwise arithmetic, with NumPy's broadcasting.

An op is one line: its NumPy function, its scalar formula, and its derivative.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from symfx.graph import Apply, Constant, Variable, as_variable, operands, producer
from symfx.ir import elementary, scalar
from symfx.ir.scalar import Scalar, select
from symfx.util import dtypes
from symfx.util.dtypes import FLOATS, Array
from symfx.util.settings import config

from .base import Pointwise
from .views import sum_to

__all__ = [
    "Cast", "Elemwise", "abs_", "add", "add_all", "and_", "cast", "ceil", "clip", "cos", "eq",
    "exp", "expm1", "floor", "gate", "ge", "gt", "int_div", "inv", "invert", "isinf", "isnan", "le",
    "log", "log10", "log1p", "log2", "lt", "maximum", "minimum", "mod", "mul", "mul_all", "neg",
    "neq", "operands_of", "or_", "pow", "rectify", "round", "sgn", "sigmoid", "sin", "softplus",
    "sqr", "sqrt", "sub", "switch", "tan", "tanh", "true_div", "trunc", "xor",
]  # fmt: skip


def operands_of(*values: Any) -> list[Variable]:
    """The values as variables. Python numbers take the dtype of the tensors beside them."""
    given = [value if dtypes.is_weak(value) else as_variable(value) for value in values]
    strong = [x.dtype for x in given if isinstance(x, Variable)]
    beside = dtypes.promote(strong) if strong else None
    with np.errstate(over="ignore"):
        return [
            x if isinstance(x, Variable) else Constant(np.array(x, dtypes.literal_dtype(x, beside)))
            for x in given
        ]


@dataclass(frozen=True)
class Elemwise(Pointwise):
    """`derivative(g, y, *inputs)` gives the gradient of the one input, or a tuple of them.

    `kind` says which dtype the operands are converted to, and which the result has:
    "any" and "number" promote (the second refuses booleans), "bits" refuses floats, "float" and
    "ratio" turn integers into floats, "test" gives booleans, and "choice" has a condition first.
    """

    name: str
    numpy: Callable[..., Any] = field(compare=False, repr=False)
    lower: Callable[..., Scalar] = field(compare=False, repr=False)
    derivative: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    kind: str = field(default="number", compare=False, repr=False)
    arity: int = field(default=1, compare=False, repr=False)
    operations: int = field(default=1, compare=False, repr=False)

    def __post_init__(self) -> None:
        _BY_NAME[self.name] = self

    def __reduce__(self) -> Any:
        return _named, (self.name,)

    @property
    def cost(self) -> int:
        return self.operations

    def working(self, *inputs: str) -> list[str]:
        """The dtype in which each operand is used."""
        if self.kind == "choice":
            return ["bool", *[dtypes.promote(inputs[1:])] * (len(inputs) - 1)]
        dtype = np.result_type(*inputs).name if self.kind == "test" else dtypes.promote(inputs)
        if self.kind == "ratio" and dtype not in FLOATS:
            dtype = config.floatX
        elif self.kind == "float" and dtype not in FLOATS:
            dtype = "float32" if np.dtype(dtype).itemsize <= 2 else "float64"
        elif (self.kind, dtype) == ("number", "bool") or (self.kind == "bits" and dtype in FLOATS):
            raise TypeError(f"{self} is not defined for {dtype}")
        return [dtype] * len(inputs)

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return ["bool" if self.kind == "test" else self.working(*inputs)[-1]]

    def make_node(self, *inputs: Any) -> Apply:
        if len(inputs) != self.arity:
            raise TypeError(f"{self} takes {self.arity} inputs, not {len(inputs)}")
        lead = int(self.kind == "choice")
        variables = [*map(as_variable, inputs[:lead]), *operands_of(*inputs[lead:])]
        if self.kind == "ratio" and not any(x.dtype in FLOATS for x in variables):
            variables[0] = cast(variables[0], None)  # now, since floatX may change
        return super().make_node(*variables)

    def compute(self, node: Apply, *arrays: Array) -> Any:
        working = self.working(*(x.dtype for x in node.inputs))
        return self.numpy(*(a.astype(d, copy=False) for a, d in zip(arrays, working, strict=True)))

    def formula(self, *inputs: Scalar) -> Scalar:
        working = self.working(*(x.dtype for x in inputs))
        return self.lower(*(x.to(dtype) for x, dtype in zip(inputs, working, strict=True)))

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Sequence[Any]:
        if self.derivative is None:
            return []
        grads = self.derivative(g, y, *inputs)
        if self.arity == 1:
            return [grads]
        return [
            grad if grad is None or _sets_the_shape(x, inputs) else sum_to(grad, x.shape)
            for grad, x in zip(grads, inputs, strict=True)
        ]

    def simplify(self, node: Apply) -> Variable | None:
        """A gradient that `switch` turned off stays zero, even if it is then scaled by NaN."""
        if self in (mul, true_div, neg) and producer(node.inputs[0]) == gate:
            condition, g = operands(node.inputs[0])
            return gate(condition, self(g, *node.inputs[1:]))
        return None

    def picks_from(self, node: Apply) -> Sequence[int]:
        picks = self.kind == "choice" or self in (neg, abs_, rectify, maximum, minimum, clip)
        return range(self.kind == "choice", self.arity) if picks else ()

    def __str__(self) -> str:
        return self.name


_BY_NAME: dict[str, Elemwise] = {}


def _named(name: str) -> Elemwise:
    return _BY_NAME[name]


def _sets_the_shape(x: Variable, inputs: Sequence[Variable]) -> bool:
    return all(
        other is x or (other.ndim <= x.ndim and all(other.broadcastable)) for other in inputs
    )


@dataclass(frozen=True)
class Cast(Pointwise):
    dtype: str

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [self.dtype]

    def compute(self, node: Apply, *arrays: Array) -> Any:
        return arrays[0].astype(self.dtype)

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,)

    def formula(self, x: Scalar) -> Scalar:
        return x.to(self.dtype)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Sequence[Any]:
        return [g]

    def __str__(self) -> str:
        return f"Cast{{{self.dtype}}}"


def cast(x: Any, dtype: Any) -> Variable:
    """Convert as NumPy's `astype` does: floats truncate towards zero."""
    dtype = dtypes.checked(dtype)
    if dtypes.is_weak(x):
        return Constant(np.array(x).astype(dtype))
    x = as_variable(x)
    return x if x.dtype == dtype else Cast(dtype)(x)


def _primitive(name: str) -> Callable[..., Scalar]:
    return functools.partial(scalar.apply, name)


def _real(name: str, derivative: Callable[..., Any]) -> Elemwise:
    """A function that NumPy and the scalar IR both know by this name."""
    lower = getattr(elementary, name, _primitive(name))
    return Elemwise(name, getattr(np, name), lower, derivative, "float", operations=20)


def _rounding(name: str, numpy: Callable[[Array], Any], lower: Callable[..., Scalar]) -> Elemwise:
    return Elemwise(
        name,
        lambda x: numpy(x) if x.dtype.kind == "f" else x,
        lambda x: lower(x) if x.is_float else x,
        kind="any",
    )


def _operator(name: str, lower: Callable[..., Scalar], kind: str) -> Elemwise:
    return Elemwise(name, getattr(operator, name.replace("neq", "ne")), lower, None, kind, 2)


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind != "i":
        return a**b
    return np.where(b < 0, np.where(abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))


def _power_derivative(g: Variable, y: Variable, a: Variable, b: Variable) -> Any:
    a, b = cast(a, y.dtype), cast(b, y.dtype)
    lower = a if isinstance(b, Constant) and (b.data == 2).all() else a ** switch(b, b - 1, 0)
    return g * b * lower, g * y * log(switch(a, a, 1))


def _clip_derivative(g: Variable, y: Variable, x: Variable, low: Variable, high: Variable) -> Any:
    return gate((x >= low) & (x <= high), g), gate(x < low, g), gate((x >= low) & (x > high), g)


def _sign(x: Scalar) -> Scalar:
    return select(x > 0, 1, select(x < 0, -scalar.const(1, x.dtype), select(x.eq(0), 0, x)))


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


add: Elemwise = Elemwise("add", np.add, operator.add, lambda g, y, a, b: (g, g), "any", 2)
sub: Elemwise = Elemwise("sub", np.subtract, operator.sub, lambda g, y, a, b: (g, -g), arity=2)
mul: Elemwise = Elemwise(
    "mul", np.multiply, operator.mul, lambda g, y, a, b: (g * b, g * a), "any", 2
)
true_div: Elemwise = Elemwise(
    "true_div", np.divide, operator.truediv, lambda g, y, a, b: (g / b, -g * y / b), "ratio", 2
)
int_div: Elemwise = Elemwise(
    "int_div", np.floor_divide, lambda a, b: elementary.divide_floor(a, b)[0], arity=2, operations=8
)
mod: Elemwise = Elemwise(
    "mod",
    np.mod,
    lambda a, b: elementary.divide_floor(a, b)[1],
    lambda g, y, a, b: (g, -g * (a // b)),
    arity=2,
    operations=8,
)
pow: Elemwise = Elemwise("pow", _power, elementary.power, _power_derivative, arity=2, operations=8)
neg: Elemwise = Elemwise("neg", np.negative, operator.neg, lambda g, y, x: -g)
abs_: Elemwise = Elemwise("abs", np.abs, operator.abs, lambda g, y, x: g * sgn(x))
sgn: Elemwise = Elemwise("sgn", np.sign, _sign, operations=6)
sqr = Elemwise("sqr", lambda x: x * x, lambda x: x * x, lambda g, y, x: g * x * 2, "any")
inv: Elemwise = Elemwise(
    "inv", lambda x: 1 / x, lambda x: 1 / x, lambda g, y, x: -g * y * y, "ratio"
)
sqrt: Elemwise = Elemwise("sqrt", np.sqrt, _primitive("sqrt"), lambda g, y, x: g / (2 * y), "float")

exp: Elemwise = _real("exp", lambda g, y, x: g * y)
expm1 = _real("expm1", lambda g, y, x: g * exp(x))
log: Elemwise = _real("log", lambda g, y, x: g / x)
log1p = _real("log1p", lambda g, y, x: g / (1 + x))
log2 = _real("log2", lambda g, y, x: g / (x * math.log(2)))
log10 = _real("log10", lambda g, y, x: g / (x * math.log(10)))
sin: Elemwise = _real("sin", lambda g, y, x: g * cos(x))
cos: Elemwise = _real("cos", lambda g, y, x: -g * sin(x))
tan = _real("tan", lambda g, y, x: g * (1 + y * y))
tanh = _real("tanh", lambda g, y, x: g * (1 - y * y))
sigmoid: Elemwise = Elemwise(
    "sigmoid",
    lambda x: np.where(x < 0, np.exp(x), 1) / (1 + np.exp(-abs(x))),
    elementary.sigmoid,
    lambda g, y, x: g * y * (1 - y),
    "float",
    operations=24,
)
softplus = Elemwise(
    "softplus",
    lambda x: np.logaddexp(x, 0),
    elementary.softplus,
    lambda g, y, x: g * sigmoid(x),
    "float",
    operations=24,
)
rectify = Elemwise(  # Theano's gradient at 0 is one half
    "relu",
    lambda x: np.maximum(x, 0),
    lambda x: select(x < 0, 0, x),
    lambda g, y, x: g * ((sgn(x) + 1) / 2),
)

floor = _rounding("floor", np.floor, _primitive("floor"))
ceil = _rounding("ceil", np.ceil, _primitive("ceil"))
trunc = _rounding("trunc", np.trunc, _primitive("trunc"))
_ROUND = {
    "half_to_even": _rounding("round_half_to_even", np.rint, _primitive("rint")),
    "half_away_from_zero": _rounding("round_half_away", _round_away, elementary.round_away),
}

lt: Elemwise = _operator("lt", operator.lt, "test")
le: Elemwise = _operator("le", operator.le, "test")
gt: Elemwise = _operator("gt", operator.gt, "test")
ge: Elemwise = _operator("ge", operator.ge, "test")
eq: Elemwise = _operator("eq", Scalar.eq, "test")
neq: Elemwise = _operator("neq", Scalar.ne, "test")
and_: Elemwise = _operator("and_", operator.and_, "bits")
or_: Elemwise = _operator("or_", operator.or_, "bits")
xor: Elemwise = _operator("xor", operator.xor, "bits")
invert: Elemwise = Elemwise("invert", np.invert, operator.invert, kind="bits")
isnan: Elemwise = Elemwise("isnan", np.isnan, lambda x: x.ne(x), kind="test")
isinf: Elemwise = Elemwise(
    "isinf", np.isinf, lambda x: abs(x).eq(math.inf) if x.is_float else x.ne(x), kind="test"
)

switch: Elemwise = Elemwise(
    "switch",
    np.where,
    select,
    lambda g, y, c, a, b: (None, gate(c, g), gate(eq(c, 0), g)),
    "choice",
    3,
)
gate: Elemwise = Elemwise(  # `switch(c, g, 0)` in a backward graph
    "gate",
    lambda c, x: np.where(c, x, 0),
    lambda c, x: select(c, x, 0),
    lambda g, y, c, x: (None, gate(c, g)),
    "choice",
    2,
)
maximum = Elemwise(  # the first input wins a tie
    "maximum",
    np.maximum,
    scalar.maximum,
    lambda g, y, a, b: (gate(eq(y, a), g), gate(neq(y, a), g)),
    "any",
    2,
    4,
)
minimum = Elemwise("minimum", np.minimum, scalar.minimum, maximum.derivative, "any", 2, 4)
clip = Elemwise(
    "clip",
    lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    scalar.clamp,
    _clip_derivative,
    "any",
    3,
    4,
)


def round(a: Any, mode: str = "half_to_even") -> Variable:
    """To the nearest integer. `mode` may also be "half_away_from_zero"."""
    if mode not in _ROUND:
        raise ValueError(f"round: mode must be one of {', '.join(_ROUND)}, not {mode!r}")
    return _ROUND[mode](a)


def add_all(*terms: Any) -> Variable:
    """The sum, from left to right."""
    return as_variable(functools.reduce(add, terms))


def mul_all(*factors: Any) -> Variable:
    """The product, from left to right."""
    return as_variable(functools.reduce(mul, factors))
