"""Ops whose value is their first input, and that tell a pass or the gradient something."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from symfx.graph import Apply, TensorType, Variable, as_variable
from symfx.util.checks import check_choice
from symfx.util.dtypes import FLOATS, Array

from .base import Primitive, normal_axes
from .elemwise import clip, mul
from .shapes import lengths
from .views import broadcast_to, specify_shape

__all__ = [
    "ChangeGradient", "Gradient", "Identity", "Mark", "Request", "StraightThrough", "Unbroadcast",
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
    """The first input, as a variable of its own. The compiler drops it after differentiating."""

    def make_node(self, *inputs: Any) -> Apply:
        variables = [as_variable(x) for x in inputs]
        return self.node(variables, variables[0].dtype, variables[0].type.shape)

    def compute(self, node: Apply, x: Array, *others: Array) -> Any:
        return x

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Sequence[Any]:
        return [g]


@dataclass(frozen=True)
class Mark(Identity):
    name: str
    role: str

    def __str__(self) -> str:
        return f"Mark{{{self.name}}}"


@dataclass(frozen=True)
class StraightThrough(Identity):
    def make_node(self, y: Any, z: Any) -> Apply:
        node = super().make_node(y, z)
        y, z = node.inputs
        if not y.type.admits(z.type.shape):
            raise ValueError("the value and the receiver of its gradient must have one shape")
        return node

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Sequence[Any]:
        return [None, broadcast_to(g, inputs[1].shape)]


@dataclass(frozen=True)
class ChangeGradient(Identity):
    """Scales the gradient by `numbers[0]`, or clips it to them, or gives none."""

    how: str
    numbers: tuple[float, ...] = ()

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        return () if self.how == "disconnected" else (0,)

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Sequence[Any]:
        return [(clip if self.how == "clip" else mul)(g, *self.numbers)] if self.numbers else []

    def __str__(self) -> str:
        return f"{self.how.title()}Grad"


@dataclass(frozen=True)
class WithGradient(Identity):
    """The first input is computed from the others, whose gradients are `rule(*others, g)`."""

    rule: Callable[..., Any]

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Sequence[Any]:
        grads = self.rule(*inputs[1:], g)
        grads = grads if isinstance(grads, (list, tuple)) else [grads]
        if len(grads) != len(inputs) - 1:
            raise ValueError(f"expected {len(inputs) - 1} gradients, not {len(grads)}")
        return [None, *grads]


@dataclass(frozen=True)
class Unbroadcast(Identity):
    """Forgets that some axes have length 1."""

    axes: tuple[int, ...]

    def make_node(self, x: Any) -> Apply:
        shape = [None if axis in self.axes else n for axis, n in enumerate(x.type.shape)]
        return self.node([x], x.dtype, shape)


class Request(NamedTuple):
    """The arguments of `grad`."""

    cost: Variable | None
    wrt: Sequence[Variable]
    known: Mapping[Variable, Variable]
    constants: Sequence[Variable]

    def wrap(self, results: Sequence[Variable]) -> list[Variable]:
        """The outputs of a Gradient node for this request. Without results, it is pending."""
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
    """

    results: int
    wrt: int
    has_cost: bool
    known: int

    def shown_inputs(self, node: Apply) -> Sequence[Variable]:
        """Listings show the results if there are any, and not the request that led to them."""
        return node.inputs[: self.results or None]

    def request(self, inputs: Sequence[Variable]) -> Request:
        rest = iter(inputs[self.results :])
        wrt, cost, keys, values = (
            list(islice(rest, n)) for n in (self.wrt, self.has_cost, self.known, self.known)
        )
        known = dict(zip(keys, values, strict=True))
        return Request(cost[0] if cost else None, wrt, known, list(rest))

    def make_node(self, *inputs: Any) -> Apply:
        types = [
            TensorType(x.dtype if x.dtype in FLOATS else None, x.type.shape)
            for x in inputs[: self.wrt]
        ]
        return Apply(self, inputs, [type() for type in types])

    def compute(self, node: Apply, *arrays: Array) -> Any:
        return list(arrays[: self.results])

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        return [output] if self.results else range(len(node.inputs))

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Sequence[Any]:
        return [*output_grads, *[None] * (len(inputs) - self.results)]


def requests_in(nodes: Iterable[Apply]) -> list[Request]:
    """What was asked of `grad`, for each `Gradient` among some nodes."""
    return [node.op.request(node.inputs) for node in nodes if isinstance(node.op, Gradient)]


def mark(x: Any, name: str, role: str = "activation") -> Variable:
    """Make `x` a site of the precision pass, or name the site that it is. Else it is `x`."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"mark needs a name, not {name!r}")
    check_choice("role", role, ROLES)
    result: Variable = Mark(name, role)(x)
    return result


def straight_through(y: Any, z: Any) -> Variable:
    """The value of `y`, with the gradient going to `z` instead."""
    result: Variable = StraightThrough()(y, z)
    return result


def zero_grad(x: Any) -> Variable:
    """`x`, with a gradient of zero."""
    return ChangeGradient("zero")(x)


def disconnected_grad(x: Any) -> Variable:
    """`x`, as if the cost did not depend on it by this way."""
    return ChangeGradient("disconnected")(x)


def grad_clip(x: Any, lower_bound: float, upper_bound: float) -> Variable:
    """`x`, with each element of its gradient clipped."""
    if not lower_bound <= upper_bound:
        raise ValueError(f"grad_clip: the bounds {lower_bound} and {upper_bound} are out of order")
    return ChangeGradient("clip", (float(lower_bound), float(upper_bound)))(x)


def grad_scale(x: Any, multiplier: float) -> Variable:
    return ChangeGradient("scale", (float(multiplier),))(x)


def patternbroadcast(x: Any, broadcastable: Sequence[bool]) -> Variable:
    """`x`, with a type in which just these axes have length 1."""
    x = as_variable(x)
    if len(broadcastable) != x.ndim:
        raise ValueError(f"the pattern {broadcastable} does not suit {x.type}")
    pairs = list(zip(map(bool, broadcastable), x.broadcastable, strict=True))
    if (True, False) in pairs:
        x = specify_shape(
            x, [1 if one else n for one, n in zip(broadcastable, lengths(x), strict=True)]
        )
    forgotten = tuple(axis for axis, pair in enumerate(pairs) if pair == (False, True))
    return Unbroadcast(forgotten)(x) if forgotten else x


def addbroadcast(x: Variable, *axes: int) -> Variable:
    chosen = normal_axes(axes, x.ndim)
    return patternbroadcast(x, [one or a in chosen for a, one in enumerate(x.broadcastable)])


def unbroadcast(x: Variable, *axes: int) -> Variable:
    chosen = normal_axes(axes, x.ndim)
    return patternbroadcast(x, [one and a not in chosen for a, one in enumerate(x.broadcastable)])
