"""The names of formats, as `number_format` and the command's `--format` take them."""

from __future__ import annotations

from symfx.formats.base import Format, with_fields
from symfx.formats.blocks import MX, NAMED_BLOCKS
from symfx.formats.fixed import Binary, Fixed, Ternary
from symfx.formats.floats import NAMED
from symfx.formats.scaled import Scaled, SharedScale
from symfx.util.checks import check_choice

NAMES: dict[str, Format] = {
    **NAMED,
    "fp8": Scaled(NAMED["float8_e4m3fn"]),
    "fp8_e5m2": Scaled(NAMED["float8_e5m2"]),
    "int8": Scaled(Fixed(8, 0, symmetric=True)),
    "mxfp8": MX(NAMED["float8_e4m3fn"]),
    "mxfp8_e5m2": MX(NAMED["float8_e5m2"]),
    "mxfp6": MX(NAMED["float6_e2m3fn"]),
    "mxfp6_e3m2": MX(NAMED["float6_e3m2fn"]),
    "mxfp4": MX(NAMED["float4_e2m1fn"]),
    "mxint8": MX(Fixed(8, 6)),
    "mxfp8_rceil": MX(NAMED["float8_e4m3fn"], scale="rceil"),
    **NAMED_BLOCKS,
    "binary": Binary(),
    "ternary": Ternary(),
}
"""Every format that has a name."""


def number_format(name: str, rounding: str | None = None) -> Format:
    """Look a format up by its name, such as "fp8" or "mxfp4", and change its `rounding` if given.

    >>> print(number_format("mxfp4", "stochastic"))
    MX(float4_e2m1fn(stochastic))
    """
    check_choice("the format's name", name, NAMES)
    format = NAMES[name]
    if rounding is None:
        return format
    if isinstance(format, SharedScale):
        return with_fields(format, element=with_fields(format.element, rounding=rounding))
    return with_fields(format, rounding=rounding)
