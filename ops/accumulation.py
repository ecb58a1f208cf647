"""Products that are summed as some hardware sums them, before their shapes are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symfx.formats import AnyAccumulator, Block, Float, Format, SharedScale
from symfx.formats.accumulator import registers
from symfx.graph import Apply, TensorType, Variable
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import Array

from .base import Pointwise, Primitive
from .products import Contraction

__all__ = ["Accumulated", "BlockValues", "Elements", "Multiplier", "SplitOperand", "element_format"]


class Multiplier:
    """What replaces the exact product of two integer codes: a function of them, or else a table."""

    def __init__(self, given: Any) -> None:
        self.function: Callable[..., Any] | None = given if callable(given) else None
        self.table: Array | None = None
        if self.function is None:
            table = np.array(given)
            if table.dtype.kind not in "iuf" or not (np.isfinite(table) & (table % 1 == 0)).all():
                raise TypeError(
                    f"a multiplier must be a function or a table of whole numbers, not {given!r}"
                )
            self.table = table.astype("float64")

    def __repr__(self) -> str:
        if self.table is not None:
            return f"a table of {' by '.join(map(str, self.table.shape))}"
        return getattr(self.function, "__name__", "a function")


def element_format(format: Format | None) -> Format | None:
    """The format of what a multiplier reads, which is without any shared scale."""
    return format.element if isinstance(format, SharedScale) else format


@dataclass(frozen=True)
class Elements(Pointwise):
    """Gives the elements of a format with shared scales. Its inputs are those of the quantizer."""

    format: SharedScale

    @property
    def cost(self) -> int:
        return self.format.rounding_cost

    def formula(self, x: Scalar, *scales: Scalar) -> Scalar:
        if not self.format.stochastic:
            return self.format.element_of(x, *scales)
        return self.format.element_of(x, *scales[:-1], noise=scales[-1].to(x.dtype))

    def __str__(self) -> str:
        return f"Elements{{{self.format}}}"


@dataclass(frozen=True)
class BlockValues(Elements):
    """Gives each element times its block's scale, in a format that has a tensor's scale too."""

    @property
    def scale(self) -> Float:
        """The format of a block's scale."""
        assert isinstance(self.format, Block) and isinstance(self.format.scale, Float)
        return self.format.scale

    def formula(self, x: Scalar, *scales: Scalar) -> Scalar:
        return super().formula(x, *scales) * scales[1]

    def __str__(self) -> str:
        return f"BlockValues{{{self.format}}}"


class SplitOperand(NamedTuple):
    """An operand as its elements, and the factors by which they are multiplied in turn."""

    elements: Variable
    factors: Sequence[Variable] = ()


@dataclass(frozen=True)
class Accumulated(Primitive):
    """A product with an accumulator or a multiplier.

    A second output holds two numbers: how many of the sums overflow, and how many there are.

    After the product's own inputs come the initial sums if it `starts` from some, and the two keys
    of a stochastic accumulator. The pass `split_operands` then adds the elements and the factors of
    each operand that has shared scales, and `lower_accumulators` replaces the node.
    """

    product: Contraction
    accumulator: AnyAccumulator | None
    multiplier: Multiplier | None = None

    formats: tuple[Format | None, Format | None] = (None, None)
    """The formats of the first two inputs. With None, it is the values that are summed."""

    name: str = ""
    """The key of the product in `Precision.products`, if it has one."""

    swapped: bool = False
    """Whether the second input is the operand that papers, and a multiplier, take first."""

    starts: bool = False

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return self.product.shape_inputs

    @property
    def stochastic(self) -> bool:
        """Whether any of its registers rounds stochastically."""
        return any(isinstance(x, Float) and x.stochastic for x in registers(self.accumulator))

    def plain(self, *inputs: Variable) -> Apply:
        """Make the node of the same product without the accumulator, and so without further inputs."""
        return self.product.make_node(*inputs[: 2 + len(self.shape_inputs)])

    def initial(self, inputs: Sequence[Variable]) -> Variable | None:
        """The input from which the sums start."""
        return inputs[2 + len(self.shape_inputs)] if self.starts else None

    def keys(self, inputs: Sequence[Variable]) -> Variable | None:
        """The input from which a stochastic accumulator draws."""
        return inputs[2 + len(self.shape_inputs) + self.starts] if self.stochastic else None

    def operands(self, inputs: Sequence[Variable]) -> list[SplitOperand]:
        """The two operands, as `split_operands` has given them."""
        rest = iter(inputs[2 + len(self.shape_inputs) + self.starts + self.stochastic :])
        return [
            SplitOperand(next(rest), [next(rest) for _ in format.scales])
            if isinstance(format, SharedScale)
            else SplitOperand(x)
            for x, format in zip(inputs, self.formats, strict=False)
        ]

    def make_node(self, *inputs: Variable) -> Apply:
        (y,) = self.plain(*inputs).outputs
        return Apply(self, inputs, [y.type(), TensorType("int64", [2])()])

    def __str__(self) -> str:
        parts = filter(None, [self.accumulator, self.multiplier])
        return f"{self.product}{{{', '.join(map(str, parts))}}}"
