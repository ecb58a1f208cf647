"""How PTX types and literals are spelt in C."""

import struct

from .parse import BITS, integer

FLOATS = ("f32", "f64")


def ctype(type_):
    """Half-precision values are carried as their bits."""
    if type_ in FLOATS or type_[0] == "s":
        return type_
    return "_Bool" if type_ == "pred" else f"u{BITS[type_]}"


def reinterpret(value, have, want):
    """The same bits under another type, cut or extended as PTX does for ld, st and cvt."""
    if ctype(have) == ctype(want):
        return value
    if have in FLOATS:
        value = f"{have}_bits({value})"
    return f"as_{want}({value})" if want in FLOATS else f"(({ctype(want)}){value})"


def literal(text, type_):
    sign, digits = ("-", text[1:]) if text[0] == "-" else ("", text)
    prefix = digits[:2].lower()
    if prefix in ("0f", "0d"):
        value = f"({sign}as_{'f32' if prefix == '0f' else 'f64'}(0x{digits[2:]}ull))"
        if type_ in FLOATS:
            return f"(({type_}){value})"
        return reinterpret(value, "f32" if prefix == "0f" else "f64", type_)
    if type_ in FLOATS:
        number = float(text) if "." in text else float(integer(text))
        return f"(({type_})as_f64({struct.unpack('<Q', struct.pack('<d', number))[0]}ull))"
    return f"(({ctype(type_)}){integer(text) % 2**64}ull)"
