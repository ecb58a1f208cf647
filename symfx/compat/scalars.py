"""Users' scalar ops, as `Elemwise(op)`.

An op whose `c_code` is one assignment becomes elementwise nodes. One with only `impl` runs on the host.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

import symfx.tensor as T
from symfx import ops
from symfx.compat.promotion import promoted
from symfx.formats import float_format
from symfx.graph import Apply, Op, TensorType, Variable
from symfx.tensor.user_elemwise import C_MATH
from symfx.util import dtypes

TOKEN = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?[fF]?|\w+|[<>=!]=|&&|\|\||\S")
TYPES = {"float": "float32", "double": "float64", "int": "int32", "long": "int64"}


def _is_integer(x: Any) -> bool:
    return x.dtype not in dtypes.FLOATS if isinstance(x, Variable) else isinstance(x, int)


def _divide(a: Any, b: Any) -> Variable:
    return (a - _fmod(a, b)) // b if _is_integer(a) and _is_integer(b) else T.true_div(a, b)


def _fmod(a: Any, b: Any) -> Variable:
    return T.sgn(a) * (T.abs_(a) % T.abs_(b))


def _truth(function: Callable[..., Variable]) -> Callable[..., Variable]:
    return lambda *args: function(*args).astype("int8")


LEVELS: list[dict[str, Callable[..., Variable]]] = [
    {"||": _truth(lambda a, b: T.neq(a, 0) | T.neq(b, 0))},
    {"&&": _truth(lambda a, b: T.neq(a, 0) & T.neq(b, 0))},
    {"==": _truth(T.eq), "!=": _truth(T.neq)},
    {"<": _truth(T.lt), "<=": _truth(T.le), ">": _truth(T.gt), ">=": _truth(T.ge)},
    {"+": T.add, "-": T.sub},
    {"*": T.mul, "/": _divide, "%": _fmod},
]
CALLS: dict[str, Callable[..., Variable]] = {
    **C_MATH,
    **dict(abs=T.abs_, fmod=_fmod, rint=T.round, tgamma=T.gamma),
    "fmax": lambda a, b: T.switch(T.gt(b, a) | T.isnan(a), b, a),
    "fmin": lambda a, b: T.switch(T.lt(b, a) | T.isnan(a), b, a),
    "round": lambda x: T.round(x, "half_away_from_zero"),
    "__float2half_rn": lambda x: ops.quantize(x, float_format("float16")),
    "__half2float": lambda x: x,
}


class Expression:
    """A parser of C's arithmetic, by recursive descent."""

    def __init__(self, text: str, names: dict[str, Variable]) -> None:
        self.tokens, self.names = [*TOKEN.findall(text), ""], names

    def take(self, *wanted: str) -> str:
        if wanted and self.tokens[0] not in wanted or len(self.tokens) == 1:
            raise ValueError(f"it has {self.tokens[0] or 'nothing'} in an unexpected place")
        return self.tokens.pop(0)

    def choice(self) -> Any:
        value = self.binary(0)
        if self.tokens[0] != "?":
            return value
        _, yes, _, no = self.take(), self.choice(), self.take(":"), self.choice()
        return T.switch(value, yes, no)

    def binary(self, level: int) -> Any:
        if level == len(LEVELS):
            return self.unary()
        value = self.binary(level + 1)
        while self.tokens[0] in LEVELS[level]:
            value = LEVELS[level][self.take()](value, self.binary(level + 1))
        return value

    def unary(self) -> Any:
        token = self.take()
        if token in ("-", "+", "!"):
            value = self.unary()
            return -value if token == "-" else value if token == "+" else _truth(T.eq)(value, 0)
        if token == "(" and self.tokens[0] in TYPES:
            dtype, _ = TYPES[self.take()], self.take(")")
            return T.cast(self.unary(), dtype)
        if token == "(":
            value, _ = self.choice(), self.take(")")
            return value
        if token[0] in "0123456789.":
            return int(token) if token.isdigit() else float(token.rstrip("fF"))
        if token in self.names:
            return self.names[token]
        if (function := CALLS.get(token) or CALLS.get(token.removesuffix("f"))) is None:
            raise ValueError(f"it uses {token}")
        self.take("(")
        arguments = [self.choice()]
        while self.take(",", ")") == ",":
            arguments.append(self.choice())
        return function(*arguments)


def same_out(*dtypes: str) -> str:
    return np.result_type(*dtypes).name


def upgrade_to_float(*dtypes: str) -> str:
    return same_out("float32", *dtypes)


class ScalarOp:
    def __init__(self, output_types_preference: Any = None, name: str | None = None) -> None:
        self.output_types_preference, self.name = output_types_preference, name


class OnHost(Op):
    def __init__(self, op: Any, dtype: str) -> None:
        self.op, self.dtype = op, dtype

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, inputs, [TensorType(self.dtype, inputs[0].type.shape)()])

    def perform(self, node: Apply, inputs: list[Any], output_storage: list[list[Any]]) -> None:
        output_storage[0][0] = np.vectorize(self.op.impl, [self.dtype])(*inputs)


class Elemwise:
    def __init__(
        self, scalar_op: Any, inplace_pattern: Any = None, name: str | None = None
    ) -> None:
        self.scalar_op = scalar_op

    def __call__(self, *inputs: Any) -> Variable:
        op, variables = self.scalar_op, promoted(*inputs)
        dtype = (op.output_types_preference or same_out)(*(x.dtype for x in variables))
        shape = T.add(*variables).shape
        variables = [ops.broadcast_to(x, shape) for x in variables]
        value = self._translated(variables, dtype) if hasattr(op, "c_code") else None
        value = OnHost(op, dtype)(*variables) if value is None else T.cast(value, dtype)
        return ops.WithGradient(self._gradient)(ops.broadcast_to(value, shape), *variables)

    def _translated(self, inputs: list[Variable], dtype: str) -> Any:
        """None if `impl` has to serve."""
        op, names = self.scalar_op, {f"input{i}": x for i, x in enumerate(inputs)}
        node = SimpleNamespace(op=op, inputs=inputs, outputs=[TensorType(dtype)()])
        code = op.c_code(node, "node", list(names), ["output"], {})
        try:
            if not (match := re.fullmatch(r"\s*output\s*=([^;]*;)\s*", code)):
                raise ValueError("it is not one assignment")
            parser = Expression(match[1], names)
            value, _ = parser.choice(), parser.take(";")
            return value
        except ValueError as error:
            if hasattr(op, "impl"):
                return None
            message = f"symfx cannot translate the c_code of {type(op).__name__}: {error}"
            raise NotImplementedError(message) from None

    def _gradient(self, *arguments: Variable) -> Sequence[Any]:
        if not hasattr(self.scalar_op, "grad"):
            raise NotImplementedError(f"{type(self.scalar_op).__name__} has no grad method")
        return self.scalar_op.grad(arguments[:-1], arguments[-1:])
