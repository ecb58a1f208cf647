"""Choosing between two tensors, of which only one is computed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from symfx.graph import Apply, Constant, TensorLike, Variable, as_variable

from .base import Gradients, Primitive
from .casts import operands_of
from .creation import zeros_like

__all__ = ["IfElse", "Outcome", "branches_needing", "ifelse", "only_if"]

Outcome = tuple[Variable, bool]
"""The condition of an `IfElse`, and whether it is true. This names one of the two branches."""


@dataclass(frozen=True)
class IfElse(Primitive):
    """Gives its second input if the first is not zero, and otherwise its third.

    The condition counts as an extent: each of its values has a plan, with one branch in it.
    """

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (0,)

    def make_node(self, condition: Variable, yes: Variable, no: Variable) -> Apply:
        if (yes.dtype, yes.ndim) != (no.dtype, no.ndim):
            raise TypeError("the branches must have the same dtype and rank")
        shape = [a if a == b else None for a, b in zip(yes.type.shape, no.type.shape, strict=True)]
        return self.node([condition, yes, no], yes.dtype, shape)

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Gradients:
        condition, yes, no = inputs
        return [None, self(condition, g, zeros_like(yes)), self(condition, zeros_like(no), g)]


def ifelse(
    condition: TensorLike, then_branch: TensorLike, else_branch: TensorLike, name: str | None = None
) -> Any:
    """Choose one of two tensors, or one of two lists of them, by a scalar condition.

    Unlike in `switch`, their shapes may differ, and the other one is not computed.
    """
    test = as_variable(condition)
    if test.ndim:
        raise TypeError(f"ifelse needs a scalar condition, not {test.type}; see T.switch")
    thens, elses = _tensors_of(then_branch), _tensors_of(else_branch)
    if len(thens) != len(elses):
        raise ValueError(f"ifelse has branches of {len(thens)} and {len(elses)} tensors")
    pairs = [operands_of(*pair) for pair in zip(thens, elses, strict=True)]
    if isinstance(test, Constant):
        results = [yes if test.data else no for yes, no in pairs]
    else:
        test = test.astype("bool").astype("int64")
        results = [IfElse()(test, yes, no) for yes, no in pairs]
    if isinstance(then_branch, (list, tuple)):
        return type(then_branch)(results)
    return results[0]


def _tensors_of(branch: TensorLike) -> list[TensorLike]:
    return list(branch) if isinstance(branch, (list, tuple)) else [branch]


def only_if(outcomes: Sequence[Outcome], x: Variable, otherwise: Variable) -> Variable:
    """Compute `x` only if all of `outcomes` hold, which are tested in order."""
    for condition, is_true in reversed(outcomes):
        x = IfElse()(condition, x, otherwise) if is_true else IfElse()(condition, otherwise, x)
    return x


def branches_needing(
    nodes: Sequence[Apply], roots: Iterable[Variable], follow: Callable[[Apply], Sequence[Variable]]
) -> dict[Variable, frozenset[Outcome]]:
    """For each value that `roots` depend on, the branches that every way from it to a root takes.

    The ways lead through the inputs that `follow` gives. Conditions that change in a loop do not count.
    """
    found = dict.fromkeys(roots, frozenset[Outcome]())
    for node in reversed(nodes):
        ways: list[tuple[Variable, set[Outcome]]] = [(x, set()) for x in follow(node)]
        if isinstance(node.op, IfElse) and not node.inputs[0].loops:
            condition, yes, no = node.inputs
            ways[-2:] = [(yes, {(condition, True)}), (no, {(condition, False)})]
        for branches in [found[y] for y in node.outputs if y in found]:
            for x, outcomes in ways:
                needing = branches | outcomes
                found[x] = found.get(x, needing) & needing
    return found
