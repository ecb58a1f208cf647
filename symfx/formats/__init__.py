"""Number formats. Each rounds in the scalar IR, so one description serves every device.

Formats are immutable values, and `bits` always counts the sign. Rounding keeps the dtype, rounds
once, and lets NaN through.
"""

from symfx.formats.accumulator import Accumulator, AnyAccumulator, Chunked
from symfx.formats.base import ROUNDINGS, Format
from symfx.formats.blocks import MX, Block
from symfx.formats.fixed import RANGE_LIMIT, Binary, DynamicFixed, Fixed, FixedPoint, Ternary
from symfx.formats.floats import Float, float_format
from symfx.formats.names import NAMES, number_format
from symfx.formats.posit import Posit
from symfx.formats.scale_rules import FloatScale, PowerOfTwoScale, ScaleRule
from symfx.formats.scaled import Scaled, SharedScale
from symfx.formats.table import Table
from symfx.formats.tensor_cores import TensorCore

__all__ = [
    "MX", "NAMES", "RANGE_LIMIT", "ROUNDINGS", "Accumulator", "AnyAccumulator", "Binary", "Block",
    "Chunked", "DynamicFixed", "Fixed", "FixedPoint", "Float", "FloatScale", "Format", "Posit",
    "PowerOfTwoScale", "ScaleRule", "Scaled", "SharedScale", "Table", "TensorCore", "Ternary",
    "float_format", "number_format",
]  # fmt: skip
