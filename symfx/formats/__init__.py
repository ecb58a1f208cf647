"""Number formats. Each rounds in the scalar IR, so one description serves every device.

Formats are immutable values, and `bits` always counts the sign. Rounding keeps the dtype, rounds
once, and lets NaN through.
"""

from symfx.formats.accumulator import Accumulator
from symfx.formats.base import ROUNDINGS, Format
from symfx.formats.fixed import RANGE_LIMIT, Binary, DynamicFixed, Fixed, FixedPoint, Ternary
from symfx.formats.floats import Float, float_format
from symfx.formats.names import NAMES, number_format
from symfx.formats.scale_rules import FloatScale, PowerOfTwoScale, ScaleRule
from symfx.formats.scaled import MX, Scaled, SharedScale

__all__ = [
    "MX", "NAMES", "RANGE_LIMIT", "ROUNDINGS", "Accumulator", "Binary", "DynamicFixed", "Fixed",
    "FixedPoint", "Float", "FloatScale", "Format", "PowerOfTwoScale", "ScaleRule", "Scaled",
    "SharedScale", "Ternary", "float_format", "number_format",
]  # fmt: skip
