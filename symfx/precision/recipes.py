"""Products and recipes: how each of a layer's three products is rounded and summed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from symfx import ops
from symfx.formats import NAMES, AnyAccumulator, Format, number_format
from symfx.formats.accumulator import check_accumulator
from symfx.formats.base import with_fields
from symfx.graph import TensorLike, Variable, as_variable
from symfx.graph.origin import current_origin
from symfx.precision.datapath_checks import misfit, refusal
from symfx.util import dtypes
from symfx.util.checks import check_choice

KINDS = ("forward", "input_grad", "weight_grad")
"""The three products of a layer `Y = X W`, whose operands are X and W, dY and W, and X and dY."""


@dataclass(frozen=True)
class Product:
    """How one product is computed. `a` and `b` are its operands' formats, or None for float.

    Each operand is rounded from its unrounded value, after any `rotation`, with blocks along the
    axis that is summed. An `accumulator` sums the elements, and shared scales apply afterwards.
    Without one, sums are float32, in any order.

    `multiplier` replaces the exact product of two integer codes. It is a function of two integers,
    or a table with a row for each bit pattern of `a` and a column for each of `b`.
    """

    a: Format | None
    b: Format | None
    accumulator: AnyAccumulator | None = None
    rotation: ops.Hadamard | None = None
    multiplier: Any = None

    def __post_init__(self) -> None:
        for format in (self.a, self.b):
            if format is not None and not isinstance(format, Format):
                raise TypeError(
                    "a product's operands need formats, such as sx.number_format('fp8'), "
                    f"or None for float; not {format!r}"
                )
        check_accumulator("accumulator", self.accumulator)
        if self.rotation is not None and not isinstance(self.rotation, ops.Hadamard):
            raise TypeError(f"rotation must be an sx.Hadamard, not {self.rotation!r}")
        if not isinstance(self.multiplier, ops.Multiplier | None):
            object.__setattr__(self, "multiplier", ops.Multiplier(self.multiplier))

    def __call__(self, a: TensorLike, b: TensorLike, initial: TensorLike | None = None) -> Variable:
        """Multiply two matrices, or two stacks of them, with a straight-through gradient.

        The sums start from `initial`, which is in the units of the result. No precision rounds
        this product again.
        """
        a, b = as_variable(a), as_variable(b)
        if not a.ndim == b.ndim >= 2:
            raise TypeError(
                f"a product needs matrices or stacks of one rank, not {a.type} and {b.type}"
            )
        formats = self.a, self.b
        if cause := misfit(formats, self.accumulator, self.rotation, self.multiplier):
            raise refusal("", current_origin(), cause)
        dtype = dtypes.float_for(dtypes.promote([a.dtype, b.dtype]))
        a, b = (self._rounded(x.astype(dtype), position) for position, x in enumerate((a, b)))
        plain = ops.UnroundedDot()(a, b)
        start = []
        if initial is not None:
            start = [ops.broadcast_to(ops.cast(initial, dtype), plain.shape)]
            plain += start[0]
        if self.accumulator is None and self.multiplier is None:
            return plain
        op = ops.Accumulated(
            ops.Dot(), self.accumulator, self.multiplier, formats, starts=bool(start)
        )
        return ops.straight_through(op.make_node(a, b, *start).outputs[0], plain)

    def _rounded(self, x: Variable, position: int) -> Variable:
        edge = ops.Edge(ops.Dot().summed(position, x.ndim), 1, "sum")
        if self.rotation is not None:
            x = ops.Rotate(self.rotation, edge.axes[0])(x)
        format = (self.a, self.b)[position]
        return x if format is None else ops.quantizer(x, format, edge=edge)


@dataclass(frozen=True)
class Recipe:
    """A `Product` for each of a layer's three products, or None for one in float.

    Their operands are X and W in `forward`, dY and W in `input_grad`, and X and dY in `weight_grad`.
    """

    forward: Product | None = None
    input_grad: Product | None = None
    weight_grad: Product | None = None

    def __post_init__(self) -> None:
        for kind in KINDS:
            if not isinstance(product := getattr(self, kind), Product | None):
                raise TypeError(f"{kind} must be an sx.Product or None, not {product!r}")

    def product(self, kind: str) -> Product:
        """The product of one of `KINDS`."""
        found: Product | None = getattr(self, kind)
        return found or Product(None, None)

    def changed(self, **fields: Any) -> Recipe:
        """A copy in which each of the products has these fields, such as `rotation=None`."""
        products = (getattr(self, kind) for kind in KINDS)
        return Recipe(*(product and replace(product, **fields) for product in products))


def _by_tensor(x: Format, w: Format, dy: Format, rotation: ops.Hadamard | None = None) -> Recipe:
    """The recipe that gives each of X, W and dY one format in both of its products."""
    return Recipe(Product(x, w), Product(dy, w), Product(x, dy, rotation=rotation))


HISTORY = 1024
"""The steps whose peaks give a delayed scale, as in Transformer Engine."""

RECIPES = (*NAMES, "deepseek_fp8", "fp8_delayed")
"""The names that `recipe` knows."""


def recipe(name: str, stochastic: bool = True, accumulator: AnyAccumulator | None = None) -> Recipe:
    """A recipe by its name: "nvfp4", "deepseek_fp8", "mxfp8_rceil", "fp8" or "fp8_delayed".

    Any other format's name gives that format to all six operands. Without `stochastic`, everything
    is rounded to nearest. All three products get the `accumulator`.

    >>> print(recipe("nvfp4").weight_grad.rotation)
    Hadamard(16)
    """
    check_choice("the recipe's name", name, RECIPES)
    if name == "nvfp4":
        dy = number_format(name, "stochastic" if stochastic else None)
        found = _by_tensor(NAMES[name], NAMES["nvfp4_2d"], dy, ops.Hadamard(16))
    elif name == "deepseek_fp8":
        found = _by_tensor(NAMES["fp8_block"], NAMES["fp8_block_2d"], NAMES["fp8_block"])
    elif name in ("fp8", "fp8_delayed"):
        history = 0 if name == "fp8" else HISTORY
        e4m3, e5m2 = (with_fields(NAMES[own], history=history) for own in ("fp8", "fp8_e5m2"))
        found = _by_tensor(e4m3, e4m3, e5m2)
    else:
        found = _by_tensor(NAMES[name], NAMES[name], NAMES[name])
    return found.changed(accumulator=accumulator)
