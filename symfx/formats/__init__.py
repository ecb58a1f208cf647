"""Number formats. Each rounds in the scalar IR, so one description serves every device.

Formats are immutable values, and `bits` always counts the sign. Rounding keeps the dtype, rounds
once, and lets NaN through.
"""

from .accumulator import Accumulator
from .base import ROUNDINGS, Format
from .fixed import RANGE_LIMIT, Binary, DynamicFixed, Fixed, FixedPoint, Ternary
from .floats import Float, float_format
from .names import NAMES, number_format
from .scaled import MX, Scaled, SharedScale

__all__ = [
    "MX", "NAMES", "RANGE_LIMIT", "ROUNDINGS", "Accumulator", "Binary", "DynamicFixed", "Fixed",
    "FixedPoint", "Float", "Format", "Scaled", "SharedScale", "Ternary", "float_format",
    "number_format",
]  # fmt: skip
