"""Users' scalar ops, which programs apply to tensors with `Elemwise(op)`.

An op whose `c_code` is one assignment becomes elementwise nodes. One with only `impl` runs on the
host.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

import symfx.tensor as T
from symfx import ops
from symfx.compat.overrides import own_slopes, with_slopes
from symfx.compat.promotion import promoted
from symfx.formats import float_format
from symfx.graph import Apply, Op, TensorLike, TensorType, Variable
from symfx.tensor.user_elemwise import C_MATH
from symfx.util import dtypes
from symfx.util.dtypes import Array

Value = Variable | float
"""The value of a C expression. A literal stays a Python number."""

TOKEN = re.compile(
    r"""
    (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?[fF]?  # a number
    | \w+                                      # a name
    | [<>=!]= | && | \|\|                      # an operator of two characters
    | \S                                       # any other character
    """,
    re.VERBOSE,
)
TYPES = {"float": "float32", "double": "float64", "int": "int32", "long": "int64"}


def _is_integer(x: Value) -> bool:
    return x.dtype not in dtypes.FLOATS if isinstance(x, Variable) else isinstance(x, int)


def _divide(a: Value, b: Value) -> Variable:
    """C's division, which truncates a quotient of integers towards zero."""
    if _is_integer(a) and _is_integer(b):
        return (a - _fmod(a, b)) // b
    return T.true_div(a, b)


def _fmod(a: Value, b: Value) -> Variable:
    """C's remainder, which has the sign of `a`."""
    return T.sgn(a) * (T.abs_(a) % T.abs_(b))


def _truth(function: Callable[..., Variable]) -> Callable[..., Variable]:
    """Make a test give the integers 0 and 1, as it does in C."""
    return lambda *args: function(*args).astype("int8")


LEVELS: list[dict[str, Callable[..., Variable]]] = [
    {"||": _truth(lambda a, b: T.neq(a, 0) | T.neq(b, 0))},
    {"&&": _truth(lambda a, b: T.neq(a, 0) & T.neq(b, 0))},
    {"==": _truth(T.eq), "!=": _truth(T.neq)},
    {"<": _truth(T.lt), "<=": _truth(T.le), ">": _truth(T.gt), ">=": _truth(T.ge)},
    {"+": T.add, "-": T.sub},
    {"*": T.mul, "/": _divide, "%": _fmod},
]
"""C's binary operators, from the lowest precedence to the highest."""

CALLS: dict[str, Callable[..., Variable]] = {
    **C_MATH,
    "abs": T.abs_,
    "fmod": _fmod,
    "rint": T.round,
    "tgamma": T.gamma,
    "fmax": lambda a, b: T.switch(T.gt(b, a) | T.isnan(a), b, a),
    "fmin": lambda a, b: T.switch(T.lt(b, a) | T.isnan(a), b, a),
    "round": lambda x: T.round(x, "half_away_from_zero"),
    "__float2half_rn": lambda x: ops.quantize(x, float_format("float16")),
    "__half2float": lambda x: x,
}
"""The functions of C and CUDA that an expression may call."""


class Expression:
    """Parses C's arithmetic by recursive descent, and builds its graph on the way.

    It raises ValueError at anything that it does not know.
    """

    def __init__(self, text: str, names: dict[str, Variable]) -> None:
        self.tokens: list[str] = TOKEN.findall(text)
        self.names = names

    def peek(self) -> str:
        """The next token, or an empty string at the end."""
        return self.tokens[0] if self.tokens else ""

    def take(self, *wanted: str) -> str:
        """Consume the next token, which must be one of `wanted` if any are given."""
        token = self.peek()
        if not token or (wanted and token not in wanted):
            raise ValueError(f"it has {token or 'nothing'} in an unexpected place")
        return self.tokens.pop(0)

    def conditional(self) -> Value:
        """Parse a whole expression, which may be `condition ? a : b`."""
        value = self.binary(0)
        if self.peek() != "?":
            return value
        self.take("?")
        if_true = self.conditional()
        self.take(":")
        if_false = self.conditional()
        return T.switch(value, if_true, if_false)

    def binary(self, level: int) -> Value:
        """Parse operands that are joined, from the left, by the operators of `LEVELS[level]`."""
        if level == len(LEVELS):
            return self.unary()
        value = self.binary(level + 1)
        while self.peek() in LEVELS[level]:
            operator = LEVELS[level][self.take()]
            value = operator(value, self.binary(level + 1))
        return value

    def unary(self) -> Value:
        """Parse one operand, with any signs and casts in front of it."""
        token = self.take()
        if token == "-":
            return -self.unary()
        if token == "+":
            return self.unary()
        if token == "!":
            return _truth(T.eq)(self.unary(), 0)
        if token == "(" and self.peek() in TYPES:
            dtype = TYPES[self.take()]
            self.take(")")
            return T.cast(self.unary(), dtype)
        if token == "(":
            value = self.conditional()
            self.take(")")
            return value
        if token[0] in "0123456789.":
            return int(token) if token.isdigit() else float(token.rstrip("fF"))
        if token in self.names:
            return self.names[token]
        return self.call(token)

    def call(self, name: str) -> Variable:
        """Parse the arguments of a function. Its name may end in the "f" of single precision."""
        function = CALLS.get(name) or CALLS.get(name.removesuffix("f"))
        if function is None:
            raise ValueError(f"it uses {name}")
        self.take("(")
        arguments = [self.conditional()]
        while self.take(",", ")") == ",":
            arguments.append(self.conditional())
        return function(*arguments)


def same_out(*dtypes: str) -> str:
    """The rule that gives an output the common dtype of the inputs."""
    return np.result_type(*dtypes).name


def upgrade_to_float(*dtypes: str) -> str:
    """The rule that gives an output the common dtype of the inputs and float32."""
    return same_out("float32", *dtypes)


class ScalarOp:
    """The base class of users' scalar ops, which define `c_code` or `impl`, and perhaps `grad` or `L_op`."""

    def __init__(self, output_types_preference: Any = None, name: str | None = None) -> None:
        self.output_types_preference = output_types_preference
        self.name = name


class OnHost(Op):
    """An op that calls the `impl` of a scalar op for each element of inputs of one shape."""

    def __init__(self, op: Any, dtype: str) -> None:
        self.op = op
        self.dtype = dtype

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [TensorType(self.dtype, inputs[0].type.shape)()])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        output_storage[0][0] = np.vectorize(self.op.impl, [self.dtype])(*inputs)


class TheanoElemwise:
    """Applies a user's scalar op to each element of tensors that broadcast."""

    def __init__(
        self, scalar_op: Any, inplace_pattern: Any = None, name: str | None = None
    ) -> None:
        self.scalar_op = scalar_op

    def __call__(self, *inputs: TensorLike) -> Variable:
        """Apply the op, after promoting the inputs by Theano's rules."""
        op = self.scalar_op
        variables = promoted(*inputs)
        dtype_rule = op.output_types_preference or same_out
        dtype = dtype_rule(*(x.dtype for x in variables))
        shape = T.add(*variables).shape
        variables = [ops.broadcast_to(x, shape) for x in variables]
        value = self._translated(variables, dtype) if hasattr(op, "c_code") else None
        value = OnHost(op, dtype)(*variables) if value is None else T.cast(value, dtype)
        slopes = own_slopes(self, TheanoElemwise) or self.L_op
        return with_slopes(slopes, variables, [ops.broadcast_to(value, shape)])[0]

    def _translated(self, inputs: list[Variable], dtype: str) -> Value | None:
        """Translate the op's `c_code` into a graph. Return None if its `impl` has to serve."""
        op = self.scalar_op
        names = {f"input{i}": x for i, x in enumerate(inputs)}
        node = SimpleNamespace(op=op, inputs=inputs, outputs=[TensorType(dtype)()])
        code = op.c_code(node, "node", list(names), ["output"], {})
        try:
            assignment = re.fullmatch(r"\s*output\s*=([^;]*;)\s*", code)
            if not assignment:
                raise ValueError("it is not one assignment")
            parser = Expression(assignment[1], names)
            value = parser.conditional()
            parser.take(";")
            return value
        except ValueError as error:
            if hasattr(op, "impl"):
                return None
            message = f"symfx cannot translate the c_code of {type(op).__name__}: {error}"
            raise NotImplementedError(message) from None

    def L_op(self, inputs: list[Variable], outputs: list[Variable], grads: list[Variable]) -> Any:
        """Call the scalar op's own `L_op` or `grad`."""
        slopes = own_slopes(self.scalar_op, ScalarOp)
        if slopes is None:
            raise NotImplementedError(f"{type(self.scalar_op).__name__} has no grad method")
        return slopes(tuple(inputs), tuple(outputs), tuple(grads))  # type: ignore[arg-type]

    def _gradient(self, *arguments: Variable) -> Any:
        """The rule that released pickles name. It gets the inputs and the output's gradient."""
        return self.scalar_op.grad(arguments[:-1], arguments[-1:])


# Programs and their pickles know the class by this name.
TheanoElemwise.__name__ = TheanoElemwise.__qualname__ = "Elemwise"
Elemwise = TheanoElemwise
