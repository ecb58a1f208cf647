"""Formats in which many elements share a scale."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.formats.base import Format, described, with_fields
from symfx.formats.fixed import DynamicFixed, Fixed
from symfx.formats.floats import Float
from symfx.formats.scale_rules import FloatScale, ScaleRule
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

    @property
    def rounding_cost(self) -> int:
        """That of an element."""
        return self.element.rounding_cost

    def element_of(self, x: Scalar, *scales: Scalar, noise: Scalar | None = None) -> Scalar:
        """The element that stands for `x` under these scales, in the scalar IR."""
        return self.unscaled(x / scales[0], noise)

    def factors(self, *scales: Any) -> list[Any]:
        """What an element is multiplied by, in order. The scales may be any kind of value."""
        pairs = zip(self.scales, scales, strict=True)
        return [1 / scale if rule.is_inverse else scale for rule, scale in pairs][::-1]

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        return math.prod(self.factors(*params), start=self.element_of(x, *params, noise=noise))

    def _whole_scale(self, *scales: Array) -> Array:
        """The product of the factors, in float64."""
        return np.asarray(math.prod(np.float64(factor) for factor in self.factors(*scales)))

    def limit(self, dtype: str, *params: Scalar) -> Scalar:
        """The limit is infinite: a scale puts the peak at the element's, which is no overflow."""
        return const(math.inf, dtype)

    def largest_for(self, *params: Array) -> Array:
        slack = 1 + 2.0**-22  # The scale is rounded, too.
        largest: Array = self._whole_scale(*params) * self.element.largest * slack
        return largest

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, Array]:
        """The codes of the elements, and a scale that broadcasts against them."""
        scale = self._whole_scale(*params)
        quotient = (rounded / np.where(scale == 0, 1, scale)).astype(rounded.dtype)
        # Dividing by the scale may not give an element exactly, so the nearest one is taken.
        nearest = self.element
        if dataclasses.is_dataclass(nearest) and "rounding" in vars(nearest):
            nearest = with_fields(nearest, rounding="even")
        (elements,) = evaluate(Scaled(nearest).unscaled, np.asarray(quotient))
        codes, unit = self.element.encode(elements, *map(np.array, self.element.runtime_params))
        return codes, scale * unit

    def __str__(self) -> str:
        return described(self, "element")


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

    def element_of(self, x: Scalar, *scales: Scalar, noise: Scalar | None = None) -> Scalar:
        return select(abs(x) < math.inf, super().element_of(x, *scales, noise=noise), x)
