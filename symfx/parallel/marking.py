"""Marking the batch axes that `function(parallel=...)` names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from symfx import ops
from symfx.graph import Variable
from symfx.graph.rewrite import Graph


def divided(graph: Graph, parallel: Any) -> Graph:
    """Add a given that puts a `Divide` node on each variable of `parallel`.

    A list stands for axis 0 of each of its variables, and a dict gives their axes.
    """
    if isinstance(parallel, (list, tuple)):
        parallel = dict.fromkeys(parallel, 0)
    if not isinstance(parallel, Mapping):
        raise TypeError(f"parallel must be a list of variables or a dict of axes, not {parallel!r}")
    givens = dict(graph.givens)
    for x, axis in parallel.items():
        if not isinstance(x, Variable) or not (x in givens or x in graph.inputs):
            raise ValueError(f"parallel names {x!r}, which is no input and no key of givens")
        if not isinstance(axis, int) or not -x.ndim <= axis < x.ndim:
            raise ValueError(f"parallel cannot divide axis {axis!r} of {x}, which is {x.type}")
        givens[x] = ops.Divide(axis % x.ndim)(givens.get(x, x))
    return replace(graph, givens=list(givens.items()))
