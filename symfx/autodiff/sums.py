"""Adding up the terms of gradients, of which some arise in only one branch of an `ifelse`.

Zeros that went back through an idle branch could become NaN there, or meet a bad index. So each
term knows its branch, and is replaced by zeros where it leaves that branch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from symfx import ops
from symfx.graph import Variable
from symfx.util.dtypes import FLOATS

Branch = tuple[ops.Outcome, ...]
"""The outcomes under which a term counts, outermost first. With none, it always counts."""


def gradient_dtype(x: Variable) -> str | None:
    """A float's gradient has its dtype, and an integer's has floatX, for which None stands."""
    return x.dtype if x.dtype in FLOATS else None


def zero_gradient(x: Variable) -> Variable:
    """The gradient of a variable that nothing reaches."""
    return ops.zeros(x.shape, gradient_dtype(x))


class GradientSums:
    """The terms of each variable's gradient so far."""

    def __init__(self) -> None:
        self.terms: dict[Variable, list[tuple[Branch, Variable]]] = {}

    def add(self, x: Variable, term: Variable, branch: Branch) -> None:
        """Add to the gradient of `x` a term that counts in `branch`."""
        term = ops.cast(term, gradient_dtype(x))
        terms = self.terms.setdefault(x, [])
        if len(terms) == 1 and terms[0][0] == branch:
            term = terms.pop()[1] + term
        terms.append((branch, term))

    def branch_of(self, variables: Sequence[Variable]) -> Branch:
        """The branch in which any of some variables has a gradient."""
        return _union([branch for x in variables for branch, _ in self.terms[x]])

    def total(self, x: Variable, within: Branch = ()) -> Variable:
        """The gradient of `x`, which is right as long as the outcomes of `within` hold."""
        parts = []
        for branch, term in self.terms[x]:
            further = [outcome for outcome in branch if outcome not in within]
            parts.append(ops.only_if(further, term, zero_gradient(x)) if further else term)
        return functools.reduce(operator.add, parts)


def _union(branches: Sequence[Branch]) -> Branch:
    """A branch that is taken exactly when one of `branches` is."""
    common = tuple(outcome for outcome in branches[0] if all(outcome in b for b in branches))
    rests = dict.fromkeys(tuple(o for o in branch if o not in common) for branch in branches)
    single = [rest[0] for rest in rests if len(rest) == 1]
    if () in rests or any((condition, not is_true) in single for condition, is_true in single):
        return common
    is_taken = ops.cast(0, "int64")
    for rest in rests:
        is_taken = ops.only_if(rest, ops.cast(1, "int64"), is_taken)
    return (*common, (is_taken, True))
