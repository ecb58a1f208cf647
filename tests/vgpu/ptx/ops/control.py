"""Branches, calls, barriers and the instructions that a warp executes together."""

from ..parse import BITS, Unsupported
from ..values import ctype
from .base import handles
from .memory import generic_address, take_space


@handles("bra")
def branch(op):
    op.take("uni")
    return f"goto {op.fn.label(op.args[0])};"


@handles("brx")
def indexed_branch(op):
    op.ignore("idx", "uni")
    cases = "".join(
        f"case {i}:goto {op.fn.label(name)};"
        for i, name in enumerate(op.fn.branch_table(op.args[1]))
    )
    return f"switch({op.src(0, 'u32')}){{{cases}}}vg_trap(t,{op.site()});"


@handles("ret", "exit")
def leave(op):
    op.take("uni")
    if op.name == "ret" or op.fn.func.entry:
        return "goto done;"
    op.fn.needs_fiber = True
    return "vg_exit(t);"


@handles("trap", "brkpt")
def trap(op):
    return f"vg_trap(t,{op.site()});"


@handles("nanosleep")
def sleep(op):
    return "vg_poll(t);"


@handles("griddepcontrol")
def grid_dependency(op):
    return "t->early=0;" if op.take("wait", "launch_dependents") == "wait" else ""


@handles("call")
def call(op):
    """Every function takes an array of pointers: to its results, then to its arguments."""
    op.take("uni")
    fn, args = op.fn, list(op.args)
    results = args.pop(0)[1] if args[0][0] == "(" else []
    actuals = args[1][1] if len(args) > 1 and args[1][0] == "(" else []
    pointers = []
    for i, name in enumerate(results + actuals):
        register = fn.register(name)
        if register and i < len(results):
            pointers.append(f"(u8*)&{register[0]}")
        elif register:
            pointers.append(f"(u8*)&({ctype(register[1])}){{{register[0]}}}")
        else:
            pointers.append(fn.parameter(name) or f"(u8*)&(u64){{{fn.read(name, 'u64')}}}")
    return f"{fn.callee(args[0])}(t,(u8*[]){{{','.join(pointers + ['0'])}}});"


def collective(op, kind, mask, operands, variant="0"):
    """Operands go into t->x; results come back there once the whole group has arrived."""
    op.fn.needs_fiber = True
    op.ignore("sync", "aligned")
    text = "".join(f"t->x[{i}]={value};" for i, value in enumerate(operands))
    return text + f"vg_warp(t,{mask},VG_{kind},{variant},{op.site()});"


def results(op, type_="u32"):
    return "".join(op.fn.write(d, type_, f"t->x[{i}]") for i, d in enumerate(op.items(0)))


@handles("bar", "barrier")
def barrier(op):
    if op.take("warp"):
        return collective(op, "SYNCWARP", op.src(0, "u32"), [])
    op.fn.needs_fiber = True
    op.take("cta")
    flags = ["VG_ALIGNED"] if op.take("aligned") or op.name == "bar" else []
    kind = op.take("sync", "arrive", "red")
    if kind is None:
        raise Unsupported("cluster barriers are not implemented")
    if kind == "arrive":
        flags.append("VG_ARRIVE")
    args = op.args[1:-1] if kind == "red" else op.args
    number, count = ([op.fn.read(a, "u32") for a in args] + ["0"])[:2]
    vote = op.src(-1, "pred") if kind == "red" else "0"
    text = f"vg_barrier(t,{number},{count},{vote},{op.site(1, *flags)});"
    if kind == "red":
        value = {"popc": "t->x[0]", "and": "t->x[0]==t->x[1]", "or": "t->x[0]!=0"}[
            op.take("popc", "and", "or")
        ]
        text += op.result(value)
    return text


@handles("shfl")
def shuffle(op):
    mode = op.take("up", "down", "bfly", "idx").upper()
    *operands, mask = op.sources("u32")
    return collective(op, "SHUFFLE", mask, operands, f"VG_{mode}") + results(op)


@handles("vote")
def vote(op):
    mode = op.take("all", "any", "uni", "ballot")
    value = {
        "all": "t->x[0]==t->x[1]",
        "any": "t->x[0]!=0",
        "ballot": "t->x[0]",
        "uni": "t->x[0]==0||t->x[0]==t->x[1]",
    }[mode]
    return collective(op, "VOTE", op.src(2, "u32"), [op.src(1, "pred")]) + op.result(value)


@handles("match")
def match(op):
    value = op.src(1)
    every = int(op.take("any", "all") == "all")
    return collective(op, "MATCH", op.src(2, "u32"), [value, f"(u64){value}>>32"], every) + results(
        op
    )


@handles("redux")
def reduce(op):
    if op.type == "f32":
        raise Unsupported("redux of floats")
    kind = op.take("add", "min", "max", "and", "or", "xor").upper()
    if kind in ("MIN", "MAX") and op.type == "u32":
        kind = "U" + kind
    return collective(op, "REDUX", op.src(2, "u32"), [op.src(1)], f"VG_{kind}") + results(op)


@handles("activemask")
def active_mask(op):
    return collective(op, "ACTIVEMASK", "0", []) + results(op)


@handles("ldmatrix")
def load_matrix(op):
    if not op.take("m8n8"):
        raise Unsupported("only the m8n8 shape is implemented")
    variant = int(op.take("x1", "x2", "x4")[1]) | 8 * bool(op.take("trans"))
    text = f"u64 p={generic_address(op, 1, take_space(op))};"
    return text + collective(op, "LDMATRIX", "~0u", ["p", "p>>32"], variant) + results(op)


@handles("mma")
def matrix_multiply(op):
    shape = op.take("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")
    d, a, b, c = op.types if len(op.types) == 4 else [None] * 4
    if not (
        shape
        and op.take("row")
        and op.take("col")
        and d == c
        and {a, b} <= {"f16", "bf16", "tf32", "s8", "u8"}
    ):
        raise Unsupported("only m16n8 shapes of f16, bf16, tf32, s8 and u8 are implemented")
    fragments = [[op.fn.read(r, "b32") for r in op.items(i)] for i in (1, 2, 3)]
    depth = int(shape[6:]) * BITS[a] // 128  # registers in the B fragment
    if [len(f) for f in fragments[:2]] != [2 * depth, depth]:
        raise Unsupported("wrong fragment size")
    operands = [
        v for f, room in zip(fragments, (4, 2, 4), strict=False) for v in (f + ["0"] * room)[:room]
    ]
    variant = f"VG_MMA_VARIANT(VG_{a.upper()},VG_{b.upper()},VG_{c.upper()},{depth},{int(bool(op.take('satfinite')))})"
    return collective(op, "MMA", "~0u", operands, variant) + results(op, "b32")
