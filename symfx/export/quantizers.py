"""Quantizers in ONNX: QONNX's nodes where they mean the same, and otherwise standard ones.

Each QONNX node also comes as a function of standard nodes, which is how onnxruntime runs the file.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx import helper

from symfx.export.builder import OPSET, QONNX, Builder
from symfx.formats import Binary, FixedPoint, Float, Format, SharedScale

MODES = {"even": "ROUND", "away": "HALF_UP", "zero": "DOWN", "up": "CEIL", "down": "FLOOR"}


def binade(b: Builder, x: str) -> str:
    """floor(log2 |x|) of a float64, which is -infinity for zero."""
    size, one = b("Abs", x), b.constant(1, "float64")
    guess = b("Round", b("Div", b("Log", size), b.constant(math.log(2), "float64")))
    return b("Where", b("Greater", power_of_two(b, guess), size), b("Sub", guess, one), guess)


def power_of_two(b: Builder, exponent: str) -> str:
    return b("Pow", b.constant(2, "float64"), exponent)


def _integer(b: Builder, x: str, rounding: str) -> str:
    if rounding in ("even", "up", "down"):
        return b(MODES[rounding].title(), x)
    size = b("Add", b("Abs", x), b.constant(0.5 * (rounding == "away"), "float64"))
    return b("Mul", b("Sign", x), b("Floor", size))


def _fixed(b: Builder, x: str, format: FixedPoint, bits: int) -> str:
    """The code of a float64 that is already scaled."""
    code, count = _integer(b, x, format.rounding), 2.0 ** (bits - format.signed)
    low = 1 - count if format.symmetric else -count * format.signed
    bottom, top, period = (b.constant(n, "float64") for n in (low, count - 1, 2.0**bits))
    if format.overflow == "saturate":
        return b("Clip", code, bottom, top)
    turns = b("Floor", b("Div", b("Sub", code, bottom), period))
    return b("Sub", code, b("Mul", turns, period))


def _float(b: Builder, x: str, format: Float) -> str:
    numbers = (format.exponents[0], format.frac_bits, format.largest, -format.largest)
    low, frac_bits, top, bottom = (b.constant(n, "float64") for n in numbers)
    step = power_of_two(b, b("Sub", b("Max", binade(b, x), low), frac_bits))
    y = b("Mul", _integer(b, b("Div", x, step), format.rounding), step)
    if format.saturates:
        return b("Clip", y, bottom, top)
    beyond = b.constant(math.inf if format.specials == "ieee" else math.nan, "float64")
    return b("Where", b("Greater", b("Abs", y), top), b("Mul", y, beyond), y)


def _plain(b: Builder, x: str, scale: str, format: Format, bits: int, dtype: str) -> str:
    if isinstance(format, Binary):
        positive = b("GreaterOrEqual", x, b.constant(0, dtype))
        return b("Mul", b("Where", positive, b.constant(1, dtype), b.constant(-1, dtype)), scale)
    wide = b.cast(b("Div", x, scale), "float64")
    if isinstance(format, FixedPoint):
        return b("Mul", b.cast(_fixed(b, wide, format, bits), dtype), scale)
    assert isinstance(format, Float)
    return b("Mul", b.cast(_float(b, wide, format), dtype), scale)


def _qonnx(format: Format, bits: int) -> tuple[str, Sequence[Any], dict[str, Any]] | None:
    """The op, its inputs after the scale, and its attributes."""
    mode = {"rounding_mode": MODES[format.rounding]}
    if isinstance(format, Binary):
        return "BipolarQuant", [], {}
    if isinstance(format, FixedPoint) and format.overflow == "saturate":
        return "Quant", [0, bits], mode | {"signed": +format.signed, "narrow": +format.symmetric}
    if isinstance(format, Float) and format.rounding == "even":  # its log2 is too coarse for others
        has = {"has_inf": +(format.specials == "ieee"), "has_nan": +(format.specials != "none")}
        numbers = [format.exp_bits, format.frac_bits, format.bias, format.largest]
        attributes = mode | has | {"has_subnormal": 1, "saturation": +format.saturates}
        if format.exponents[1] < 127:  # it computes 2**(that + 1) in float32
            return "FloatQuant", numbers, attributes
    return None


def _check(format: Format) -> None:
    if isinstance(format, Float):
        directed = format.rounding in ("zero", "up", "down") and not format.saturates
        usual = format.subnormals and format.specials != "fnu" and format.frac_bits and not directed
    else:
        nearest = isinstance(format, Binary) and format.rounding not in ("up", "down")
        usual = nearest or isinstance(format, FixedPoint)
    if format.stochastic or not usual:
        raise NotImplementedError(f"{format} cannot be exported to ONNX; sx.export_codes takes it")


def quantizer(b: Builder, x: str, dtype: str, format: Format, params: Sequence[Any]) -> str:
    """`params` is the name of a shared scale, or else numbers."""
    shared = params[0] if isinstance(format, SharedScale) else None
    if isinstance(format, SharedScale):
        format = format.saturating
        params = format.runtime_params
    _check(format)
    bits, unit = format.bits, format.largest if isinstance(format, Binary) else 1.0
    if isinstance(format, FixedPoint):
        bits, unit = int(params[0]), 2.0 ** -format.frac_bits_at(*map(int, params))
    scale = b.constant(unit, dtype)
    scale = scale if shared is None else b("Mul", shared, scale)
    if dtype != "float32" or (found := _qonnx(format, bits)) is None:
        return _plain(b, x, scale, format, bits, dtype)

    op, numbers, attributes = found
    if (format, bits) not in b.functions:
        body, inputs = Builder(inside=True), ["x", "scale", *"abcd"[: len(numbers)]]
        result = _plain(body, "x", "scale", format, bits, dtype)
        opsets = [helper.make_opsetid("", OPSET)]
        function = helper.make_function(QONNX, op, inputs, [result], body.nodes, opsets, attributes)
        function.overload = f"format{len(b.functions)}"
        b.functions[format, bits] = function
    constants = (b.constant(n, dtype) for n in numbers)
    overload = b.functions[format, bits].overload
    return b(op, x, scale, *constants, domain=QONNX, overload=overload, **attributes)
