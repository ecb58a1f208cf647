"""Products that know their layer, so that the backward ones can be told apart and reported."""

from __future__ import annotations

from dataclasses import dataclass, replace

from symfx.graph import Apply, Variable

from .base import Gradients
from .products import Contraction

__all__ = ["NamedProduct"]


@dataclass(frozen=True)
class NamedProduct(Contraction):
    """Computes `product`, and hands its layer's name on to the products of its gradient.

    The precision pass makes these nodes, and `set_accumulators` replaces them.
    """

    product: Contraction
    layer: str

    weight: int
    """The position of the weight among the inputs. Without one, the second input stands in."""

    kind: str = "forward"
    """Which of the layer's products this is: "forward", "input_grad" or "weight_grad".

    Those of a higher derivative have several such parts.
    """

    @property
    def name(self) -> str:
        """The key of this product in `Precision.products`."""
        return f"{self.layer}.{self.kind}"

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return self.product.shape_inputs

    @property
    def is_of_higher_order(self) -> bool:
        """Whether this product belongs to the gradient of a gradient."""
        return "." in self.kind

    @property
    def positions(self) -> tuple[int, int]:
        """Where the `operands` lie among the inputs."""
        return 1 - self.weight, self.weight

    def operands(self, node: Apply) -> tuple[Variable, Variable]:
        """A node's operands in the order of papers: X and W, or dY and W, or X and dY."""
        a, b = self.positions
        return node.inputs[a], node.inputs[b]

    def make_node(self, *inputs: Variable) -> Apply:
        plain = self.product.make_node(*inputs)
        (y,) = plain.outputs
        return self.node(plain.inputs, y.dtype, y.type.shape)

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Gradients:
        named = []
        for position, term in enumerate(self.product.pullback(g, y, *inputs)):
            assert term is not None and term.owner is not None
            op, operands = term.owner.op, term.owner.inputs
            assert isinstance(op, Contraction)
            # The gradient `g` takes the place of the operand that is differentiated.
            at = operands.index(g)
            kind, weight = (
                ("weight_grad", at) if position == self.weight else ("input_grad", 1 - at)
            )
            if self.kind != "forward":
                kind = f"{self.kind}.{kind}"
            named.append(replace(self, product=op, kind=kind, weight=weight)(*operands))
        return named

    def summed(self, operand: int, ndim: int) -> tuple[int, ...]:
        return self.product.summed(operand, ndim)

    def groups(self, operand: int) -> int:
        return self.product.groups(operand)

    def __str__(self) -> str:
        return f"{self.product}{{{self.name}}}"
