"""Reverse-mode differentiation."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from symfx import ops
from symfx.checks import check_choice
from symfx.dtypes import FLOATS
from symfx.graph import Apply, Variable, as_variable, describe
from symfx.origin import inheriting, locate
from symfx.rewrite import toposort, value_inputs


class DisconnectedInputError(ValueError):
    """The cost does not depend on a variable that it is differentiated with respect to."""


def grad(
    cost: Variable | None,
    wrt: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
    known_grads: Mapping[Variable, Any] | None = None,
) -> Any:
    """The gradient of a scalar cost with respect to a variable, or to each of a list.

    A known gradient replaces whatever would have reached that variable, and the cost may then be
    None. No gradient passes through `consider_constant`. Where the cost does not depend on a
    variable, `disconnected_inputs` chooses between "raise", and zeros with "warn" or "ignore".
    """
    check_choice("disconnected_inputs", disconnected_inputs, ("raise", "warn", "ignore"))
    many = isinstance(wrt, (list, tuple))
    variables = list(wrt) if many else [wrt]
    known, constants = dict(known_grads or {}), list(consider_constant or ())
    for x in (*variables, *known, *constants, *([] if cost is None else [cost])):
        if not isinstance(x, Variable):
            raise TypeError(f"grad works on symbolic variables, not {x!r}")
    if cost is None and not known:
        raise TypeError("grad needs a cost or known_grads")
    if cost is not None and cost.ndim:
        raise TypeError(f"the cost must be a scalar, but {cost} is {cost.type}")

    seeds = {x: ops.operands_of(x, g)[1] for x, g in known.items()}
    request = ops.Request(cost, variables, seeds, constants)
    for x in _disconnected(request):
        message = f"the cost does not depend on {x}; disconnected_inputs='ignore' gives zeros"
        if disconnected_inputs == "raise":
            raise DisconnectedInputError(message)
        if disconnected_inputs == "warn":
            warnings.warn(message, stacklevel=2)
    results = request.wrap(differentiate(request))
    return (tuple(results) if isinstance(wrt, tuple) else results) if many else results[0]


def _starts(request: ops.Request) -> list[Variable]:
    return [*request.known, *([] if request.cost is None else [request.cost])]


def _disconnected(request: ops.Request) -> list[Variable]:
    reached = set(_starts(request))
    for node in reversed(toposort(_starts(request), follow=value_inputs)):
        for k, output in enumerate(node.outputs):
            if output in reached:
                reached.update(node.inputs[i] for i in node.op.sources(node, k))
    return [x for x in request.wrt if x not in reached]


def differentiate(request: ops.Request) -> list[Variable]:
    """The backward graph of a request."""
    blocked = set(request.constants)
    order = toposort(_starts(request), blocked, value_inputs)
    active = set(request.wrt)  # what a gradient has to reach
    for node in order:
        for k, output in enumerate(node.outputs):
            if any(node.inputs[i] in active for i in node.op.sources(node, k)):
                active.update([output] if output.dtype in FLOATS else [])

    grads = {x: _seed(x, g) for x, g in request.known.items()}
    if request.cost is not None and request.cost.dtype in FLOATS:
        grads.setdefault(request.cost, ops.cast(1, request.cost.dtype))
    for node in reversed(order):
        flowing = [y for y in node.outputs if y in grads and y.dtype in FLOATS and y not in blocked]
        sources = {i for y in flowing for i in node.op.sources(node, y.index)}
        wanted = [i for i in sorted(sources) if node.inputs[i] in active]
        if not wanted:
            continue
        with inheriting(node.origin):
            terms = _pull(node, [grads[y] if y in flowing else _zeros(y) for y in node.outputs])
            for x, term in ((node.inputs[i], terms[i]) for i in wanted):
                if term is not None and x.dtype in FLOATS and x not in request.known:
                    term = ops.cast(term, x.dtype)
                    grads[x] = grads[x] + term if x in grads else term
    return [grads[x] if x in grads else _zeros(x) for x in request.wrt]


def _zeros(x: Variable) -> Variable:
    return ops.zeros(x.shape, x.dtype if x.dtype in FLOATS else None)


def _seed(x: Variable, g: Variable) -> Variable:
    fit = ops.reshape if g.ndim > x.ndim else ops.broadcast_to
    return fit(ops.cast(g, x.dtype if x.dtype in FLOATS else None), x.shape)


def _pull(node: Apply, grads: list[Variable]) -> Sequence[Variable | None]:
    try:
        terms = node.op.L_op(list(node.inputs), list(node.outputs), grads)
        if not isinstance(terms, (list, tuple)) or len(terms) != len(node.inputs):
            raise ValueError("grad must return a list with one gradient for each input")
        variables = [None if term is None else as_variable(term) for term in terms]
        for x, term in zip(node.inputs, variables, strict=True):
            if term is not None and term.ndim != x.ndim:
                raise ValueError(f"grad returned {term.type} for an input of {x.type}")
        return variables
    except Exception as error:
        locate(error, describe(node.op, node.inputs), node.origin)
        raise
