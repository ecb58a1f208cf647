"""Integer, bit and floating-point arithmetic, comparison and selection."""

from ..parse import BITS, Unsupported
from ..values import FLOATS
from .base import HALVES, ROUNDING, half_format, half_value, handles

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
APPROXIMATE = {
    "sin": "__builtin_sin({})",
    "cos": "__builtin_cos({})",
    "lg2": "__builtin_log2({})",
    "ex2": "__builtin_exp2({})",
    "tanh": "__builtin_tanh({})",
    "rsqrt": "1.0/__builtin_sqrt({})",
}


@handles(
    "add",
    "sub",
    "mul",
    "mad",
    "fma",
    "div",
    "rem",
    "abs",
    "neg",
    "min",
    "max",
    "rcp",
    "sqrt",
    "copysign",
    "addc",
    "subc",
    "madc",
    *APPROXIMATE,
)
def arithmetic(op):
    if op.type in FLOATS:
        return floating(op)
    return half(op) if op.type in HALVES else whole(op)


def extremum(op, a, b, type_):
    return f"{op.name}_nan({a},{b})" if "NaN" in op.mods else f"{op.name}_{type_}({a},{b})"


def contracted(op):
    """A mul, add or sub with no modifier. Like the assembler, this fuses a product that only sums read."""
    fn, (a, b) = op.fn, op.sources()
    if op.name == "mul":
        factors = [f"factor{len(fn.code)}{side}" for side in "ab"]
        fn.decls.update({name: f"{op.type} {name};" for name in factors})
        text = f"{factors[0]}={a};{factors[1]}={b};" + op.result(f"{a}*{b}")
        out = op.items(0)[0]
        if not op.guard and fn.mentions_in_sums[out] == fn.mentions[out] - 1:
            fn.products[fn.register(out)[0]] = factors
        return text
    left, right = (
        fn.products.get((fn.register(s) or [None])[0]) if isinstance(s, str) else None
        for s in op.args[1:]
    )
    fma, sign = "__builtin_fma" + "f" * (op.type == "f32"), INFIX[op.name]
    if left:
        return op.result(f"{fma}({left[0]},{left[1]},{sign}({b}))")
    return op.result(f"{fma}({sign}{right[0]},{right[1]},{a})" if right else a + sign + b)


def floating(op):
    if op.name in ("mul", "add", "sub") and not op.mods:
        return contracted(op)
    name, type_ = "fma" if op.name == "mad" else op.name, op.type
    suffix = "f" if type_ == "f32" else ""
    ftz, approx, mode = op.take("ftz"), op.take("approx", "full"), op.take("rn", "rz", "rm", "rp")
    x = [f"ftz_{type_}({s})" if ftz else s for s in op.sources()]
    if name == "rcp":
        name, x = "div", [f"({type_})1", x[0]]
    if mode and mode != "rn":
        value = f"vg_rounded_{type_}(VG_{name.upper()},{ROUNDING[mode]},{','.join((x + ['0', '0'])[:3])})"
    elif op.name == "div" and approx == "approx":
        value = f"div_approx({x[0]},{x[1]})"
    elif name in INFIX:
        value = x[0] + INFIX[name] + x[1]
    elif name in APPROXIMATE:
        value = APPROXIMATE[name].format(x[0])
    elif name in ("min", "max"):
        value = x[0]
        for other in x[1:]:
            value = extremum(op, value, other, type_)
        op.take("NaN")
    elif name == "neg":
        value = f"-{x[0]}"
    else:
        builtin = {"fma": "fma", "sqrt": "sqrt", "abs": "fabs", "copysign": "copysign"}[name]
        value = f"__builtin_{builtin}{suffix}({','.join(x[::-1] if name == 'copysign' else x)})"
    if ftz:
        value = f"ftz_{type_}({value})"
    if ftz and approx and type_ == "f64":  # these two instructions produce only the upper word
        value = f"as_f64(f64_bits({value})>>32<<32)"
    return op.result(f"saturate({value})" if op.take("sat") else value)


def half(op):
    """Computed in double and rounded once."""
    pair, form = op.type.endswith("x2"), half_format(op.type)
    op.ignore("rn", "approx")
    ftz, sat, relu = op.take("ftz"), op.take("sat"), op.take("relu")
    flush = (lambda bits: f"ftz_{form}({bits})") if ftz else (lambda bits: bits)
    parts = []
    for part in range(1 + pair):
        x = [f"(f64){form}_value({flush(f'{s}>>{16 * part}')})" for s in op.sources()]
        if op.name in ("min", "max"):
            value = extremum(op, *x, "f64")
        elif op.name in APPROXIMATE:
            value = APPROXIMATE[op.name].format(x[0])
        else:
            value = {
                "add": "{}+{}",
                "sub": "{}-{}",
                "mul": "{}*{}",
                "fma": "sum_to_odd({}*{},{})",
                "neg": "-{}",
                "abs": "__builtin_fabs({})",
            }[op.name].format(*x)
        if sat or relu:
            value = f"{'saturate' if sat else 'relu'}({value})"
        parts.append(f"(u32){flush(f'vg_narrow({value},VG_{form.upper()},VG_RN,0)')}<<{16 * part}")
    op.take("NaN")
    return op.result("|".join(parts))


def whole(op):
    name, type_, bits = op.name, op.type, op.bits
    signed = type_[0] == "s"
    wide = f"{'s' if signed else 'u'}{2 * bits}"
    a = op.src(1)
    if name in ("abs", "neg"):
        return op.result(f"-{a}" if name == "neg" else f"{a}<0?-{a}:{a}")
    b = op.src(2)
    if name in ("min", "max"):
        value = f"({a}{'<' if name == 'min' else '>'}{b}?{a}:{b})"
        return op.result(f"{value}<0?0:{value}" if op.take("relu") else value)
    if name in ("div", "rem"):  # neither traps on a GPU
        overflow = f"{b}==-1?{f'-{a}' if name == 'div' else 0}:" if signed else ""
        return op.result(f"{b}==0?-1:{overflow}{a}{'/' if name == 'div' else '%'}{b}")
    if name in ("mul", "mad", "madc"):
        part = op.take("lo", "hi", "wide")
        product = f"({wide}){a}*{b}"
        type_ = wide if part == "wide" else type_
        a = f"(({type_})({ {'lo': f'{a}*{b}', 'hi': f'{product}>>{bits}', 'wide': product}[part] }))"
        if name == "mul":
            return op.result(a, type_)
        b = op.src(3, type_)
    elif name not in ("add", "sub", "addc", "subc"):
        raise Unsupported("not defined for integers")
    sign = "-" if name.startswith("sub") else "+"
    if op.take("sat"):
        return op.result(f"clamp((s64){a}{sign}{b},-0x80000000ll,0x7fffffff)")
    carry_in, carry_out = name.endswith("c"), op.take("cc")
    if carry_in or carry_out:
        text = f"u128 r=(u128)(u{bits}){a}{sign}(u{bits}){b}{sign}{'carry' if carry_in else 0};"
        return text + (f"carry=r>>{bits}&1;" if carry_out else "") + op.result("r")
    return op.result(a + sign + b, type_)


@handles("mul24", "mad24")
def multiply24(op):
    a, b, *c = op.sources()
    product = f"(s64)({a}<<8>>8)*({b}<<8>>8)>>{16 if op.take('lo', 'hi') == 'hi' else 0}"
    return op.result("+".join([f"({product})", *c]))


@handles("sad")
def absolute_difference(op):
    return op.result("({0}<{1}?{1}-{0}:{0}-{1})+{2}".format(*op.sources()))


@handles("dp4a", "dp2a")
def dot_product(op):
    a, b, c = op.sources("u32")
    kind_a, kind_b = (t[0] for t in op.types)
    count, first = (4, 0) if op.name == "dp4a" else (2, 2 * (op.take("lo", "hi") == "hi"))
    width = 32 // count
    terms = [
        f"({kind_a}{width})({a}>>{width * i})*({kind_b}8)({b}>>{8 * (first + i)})"
        for i in range(count)
    ]
    return op.result("+".join([c, *terms]), "u32")


@handles("and", "or", "xor")
def logic(op):
    return op.result(INFIX[op.name].join(op.sources()))


@handles("not", "cnot")
def negation(op):
    return op.result(("!" if op.name == "cnot" or op.type == "pred" else "~") + op.src(1))


@handles("lop3")
def lookup(op):
    return op.result(f"lop3({','.join(op.sources())})")


@handles("shl", "shr")
def shift(op):
    a, n = op.src(1), op.src(2, "u32")
    if op.name == "shr" and op.type[0] == "s":
        return op.result(f"{a}>>({n}<{op.bits}?{n}:{op.bits - 1})")
    return op.result(f"{n}<{op.bits}?{a}{'<<' if op.name == 'shl' else '>>'}{n}:0")


@handles("shf")
def funnel_shift(op):
    a, b, c = op.sources()
    n = f"({c}>32?32:{c})" if op.take("clamp", "wrap") == "clamp" else f"({c}&31)"
    both = f"((u64){b}<<32|{a})"
    return op.result(f"{both}<<{n}>>32" if op.take("l", "r") == "l" else f"{both}>>{n}")


@handles("prmt")
def permute(op):
    a, b, c = op.sources()
    selectors = {
        "f4e": 0x6543_5432_4321_3210,
        "b4e": 0x0123_7012_6701_5670,
        "rc8": 0x3333_2222_1111_0000,
        "ecl": 0x3333_3222_3211_3210,
        "ecr": 0x3210_2210_1110_0000,
        "rc16": 0x3232_1010_3232_1010,
    }
    mode = op.take(*selectors)
    return op.result(f"prmt({a},{b},{f'{selectors[mode]}ull>>16*({c}&3)' if mode else c})")


@handles("popc", "clz", "brev", "bfind")
def bit_count(op):
    a = op.src(1)
    if op.name == "brev":
        return op.result(f"reverse_bits({a})>>{64 - op.bits}")
    if op.name == "popc":
        return op.result(f"__builtin_popcountll({a})", "u32")
    if op.name == "clz":
        return op.result(f"{op.bits - 1}-top_bit({a})", "u32")
    top = f"top_bit({a}<0?~{a}:{a})" if op.type[0] == "s" else f"top_bit({a})"
    return op.result(f"{top}<0?-1:{op.bits - 1}-{top}" if op.take("shiftamt") else top, "u32")


@handles("bfe")
def extract_field(op):
    signed = int(op.type[0] == "s")
    return op.result(f"bfe({op.src(1)},{op.src(2, 'u32')},{op.src(3, 'u32')},{op.bits},{signed})")


@handles("bfi")
def insert_field(op):
    return op.result(f"bfi({op.src(1)},{op.src(2)},{op.src(3, 'u32')},{op.src(4, 'u32')})")


@handles("bmsk", "szext")
def mask_or_extend(op):
    limit = "({0}>32?32:{0})" if op.take("clamp", "wrap") == "clamp" else "({0}&31)"
    a, n = op.src(1), limit.format(op.src(2, "u32"))
    if op.name == "bmsk":
        return op.result(f"bfi(-1,0,{limit.format(a)},{n})")
    return op.result(f"bfe({a},0,{n},32,{int(op.type[0] == 's')})")


@handles("testp")
def classify(op):
    tests = {
        "finite": "__builtin_isfinite({0})",
        "infinite": "__builtin_isinf({0})",
        "number": "{0}=={0}",
        "notanumber": "{0}!={0}",
        "normal": "__builtin_isnormal({0})||{0}==0",
        "subnormal": "__builtin_isfinite({0})&&!__builtin_isnormal({0})&&{0}!=0",
    }
    return op.result(tests[op.take(*tests)].format(op.src(1)), "pred")


ORDERED = {
    "eq": "{0}=={1}",
    "ne": "{0}!={1}",
    "lt": "{0}<{1}",
    "le": "{0}<={1}",
    "gt": "{0}>{1}",
    "ge": "{0}>={1}",
    "lo": "{0}<{1}",
    "ls": "{0}<={1}",
    "hi": "{0}>{1}",
    "hs": "{0}>={1}",
}
FLOATING = {
    **ORDERED,
    "ne": "{0}<{1}||{0}>{1}",
    "equ": "!({0}<{1}||{0}>{1})",
    "neu": "{0}!={1}",
    "ltu": "!({0}>={1})",
    "leu": "!({0}>{1})",
    "gtu": "!({0}<={1})",
    "geu": "!({0}<{1})",
    "num": "{0}=={0}&&{1}=={1}",
    "nan": "{0}!={0}||{1}!={1}",
}


@handles("setp", "set")
def compare(op):
    table = FLOATING if op.type in FLOATS + HALVES else ORDERED
    test, combine, ftz = table[op.take(*table)], op.take("and", "or", "xor"), op.take("ftz")
    pair, tests = op.type.endswith("x2"), []
    for part in range(1 + pair):
        x = [op.src(1), op.src(2)]
        if op.type in HALVES:
            x = [f"ftz_f16({s}>>{16 * part})" if ftz else f"({s}>>{16 * part})" for s in x]
            x = [half_value(s, op.type) for s in x]
        elif ftz:
            x = [f"ftz_{op.type}({s})" for s in x]
        tests.append(f"({test.format(*x)})")
    if not pair:
        tests.append("!" + tests[0])
    if combine:
        tests = [f"({t}){INFIX[combine]}{op.src(3, 'pred')}" for t in tests]
    text = f"_Bool p={tests[0]},q={tests[1]};"
    if op.name == "setp":
        return text + "".join(
            op.fn.write(d, "pred", v) for d, v in zip(op.items(0), "pq", strict=False)
        )
    out = op.types[0]
    true = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}.get(out.removesuffix("x2"))
    if pair:
        return text + op.result(f"(p?{true or 0xFFFF}u:0)|(q?{true or 0xFFFF}u<<16:0)", "u32")
    return text + op.result(f"p?{true or -1}:0", f"u{BITS[out]}")


@handles("selp")
def select(op):
    return op.result(f"{op.src(3, 'pred')}?{op.src(1)}:{op.src(2)}")


@handles("slct")
def select_by_sign(op):
    out = op.types[0]
    test = f"ftz_f32({op.src(3)})" if op.take("ftz") else op.src(3)
    return op.result(f"{test}>=0?{op.src(1, out)}:{op.src(2, out)}", out)
