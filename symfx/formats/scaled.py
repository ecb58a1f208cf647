"""Formats in which many elements share a scale."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from symfx.formats.base import Format, described, with_fields
from symfx.formats.fixed import DynamicFixed, Fixed
from symfx.formats.floats import Float
from symfx.formats.scale_rules import FloatScale, PowerOfTwoScale, ScaleRule
from symfx.ir.scalar import Scalar, clamp, const, evaluate, select
from symfx.util.checks import check_choice, check_integer
from symfx.util.dtypes import Array


class SharedScale(Format):
    """The base of the formats whose values are an `element`, which saturates, times a shared scale.

    A subclass says in `scales` how that scale is found, and which elements share it.
    """

    element: Format

    def __post_init__(self) -> None:
        element = self.element
        if not isinstance(element, Format) or isinstance(element, (SharedScale, DynamicFixed)):
            raise TypeError(
                f"an element must be a format without a range or scale, not {element!r}"
            )
        if not 2.0**-60 <= element.largest <= 2.0**60:
            raise ValueError(
                f"an element's largest value must lie between 2**-60 and 2**60, and that of "
                f"{element} is {element.largest}"
            )

    @property
    def bits(self) -> int:  # type: ignore[override]
        """The width of an element. The scale is not counted."""
        return self.element.bits

    @property
    def rounding(self) -> str:  # type: ignore[override]
        """The way in which an element is rounded."""
        return self.element.rounding

    @property
    def saturating(self) -> Format:
        """The element's format, changed so that it saturates if it is a `Float` or a `Fixed`."""
        if isinstance(self.element, Float):
            return dataclasses.replace(self.element, saturate=True)
        if isinstance(self.element, Fixed):
            return dataclasses.replace(self.element, overflow="saturate")
        return self.element

    def unscaled(self, x: Scalar, noise: Scalar | None = None) -> Scalar:
        """Round to an element a value that has been divided by its scale, in the scalar IR."""
        element = self.saturating
        if not isinstance(element, (Float, Fixed)):
            x = clamp(x, -element.largest, element.largest)
        params = [const(n, "int32") for n in element.runtime_params]
        return element.formula(x, *params, noise=noise)

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        scale = params[0]
        return self.unscaled(x / scale, noise) * scale

    def limit(self, dtype: str, *params: Scalar) -> Scalar:
        """The limit is infinite: a scale puts the peak at the element's, which is no overflow."""
        return const(math.inf, dtype)

    def largest_for(self, *params: Array) -> Array:
        scale = params[0].astype("float64")
        slack = 1 + 2.0**-22  # The scale is rounded, too.
        largest: Array = scale * self.element.largest * slack
        return largest

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, Array]:
        """The codes of the elements, and a scale that broadcasts against them."""
        scale = params[0]
        # Dividing by the scale may not give an element exactly, so the nearest one is taken.
        nearest = self.element
        if dataclasses.is_dataclass(nearest) and "rounding" in vars(nearest):
            nearest = with_fields(nearest, rounding="even")
        (elements,) = evaluate(Scaled(nearest).unscaled, np.asarray(rounded / scale))
        codes, unit = self.element.encode(elements, *map(np.array, self.element.runtime_params))
        return codes, scale.astype("float64") * unit

    def __str__(self) -> str:
        return described(self, "element")


@dataclass(frozen=True)
class MX(SharedScale):
    """OCP microscaling: each `block` along `axis` has the scale `2**(floor(log2(max)) - emax)`.

    A short last block has a scale of its own. A block with a NaN becomes all NaN.
    """

    element: Format
    block: int = 32
    axis: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("block", self.block, 1, 2**31)
        check_integer("axis", self.axis, -32, 31)

    @property
    def scales(self) -> tuple[ScaleRule, ...]:
        """One power-of-two scale for each block."""
        emax = math.frexp(self.element.largest)[1] - 1
        return (PowerOfTwoScale(emax, per="block", block=self.block, axis=self.axis),)


@dataclass(frozen=True)
class Scaled(SharedScale):
    """Elements with one scale for the tensor or for each row: `max * 2**margin / element.largest`.

    With `history`, the maximum is that of so many earlier steps, and at first the current one.
    NaN and infinity pass, and do not count for the maximum.
    """

    element: Format
    per: str = "tensor"
    history: int = 0
    margin: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("per", self.per, ("tensor", "row"))
        check_integer("history", self.history, 0, 2**16)
        check_integer("margin", self.margin, -30, 30)

    @property
    def scales(self) -> tuple[ScaleRule, ...]:
        """One float scale for the tensor, or for each row."""
        return (FloatScale(self.element.largest, self.margin, per=self.per, history=self.history),)

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        return select(abs(x) < math.inf, super().formula(x, *params, noise=noise), x)
