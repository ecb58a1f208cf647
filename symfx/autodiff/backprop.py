"""Reverse-mode differentiation: building the backward graph of a request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from symfx import ops
from symfx.autodiff.scan import Gradients, Terms, active_after, pull_back_loop
from symfx.autodiff.sums import Branch, GradientSums, gradient_dtype, zero_gradient
from symfx.graph import Apply, Variable, as_variable, describe, toposort
from symfx.graph.origin import Lineage, inheriting, locate
from symfx.util.dtypes import FLOATS


class NullTypeGradError(TypeError):
    """A gradient is needed that an op has declared undefined."""


class Undefined(NamedTuple):
    """What an op's `grad` returns for an input that has no gradient."""

    reason: str


def backward_graph(request: ops.Request) -> list[Variable]:
    """The gradient for each variable of `request.wrt`. One that nothing reaches gets zeros.

    A variable is *active* if it is a float that depends on one of `wrt`. Only those get gradients.
    As in Theano, an integer of `wrt` gets one too, from the floats that are computed directly from it.
    """
    blocked = set(request.constants)
    asked_for = set(request.wrt)

    def backpropagate(nodes: list[Apply], seeds: Terms, active: set[Variable]) -> Gradients:
        def is_wanted(x: Variable) -> bool:
            may_have_one = x.dtype in FLOATS or x in asked_for
            return x in active and may_have_one and x not in request.known

        sums = GradientSums()
        for x, seed in seeds:
            sums.add(x, seed, ())
        for node in reversed(nodes):
            reached = [y for y in node.outputs if y in sums.terms]
            flowing = [y for y in reached if y.dtype in FLOATS and y not in blocked]
            if not flowing or active.isdisjoint(_sources(node, flowing)):
                continue
            with inheriting(node.origin, Lineage(node.lineage, "gradient")):
                branch = sums.branch_of(flowing)
                arriving = [sums.total(y, branch) if y in flowing else None for y in node.outputs]
                if isinstance(node.op, ops.Scan):
                    terms = pull_back_loop(node, arriving, active, backpropagate)
                else:
                    terms = _pull_back(node, arriving, is_wanted)
                for x, term in terms:
                    if is_wanted(x):
                        sums.add(x, term, branch + _entered(node, x))
        return {x: sums.total(x) for x in sums.terms}

    seeds = [(x, _fitted_seed(x, gradient)) for x, gradient in request.known.items()]
    cost = request.cost
    if cost is not None and cost.dtype in FLOATS and cost not in request.known:
        seeds.append((cost, ops.cast(1, cost.dtype)))
    nodes = toposort(_starts(request), blocked, ops.reads)
    grads = backpropagate(nodes, seeds, active_after(nodes, set(request.wrt)))
    return [grads[x] if x in grads else zero_gradient(x) for x in request.wrt]


def disconnected(request: ops.Request) -> list[Variable]:
    """The variables of `request.wrt` on whose values neither the cost nor a known gradient depends."""
    reached = set(_starts(request))
    for node in reversed(toposort(_starts(request), follow=ops.reads)):
        for y in reached.intersection(node.outputs):
            reached.update(_sources(node, [y]))
    return [x for x in request.wrt if x not in reached]


def _starts(request: ops.Request) -> list[Variable]:
    """The variables at which the backward pass begins."""
    return [*request.known] if request.cost is None else [*request.known, request.cost]


def _sources(node: Apply, outputs: Iterable[Variable]) -> Sequence[Variable]:
    """The variables on whose values some outputs of a node depend."""
    if isinstance(node.op, ops.Scan):
        return ops.reads(node)
    return [node.inputs[i] for y in outputs for i in node.op.sources(node, y.index)]


def _entered(node: Apply, x: Variable) -> Branch:
    """The branch that the gradient of an input enters, if the node is an `ifelse`."""
    if not isinstance(node.op, ops.IfElse):
        return ()
    condition, yes, no = node.inputs
    return () if yes is no else ((condition, x is yes),)


def _fitted_seed(x: Variable, gradient: Variable) -> Variable:
    """Give a known gradient the dtype and the shape of its variable."""
    fit = ops.reshape if gradient.ndim > x.ndim else ops.broadcast_to
    return fit(ops.cast(gradient, gradient_dtype(x)), x.shape)


def _pull_back(
    node: Apply, grads: Sequence[Variable | None], is_wanted: Callable[[Variable], bool]
) -> Terms:
    """Ask an op for its inputs' gradients, and check the answer. An error names the node."""
    try:
        filled = [g or zero_gradient(y) for g, y in zip(grads, node.outputs, strict=True)]
        terms = node.op.L_op(list(node.inputs), list(node.outputs), filled)
        if not isinstance(terms, (list, tuple)) or len(terms) != len(node.inputs):
            raise ValueError("grad must return a list with one gradient for each input")
        used = {i for k, g in enumerate(grads) if g for i in node.op.sources(node, k)}
        given = [(node.inputs[i], terms[i]) for i in sorted(used) if is_wanted(node.inputs[i])]
        for _, term in given:
            if isinstance(term, Undefined):
                raise NullTypeGradError(term.reason)
        found = [(x, as_variable(term)) for x, term in given if term is not None]
        for x, term in found:
            if term.ndim != x.ndim:
                raise ValueError(f"grad returned {term.type} for an input of {x.type}")
        return found
    except Exception as error:
        locate(error, describe(node.op, node.inputs), node.origin)
        raise
