"""What each function of the statement IR is in LLVM.

No multiply-add is fused unless the code asks for it, and no fast-math flag is set.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from symfx.ir.scalar import LIBM
from symfx.util.dtypes import FLOATS, SIGNED

from ..host import has
from .builder import TYPES, FunctionBuilder, Value, constant


def _bits(dtype: str) -> int:
    return 1 if dtype == "bool" else 8 * np.dtype(dtype).itemsize


def _by_kind(real: str, signed: str, unsigned: str, x: Value) -> str:
    return real if x.is_float else signed if x.dtype in SIGNED else unsigned


def _add(builder: FunctionBuilder, a: Value, b: Value, sign: int = 1) -> Value:
    """Add, or with a `sign` of -1 subtract. Indices keep their offsets apart."""
    instruction = ("f" if a.is_float else "") + ("add" if sign > 0 else "sub")
    if a.lanes or b.lanes or not (a.offsets or b.offsets):
        return builder.binary(instruction, a, b)
    none = (0,) * max(a.width, b.width)
    pairs = zip(a.offsets or none, b.offsets or none, strict=True)
    base = builder.binary(instruction, a._replace(offsets=()), b._replace(offsets=()))
    return base._replace(offsets=tuple(x + sign * y for x, y in pairs))


def _multiply(builder: FunctionBuilder, a: Value, b: Value) -> Value:
    if a.offsets and b.is_constant and abs(factor := int(b.text)) < 2**32:
        base = builder.binary("mul", a._replace(offsets=()), b)
        return base._replace(offsets=tuple(offset * factor for offset in a.offsets))
    return builder.binary("fmul" if a.is_float else "mul", a, b)


def _negate(builder: FunctionBuilder, x: Value) -> Value:
    if x.is_float:
        return builder.emit(f"fneg {x.typed}", x.dtype, x.lanes)
    return _add(builder, constant(0, x.dtype), x, sign=-1)


def _divide_floor(builder: FunctionBuilder, a: Value, b: Value) -> Value:
    if a.dtype not in SIGNED:
        return builder.binary("udiv", a, b)
    zero = constant(0, a.dtype)
    rest = builder.binary("srem", a, b)
    signs_differ = compare("lt", builder, builder.binary("xor", rest, b), zero)
    went_up = builder.binary("and", compare("ne", builder, rest, zero), signs_differ)
    return builder.binary("sub", builder.binary("sdiv", a, b), convert(builder, went_up, a.dtype))


def _shift(left: bool, builder: FunctionBuilder, x: Value, count: Value) -> Value:
    """Shift as NumPy does. In LLVM, a count that reaches the width would give no value."""
    instruction = "shl" if left else "ashr" if x.dtype in SIGNED else "lshr"
    most = constant(_bits(x.dtype) - 1, x.dtype)
    shifted = builder.binary(instruction, x, builder.intrinsic("umin", count, most))
    if instruction == "ashr":
        return shifted
    is_valid = builder.binary("icmp ule", count, most, "bool")
    return builder.select(is_valid, shifted, constant(0, x.dtype))


_PREDICATES = {
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}


def compare(name: str, builder: FunctionBuilder, a: Value, b: Value) -> Value:
    """Apply one of the comparisons of the scalar IR."""
    return builder.binary(_by_kind(*_PREDICATES[name], a), a, b, "bool")


def _extreme(kind: str, builder: FunctionBuilder, a: Value, b: Value) -> Value:
    """The "max" or the "min" of two values, or NaN if either is."""
    if not a.is_float:
        return builder.intrinsic(_by_kind("", "s", "u", a) + kind, a, b)
    is_better = compare("lt", builder, *((a, b) if kind == "max" else (b, a)))
    return builder.select(compare("ne", builder, b, b), b, builder.select(is_better, b, a))


def combine(kind: str, builder: FunctionBuilder, total: Value, term: Value) -> Value:
    """Take a term into a total, by a kind of `COMBINE`."""
    if total.dtype == "bool":
        return builder.binary("or" if kind in ("sum", "max") else "and", total, term)
    if kind in ("max", "min"):
        return _extreme(kind, builder, total, term)
    return (_add if kind == "sum" else _multiply)(builder, total, term)


def convert(builder: FunctionBuilder, x: Value, dtype: str) -> Value:
    """Convert as NumPy's `astype` does."""
    is_wider = _bits(dtype) > _bits(x.dtype)
    if TYPES[dtype] == TYPES[x.dtype]:
        return builder.alike(x)[0]._replace(dtype=dtype)
    if dtype in FLOATS:
        resize = "fpext" if is_wider else "fptrunc"
        return builder.cast(_by_kind(resize, "sitofp", "uitofp", x), x, dtype)
    if not x.is_float:
        return builder.cast(_by_kind("", "sext", "zext", x) if is_wider else "trunc", x, dtype)
    if dtype == "uint64":
        return builder.cast("fptoui", x, dtype)
    whole = builder.cast("fptosi", x, "int64" if dtype in ("int64", "uint32") else "int32")
    return convert(builder, builder.emit(f"freeze {whole.typed}", whole.dtype, x.lanes), dtype)


def power_of_two(builder: FunctionBuilder, exponent: Value, dtype: str) -> Value:
    """Build a normal float from its exponent alone."""
    word = dtype.replace("float", "int")
    limits = np.finfo(dtype)
    biased = builder.binary(
        "add", convert(builder, exponent, word), constant(limits.maxexp - 1, word)
    )
    return builder.cast(
        "bitcast", builder.binary("shl", biased, constant(limits.nmant, word)), dtype
    )


def _round_to_half(builder: FunctionBuilder, x: Value) -> Value:
    return builder.cast("fpext", builder.cast("fptrunc", x, "float16"), x.dtype)


def _libm(name: str, builder: FunctionBuilder, *arguments: Value) -> Value:
    """Call a function of C's math library, for each lane."""
    first, *others = builder.alike(*arguments)
    if first.lanes:
        lanes = ([builder.lane(x, n) for x in (first, *others)] for n in range(first.lanes))
        return builder.from_lanes([_libm(name, builder, *lane) for lane in lanes])
    symbol = f"{name}f" if first.dtype == "float32" else name
    # As a builtin, pow(2, x) would become exp2(x), with other bits.
    return builder.emit(builder.call(symbol, first, arguments, "nobuiltin"), first.dtype)


def _add_terms(
    left_term: str, right_term: str, builder: FunctionBuilder, total: Value, a: Value, b: Value
) -> Value:
    """Add the products of the narrow integers in two words to an int32.

    LLVM knows the form for int16 as vpmaddwd, and with the total as vpdpwssd.
    """
    total, a, b = builder.alike(total, a, b)
    group = 32 // _bits(left_term)
    count = total.lanes * group
    a = convert(builder, builder.cast("bitcast", a, left_term, count), "int32")
    b = convert(builder, builder.cast("bitcast", b, right_term, count), "int32")
    products = builder.binary("mul", a, b)
    first, *others = (builder.shuffle(range(n, count, group), products) for n in range(group))
    for other in others:
        first = builder.binary("add", first, other)
    return builder.binary("add", total, first)


def _x86(name: str, term: str, builder: FunctionBuilder, *arguments: Value) -> Value:
    """Call an instruction that takes a register of totals, and two of words that hold terms."""
    total, a, b = builder.alike(*arguments)
    if term != "int32":
        a, b = (builder.cast("bitcast", x, term, 2 * total.lanes) for x in (a, b))
    text = builder.call(f"llvm.x86.{name}.{32 * total.lanes}", total, [total, a, b])
    return builder.emit(text, total.dtype, total.lanes)


def _add_int8_products(builder: FunctionBuilder, *arguments: Value) -> Value:
    """The first word holds four uint8, and the second four int8."""
    if has("avx512vnni") or has("avxvnni"):
        return _x86("avx512.vpdpbusd", "int32", builder, *arguments)
    return _add_terms("uint8", "int8", builder, *arguments)


def _instruction(name: str) -> Callable[..., Value]:
    return lambda builder, a, b: builder.binary(name, a, b)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda builder, *arguments: builder.intrinsic(name, *arguments)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": _add,
    "sub": partial(_add, sign=-1),
    "mul": _multiply,
    "div": _instruction("fdiv"),
    "floordiv": _divide_floor,
    "quotient": _instruction("udiv"),
    "remainder": _instruction("urem"),
    "neg": _negate,
    **{name: _instruction(name) for name in ("and", "or", "xor")},
    "not": lambda builder, x: builder.binary("xor", x, constant(-1, x.dtype)),
    "shl": partial(_shift, True),
    "shr": partial(_shift, False),
    **{name: partial(compare, name) for name in _PREDICATES},
    "select": FunctionBuilder.select,
    "larger": partial(_extreme, "max"),
    "smaller": partial(_extreme, "min"),
    "abs": _intrinsic("fabs"),
    **{name: _intrinsic(name) for name in ("sqrt", "copysign", "floor", "ceil", "trunc", "rint")},
    **{name: partial(_libm, name) for name in LIBM},
    "opaque": lambda builder, x: builder.emit(f"freeze {x.typed}", x.dtype),
    "round_to_half": _round_to_half,
    "multiply_add": lambda builder, total, a, b: builder.intrinsic("fmuladd", a, b, total),
    "add_int16_products": partial(_add_terms, "int16", "int16"),
    "add_int8_products": _add_int8_products,
    "add_bfloat16_products": partial(_x86, "avx512bf16.dpbf16ps", "bfloat16"),
}
"""Each takes a builder and the arguments. The dtype of its result follows from theirs."""

RETYPING: dict[str, Callable[[FunctionBuilder, Value, str], Value]] = {
    "convert": convert,
    "bitcast": lambda builder, x, dtype: builder.cast("bitcast", x, dtype),
    "power_of_two": power_of_two,
}
"""Each takes a builder, one argument, and the dtype of the result."""
