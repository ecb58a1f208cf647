"""Gradients, higher derivatives, and ways to change what flows back."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from symfx import ops
from symfx.autodiff.backprop import NullTypeGradError, Undefined, backward_graph, disconnected
from symfx.graph import Op, Variable, as_variable
from symfx.ops import disconnected_grad, grad_clip, grad_scale, zero_grad
from symfx.util.checks import check_choice, listed

__all__ = [
    "DisconnectedInputError", "Lop", "NullTypeGradError", "Rop", "disconnected_grad", "grad",
    "grad_clip", "grad_scale", "grad_undefined", "hessian", "jacobian", "zero_grad",
]  # fmt: skip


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
    for x in disconnected(request):
        message = f"the cost does not depend on {x}; disconnected_inputs='ignore' gives zeros"
        if disconnected_inputs == "raise":
            raise DisconnectedInputError(message)
        if disconnected_inputs == "warn":
            warnings.warn(message, stacklevel=2)
    results = request.wrap(backward_graph(request))
    return (tuple(results) if isinstance(wrt, tuple) else results) if many else results[0]


def grad_undefined(op: Op, x_pos: int, x: Variable, comment: str = "") -> Undefined:
    """For an op's `grad` to return. It is an error only if that gradient is needed."""
    return Undefined(f"{op} has no gradient for input {x_pos} ({x}). {comment}".strip())


def _like(model: Any, results: list[Variable]) -> Any:
    return type(model)(results) if isinstance(model, (list, tuple)) else results[0]


def _paired(variables: Any, points: Any) -> dict[Variable, Variable]:
    """Each variable as a key of its own, since one known gradient must not replace another."""
    variables, points = listed(variables), [as_variable(v) for v in listed(points)]
    if [x.ndim for x in variables] != [v.ndim for v in points]:
        raise ValueError(f"{variables} need one evaluation point each, of the same rank")
    return {ops.Identity()(x): v for x, v in zip(variables, points, strict=True)}


def Lop(
    f: Any,
    wrt: Any,
    eval_points: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """`eval_points`, shaped like `f`, times the Jacobian of `f`."""
    return grad(None, wrt, consider_constant, disconnected_inputs, _paired(f, eval_points))


def Rop(f: Any, wrt: Any, eval_points: Any, disconnected_outputs: str = "raise") -> Any:
    """The Jacobian of `f` times `eval_points`, which are shaped like `wrt`.

    `Lop` is linear in its points, so this is its gradient with respect to them.
    """
    points = [ops.zeros_like(y) for y in listed(f)]
    pulled = Lop(listed(f), listed(wrt), points, None, "ignore")
    for y in listed(f):
        request = ops.Request(None, listed(wrt), {y: y}, [])
        if len(disconnected(request)) == len(request.wrt):
            grad(None, wrt, None, disconnected_outputs, {y: y})  # raises or warns
    return _like(f, Lop(pulled, points, eval_points, None, "ignore"))


def jacobian(
    expression: Variable,
    wrt: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The gradient of each element: its shape is that of `expression`, then that of `wrt`."""
    if not expression.ndim:
        return grad(expression, wrt, consider_constant, disconnected_inputs)
    step = ops.Step()(expression.size)
    unit = ops.reshape(ops.eq(ops.arange(expression.size), step), expression.shape)
    rows = Lop(expression, listed(wrt), unit, consider_constant, disconnected_inputs)
    pairs = zip(ops.Loop(step, collected=rows).run(), listed(wrt), strict=True)
    return _like(wrt, [ops.reshape(stack, [*expression.shape, *x.shape]) for stack, x in pairs])


def hessian(
    cost: Variable,
    wrt: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The second derivatives of a scalar, for a variable or for each of a list on its own."""
    slopes = grad(cost, listed(wrt), consider_constant, disconnected_inputs)
    pairs = zip(slopes, listed(wrt), strict=True)
    return _like(wrt, [jacobian(g, x, consider_constant, "ignore") for g, x in pairs])
