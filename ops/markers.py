"""Ops whose value is their first input, and that tell a pass or the gradient something."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from symfx.graph import Apply, TensorLike, TensorType, Variable, as_variable
from symfx.util.checks import check_choice
from symfx.util.dtypes import FLOATS, Array

from .base import Gradients, Primitive, normal_axes
from .elemwise import clip, mul
from .shapes import lengths
from .views import broadcast_to, specify_shape

__all__ = [
    "AsData", "ChangeGradient", "Gradient", "Identity", "Mark", "Request", "StraightThrough",
    "Unbroadcast", "UsedAs",
    "WithGradient", "addbroadcast", "disconnected_grad", "grad_clip", "grad_scale", "mark",
    "patternbroadcast", "requests_in", "straight_through", "unbroadcast", "zero_grad",
]  # fmt: skip

ROLES = (
    "weight",
    "bias",
    "input",
    "preactivation",
    "activation",
    "gradient",
    "momentum",
    "storage",
)


@dataclass(frozen=True)
class Identity(Primitive):
    """Gives its first input as a new variable. The compiler drops it after differentiating."""

    def make_node(self, *inputs: Any) -> Apply:
        variables = [as_variable(x) for x in inputs]
        return self.node(variables, variables[0].dtype, variables[0].type.shape)

    def compute(self, node: Apply, x: Array, *others: Array) -> Array:
        return x

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Gradients:
        return [g]


class AsData(Identity):
    """Tells the precision pass that its input is no weight, although it is made from state alone."""


@dataclass(frozen=True)
class Mark(Identity):
    """Tells the precision pass to make its input a site, with this `name` and `role`."""

    name: str
    role: str

    def __str__(self) -> str:
        return f"Mark{{{self.name}}}"


@dataclass(frozen=True)
class UsedAs(Identity):
    """Tells the precision pass that this use of a tied parameter goes by another `name`."""

    name: str

    def __str__(self) -> str:
        return f"UsedAs{{{self.name}}}"


@dataclass(frozen=True)
class StraightThrough(Identity):
    """Gives the value of its first input, and sends the gradient to its second."""

    def make_node(self, y: TensorLike, z: TensorLike) -> Apply:
        node = super().make_node(y, z)
        y, z = node.inputs
        if not y.type.admits(z.type.shape):
            raise ValueError("the value and the receiver of its gradient must have one shape")
        return node

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Gradients:
        return [None, broadcast_to(g, inputs[1].shape)]


@dataclass(frozen=True)
class ChangeGradient(Identity):
    """Changes the gradient that passes through it, as `how` says.

    "scale" multiplies it by the factor in `numbers`, and "clip" keeps it within the bounds there.
    "zero" gives zero, and "disconnected" also hides that the output depends on the input.
    """

    how: str
    numbers: tuple[float, ...] = ()

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        return () if self.how == "disconnected" else (0,)

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Gradients:
        if not self.numbers:
            return []
        change = clip if self.how == "clip" else mul
        return [change(g, *self.numbers)]

    def __str__(self) -> str:
        return f"{self.how.title()}Grad"


@dataclass(frozen=True)
class WithGradient(Identity):
    """Gives its first input, which is computed from the others, and replaces their gradients.

    The new ones are `rule(*others, g)`.
    """

    rule: Callable[..., Any]

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Gradients:
        grads = self.rule(*inputs[1:], g)
        grads = grads if isinstance(grads, (list, tuple)) else [grads]
        if len(grads) != len(inputs) - 1:
            raise ValueError(f"expected {len(inputs) - 1} gradients, not {len(grads)}")
        return [None, *grads]


@dataclass(frozen=True)
class Unbroadcast(Identity):
    """Forgets that some axes have length 1."""

    axes: tuple[int, ...]

    def make_node(self, x: Variable) -> Apply:
        shape = [None if axis in self.axes else n for axis, n in enumerate(x.type.shape)]
        return self.node([x], x.dtype, shape)


class Request(NamedTuple):
    """The arguments of one call of `grad`."""

    cost: Variable | None
    wrt: Sequence[Variable]
    known: Mapping[Variable, Variable]
    constants: Sequence[Variable]

    def wrap(self, results: Sequence[Variable]) -> list[Variable]:
        """Make a `Gradient` node for this request, and return its outputs.

        Without `results`, the gradients are still to be built.
        """
        op = Gradient(len(results), len(self.wrt), self.cost is not None, len(self.known))
        cost = [] if self.cost is None else [self.cost]
        asked = [*self.wrt, *cost, *self.known, *self.known.values(), *self.constants]
        return op.make_node(*results, *asked).outputs


@dataclass(frozen=True)
class Gradient(Primitive):
    """Wraps the results of one call of `grad`, and remembers what was asked.

    The compiler drops the results, rewrites the forward graph and differentiates again. A finished
    backward graph cannot be patched safely: a maximum's gradient compares values that a quantizer
    would move apart.

    The inputs are the results, `wrt`, the cost, the keys and the values of `known`, and the
    constants. The fields say how many there are of each.
    """

    results: int
    wrt: int
    has_cost: bool
    known: int

    def shown_inputs(self, node: Apply) -> Sequence[Variable]:
        """Listings show the results if there are any, and not the request that led to them."""
        return node.inputs[: self.results] if self.results else node.inputs

    def request(self, inputs: Sequence[Variable]) -> Request:
        """The request that a node's inputs hold."""
        rest = iter(inputs[self.results :])
        wrt = list(islice(rest, self.wrt))
        cost = next(rest) if self.has_cost else None
        keys = list(islice(rest, self.known))
        values = list(islice(rest, self.known))
        return Request(cost, wrt, dict(zip(keys, values, strict=True)), list(rest))

    def make_node(self, *inputs: Variable) -> Apply:
        outputs = []
        for x in inputs[: self.wrt]:
            dtype = x.dtype if x.dtype in FLOATS else "floatX"
            outputs.append(TensorType(dtype, x.type.shape)())
        return Apply(self, inputs, outputs)

    def compute(self, node: Apply, *arrays: Array) -> list[Array]:
        return list(arrays[: self.results])

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        return [output] if self.results else range(len(node.inputs))

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Gradients:
        return [*output_grads, *[None] * (len(inputs) - self.results)]


def requests_in(nodes: Iterable[Apply]) -> list[Request]:
    """The request of each `Gradient` among some nodes."""
    return [node.op.request(node.inputs) for node in nodes if isinstance(node.op, Gradient)]


def mark(x: TensorLike, name: str, role: str = "activation") -> Variable:
    """Make `x` a site of the precision pass, or name the site that it is already.

    In a function without a precision, the result is simply `x`.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"mark needs a name, not {name!r}")
    check_choice("role", role, ROLES)
    return Mark(name, role)(x)


def straight_through(y: TensorLike, z: TensorLike) -> Variable:
    """Return the value of `y`, and send its gradient to `z` instead, which has the same shape."""
    return StraightThrough()(y, z)


def zero_grad(x: TensorLike) -> Variable:
    """Return `x`, and let no gradient flow back through it: the gradient is zero."""
    return ChangeGradient("zero")(x)


def disconnected_grad(x: TensorLike) -> Variable:
    """Return `x`, and make `grad` take the result as if it did not depend on `x`."""
    return ChangeGradient("disconnected")(x)


def grad_clip(x: TensorLike, lower_bound: float, upper_bound: float) -> Variable:
    """Return `x`, and clip each element of the gradient that flows back through it."""
    if not lower_bound <= upper_bound:
        raise ValueError(f"grad_clip: the bounds {lower_bound} and {upper_bound} are out of order")
    return ChangeGradient("clip", (float(lower_bound), float(upper_bound)))(x)


def grad_scale(x: TensorLike, multiplier: float) -> Variable:
    """Return `x`, and multiply the gradient that flows back through it by `multiplier`."""
    return ChangeGradient("scale", (float(multiplier),))(x)


def patternbroadcast(x: TensorLike, broadcastable: Sequence[bool]) -> Variable:
    """Return `x` with a type in which just the axes marked True are known to have length 1.

    It is an error if one of those turns out to have another length.
    """
    x = as_variable(x)
    if len(broadcastable) != x.ndim:
        raise ValueError(f"the pattern {broadcastable} does not suit {x.type}")
    wanted = {axis for axis, is_one in enumerate(broadcastable) if is_one}
    known = {axis for axis, is_one in enumerate(x.broadcastable) if is_one}
    if wanted - known:
        x = specify_shape(x, [1 if axis in wanted else n for axis, n in enumerate(lengths(x))])
    forgotten = tuple(sorted(known - wanted))
    return Unbroadcast(forgotten)(x) if forgotten else x


def addbroadcast(x: Variable, *axes: int) -> Variable:
    """Declare that some axes of `x` have length 1. It is an error if they turn out not to."""
    chosen = normal_axes(axes, x.ndim)
    return patternbroadcast(x, [one or a in chosen for a, one in enumerate(x.broadcastable)])


def unbroadcast(x: Variable, *axes: int) -> Variable:
    """Return `x` with a type that no longer says that these axes have length 1."""
    chosen = normal_axes(axes, x.ndim)
    return patternbroadcast(x, [one and a not in chosen for a, one in enumerate(x.broadcastable)])
