"""Formats in which many elements share a scale."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.formats.base import Format, described
from symfx.formats.fixed import DynamicFixed, Fixed
from symfx.formats.floats import Float
from symfx.formats.scale_rules import FloatScale, PowerOfTwoScale, ScaleRule
from symfx.ir.scalar import Scalar, clamp, const, evaluate, select
from symfx.util.checks import check_choice, check_integer
from symfx.util.dtypes import Array


class SharedScale(Format):
    """A value is an `element`, which saturates, times a scale. A subclass says which, in `scales`."""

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
        return self.element.bits

    @property
    def rounding(self) -> str:  # type: ignore[override]
        return self.element.rounding

    @property
    def saturating(self) -> Format:
        """The element, as it is used."""
        if isinstance(self.element, Float):
            return dataclasses.replace(self.element, saturate=True)
        if isinstance(self.element, Fixed):
            return dataclasses.replace(self.element, overflow="saturate")
        return self.element

    def unscaled(self, x: Scalar, noise: Scalar | None = None) -> Scalar:
        element = self.saturating
        if not isinstance(element, (Float, Fixed)):
            x = clamp(x, -element.largest, element.largest)
        return element.formula(x, *(const(n, "int32") for n in element.runtime_params), noise=noise)

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        return self.unscaled(x / params[0], noise) * params[0]

    def limit(self, dtype: str, *params: Scalar) -> Scalar:
        """The scale puts the largest value at the element's limit, which is no overflow."""
        return const(math.inf, dtype)

    def largest_for(self, *params: Array) -> Array:
        slack = 1 + 2.0**-22  # The scale is rounded, too.
        return params[0].astype("float64") * self.element.largest * slack

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, Any]:
        """The elements' codes. The scale broadcasts against them."""
        nearest: Any = self.element
        if dataclasses.is_dataclass(nearest) and "rounding" in vars(nearest):
            nearest = dataclasses.replace(nearest, rounding="even")  # type: ignore[type-var]
        (elements,) = evaluate(Scaled(nearest).unscaled, np.asarray(rounded / params[0]))
        codes, unit = self.element.encode(elements, *map(np.array, self.element.runtime_params))
        return codes, params[0].astype("float64") * unit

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
        emax = math.frexp(self.element.largest)[1] - 1
        return (PowerOfTwoScale(emax, per="block", block=self.block, axis=self.axis),)


@dataclass(frozen=True)
class Scaled(SharedScale):
    """One scale for the tensor, or for each row: `max * 2**margin / element.largest`.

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
        return (FloatScale(self.element.largest, self.margin, per=self.per, history=self.history),)

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        return select(abs(x) < math.inf, super().formula(x, *params, noise=noise), x)
