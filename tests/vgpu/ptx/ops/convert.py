"""mov and cvt."""

from ..parse import BITS, Unsupported
from ..values import FLOATS, ctype
from .base import HALVES, ROUNDING, half_value, handles

TO_INTEGRAL = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
NARROW = (*HALVES, "tf32", "e4m3x2", "e5m2x2")


@handles("mov")
def move(op):
    fn, outs = op.fn, op.items(0)
    ins = [op.args[1]] if op.args[1][0] == "+" else op.items(1)
    if op.take("v2", "v4"):
        text = "".join(f"{ctype(op.type)} m{i}={fn.read(s, op.type)};" for i, s in enumerate(ins))
        return text + "".join(fn.write(d, op.type, f"m{i}") for i, d in enumerate(outs))
    width = op.bits // max(len(outs), len(ins))
    if len(outs) > 1:
        text = f"u64 m={op.src(1)};"
        return text + "".join(
            fn.write(d, f"b{width}", f"m>>{i * width}") for i, d in enumerate(outs)
        )
    if len(ins) > 1:
        return op.result(
            "|".join(f"(u64){fn.read(s, f'b{width}')}<<{i * width}" for i, s in enumerate(ins))
        )
    return op.result(op.src(1))


def limits(type_):
    bits = BITS[type_]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if type_[0] == "s" else (0, (1 << bits) - 1)


def clamped(value, type_):
    low, high = limits(type_)
    return f"clamp({value},-(s128){-low}ull,{high}ull)"


@handles("cvt")
def convert(op):
    if op.take("pack"):
        return pack(op)
    out, type_ = op.types
    mode, ftz = ROUNDING[op.take(*ROUNDING) or "rn"], op.take("ftz")
    from_integer, to_integer = type_[0] in "us", out[0] in "us"
    if from_integer and to_integer:
        return op.result(clamped(op.src(1), out) if op.take("sat") else op.src(1), out)

    if type_ in ("e4m3x2", "e5m2x2"):
        values = [f"vg_widen({op.src(1)}>>{shift}&255,VG_{type_[:4].upper()})" for shift in (8, 0)]
    elif type_ in HALVES:
        values = [
            half_value(op.src(1), type_, part)
            for part in ((1, 0) if type_.endswith("x2") else (0,))
        ]
    else:
        values = [f"ftz_f32({s})" if ftz and type_ == "f32" else s for s in op.sources()]
    integral = op.take(*TO_INTEGRAL)
    if integral:
        values = [
            f"__builtin_{TO_INTEGRAL[integral]}{'' if type_ == 'f64' else 'f'}({v})" for v in values
        ]
    if to_integer:
        op.take("sat")
        low, high = limits(out)
        nan = 1 << BITS[out] - 1 if type_ == "f64" or BITS[out] == 64 else 0
        cast = f"({out})"
        return f"f64 x={values[0]};" + op.result(
            f"x!=x?{cast}{nan}ull:x<={low}.0?{cast}{low % 2**64}ull:x>={high}.0?{cast}{high}ull:{cast}x",
            out,
        )

    for name, function in (("sat", "saturate"), ("relu", "relu")):
        if op.take(name):
            values = [f"{function}({v})" for v in values]
    if out in NARROW:
        if from_integer:
            values = [f"integer_to_odd({v})" for v in values]
        form, finite = out.removesuffix("x2").upper(), int(bool(op.take("satfinite")))
        parts = [f"vg_narrow({v},VG_{form},{mode},{finite})" for v in values]
        if out == "tf32":
            return op.result(f"{parts[0]}<<13", out)
        return op.result(
            f"{parts[0]}<<{BITS[out] // 2}|{parts[1]}" if out.endswith("x2") else parts[0], out
        )
    if out not in FLOATS:
        raise Unsupported(f"conversion to {out}")
    value = values[0]
    if mode != "VG_RN" and out == "f32":
        value = f"as_f32(vg_narrow({f'integer_to_odd({value})' if from_integer else value},VG_F32,{mode},0))"
    elif mode != "VG_RN" and from_integer:
        value = (
            f"vg_rounded_f64(VG_ADD,{mode},({value}>>16>>16)*0x1p32,(u32){value},0)"
            if op.bits == 64
            else value
        )
    return op.result(f"ftz_f32({value})" if ftz and out == "f32" else value, out)


def pack(op):
    op.take("sat")
    out, bits = op.types[0], BITS[op.types[0]]
    a, b = (f"(u32)(u{bits}){clamped(op.src(i, 's32'), out)}" for i in (1, 2))
    rest = f"|{op.src(3, 'u32')}<<16" if bits == 8 else ""
    return op.result(f"{a}<<{bits}|{b}{rest}", "u32")
