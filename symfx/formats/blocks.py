"""The family of block formats, of which MX, NVFP4 and DeepSeek's tiles are members."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from symfx.formats.base import Format, with_fields
from symfx.formats.floats import NAMED, Float
from symfx.formats.scale_rules import InverseScale, PowerOfTwoScale, RaisedScale, ScaleRule
from symfx.formats.scaled import SharedScale
from symfx.ir.scalar import Scalar, apply, const, maximum, minimum, select
from symfx.util.checks import check_choice, check_integer
from symfx.util.dtypes import Array

MODES = ("floor", "ceil", "even", "rceil")
"""The ways to round a block's scale to a power of two."""


@dataclass(frozen=True)
class NearestScale(ScaleRule):
    """The number of `format` that is nearest to `max(peak, least_peak) / largest`.

    If the rule `is_relative`, that quotient is first multiplied by the tensor's `InverseScale`.
    """

    largest: float
    format: Float
    least_peak: float

    finite: ClassVar[bool] = False

    def of_peak(self, peak: Scalar, dtype: str, *earlier: Scalar) -> Scalar:
        peak = maximum(peak, self.least_peak)
        if earlier:  # This is Transformer Engine's order of operations.
            scale = peak * (earlier[0] * (const(1, peak.dtype) / self.largest))
        else:
            scale = peak / self.largest
        if self.format == NAMED["float32"]:
            return self.format.formula(scale)
        return dataclasses.replace(self.format, saturate=True).formula(scale)


@dataclass(frozen=True)
class Block(SharedScale):
    """Elements that share a scale in tiles, each `block` long on `axis` and `rows` wide across it.

    `scale` is a `Float`, to which `max(peak, least_peak) / element.largest` is rounded. Or it is a
    way to reach a power of two: "floor", "ceil", "even" or "rceil". With `tensor_scale`, a further
    scale for the whole tensor takes its peak to the largest element at the largest `scale`.

    A short last tile has a scale of its own. A NaN spreads to all that share a scale with it.
    Stochastic rounding takes `random_bits` for each element.
    """

    element: Format
    block: int = 32
    axis: int = -1
    scale: str | Float = "floor"
    _: KW_ONLY
    rows: int = 1
    tensor_scale: bool = False
    least_peak: float = 0.0
    random_bits: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("block", self.block, 1, 2**31)
        check_integer("axis", self.axis, -32, 31)
        check_integer("rows", self.rows, 1, 2**31)
        check_choice("tensor_scale", self.tensor_scale, (True, False))
        if self.random_bits is not None:
            check_integer("random_bits", self.random_bits, 1, 23)
        if not 0 <= self.least_peak < math.inf:
            raise ValueError(f"least_peak must be finite and not negative, not {self.least_peak}")
        if not isinstance(self.scale, Float):
            check_choice("scale, unless it is an sx.Float,", self.scale, MODES)
            if self.tensor_scale or self.least_peak:
                raise ValueError("tensor_scale and least_peak need a scale that is an sx.Float")
        elif self.scale.stochastic:
            raise ValueError("a block's scale cannot be rounded stochastically")
        elif self.tensor_scale and self.scale.largest > 2.0**60:
            raise ValueError(f"a scale of {self.scale} is too wide to need a tensor_scale")

    @property
    def scales(self) -> tuple[ScaleRule, ...]:
        """The tensor's scale if there is one, and then that of each tile."""
        tiles: dict[str, Any] = dict(per="block", block=self.block, axis=self.axis, rows=self.rows)
        largest = self.element.largest
        emax = math.frexp(largest)[1] - 1
        if self.scale == "floor":
            return (PowerOfTwoScale(emax, **tiles),)
        if isinstance(self.scale, str):
            frac_bits = self.element.frac_bits if isinstance(self.element, Float) else self.bits - 2
            return (RaisedScale(emax, self.scale, largest, frac_bits, **tiles),)
        tiles["is_relative"] = self.tensor_scale
        own = NearestScale(largest, self.scale, self.least_peak, **tiles)
        return (InverseScale(largest * self.scale.largest), own) if self.tensor_scale else (own,)

    def element_of(self, x: Scalar, *scales: Scalar, noise: Scalar | None = None) -> Scalar:
        if noise is not None and self.random_bits:
            # A magnitude goes up if its fraction reaches one of so many levels, chosen at random.
            levels = 2.0**self.random_bits
            level = minimum(apply("floor", noise * levels) + 1, levels) / levels
            noise = level * (1 - float(np.finfo(noise.dtype).epsneg))
        if self.tensor_scale:
            inverse, scale = scales
            factor = minimum(1 / (scale * (1 / inverse)), float(np.finfo(x.dtype).max))
            return self.unscaled(x * factor, noise)
        (scale,) = scales
        if isinstance(self.scale, Float):  # Such a scale may have been rounded to zero.
            scale = select(scale.eq(0), math.inf, scale)
        return self.unscaled(x / scale, noise)

    def scale_codes(self, scales: Array) -> Array:
        """The tiles' scales as hardware holds them: bit patterns, such as E8M0's, or else float32."""
        format = self.scale if isinstance(self.scale, Float) else NAMED["float8_e8m0fnu"]
        return scales.astype("float32") if format == NAMED["float32"] else format.encode(scales)[0]

    def __str__(self) -> str:
        for name, named in NAMED_BLOCKS.items():
            if self == with_fields(
                named, element=with_fields(named.element, rounding=self.rounding)
            ):
                return name if self.rounding == named.rounding else f"{name}({self.rounding})"
        return super().__str__()


@dataclass(frozen=True)
class MX(Block):
    """OCP microscaling: each `block` along `axis` has the scale `2**(floor(log2(max)) - emax)`.

    `scale` may round that up instead: "ceil" unless the maximum is a power of two, "even" if the
    maximum rounds to the next one, and "rceil" just so far that it does not saturate.

    A short last block has a scale of its own. A block with a NaN becomes all NaN.
    """

    def __post_init__(self) -> None:
        check_choice("scale", self.scale, MODES)
        super().__post_init__()


_E2M1 = NAMED["float4_e2m1fn"]
_E4M3 = NAMED["float8_e4m3fn"]

NAMED_BLOCKS = {
    "nvfp4": Block(_E2M1, 16, scale=_E4M3, tensor_scale=True, random_bits=8),
    "nvfp4_2d": Block(_E2M1, 16, scale=_E4M3, rows=16, tensor_scale=True, random_bits=8),
    "fp8_block": Block(_E4M3, 128, scale=NAMED["float32"], least_peak=1e-4),
    "fp8_block_2d": Block(_E4M3, 128, scale=NAMED["float32"], rows=128, least_peak=1e-4),
}
"""NVFP4 as Transformer Engine defines it, and the FP8 tiles of DeepSeek-V3."""
