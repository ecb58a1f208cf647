"""Folding arithmetic on traced extents, so that a shape which follows from others is traced too."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping

import numpy as np

from symfx import ops
from symfx.graph import Constant, Variable
from symfx.ir.index import Affine, Bounded, Fold, Position, extent
from symfx.ir.scalar import Argument, Const, Convert, Operation, Scalar, const
from symfx.util.dtypes import SIGNED

_FUNCTIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in "add sub mul floordiv neg lt le eq ne".split()},
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": operator.not_,
}
_FOLDS: dict[str, Callable[[list[int]], int]] = dict(sum=sum, prod=math.prod, max=max, min=min)


class _Untraceable(Exception):
    """A value needs more than the arithmetic of indices."""


def traced_value(x: Variable) -> int | None:
    """The value of an int64 scalar that is computed from constants, or None if it cannot be traced."""
    if x.ndim or x.dtype != "int64":
        return None
    try:
        return _value(_element(x, ()), {})
    except _Untraceable:
        return None


def _element(x: Variable, at: Position) -> Scalar:
    if isinstance(x, ops.TracedExtent):
        return const(x.extent, x.dtype)
    if isinstance(x, Constant) and x.data.size == 1:
        return const(x.data.reshape(()), x.dtype)
    node = x.owner
    if node is None or not isinstance(node.op, ops.Primitive) or node.op.faults(node):
        raise _Untraceable
    try:
        found = node.op.element(node, at, *(functools.partial(_element, y) for y in node.inputs))
    except NotImplementedError:
        raise _Untraceable from None
    return found if isinstance(found, Scalar) else found[x.index]


def _value(scalar: Scalar, counters: Mapping[Scalar, int]) -> int:
    """Evaluate an integer or a boolean with Python's operators, which a trace follows."""
    if scalar in counters:
        return counters[scalar]
    if scalar.dtype not in ("bool", *SIGNED):
        raise _Untraceable
    if isinstance(scalar, Fold):
        return _folded(scalar, counters)
    if isinstance(scalar, Operation) and scalar.opcode == "select":
        condition, yes, no = scalar.operands
        return _value(yes if _value(condition, counters) else no, counters)
    operands = [_value(operand, counters) for operand in scalar.operands]
    match scalar:
        case Const():
            return int(scalar.value)
        case Argument():
            return scalar.value
        case Affine():
            return scalar.offset + sum(map(operator.mul, operands, scalar.factors))
        case Bounded() | Convert():
            (result,) = operands
        case Operation() if scalar.opcode in _FUNCTIONS:
            is_bitwise = scalar.opcode in ("and", "or", "not") and scalar.dtype != "bool"
            if is_bitwise:
                raise _Untraceable
            result = _FUNCTIONS[scalar.opcode](*operands)
        case _:
            raise _Untraceable
    if scalar.dtype != "bool" and not abs(result) <= np.iinfo(scalar.dtype).max:
        raise _Untraceable  # It would wrap around.
    return result


def _folded(fold: Fold, counters: Mapping[Scalar, int]) -> int:
    combine = _FOLDS.get(fold.kind)
    if combine is None or fold in fold.free or fold.dtype != "int64":
        raise _Untraceable
    positions = itertools.product(*(range(extent(loop)) for loop in fold.loops))
    bindings = ({**counters, **dict(zip(fold.loops, at, strict=True))} for at in positions)
    return combine([_value(fold.term, each) for each in bindings])
