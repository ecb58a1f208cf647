"""Reverse-mode differentiation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from symfx import ops
from symfx.autodiff.scan import Terms, pull_back, spread
from symfx.graph import Apply, Variable, as_variable, describe, toposort
from symfx.graph.origin import inheriting, locate
from symfx.util.dtypes import FLOATS

Grads = dict[Variable, Variable]


class NullTypeGradError(TypeError):
    """A gradient is needed that an op has declared undefined."""


class Undefined(NamedTuple):
    """What an op's `grad` returns for an input that has no gradient."""

    reason: str


def _starts(request: ops.Request) -> list[Variable]:
    return [*request.known, *([] if request.cost is None else [request.cost])]


def disconnected(request: ops.Request) -> list[Variable]:
    reached = set(_starts(request))
    for node in reversed(toposort(_starts(request), follow=ops.reads)):
        for y in reached.intersection(node.outputs):
            reached.update(_sources(node, [y]))
    return [x for x in request.wrt if x not in reached]


def _sources(node: Apply, outputs: Iterable[Variable]) -> Sequence[Variable]:
    if isinstance(node.op, ops.Scan):
        return ops.reads(node)
    return [node.inputs[i] for y in outputs for i in node.op.sources(node, y.index)]


def backward_graph(request: ops.Request) -> list[Variable]:
    """The backward graph of a request."""
    blocked = set(request.constants)

    def backpropagate(nodes: list[Apply], seeds: Terms, active: set[Variable]) -> Grads:
        def wanted(x: Variable) -> bool:
            return x in active and x.dtype in FLOATS and x not in request.known

        grads: Grads = {}
        _add(grads, seeds)
        for node in reversed(nodes):
            flowing = [y for y in node.outputs if y in grads and y.dtype in FLOATS]
            flowing = [y for y in flowing if y not in blocked]
            if not flowing or active.isdisjoint(_sources(node, flowing)):
                continue
            arriving = [grads[y] if y in flowing else None for y in node.outputs]
            with inheriting(node.origin):
                if isinstance(node.op, ops.Scan):
                    terms = pull_back(node, arriving, active, backpropagate)
                else:
                    terms = _pull(node, arriving, wanted)
                _add(grads, [(x, g) for x, g in terms if wanted(x)])
        return grads

    seeds = [(x, _seed(x, g)) for x, g in request.known.items()]
    if (cost := request.cost) is not None and cost.dtype in FLOATS and cost not in request.known:
        seeds.append((cost, ops.cast(1, cost.dtype)))
    order = toposort(_starts(request), blocked, ops.reads)
    grads = backpropagate(order, seeds, spread(order, set(request.wrt)))
    return [grads[x] if x in grads else _zeros(x) for x in request.wrt]


def _add(grads: Grads, terms: Terms) -> None:
    for x, term in terms:
        term = ops.cast(term, x.dtype if x.dtype in FLOATS else None)
        grads[x] = grads[x] + term if x in grads else term


def _zeros(x: Variable) -> Variable:
    return ops.zeros(x.shape, x.dtype if x.dtype in FLOATS else None)


def _seed(x: Variable, g: Variable) -> Variable:
    fit = ops.reshape if g.ndim > x.ndim else ops.broadcast_to
    return fit(ops.cast(g, x.dtype if x.dtype in FLOATS else None), x.shape)


def _pull(
    node: Apply, grads: Sequence[Variable | None], wanted: Callable[[Variable], bool]
) -> Terms:
    try:
        filled = [g or _zeros(y) for g, y in zip(grads, node.outputs, strict=True)]
        terms = node.op.L_op(list(node.inputs), list(node.outputs), filled)
        if not isinstance(terms, (list, tuple)) or len(terms) != len(node.inputs):
            raise ValueError("grad must return a list with one gradient for each input")
        used = {i for k, g in enumerate(grads) if g for i in node.op.sources(node, k)}
        given = [(node.inputs[i], terms[i]) for i in sorted(used) if wanted(node.inputs[i])]
        for reason in (term.reason for _, term in given if isinstance(term, Undefined)):
            raise NullTypeGradError(reason)
        found = [(x, as_variable(term)) for x, term in given if term is not None]
        for x, term in found:
            if term.ndim != x.ndim:
                raise ValueError(f"grad returned {term.type} for an input of {x.type}")
        return found
    except Exception as error:
        locate(error, describe(node.op, node.inputs), node.origin)
        raise
