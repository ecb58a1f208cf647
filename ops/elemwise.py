"""Elementwise arithmetic, with NumPy's broadcasting.

Each op is a row of the table below: its NumPy function, its scalar formula and its derivative.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from symfx.graph import Apply, Constant, TensorLike, Variable, as_variable, operands, producer
from symfx.ir import elementary, scalar
from symfx.ir.scalar import Scalar, select
from symfx.util import dtypes
from symfx.util.dtypes import FLOATS, Array
from symfx.util.settings import config

from .base import Gradients, Pointwise
from .casts import Cast, cast, operands_of
from .views import sum_to

# Programs and pickles also look for the names of casts.py here.
__all__ = [
    "Cast", "Elemwise", "abs_", "add", "add_all", "and_", "cast", "ceil", "clip", "cos", "eq",
    "exp", "expm1", "floor", "gate", "ge", "gt", "int_div", "inv", "invert", "isinf", "isnan", "le",
    "log", "log10", "log1p", "log2", "lt", "maximum", "minimum", "mod", "mul", "mul_all", "neg",
    "neq", "operands_of", "or_", "pow", "rectify", "round", "sgn", "sigmoid", "sin", "softplus",
    "sqr", "sqrt", "sub", "switch", "tan", "tanh", "true_div", "trunc", "xor",
]  # fmt: skip


Derivative = Callable[..., Variable | Gradients]
"""Takes `(g, y, *inputs)`, and gives the gradient of the one input, or a tuple of them."""


@dataclass(frozen=True)
class Elemwise(Pointwise):
    """An elementwise function that is known by its `name`.

    `numpy` computes it on arrays, and `lower` in the scalar IR, in about `operations` steps.
    Without a `derivative`, its gradient is zero. `doc` becomes the instance's docstring.

    `kind` says to which dtype the operands are converted, and the result usually has that too.

    - "any" promotes them to a common dtype.
    - "number" does too, but refuses booleans; "bits" refuses floats.
    - "float" turns integers into floats by their width, and "ratio" turns them into floatX.
    - "test" promotes as NumPy does, and gives booleans.
    - "choice" takes a condition first, and promotes the others.
    """

    name: str
    numpy: Callable[..., Array] = field(compare=False, repr=False)
    lower: Callable[..., Scalar] = field(compare=False, repr=False)
    derivative: Derivative | None = field(default=None, compare=False, repr=False)
    kind: str = field(default="number", compare=False, repr=False)
    arity: int = field(default=1, compare=False, repr=False)
    operations: int = field(default=1, compare=False, repr=False)
    doc: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self.doc)
        _BY_NAME[self.name] = self

    def __reduce__(self) -> tuple[Callable[[str], Elemwise], tuple[str]]:
        """Pickle the op by its name, since its functions may be lambdas."""
        return _named, (self.name,)

    @property
    def cost(self) -> int:
        return self.operations

    def working(self, *inputs: str) -> list[str]:
        """The dtype to which each operand is converted, given their own dtypes."""
        if self.kind == "choice":
            values = inputs[1:]
            return ["bool"] + [dtypes.promote(values)] * len(values)
        dtype = np.result_type(*inputs).name if self.kind == "test" else dtypes.promote(inputs)
        is_float = dtype in FLOATS
        if self.kind == "ratio" and not is_float:
            dtype = config.floatX
        elif self.kind == "float":
            dtype = dtypes.float_for(dtype)
        elif (self.kind == "number" and dtype == "bool") or (self.kind == "bits" and is_float):
            raise TypeError(f"{self} is not defined for {dtype}")
        return [dtype] * len(inputs)

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return ["bool" if self.kind == "test" else self.working(*inputs)[-1]]

    def make_node(self, *inputs: TensorLike) -> Apply:
        if len(inputs) != self.arity:
            raise TypeError(f"{self} takes {self.arity} inputs, not {len(inputs)}")
        if self.kind == "choice":
            variables = [as_variable(inputs[0]), *operands_of(*inputs[1:])]
        else:
            variables = operands_of(*inputs)
        if self.kind == "ratio" and not any(x.dtype in FLOATS for x in variables):
            # The cast is made now, since floatX may change before the graph is compiled.
            variables[0] = cast(variables[0], config.floatX)
        return super().make_node(*variables)

    def compute(self, node: Apply, *arrays: Array) -> Array:
        working = self.working(*(x.dtype for x in node.inputs))
        pairs = zip(arrays, working, strict=True)
        return self.numpy(*(array.astype(dtype, copy=False) for array, dtype in pairs))

    def formula(self, *inputs: Scalar) -> Scalar:
        working = self.working(*(x.dtype for x in inputs))
        return self.lower(*(x.to(dtype) for x, dtype in zip(inputs, working, strict=True)))

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Gradients:
        if self.derivative is None:
            return []
        grads = self.derivative(g, y, *inputs)
        if isinstance(grads, Variable):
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
        if self.kind == "choice":
            return range(1, self.arity)
        if self in (neg, abs_, rectify, maximum, minimum, clip):
            return range(self.arity)
        return ()

    def __str__(self) -> str:
        return self.name


_BY_NAME: dict[str, Elemwise] = {}


def _named(name: str) -> Elemwise:
    return _BY_NAME[name]


def _sets_the_shape(x: Variable, inputs: Sequence[Variable]) -> bool:
    """Whether the result is known to have the shape of `x`, so that its gradient needs no sum."""
    return all(
        other is x or (other.ndim <= x.ndim and all(other.broadcastable)) for other in inputs
    )


def _primitive(name: str) -> Callable[..., Scalar]:
    return functools.partial(scalar.apply, name)


def _real(name: str, derivative: Derivative, *, doc: str) -> Elemwise:
    """A function that NumPy and the scalar IR both know by this name.

    Where `ir.elementary` has a formula of its own, that is used in place of the math library's.
    """
    lower = getattr(elementary, name, _primitive(name))
    numpy = getattr(np, name)
    return Elemwise(name, numpy, lower, derivative, kind="float", operations=20, doc=doc)


def _rounding(
    name: str, numpy: Callable[[Array], Array], lower: Callable[..., Scalar], *, doc: str = ""
) -> Elemwise:
    """A function that rounds floats to whole numbers, and leaves other dtypes as they are."""
    return Elemwise(
        name,
        lambda x: numpy(x) if x.dtype.kind == "f" else x,
        lambda x: lower(x) if x.is_float else x,
        kind="any",
        doc=doc,
    )


def _operator(name: str, function: Callable[..., Any], *, kind: str, doc: str) -> Elemwise:
    """A binary operator of Python that means the same for arrays and in the scalar IR."""
    return Elemwise(name, function, function, kind=kind, arity=2, doc=doc)


def _power(a: Array, b: Array) -> Array:
    """`a ** b`. NumPy refuses negative powers of integers, and here they truncate towards zero."""
    if a.dtype.kind != "i":
        return a**b
    truncated = np.where(abs(a) == 1, a ** (b & 1), 0)
    return np.where(b < 0, truncated, a ** np.maximum(b, 0))


def _power_derivative(g: Variable, y: Variable, a: Variable, b: Variable) -> Gradients:
    a, b = cast(a, y.dtype), cast(b, y.dtype)
    is_square = isinstance(b, Constant) and (b.data == 2).all()
    # The two switches keep a zero exponent or base from giving 0 * inf.
    one_power_less = a if is_square else a ** switch(b, b - 1, 0)
    return g * b * one_power_less, g * y * log(switch(a, a, 1))


def _clip_derivative(
    g: Variable, y: Variable, x: Variable, low: Variable, high: Variable
) -> Gradients:
    return gate((x >= low) & (x <= high), g), gate(x < low, g), gate((x >= low) & (x > high), g)


def _sign(x: Scalar) -> Scalar:
    zero_or_nan = select(x.eq(0), 0, x)
    return select(x > 0, 1, select(x < 0, -scalar.const(1, x.dtype), zero_or_nan))


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


# In a derivative, `g` is the gradient of the result `y`. The annotations let mypy check the rows
# that refer to later ones.

add: Elemwise = Elemwise(
    "add",
    np.add,
    operator.add,
    lambda g, y, a, b: (g, g),
    kind="any",
    arity=2,
    doc="The sum `a + b`.",
)
sub: Elemwise = Elemwise(
    "sub",
    np.subtract,
    operator.sub,
    lambda g, y, a, b: (g, -g),
    arity=2,
    doc="The difference `a - b`.",
)
mul: Elemwise = Elemwise(
    "mul",
    np.multiply,
    operator.mul,
    lambda g, y, a, b: (g * b, g * a),
    kind="any",
    arity=2,
    doc="The product `a * b`.",
)
true_div: Elemwise = Elemwise(
    "true_div",
    np.divide,
    operator.truediv,
    lambda g, y, a, b: (g / b, -g * y / b),
    kind="ratio",
    arity=2,
    doc="The quotient `a / b`, which is floatX for two integers.",
)
int_div: Elemwise = Elemwise(
    "int_div",
    np.floor_divide,
    lambda a, b: elementary.divide_floor(a, b)[0],
    arity=2,
    operations=8,
    doc="The quotient `a // b`, rounded down; an integer divided by 0 gives 0.",
)
mod: Elemwise = Elemwise(
    "mod",
    np.mod,
    lambda a, b: elementary.divide_floor(a, b)[1],
    lambda g, y, a, b: (g, -g * (a // b)),
    arity=2,
    operations=8,
    doc="The remainder `a % b`, which has the sign of `b`.",
)
pow: Elemwise = Elemwise(
    "pow",
    _power,
    elementary.power,
    _power_derivative,
    arity=2,
    operations=8,
    doc="The power `a ** b`; for integers, a negative power is truncated towards zero.",
)
neg: Elemwise = Elemwise(
    "neg", np.negative, operator.neg, lambda g, y, x: -g, doc="The negation `-x`."
)
abs_: Elemwise = Elemwise(
    "abs", np.abs, operator.abs, lambda g, y, x: g * sgn(x), doc="The absolute value."
)
sgn: Elemwise = Elemwise(
    "sgn", np.sign, _sign, operations=6, doc="The sign: -1, 0 or 1, and NaN for NaN."
)
sqr: Elemwise = Elemwise(
    "sqr",
    lambda x: x * x,
    lambda x: x * x,
    lambda g, y, x: g * x * 2,
    kind="any",
    doc="The square `x * x`.",
)
inv: Elemwise = Elemwise(
    "inv",
    lambda x: 1 / x,
    lambda x: 1 / x,
    lambda g, y, x: -g * y * y,
    kind="ratio",
    doc="The reciprocal `1 / x`, which is floatX for an integer.",
)
sqrt: Elemwise = Elemwise(
    "sqrt",
    np.sqrt,
    _primitive("sqrt"),
    lambda g, y, x: g / (2 * y),
    kind="float",
    doc="The square root, which is NaN below 0.",
)

exp: Elemwise = _real("exp", lambda g, y, x: g * y, doc="The exponential function.")
expm1: Elemwise = _real(
    "expm1", lambda g, y, x: g * exp(x), doc="`exp(x) - 1`, accurate also near 0."
)
log: Elemwise = _real(
    "log", lambda g, y, x: g / x, doc="The natural logarithm: -inf at 0, and NaN below."
)
log1p: Elemwise = _real(
    "log1p", lambda g, y, x: g / (1 + x), doc="`log(1 + x)`, accurate also near 0."
)
log2: Elemwise = _real(
    "log2", lambda g, y, x: g / (x * math.log(2)), doc="The logarithm to base 2."
)
log10: Elemwise = _real(
    "log10", lambda g, y, x: g / (x * math.log(10)), doc="The logarithm to base 10."
)
sin: Elemwise = _real("sin", lambda g, y, x: g * cos(x), doc="The sine of an angle in radians.")
cos: Elemwise = _real("cos", lambda g, y, x: -g * sin(x), doc="The cosine of an angle in radians.")
tan: Elemwise = _real(
    "tan", lambda g, y, x: g * (1 + y * y), doc="The tangent of an angle in radians."
)
tanh: Elemwise = _real("tanh", lambda g, y, x: g * (1 - y * y), doc="The hyperbolic tangent.")
sigmoid: Elemwise = Elemwise(
    "sigmoid",
    lambda x: np.where(x < 0, np.exp(x), 1) / (1 + np.exp(-abs(x))),
    elementary.sigmoid,
    lambda g, y, x: g * y * (1 - y),
    kind="float",
    operations=24,
    doc="The logistic function `1 / (1 + exp(-x))`.",
)
softplus: Elemwise = Elemwise(
    "softplus",
    lambda x: np.logaddexp(x, 0),
    elementary.softplus,
    lambda g, y, x: g * sigmoid(x),
    kind="float",
    operations=24,
    doc="`log(1 + exp(x))`, computed so that it does not overflow.",
)
rectify: Elemwise = Elemwise(
    "relu",
    lambda x: np.maximum(x, 0),
    lambda x: select(x < 0, 0, x),
    lambda g, y, x: g * ((sgn(x) + 1) / 2),
    doc="`max(x, 0)`, whose gradient at 0 is one half, as in Theano.",
)

floor: Elemwise = _rounding(
    "floor", np.floor, _primitive("floor"), doc="Round down, keeping the dtype."
)
ceil: Elemwise = _rounding("ceil", np.ceil, _primitive("ceil"), doc="Round up, keeping the dtype.")
trunc: Elemwise = _rounding(
    "trunc", np.trunc, _primitive("trunc"), doc="Round towards 0, keeping the dtype."
)
_ROUND = {
    "half_to_even": _rounding("round_half_to_even", np.rint, _primitive("rint")),
    "half_away_from_zero": _rounding("round_half_away", _round_away, elementary.round_away),
}

lt: Elemwise = _operator("lt", operator.lt, kind="test", doc="Whether `a < b`.")
le: Elemwise = _operator("le", operator.le, kind="test", doc="Whether `a <= b`.")
gt: Elemwise = _operator("gt", operator.gt, kind="test", doc="Whether `a > b`.")
ge: Elemwise = _operator("ge", operator.ge, kind="test", doc="Whether `a >= b`.")
eq: Elemwise = Elemwise(
    "eq", operator.eq, Scalar.eq, kind="test", arity=2, doc="Whether `a` equals `b`."
)
neq: Elemwise = Elemwise(
    "neq", operator.ne, Scalar.ne, kind="test", arity=2, doc="Whether `a` differs from `b`."
)
and_: Elemwise = _operator("and_", operator.and_, kind="bits", doc="The bitwise and, `a & b`.")
or_: Elemwise = _operator("or_", operator.or_, kind="bits", doc="The bitwise or, `a | b`.")
xor: Elemwise = _operator("xor", operator.xor, kind="bits", doc="The exclusive or, `a ^ b`.")
invert: Elemwise = Elemwise(
    "invert",
    np.invert,
    operator.invert,
    kind="bits",
    doc="The bitwise not, which for booleans is logical.",
)
isnan: Elemwise = Elemwise(
    "isnan", np.isnan, lambda x: x.ne(x), kind="test", doc="Whether `x` is NaN."
)
isinf: Elemwise = Elemwise(
    "isinf",
    np.isinf,
    lambda x: abs(x).eq(math.inf) if x.is_float else x.ne(x),
    kind="test",
    doc="Whether `x` is infinite, of either sign.",
)

switch: Elemwise = Elemwise(
    "switch",
    np.where,
    select,
    lambda g, y, c, a, b: (None, gate(c, g), gate(eq(c, 0), g)),
    kind="choice",
    arity=3,
    doc="`switch(condition, a, b)` is `a` where the condition is not zero, and `b` elsewhere.",
)
gate: Elemwise = Elemwise(
    "gate",
    lambda c, x: np.where(c, x, 0),
    lambda c, x: select(c, x, 0),
    lambda g, y, c, x: (None, gate(c, g)),
    kind="choice",
    arity=2,
    doc="`gate(condition, g)` stands for `switch(condition, g, 0)` in a backward graph.",
)
maximum: Elemwise = Elemwise(
    "maximum",
    np.maximum,
    scalar.maximum,
    lambda g, y, a, b: (gate(eq(y, a), g), gate(neq(y, a), g)),
    kind="any",
    arity=2,
    operations=4,
    doc="The larger of `a` and `b`, or NaN if either is; in a tie, `a` gets the gradient.",
)
minimum: Elemwise = Elemwise(
    "minimum",
    np.minimum,
    scalar.minimum,
    maximum.derivative,
    kind="any",
    arity=2,
    operations=4,
    doc="The smaller of `a` and `b`, or NaN if either is; in a tie, `a` gets the gradient.",
)
clip: Elemwise = Elemwise(
    "clip",
    lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    lambda x, low, high: select(x < low, low, select(x > high, high, x)),
    _clip_derivative,
    kind="any",
    arity=3,
    operations=4,
    doc="`clip(x, low, high)` bounds `x`, which gets the gradient also at a bound; NaN passes.",
)


def round(a: TensorLike, mode: str = "half_to_even") -> Variable:
    """Round to the nearest whole number, keeping the dtype.

    Ties go to the even one, unless `mode` is "half_away_from_zero".
    """
    if mode not in _ROUND:
        raise ValueError(f"round: mode must be one of {', '.join(_ROUND)}, not {mode!r}")
    return _ROUND[mode](a)


def add_all(*terms: TensorLike) -> Variable:
    """The elementwise sum of one or more tensors, added from left to right."""
    return as_variable(functools.reduce(add, terms))


def mul_all(*factors: TensorLike) -> Variable:
    """The elementwise product of one or more tensors, multiplied from left to right."""
    return as_variable(functools.reduce(mul, factors))
