"""Python 2's division and rounding. Translated code calls these functions."""

from __future__ import annotations

import decimal
import math
import numbers
import operator
from typing import Any

import numpy as np

from symfx import ops
from symfx.compat.promotion import promoted
from symfx.graph import Variable


def _is_whole(x: Any) -> bool:
    if isinstance(x, (list, tuple)):
        return all(map(_is_whole, x))
    if isinstance(x, (Variable, np.ndarray, np.generic)):
        return np.dtype(x.dtype).kind in "biu"
    return isinstance(x, numbers.Integral)


def divide(a: Any, b: Any) -> Any:
    """The quotient `a / b`, which is rounded down if both are integers."""
    are_whole = _is_whole(a) and _is_whole(b)
    if isinstance(a, Variable) or isinstance(b, Variable):
        return (ops.int_div if are_whole else ops.true_div)(*promoted(a, b))
    if hasattr(a, "__div__"):
        return a.__div__(b)
    if hasattr(b, "__rdiv__"):
        return b.__rdiv__(a)
    return a // b if are_whole else a / b


def divide_in_place(a: Any, b: Any) -> Any:
    """The new value of `a` after `a /= b`."""
    if not isinstance(a, np.ndarray) or isinstance(b, Variable):
        return divide(a, b)
    function: Any = operator.ifloordiv if _is_whole(a) and _is_whole(b) else operator.itruediv
    return function(a, b)


def divide_attribute(holder: Any, name: str, b: Any) -> None:
    """Do `holder.name /= b`."""
    setattr(holder, name, divide_in_place(getattr(holder, name), b))


def divide_item(holder: Any, key: Any, b: Any) -> None:
    """Do `holder[key] /= b`."""
    holder[key] = divide_in_place(holder[key], b)


def rounding(function: Any) -> Any:
    """What to call in place of a function that has the name `round`."""
    return _round if function is round else function


def _round(number: float, ndigits: int = 0) -> float:
    """Ties go away from zero, and the result is a float."""
    if not math.isfinite(number):
        return float(number)
    exactly = decimal.Context(decimal.MAX_PREC, decimal.ROUND_HALF_UP)
    return float(exactly.quantize(decimal.Decimal(float(number)), decimal.Decimal(10) ** -ndigits))
