"""How to write a rule.

A rule is a function that takes all the arguments in its operator's schema, in order, except those
for the dtype, the layout and the device. Tensors are variables, and so are the extents that export
has left open. A rule that has the keyword `dtype` gets that of the result, and one that has `rng`
the graph's random streams. Its result is cast to PyTorch's dtype afterwards.

To refuse a case, a rule raises NotImplementedError. The translator adds the operator and the line.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from symfx import ops
from symfx.graph import Variable

Function = TypeVar("Function", bound=Callable[..., Any])

Extent = int | Variable


class Rule(NamedTuple):
    """A translation, and the dtype to which its first `operands` arguments are cast beforehand."""

    function: Callable[..., Any]

    casts: str | None
    """That of the "result", the "common" one of two operands, or None for no cast."""

    operands: int


class RuleTable:
    """The rules of one family of operators."""

    def __init__(self) -> None:
        self.rules: dict[Any, Rule] = {}

    def __call__(
        self, names: str, casts: str | None = None, operands: int = 4, namespace: str = "aten"
    ) -> Callable[[Function], Function]:
        """Enter a function for each of some operators, such as "add.Tensor add.Scalar"."""

        def enter(function: Function) -> Function:
            for name in names.split():
                packet, _, overload = name.partition(".")
                overloads = getattr(getattr(torch.ops, namespace), packet)
                self.rules[getattr(overloads, overload or "default")] = Rule(
                    function, casts, operands
                )
            return function

        return enter


def with_axis(x: Variable, dim: int) -> tuple[Variable, int]:
    """A tensor with at least one axis, and the number of one of them, counted from 0."""
    x = x if x.ndim else ops.shape_padleft(x)
    return x, dim % x.ndim


def axes_of(x: Variable, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes of a reduction. None and an empty list stand for all."""
    if dims is None or dims == [] or dims == () or not x.ndim:
        return tuple(range(x.ndim))
    return ops.normal_axes(dims, x.ndim)


def is_number(value: Any, number: float) -> bool:
    """Whether an argument is known to have this value."""
    return not isinstance(value, Variable) and value == number


def scaled(x: Any, factor: Any) -> Any:
    """A product that leaves no trace in the graph if the factor is 1."""
    return x if is_number(factor, 1) else x * factor


def from_zero(index: Variable, length: Extent) -> Variable:
    """An index that may not count from the end. A negative one is made to be out of bounds."""
    return ops.switch(index < 0, length, index)
