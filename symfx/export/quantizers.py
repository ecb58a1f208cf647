"""Quantizers in ONNX: QONNX's nodes where they mean the same, and otherwise standard ones.

Each QONNX node also comes as a function of standard nodes, which is how onnxruntime runs the file.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx import helper

from symfx.export.builder import OPSET, QONNX, Builder
from symfx.export.elementwise import Formulas
from symfx.formats import Binary, FixedPoint, Float, Format, Scaled, SharedScale

MODES = {"even": "ROUND", "away": "HALF_UP", "zero": "DOWN", "up": "CEIL", "down": "FLOOR"}
"""QONNX's name for each rounding mode."""

ONNX_ROUNDINGS = {"even": "Round", "up": "Ceil", "down": "Floor"}
"""The standard operator for each rounding mode that has one."""


def binade(b: Builder, x: str) -> str:
    """Compute floor(log2 |x|) of a float64, which is -infinity for zero."""
    size = b("Abs", x)
    one = b.constant(1, "float64")
    # The logarithm is inexact, so it gives the nearest exponent, which a comparison then corrects.
    guess = b("Round", b("Div", b("Log", size), b.constant(math.log(2), "float64")))
    return b("Where", b("Greater", power_of_two(b, guess), size), b("Sub", guess, one), guess)


def power_of_two(b: Builder, exponent: str) -> str:
    """Compute 2 to the power of a float64."""
    return b("Pow", b.constant(2, "float64"), exponent)


def _round_to_integer(b: Builder, x: str, rounding: str) -> str:
    """Round a float64 to a whole number."""
    if rounding in ONNX_ROUNDINGS:
        return b(ONNX_ROUNDINGS[rounding], x)
    formulas = Formulas(b, "float64")
    return formulas.round_half_away(x) if rounding == "away" else formulas.trunc(x)


def _round_to_code(b: Builder, x: str, scaled: str, format: FixedPoint, bits: int) -> str:
    """Round `scaled`, which is `x` in units, to a code that saturates or wraps. Both are float64."""
    zero = b.constant(0, "float64")
    if format.rounding in ("up", "down"):  # Underflow must not hide which side of 0 a value is on.
        scaled = b("Where", b("Equal", scaled, zero), x, scaled)
    code = _round_to_integer(b, scaled, format.rounding)
    count = 2.0 ** (bits - 1 if format.signed else bits)  # This many codes are not negative.
    if format.symmetric:
        lowest = 1 - count
    elif format.signed:
        lowest = -count
    else:
        lowest = -0.0
    bottom = b.constant(lowest, "float64")
    top = b.constant(count - 1, "float64")
    period = b.constant(2.0**bits, "float64")
    saturated = b("Clip", code, bottom, top)
    if format.overflow == "saturate":
        return saturated
    rest = b("Sub", code, b("Mul", b("Floor", b("Div", code, period)), period))
    wrapped = b("Where", b("Greater", rest, top), b("Sub", rest, period), rest)
    # Infinity saturates, and a finite value whose code overflowed is a multiple of the period.
    return b("Where", b("IsInf", x), saturated, b("Where", b("IsInf", code), zero, wrapped))


def _round_to_float(b: Builder, x: str, format: Float) -> str:
    """Round a float64 to a value of a float format."""
    low, high = (b.constant(exponent, "float64") for exponent in format.exponents)
    frac_bits = b.constant(format.frac_bits, "float64")
    top = b.constant(format.largest, "float64")
    bottom = b.constant(-format.largest, "float64")
    step = power_of_two(b, b("Sub", b("Clip", binade(b, x), low, high), frac_bits))
    y = b("Mul", _round_to_integer(b, b("Div", x, step), format.rounding), step)
    if format.saturates:
        return b("Clip", y, bottom, top)
    beyond = b.constant(math.inf if format.specials == "ieee" else math.nan, "float64")
    return b("Where", b("Greater", b("Abs", y), top), b("Mul", y, beyond), y)


def _standard_nodes(b: Builder, x: str, scale: str, format: Format, bits: int, dtype: str) -> str:
    """Round `x` to a format times `scale`, with standard ONNX operators only."""
    if isinstance(format, Binary):
        positive = b("GreaterOrEqual", x, b.constant(0, dtype))
        signs = b("Where", positive, b.constant(1, dtype), b.constant(-1, dtype))
        return b("Mul", b("Where", b("IsNaN", x), x, signs), scale)
    wide = b.cast(b("Div", x, scale), "float64")
    if isinstance(format, FixedPoint):
        rounded = _round_to_code(b, b.cast(x, "float64"), wide, format, bits)
    else:
        assert isinstance(format, Float)
        rounded = _round_to_float(b, wide, format)
    return b("Mul", b.cast(rounded, dtype), scale)


def _qonnx_operator(format: Format, bits: int) -> tuple[str, list[Any], dict[str, object]] | None:
    """QONNX's operator for a format, its inputs after the scale, and its attributes; or None."""
    attributes: dict[str, object] = {"rounding_mode": MODES[format.rounding]}
    if isinstance(format, Binary):
        return "BipolarQuant", [], {}
    if isinstance(format, FixedPoint) and format.overflow == "saturate":
        attributes["signed"] = int(format.signed)
        attributes["narrow"] = int(format.symmetric)
        zero_point = 0
        return "Quant", [zero_point, bits], attributes
    if isinstance(format, Float):
        # FloatQuant's log2 is too coarse for other roundings than to even. It also computes
        # 2**(highest_exponent + 1) in float32.
        _, highest_exponent = format.exponents
        if format.rounding == "even" and highest_exponent < 127:
            attributes["has_inf"] = int(format.specials == "ieee")
            attributes["has_nan"] = int(format.specials != "none")
            attributes["has_subnormal"] = 1
            attributes["saturation"] = int(format.saturates)
            numbers = [format.exp_bits, format.frac_bits, format.bias, format.largest]
            return "FloatQuant", numbers, attributes
    return None


def _check_exportable(format: Format) -> None:
    if isinstance(format, Float):
        directed = format.rounding in ("zero", "up", "down") and not format.saturates
        is_supported = (
            format.subnormals and format.specials != "fnu" and format.frac_bits and not directed
        )
    else:
        nearest = isinstance(format, Binary) and format.rounding not in ("up", "down")
        is_supported = nearest or isinstance(format, FixedPoint)
    if format.stochastic or not is_supported:
        raise NotImplementedError(f"{format} cannot be exported to ONNX; sx.export_codes takes it")


def quantizer(b: Builder, x: str, dtype: str, format: Format, params: Sequence[Any]) -> str:
    """Add the nodes that round `x` to a format, and return the name of the result.

    `params` has the name of a shared scale, or else the values of the format's `runtime_params`.
    """
    if not isinstance(format, SharedScale):
        return _rounded(b, x, dtype, format, params, None)
    element = format.saturating
    y = _rounded(b, x, dtype, element, element.runtime_params, params[0])
    return b("Where", b("IsInf", x), x, y) if isinstance(format, Scaled) else y


def _rounded(
    b: Builder, x: str, dtype: str, format: Format, params: Sequence[Any], shared_scale: str | None
) -> str:
    """Round `x` to a format without scales of its own, perhaps times a shared scale."""
    _check_exportable(format)
    if isinstance(format, FixedPoint):
        bits = int(params[0])
        unit = 2.0 ** -format.frac_bits_at(*map(int, params))
    else:
        bits = format.bits
        unit = format.largest if isinstance(format, Binary) else 1.0
    scale = b.constant(unit, dtype)
    if shared_scale is not None:
        scale = b("Mul", shared_scale, scale)
    found = _qonnx_operator(format, bits) if dtype == "float32" else None
    if found is None:
        return _standard_nodes(b, x, scale, format, bits, dtype)

    op, numbers, attributes = found
    if (format, bits) not in b.functions:
        # The body has the numbers built in, but must take the same inputs as QONNX's operator.
        inputs = ["x", "scale", *"abcd"[: len(numbers)]]
        body = Builder(inside=True)
        result = _standard_nodes(body, "x", "scale", format, bits, dtype)
        opsets = [helper.make_opsetid("", OPSET)]
        function = helper.make_function(QONNX, op, inputs, [result], body.nodes, opsets, attributes)
        function.overload = f"format{len(b.functions)}"
        b.functions[format, bits] = function
    constants = (b.constant(n, dtype) for n in numbers)
    overload = b.functions[format, bits].overload
    return b(op, x, scale, *constants, domain=QONNX, overload=overload, **attributes)
