"""Operators that compute nothing: those that steer gradients, and assertions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from symfx import ops
from symfx.graph import Constant, Variable, toposort
from symfx.graph.rewrite import leaves, rebuild
from symfx.torch.operators.table import RuleTable

table = RuleTable()

table("detach")(ops.disconnected_grad)
table("straight_through", namespace="symfx")(ops.straight_through)
table("seed", namespace="symfx")(lambda y: y.type("seed"))


@dataclass(frozen=True, eq=False)
class Backward:
    """The `backward` of an `autograd.Function`, as a rule for `WithGradient`.

    Its `gradients` are a graph of their own, which reads the `saved` values and the `seed`.
    """

    saved: Sequence[Variable]
    seed: Variable
    gradients: Sequence[Variable]

    def __call__(self, *values: Variable) -> list[Variable | None]:
        inputs, given = values[: len(self.gradients)], values[len(self.gradients) :]
        new = rebuild(
            self.gradients, replaced=dict(zip([*self.saved, self.seed], given, strict=True))
        )
        pairs = zip(self.gradients, inputs, strict=True)
        return [*(ops.sum_to(new[g], x.shape) for g, x in pairs), *[None] * len(self.saved)]


@table("with_gradients", namespace="symfx")
def _with_gradients(
    y: Variable, seed: Variable, inputs: Sequence[Variable], gradients: Sequence[Variable]
) -> Variable:
    """What `backward` reads becomes an input of the node, so that passes may rebuild it."""
    seeded = {seed}
    nodes = toposort(gradients)
    for node in nodes:
        if not seeded.isdisjoint(node.inputs):
            seeded.update(node.outputs)
    outside = {x for node in nodes for x in (*node.inputs, *node.outputs) if x not in seeded}
    read = [x for x in leaves(gradients, outside) if x is not seed and not isinstance(x, Constant)]
    saved = [x.type() for x in read]
    new = rebuild(gradients, replaced=dict(zip(read, saved, strict=True)))
    rule = Backward(saved, seed, [new.get(g, g) for g in gradients])
    return ops.WithGradient(rule)(y, *inputs, *read)


@dataclass(frozen=True)
class Assertion:
    """A condition that each call must meet."""

    condition: Any
    message: str

    def before(self, y: Variable) -> Variable:
        """Make a value depend on the test."""
        if self.condition is True:
            return y
        return ops.Require(self.message)(y, ops.cast(self.condition, "bool"))


table("_assert_scalar _assert_async.msg")(lambda condition, message: Assertion(condition, message))
table("_assert_async")(lambda condition: Assertion(condition, "an assertion has failed"))

# Export has tested the first of these, and the others only tell it a range.
table("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")(lambda *_: None)
