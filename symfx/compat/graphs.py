"""Theano's functions that print, walk and compare graphs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

import symfx as sx
from symfx import ops
from symfx.compat.functions import TheanoFunction
from symfx.compat.promotion import as_tensor
from symfx.graph import Apply, TensorLike, Variable, operands, toposort
from symfx.graph.rewrite import merging, rebuild, remake


def debugprint(
    obj: Any, depth: int = -1, print_type: bool = False, file: Any = None, **_: Any
) -> Any:
    """Print a graph or a function as `dprint` does. Of the options, only `file` has an effect."""
    if isinstance(obj, TheanoFunction):
        obj = obj.compiled
    return sx.dprint(obj, file=file)


def pprint(x: Variable) -> str:
    """The listing of a variable's graph, as a string."""
    return str(sx.dprint(x, file="str"))


def graph_inputs(
    variable_list: Iterable[Variable], blockers: Collection[Variable] | None = None
) -> list[Variable]:
    """The leaves of a graph, without those that lie only behind `blockers`.

    They are in Theano's order, on which Lasagne relies: the last variable first, each from the
    left.
    """
    return [x for x in ancestors(variable_list, blockers) if x.owner is None]


def ancestors(
    variable_list: Iterable[Variable], blockers: Collection[Variable] | None = None
) -> list[Variable]:
    """The variables and all that they are computed from, as far as `blockers`."""
    pending = list(variable_list)
    seen: dict[Variable, None] = {}  # A dict keeps the order, which a set would not.
    while pending:
        x = pending.pop()
        if x in seen:
            continue
        seen[x] = None
        if not blockers or x not in blockers:
            pending += reversed(operands(x))
    return list(seen)


def variables(i: Collection[Variable], o: Iterable[Variable]) -> list[Variable]:
    """The variables between the inputs `i` and the outputs `o`, with both."""
    return ancestors(o, set(i))


def orphans(i: Collection[Variable], o: Iterable[Variable]) -> list[Variable]:
    """The leaves that the outputs `o` need beside the inputs `i`."""
    given = set(i)
    return [x for x in graph_inputs(o, given) if x not in given]


def io_toposort(inputs: Collection[Variable], outputs: Iterable[Variable]) -> list[Apply]:
    """The nodes between some inputs and outputs, each after those that it reads."""
    given = set(inputs)
    roots = list(outputs)
    between = {x.owner for x in ancestors(roots, given) if x not in given}
    return [node for node in toposort(roots) if node in between]


def get_scalar_constant_value(orig_v: TensorLike, **options: Any) -> Any:
    """The one value of all the elements of a tensor that depends on constants alone."""
    x = as_tensor(orig_v)
    if all(isinstance(leaf, sx.Constant) for leaf in graph_inputs([x])):
        values = np.unique(sx.function([], x, device="numpy")())
        if values.size == 1:
            return values.reshape(())
    raise NotScalarConstantError(f"{x} is not a constant with one value")


class NotScalarConstantError(Exception):
    """The error of `get_scalar_constant_value`."""


def equal_computations(
    xs: Iterable[TensorLike],
    ys: Iterable[TensorLike],
    in_xs: Sequence[Variable] | None = None,
    in_ys: Sequence[Variable] | None = None,
) -> bool:
    """Whether merging equal nodes makes each of `xs` the same variable as its partner in `ys`.

    Each of `in_ys` counts as its partner in `in_xs`.
    """
    left = [as_tensor(x) for x in xs]
    right = [as_tensor(y) for y in ys]
    right = sx.clone(right, list(zip(in_ys or (), in_xs or (), strict=True)))

    def skip_identity(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        return inputs[:1] if type(node.op) is ops.Identity else remake(node, inputs)

    plain = rebuild([*left, *right], skip_identity)
    # Constants are merged only where a node reads them, so each root gets such a node.
    roots = [ops.Identity()(plain.get(x, x)) for x in (*left, *right)]
    new = rebuild(roots, merging())
    merged = [new[root] for root in roots]
    return merged[: len(left)] == merged[len(left) :]


def is_same_graph(var1: Variable, var2: Variable, givens: Any = None, debug: bool = False) -> bool:
    """Whether two variables are computed alike, after the replacements in `givens`."""
    a, b = sx.clone([var1, var2], givens)
    return equal_computations([a], [b])
