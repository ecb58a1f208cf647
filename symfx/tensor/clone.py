"""Copies of graphs, with replacements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from symfx import ops
from symfx.graph import Apply, Constant, Variable, as_variable
from symfx.graph.replacements import checked_pairs, replacement
from symfx.graph.rewrite import Substitution, copy_node, leaves, rebuild, remake
from symfx.graph.shared import Alias, SharedVariable


def clone(output: Any, replace: Any = None, strict: bool = True, share_inputs: bool = True) -> Any:
    """Copy the graph of a variable or a list, with the keys of `replace` replaced by its values.

    If `strict`, each value has the dtype and rank of its key. Unless `share_inputs`, the graph is
    copied whole: a shared variable's copy has the same value, and a `default_update` of its own.

    >>> import symfx.tensor as T
    >>> x = T.scalar("x")
    >>> clone(x + 1, {x: T.constant(2.0)}).eval()
    array(3., dtype=float32)
    """
    many = isinstance(output, (list, tuple))
    roots = [as_variable(x) for x in (output if many else [output])]
    new: Substitution = {}
    for old, value in checked_pairs(replace, "replace"):
        if strict:
            new[old] = replacement(old, value, "the clone of", cast=False)
        else:
            new[old] = as_variable(value)
    if not share_inputs:
        new |= {x: _copy_of_leaf(x) for x in leaves(roots, new) if x not in new}

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, ops.Gradient) and inputs != node.inputs:
            # Differentiating the changed graph again would give another gradient.
            return [ops.Identity()(g) for g in inputs[: node.op.results]]
        return remake(node, inputs) if share_inputs else copy_node(node, inputs)

    rebuild(roots, visit, new)
    results = [new.get(x, x) for x in roots]
    return type(output)(results) if many else results[0]


def _copy_of_leaf(x: Variable) -> Variable:
    """A new input, or another variable for the same shared value. A constant needs no copy."""
    if isinstance(x, SharedVariable):
        return Alias(x)
    return x if isinstance(x, Constant) else x.type(x.name)
