"""Loads, stores, atomics, address conversion and asynchronous copies."""

from ..parse import Unsupported
from ..values import FLOATS, ctype
from .base import HALVES, half_format, half_value, handles

SPACES = {
    "global": "global",
    "const": "global",
    "shared": "shared",
    "shared::cta": "shared",
    "local": "local",
    "param": "local",
    "param::entry": "local",
    "param::func": "local",
}
WINDOWS = {"global": "0", "shared": "VG_SHARED_WINDOW", "local": "VG_LOCAL_WINDOW"}
ORDERING = ("volatile", "relaxed", "acquire", "release", "acq_rel")
HINTS = (
    "weak",
    "cta",
    "gpu",
    "sys",
    "nc",
    "ca",
    "cg",
    "cs",
    "lu",
    "cv",
    "wb",
    "wt",
    "L1::no_allocate",
    "L2::64B",
    "L2::128B",
    "L2::256B",
    "L2::cache_hint",
    *(f"L{n}::evict_{when}" for n in (1, 2) for when in ("normal", "unchanged", "first", "last")),
)


def take_space(op):
    return SPACES.get(op.take(*SPACES), "generic")


def address(op, index, space):
    """(C expression, space): a named variable decides the space of a generic access."""
    kind, (base, offset) = op.args[index]
    if kind != "[":
        raise Unsupported("an address was expected")
    if base[0].isdigit() or op.fn.register(base):
        value = op.fn.read(base, "u64")
    else:
        value, space = op.fn.address_of(base)
    return f"{value}+{offset}ll", space


def generic_address(op, index, space):
    value, space = address(op, index, space)
    return (
        f"VG_SHARED_WINDOW+(u32)({value})"
        if space == "shared"
        else f"{WINDOWS.get(space, 0)}+{value}"
    )


def pointer(op, index, flags, stored="0"):
    """A function from an access size and an extra offset to the checked host pointer for a memory operand."""
    base, offset = op.args[index][1]
    space = take_space(op)
    op.ignore(*HINTS)
    if op.take(*ORDERING) and "VG_ATOMIC" not in flags:
        flags = [*flags, "VG_ATOMIC"]
    parameter = space == "local" and op.fn.parameter(base)
    if parameter:
        return lambda size, skip=0: f"{parameter}+{offset + skip}"
    value, space = address(op, index, space)
    extra = f",{stored}" if space in ("shared", "generic") else ""
    return lambda size, skip=0: f"vg_{space}(t,{value}+{skip},{op.site(size, *flags)}{extra})"


@handles("ld", "ldu")
def load(op):
    op.take("v2", "v4", "v8")
    outs = op.items(0)
    text = "vg_poll(t);" if set(op.mods) & set(ORDERING) else ""
    width, at = op.bits // 8, pointer(op, 1, [])
    used = [i for i, d in enumerate(outs) if d != "_" and op.fn.mentions[d] != 1]
    if 0 < len(used) < len(outs) and not op.fn.parameter(op.args[1][1][0]):
        # NVVM widens three loads to four even at the end of an array, so only the elements in use are checked.
        text += f"if(({address(op, 1, '')[0]})%{len(outs) * width}){at(len(outs) * width)};"
        text += "".join(
            f"{ctype(op.type)} e{i}=*({ctype(op.type)}*)({at(width, i * width)});" for i in used
        )
        return text + "".join(op.fn.write(outs[i], op.type, f"e{i}") for i in used)
    text += f"const {ctype(op.type)}*p=(void*)({at(len(outs) * width)});"
    return text + "".join(op.fn.write(d, op.type, f"p[{i}]") for i, d in enumerate(outs))


@handles("st")
def store(op):
    op.take("v2", "v4", "v8")
    values = [op.fn.read(s, op.type) for s in op.items(1)]
    target = pointer(op, 0, ["VG_WRITE"], "v")(len(values) * op.bits // 8)
    return f"{ctype(op.type)} v[]={{{','.join(values)}}};COPY({target},v,sizeof v);"


ATOMIC = {
    "add": "old+b",
    "and": "old&b",
    "or": "old|b",
    "xor": "old^b",
    "exch": "b",
    "cas": "old==b?c:old",
    "min": "old<b?old:b",
    "max": "old>b?old:b",
    "inc": "old>=b?0:old+1",
    "dec": "old==0||old>b?b:old-1",
}


@handles("atom", "red")
def atomic(op):
    first = int(op.name == "atom")
    kind, type_ = op.take(*ATOMIC), op.type
    value = ATOMIC[kind]
    count = len(op.items(first + 1))
    op.ignore("noftz", "v2", "v4")
    if type_ in HALVES + FLOATS and kind not in ("add", "exch"):
        raise Unsupported(f"{kind} of floating-point values")
    if type_ in HALVES:
        value = "|".join(
            f"vg_narrow((f64){half_value('old', type_, i)}+{half_value('b', type_, i)},"
            f"VG_{half_format(type_).upper()},VG_RN,0)<<{16 * i}"
            for i in range(op.bits // 16)
        )
    elif type_ == "f32" and kind == "add" and "shared" not in op.mods:
        value = "ftz_f32(ftz_f32(old)+ftz_f32(b))"
    text = "vg_poll(t);" if kind == "cas" else ""
    text += f"{ctype(type_)}*p={pointer(op, first, ['VG_WRITE', 'VG_ATOMIC'])(count * op.bits // 8)},old,b,c;"
    if kind == "cas":
        text += f"c={op.src(first + 2)};"
    for i, source in enumerate(op.items(first + 1)):
        text += f"b={op.fn.read(source, type_)};old=p[{i}];p[{i}]={value};"
        if first:
            text += op.fn.write(op.items(0)[i], type_, "old")
    return text


@handles("cvta")
def convert_address(op):
    sign = "-" if op.take("to") else "+"
    return op.result(f"{op.src(1)}{sign}{WINDOWS[take_space(op)]}")


@handles("isspacep")
def test_space(op):
    space, window = take_space(op), f"({op.src(1, 'u64')}>>32<<32)"
    if space == "global":
        return op.result(f"{window}!=VG_SHARED_WINDOW&&{window}!=VG_LOCAL_WINDOW", "pred")
    return op.result(f"{window}=={WINDOWS[space]}", "pred")


@handles("membar", "fence", "prefetch", "prefetchu")
def no_effect(op):
    """Threads run one at a time, so every access is already ordered."""
    op.ignore("gl", "sc", "L1", "L2", "global", "local", *ORDERING, *HINTS)
    return ""


@handles("cp")
def copy_async(op):
    if not op.take("async") or "bulk" in op.mods or "mbarrier" in op.mods:
        raise Unsupported("only cp.async with commit and wait groups is implemented")
    if op.take("commit_group"):
        return "vg_async_commit(t);"
    if op.take("wait_all"):
        return "vg_async_commit(t);vg_async_wait(t,0);"
    if op.take("wait_group"):
        return f"vg_async_wait(t,{op.src(0, 'u32')});"
    size = filled = int(op.args[2], 0)
    if len(op.args) - ("L2::cache_hint" in op.mods) > 3:
        register = op.fn.register(op.args[3])
        filled = (
            f"{op.src(3, 'pred')}?0:{size}"
            if register and register[1] == "pred"
            else op.src(3, "u32")
        )
    op.ignore("shared", "shared::cta", "global", *HINTS)
    return f"vg_async_copy(t,{address(op, 0, 'shared')[0]},{address(op, 1, 'global')[0]},{op.site(size)},{filled});"
