"""The handler table, and the view of an instruction that handlers get."""

from ..parse import BITS, Unsupported

HANDLERS = {}
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
ROUNDING = {"rn": "VG_RN", "rz": "VG_RZ", "rm": "VG_RM", "rp": "VG_RP", "rna": "VG_RNA"}


def handles(*opcodes):
    def register(handler):
        HANDLERS.update(dict.fromkeys(opcodes, handler))
        return handler

    return register


class Op:
    """Handlers take() each modifier they honour; any left over is reported."""

    def __init__(self, fn, ins):
        self.fn, self.name, self.args, self.line, self.guard = (
            fn,
            ins.op,
            ins.args,
            ins.line,
            ins.guard,
        )
        self.types = [m for m in ins.mods if m in BITS]
        self.mods = [m for m in ins.mods if m not in BITS]
        self.type = self.types[-1] if self.types else None
        self.bits = BITS.get(self.type)

    def take(self, *names):
        for name in self.mods:
            if name in names:
                self.mods.remove(name)
                return name
        return None

    def ignore(self, *names):
        self.mods = [m for m in self.mods if m not in names]

    def src(self, index, type_=None):
        return self.fn.read(self.args[index], type_ or self.type)

    def sources(self, type_=None):
        return [self.src(i, type_) for i in range(1, len(self.args))]

    def result(self, value, type_=None):
        return self.fn.write(self.args[0], type_ or self.type, value)

    def items(self, index):
        """The members of a {vector} or a|b operand; a scalar is a list of one."""
        arg = self.args[index]
        if not isinstance(arg, str):
            return arg[1]
        if self.fn.is_vector(arg):
            return [f"{arg}.{axis}" for axis in "xyzw"[: self.fn.find(arg)[0].lanes]]
        return [arg]

    def site(self, size=1, *flags):
        """Line, access size and flags in one word (see abi.h)."""
        return "|".join([str(self.line << 8 | size.bit_length() - 1), *flags])


def half_format(type_):
    return "bf16" if type_.startswith("bf") else "f16"


def half_value(bits, type_, part=0):
    """One half-precision lane of an operand as a float."""
    return f"{half_format(type_)}_value({bits}>>{16 * part})"


def translate(fn, ins):
    if ins.op not in HANDLERS:
        raise Unsupported("unknown opcode")
    op = Op(fn, ins)
    text = HANDLERS[ins.op](op)
    if op.mods:
        raise Unsupported(f"unknown modifier .{op.mods[0]}")
    return text
