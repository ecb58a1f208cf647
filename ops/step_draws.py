"""Tying a stochastic rounding to the steps of the loops around it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from symfx.graph import Apply, Variable
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import Array

from .base import Gradients
from .views import View

__all__ = ["StepDraw", "building_step"]

_OPEN_STEPS: ContextVar[tuple[Variable, ...]] = ContextVar("open steps", default=())


@dataclass(frozen=True)
class StepDraw(View):
    """Gives its first input to a stochastic quantizer, whose noise follows the other inputs.

    Those are step numbers. Nodes with one `identity` get the same noise in the same step, so a
    gradient that computes a step again finds the values that the step had.
    """

    identity: object = field(default_factory=object, repr=False)

    def make_node(self, x: Variable, *steps: Variable) -> Apply:
        return self.node([x, *steps], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array, *steps: Array) -> Array:
        return x

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Gradients:
        return [g]

    def element(self, node: Apply, at: Position, x: Reader, *steps: Reader) -> Scalar:
        return x(at)

    def __str__(self) -> str:
        return "StepDraw"


@contextmanager
def building_step(step: Variable) -> Iterator[None]:
    """Within the block, a user's function builds the body of the loop that `step` counts."""
    token = _OPEN_STEPS.set((*_OPEN_STEPS.get(), step))
    try:
        yield
    finally:
        _OPEN_STEPS.reset(token)


def in_open_steps(x: Variable) -> Variable:
    """Make `x` a part of each body that is being built, even if it is the same in every step."""
    steps = _OPEN_STEPS.get()
    return x if x.loops.issuperset(steps) else StepDraw()(x, *steps)
