"""Gradients, higher derivatives, and ways to change what flows back."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from symfx import ops
from symfx.autodiff.backprop import NullTypeGradError, Undefined, backward_graph, disconnected
from symfx.graph import Op, TensorLike, Variable, as_variable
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
    wrt: Variable | Sequence[Variable],
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
    known_grads: Mapping[Variable, TensorLike] | None = None,
) -> Any:
    """The gradient of a scalar cost with respect to a variable, or to each of a list.

    A known gradient replaces whatever would have reached that variable, and the cost may then be
    None. No gradient passes through `consider_constant`. Where the cost does not depend on a
    variable, `disconnected_inputs` chooses between "raise", and zeros with "warn" or "ignore".
    """
    check_choice("disconnected_inputs", disconnected_inputs, ("raise", "warn", "ignore"))
    variables: list[Any] = list(wrt) if isinstance(wrt, (list, tuple)) else [wrt]
    known = dict(known_grads or {})
    constants = list(consider_constant or ())
    costs = [] if cost is None else [cost]
    for x in (*variables, *known, *constants, *costs):
        if not isinstance(x, Variable):
            raise TypeError(f"grad works on symbolic variables, not {x!r}")
    if cost is None and not known:
        raise TypeError("grad needs a cost or known_grads")
    if cost is not None and cost.ndim:
        raise TypeError(f"the cost must be a scalar, but {cost} is {cost.type}")

    # A known gradient that is a Python number takes the dtype of its variable.
    seeds = {x: ops.operands_of(x, g)[1] for x, g in known.items()}
    request = ops.Request(cost, variables, seeds, constants)
    for x in disconnected(request):
        message = f"the cost does not depend on {x}; disconnected_inputs='ignore' gives zeros"
        if disconnected_inputs == "raise":
            raise DisconnectedInputError(message)
        if disconnected_inputs == "warn":
            warnings.warn(message, stacklevel=2)
    results = request.wrap(backward_graph(request))
    if isinstance(wrt, tuple):
        return tuple(results)
    return results if isinstance(wrt, list) else results[0]


def grad_undefined(op: Op, x_pos: int, x: Variable, comment: str = "") -> Undefined:
    """Say that an op has no gradient for its input number `x_pos`.

    The op's `grad` returns this in that gradient's place. It is an error only if that is needed.
    """
    return Undefined(f"{op} has no gradient for input {x_pos} ({x}). {comment}".strip())


def _like(model: Any, results: list[Variable]) -> Any:
    """The results in the form of `model`: a list, a tuple, or one variable."""
    return type(model)(results) if isinstance(model, (list, tuple)) else results[0]


def _paired(f: Variable | Sequence[Variable], eval_points: TensorLike) -> dict[Variable, Variable]:
    """Make known gradients of the evaluation points.

    Each variable gets a copy as its key, since one known gradient must not replace another.
    """
    variables = listed(f)
    points = [as_variable(v) for v in listed(eval_points)]
    if [x.ndim for x in variables] != [v.ndim for v in points]:
        raise ValueError(f"{variables} need one evaluation point each, of the same rank")
    return {ops.Identity()(x): v for x, v in zip(variables, points, strict=True)}


def Lop(
    f: Variable | Sequence[Variable],
    wrt: Variable | Sequence[Variable],
    eval_points: TensorLike,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The vector-Jacobian product: `eval_points`, shaped like `f`, times the Jacobian of `f`."""
    return grad(None, wrt, consider_constant, disconnected_inputs, _paired(f, eval_points))


def Rop(
    f: Variable | Sequence[Variable],
    wrt: Variable | Sequence[Variable],
    eval_points: TensorLike,
    disconnected_outputs: str = "raise",
) -> Any:
    """The Jacobian-vector product: the Jacobian of `f` times `eval_points`, shaped like `wrt`.

    `Lop` is linear in its points, so this is its gradient with respect to them.
    """
    outputs = listed(f)
    points = [ops.zeros_like(y) for y in outputs]
    pulled = Lop(outputs, listed(wrt), points, disconnected_inputs="ignore")
    for y in outputs:
        request = ops.Request(None, listed(wrt), {y: y}, [])
        if len(disconnected(request)) == len(request.wrt):
            # This raises or warns, if that was asked for.
            grad(None, wrt, disconnected_inputs=disconnected_outputs, known_grads={y: y})
    return _like(f, Lop(pulled, points, eval_points, disconnected_inputs="ignore"))


def jacobian(
    expression: Variable,
    wrt: Variable | Sequence[Variable],
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The gradient of each element of `expression`, with the axes of that, and then those of `wrt`.

    It is a loop, with one backward pass for each element.
    """
    if not expression.ndim:
        return grad(expression, wrt, consider_constant, disconnected_inputs)
    step = ops.Step()(expression.size)
    one_hot = ops.reshape(ops.eq(ops.arange(expression.size), step), expression.shape)
    rows = Lop(expression, listed(wrt), one_hot, consider_constant, disconnected_inputs)
    stacks = ops.Loop(step, collected=rows).run()
    pairs = zip(stacks, listed(wrt), strict=True)
    return _like(wrt, [ops.reshape(stack, [*expression.shape, *x.shape]) for stack, x in pairs])


def hessian(
    cost: Variable,
    wrt: Variable | Sequence[Variable],
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The second derivatives of a scalar, for a variable or for each of a list on its own."""
    slopes = grad(cost, listed(wrt), consider_constant, disconnected_inputs)
    pairs = zip(slopes, listed(wrt), strict=True)
    return _like(wrt, [jacobian(g, x, consider_constant, "ignore") for g, x in pairs])
