"""Theano's functions that print and compare graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import symfx as sx
from symfx import ops
from symfx.compat.functions import Function
from symfx.compat.promotion import as_tensor
from symfx.graph import Apply, Variable, operands, producer
from symfx.graph.rewrite import merging, rebuild, remake


def debugprint(
    obj: Any, depth: int = -1, print_type: bool = False, file: Any = None, **_: Any
) -> Any:
    return sx.dprint(obj.compiled if isinstance(obj, Function) else obj, file=file)


def pprint(x: Variable) -> str:
    return str(sx.dprint(x, file="str"))


def graph_inputs(variable_list: Any, blockers: Any = None) -> list[Variable]:
    """In Theano's order, on which Lasagne relies: the last variable first, each from the left."""
    pending, seen = list(variable_list), dict[Variable, None]()
    while pending:
        if (x := pending.pop()) not in seen:
            seen[x] = None
            pending += [] if x in (blockers or ()) else operands(x)[::-1]
    return [x for x in seen if x.owner is None]


def equal_computations(xs: Any, ys: Any, in_xs: Any = None, in_ys: Any = None) -> bool:
    """Whether merging equal nodes makes each of `xs` one with its twin."""
    xs, ys = ([as_tensor(x) for x in own] for own in (xs, ys))
    ys = sx.clone(ys, list(zip(in_ys or (), in_xs or (), strict=True)))

    def folded(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        return (
            inputs[:1] if type(producer(node.outputs[0])) is ops.Identity else remake(node, inputs)
        )

    plain = rebuild([*xs, *ys], folded)
    roots = [ops.Identity()(plain.get(x, x)) for x in (*xs, *ys)]  # so that constants merge too
    merged = rebuild(roots, merging())
    return [merged[x] for x in roots[: len(xs)]] == [merged[y] for y in roots[len(xs) :]]


def is_same_graph(var1: Variable, var2: Variable, givens: Any = None) -> bool:
    a, b = sx.clone([var1, var2], givens)
    return equal_computations([a], [b])
