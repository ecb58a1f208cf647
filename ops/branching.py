"""A choice of which only one side is computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from symfx.graph import Apply, Constant, Variable, as_variable

from .base import Primitive
from .creation import zeros_like
from .elemwise import operands_of

__all__ = ["IfElse", "ifelse"]


@dataclass(frozen=True)
class IfElse(Primitive):
    """The condition counts as an extent: each of its values has a plan, with one branch in it."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (0,)

    def make_node(self, condition: Any, yes: Any, no: Any) -> Apply:
        if (yes.dtype, yes.ndim) != (no.dtype, no.ndim):
            raise TypeError("the branches must have the same dtype and rank")
        shape = [a if a == b else None for a, b in zip(yes.type.shape, no.type.shape, strict=True)]
        return self.node([condition, yes, no], yes.dtype, shape)

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Sequence[Any]:
        condition, yes, no = inputs
        return [None, self(condition, g, zeros_like(yes)), self(condition, zeros_like(no), g)]


def ifelse(condition: Any, then_branch: Any, else_branch: Any, name: str | None = None) -> Any:
    """One of two tensors, or of two lists of them. Unlike in `switch`, their shapes may differ,
    and the other one is not computed."""
    test = as_variable(condition)
    if test.ndim:
        raise TypeError(f"ifelse needs a scalar condition, not {test.type}; see T.switch")
    many = isinstance(then_branch, (list, tuple))
    sides = [list(x) if isinstance(x, (list, tuple)) else [x] for x in (then_branch, else_branch)]
    if len(sides[0]) != len(sides[1]):
        raise ValueError(f"ifelse has branches of {len(sides[0])} and {len(sides[1])} tensors")
    pairs = [operands_of(*pair) for pair in zip(*sides, strict=True)]
    if isinstance(test, Constant):
        results = [pair[not test.data] for pair in pairs]
    else:
        test = test.astype("bool").astype("int64")
        results = [IfElse()(test, *pair) for pair in pairs]
    return type(then_branch)(results) if many else results[0]
