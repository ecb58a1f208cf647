"""Links parsed PTX and writes the C source and the manifest that the driver reads."""

import re
import struct
from collections import Counter

from .ops import translate
from .parse import BITS, Block, Func, Instr, Parser, Unsupported, Var, integer
from .values import ctype, literal, reinterpret

SPECIAL = {
    f"%{name}.{axis}": f"t->{name}[{i}]"
    for name in ("tid", "ntid", "ctaid", "nctaid")
    for i, axis in enumerate("xyz")
}
SPECIAL.update(
    {
        "%laneid": "LANE",
        "%warpid": "(t->index/32)",
        "%nwarpid": "64",
        "WARP_SZ": "32",
        "%smid": "0",
        "%nsmid": "1",
        "%gridid": "0",
        "%lanemask_eq": "(1u<<LANE)",
        "%lanemask_lt": "((1u<<LANE)-1)",
        "%lanemask_le": "((2u<<LANE)-1)",
        "%lanemask_gt": "(~((2u<<LANE)-1))",
        "%lanemask_ge": "(~((1u<<LANE)-1))",
        "%clock": "vg_clock()",
        "%clock64": "vg_clock()",
        "%globaltimer": "vg_clock()",
        "%dynamic_smem_size": "t->dynamic_smem",
        "%total_smem_size": "t->total_smem",
    }
)
# Functions that the real driver or libcudadevrt would supply.
BUILTINS = (
    "vprintf",
    "malloc",
    "free",
    "__assertfail",
    "cudaCGGetIntrinsicHandle",
    "cudaCGSynchronize",
)
FUNCTION_BASE = 0x1000  # a function's address is this plus its index


def is_bare_sum(ins):
    return ins.op in ("add", "sub") and len(ins.mods) == 1


def names_in(node, wanted=lambda ins: True):
    """Every name that the instructions of a block mention, once for each mention."""
    if isinstance(node, str):
        yield node
    elif isinstance(node, Instr):
        yield from names_in(node.args) if wanted(node) else ()
    elif isinstance(node, (Block, list, tuple)):
        for item in node.items if isinstance(node, Block) else node:
            yield from names_in(item, wanted)


class Function:
    """Name lookup and C text for one PTX function. ops.py writes the instructions."""

    def __init__(self, module, func):
        self.module, self.func = module, func
        self.scopes, self.scope_count = [], 0
        self.decls, self.prologue, self.code = {}, [], []
        self.frame = {}  # Var -> offset in this call's local memory
        self.frame_size = 0
        self.callees, self.shared = set(), set()
        self.needs_fiber = False
        self.products = {}  # register -> the factors of the bare mul that set it, since the last label or branch
        self.mentions = Counter(names_in(func.body))
        self.mentions_in_sums = Counter(names_in(func.body, is_bare_sum))
        self.formals = func.results + func.params
        self.block(Block(vars=self.formals, items=[func.body]))

    def block(self, block):
        self.scope_count += 1
        self.scopes.append((self.scope_count, {v.name: v for v in block.vars}, block))
        for item in block.items:
            if isinstance(item, Block):
                self.block(item)
            elif isinstance(item, Instr):
                self.instruction(item)
            else:
                self.products.clear()
                self.code.append(self.label(item) + ":;")
        self.scopes.pop()

    def instruction(self, ins):
        try:
            text = translate(self, ins)
        except (Unsupported, LookupError, ValueError, TypeError) as error:
            name = ".".join([ins.op, *ins.mods])
            raise Unsupported(f"line {ins.line}: instruction '{name}': {error}") from error
        if ins.op == "bra":
            self.products.clear()
        guard = f"if({self.read(ins.guard, 'pred')})" if ins.guard else ""
        self.code.append(f"{guard}{{{text}}}")

    def label(self, name):
        for number, _, block in reversed(self.scopes):
            if name in block.labels:
                return f"L{number}_{block.labels.index(name)}"
        raise Unsupported(f"unknown label {name}")

    def branch_table(self, name):
        return next(b.tables[name] for _, _, b in reversed(self.scopes) if name in b.tables)

    def find(self, name):
        """(Var or Func or None, C identifier)."""
        base, _, part = name.partition(".")
        stem = base.rstrip("0123456789")
        for number, names, _ in reversed(self.scopes):
            var = names.get(base)
            if not var or var.numbered:
                var = names.get(stem)
                if not (var and stem != base and int(base[len(stem) :]) < var.numbered):
                    continue
            if var in self.formals:
                return var, f"a{self.formals.index(var)}"
            return var, f"v{number}_" + re.sub(r"\W", lambda m: f"_{ord(m[0]):x}", name)
        return self.module.find(name, self.func.unit), None

    def register(self, name):
        """(C lvalue, PTX type), or None when the name is not a register."""
        var, cname = self.find(name)
        if not (isinstance(var, Var) and var.space == "reg"):
            return None
        if var in self.formals:
            return f"(*({ctype(var.type)}*){cname})", var.type
        self.decls[cname] = f"{ctype(var.type)} {cname}=0;"
        return cname, var.type

    def is_vector(self, name):
        var = self.find(name)[0]
        return isinstance(var, Var) and var.lanes > 1 and "." not in name

    def parameter(self, name):
        """The C byte array behind a .param variable, or None."""
        var, cname = self.find(name)
        if not (isinstance(var, Var) and var.space == "param"):
            return None
        if var not in self.formals:
            self.decls[cname] = f"_Alignas(16) u8 {cname}[{var.size}];"
        return cname

    def address_of(self, name):
        """(C expression, state space) for a variable or function."""
        var, cname = self.find(name)
        if var is None:
            raise Unsupported(f"unknown name {name}")
        if isinstance(var, Func):
            return str(self.module.function_address(var)), "global"
        if var.space == "shared":
            slot = self.module.shared_slot(var)
            self.shared.add(slot)
            return f"VG_SHARED_ADDRESS({slot},{var.align if slot else 16})", "shared"
        if var.space in ("global", "const"):
            return f"t->vars[{self.module.variable_index(var)}]", "global"
        if var not in self.frame:
            self.frame[var] = -(-self.frame_size // var.align) * var.align
            self.frame_size = self.frame[var] + var.size
            if var.space == "param":  # its address is taken: work on a copy in local memory
                self.prologue.append(
                    f"COPY(vg_local(t,frame+{self.frame[var]},0),{self.parameter(name)},{var.size});"
                )
        return f"(frame+{self.frame[var]})", "local"

    def read(self, arg, type_):
        """C expression for an operand, as a value of the given PTX type."""
        if not isinstance(arg, str):
            if arg[0] == "{" and len(arg[1]) == 1:
                return self.read(arg[1][0], type_)
            if arg[0] != "+":
                raise Unsupported("a scalar operand was expected")
            return f"({self.read(arg[1][0], type_)}+{arg[1][1]})"
        if arg[0] == "!":
            return f"(!{self.read(arg[1:], 'pred')})"
        if arg[0].isdigit() or arg[0] == "-":
            return literal(arg, type_)
        if arg in SPECIAL:
            return f"(({ctype(type_)}){SPECIAL[arg]})"
        register = self.register(arg)
        if register:
            return reinterpret(*register, type_)
        return f"(({ctype(type_)}){self.address_of(arg)[0]})"

    def write(self, arg, type_, value):
        """C statement that stores a value of the given PTX type in a register."""
        if not isinstance(arg, str) and arg[0] == "{" and len(arg[1]) == 1:
            arg = arg[1][0]
        if arg == "_":
            return f"(void)({value});"
        register = isinstance(arg, str) and self.register(arg)
        if not register:
            raise Unsupported(f"{arg} is not a register")
        self.products.pop(register[0], None)
        return f"{register[0]}={reinterpret(f'(({ctype(type_)})({value}))', type_, register[1])};"

    def callee(self, name):
        """C expression for the function that a call instruction names."""
        if self.register(name):
            self.callees.add(None)
            return f"indirect(t,{self.read(name, 'u64')})"
        func = self.find(name)[0]
        if func is None and name in BUILTINS:
            self.needs_fiber |= name == "cudaCGSynchronize"
            return f"vg_{name}"
        if func is None:
            raise Unsupported(f"function {name} has no PTX definition")
        self.callees.add(func)
        return f"f{self.module.function_index(func)}"

    def source(self, cname):
        head = [
            f"{'' if self.func.entry else 'static '}void {cname}(VgThread*t,u8**a){{",
            "u32 carry=0;",
        ]
        head += [f"u8*a{i}=a[{i}];" for i in range(len(self.formals))]
        tail = "done:;"
        if self.frame:
            align = max(v.align for v in self.frame)
            head.append(f"u32 outer=t->local_top;u64 frame=vg_enter(t,{self.frame_size},{align});")
            tail += "t->local_top=outer;"
        return "\n".join([*head, *self.decls.values(), *self.prologue, *self.code, tail, "}"])


class Module:
    def __init__(self, text):
        self.public, self.kernels = {}, []
        self.functions, self.variables, self.shared = {}, {}, {}  # each: object -> index
        self.address_taken = set()
        for item in Parser(text).module():
            self.define(item)
        for item in self.kernels:
            self.function_index(item)
        self.bodies, self.variable_lines = {}, []
        self.translate_reachable()

    def define(self, item):
        if isinstance(item, Func):
            if not item.body:
                return
        elif item.linkage == ".extern" and (item.space != "shared" or item.count):
            return
        private = item.linkage in ("", ".extern")
        if (item.unit if private else self.public).setdefault(item.name, item) is not item:
            return
        if isinstance(item, Func):
            self.kernels += [item] * item.entry
        elif item.space != "shared":
            self.variable_index(item)

    def translate_reachable(self):
        done = 0
        while done < len(self.variables) or len(self.bodies) < len(self.functions):
            for var in list(self.variables)[done:]:
                self.describe_variable(var)
                done += 1
            for func in list(self.functions)[len(self.bodies) :]:
                self.bodies[func] = Function(self, func)

    def find(self, name, unit):
        return unit.get(name) or self.public.get(name)

    def function_index(self, func):
        return self.functions.setdefault(func, len(self.functions))

    def function_address(self, func):
        self.address_taken.add(func)
        return FUNCTION_BASE + self.function_index(func)

    def variable_index(self, var):
        return self.variables.setdefault(var, len(self.variables))

    def shared_slot(self, var):
        """Slot 0 is dynamic shared memory, which every unsized array aliases."""
        return self.shared.setdefault(var, len(self.shared) + 1) if var.count else 0

    def describe_variable(self, var):
        index, width, data, relocations = self.variables[var], BITS[var.type] // 8, bytearray(), []
        for tokens in var.init or ():
            text = "".join(tokens)
            pointer = re.fullmatch(
                r"(?:(0[xX]\w+)\()?(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(-?\d+))?\)?", text
            )
            if pointer:  # name, generic(name)+8, or one byte of either: 0xFF00(name)
                mask, name, addend = pointer.groups()
                shift = integer(mask).bit_length() - 8 if mask else 0
                target, value = self.find(name, var.unit), 0
                if isinstance(target, Func):
                    value = self.function_address(target) >> shift
                elif target and target.space in ("global", "const"):
                    relocations.append(
                        f"pointer {index} {len(data)} {width} {shift} {self.variable_index(target)} {addend or 0}"
                    )
                else:
                    raise Unsupported(f"initializer of {var.name} refers to {name}")
            elif text[:2].lower() in ("0f", "0d"):
                value = int(text[2:], 16)
            elif var.type in ("f32", "f64"):
                value = int.from_bytes(
                    struct.pack("<f" if width == 4 else "<d", float(text)), "little"
                )
            else:
                value = integer(text)
            data += (value % (1 << 8 * width)).to_bytes(width, "little")
        self.variable_lines += [
            f"variable {var.name} {var.space} {var.size} {data.hex() or '-'}",
            *relocations,
        ]

    def reachable(self, kernel):
        seen, todo = set(), [kernel]
        while todo:
            func = todo.pop()
            if func is None:
                todo += self.address_taken - seen
            elif func not in seen:
                seen.add(func)
                todo += self.bodies[func].callees
        return [self.bodies[f] for f in seen]

    def manifest(self):
        lines = sorted(self.variable_lines, key=lambda line: line.startswith("pointer"))
        for kernel in self.kernels:
            bodies = self.reachable(kernel)
            lines.append(
                f"kernel {kernel.name} f{self.functions[kernel]} {int(any(b.needs_fiber for b in bodies))}"
            )
            lines += [f"param {p.size} {p.align}" for p in kernel.params]
            used = set().union(*(b.shared for b in bodies))
            lines += [
                f"shared {slot} {v.name} {v.size} {v.align}"
                for v, slot in self.shared.items()
                if slot in used
            ]
            for name, values in kernel.limits.items():
                if name in ("maxntid", "reqntid"):
                    lines.append(" ".join(map(str, [name, *(values + [1, 1])[:3]])))
                elif name not in ("minnctapersm", "maxnctapersm", "maxnreg", "maxclusterrank"):
                    raise Unsupported(f"kernel directive .{name}")
        return "\n".join(lines) + "\n"

    def source(self):
        lines = ['#include "kernel.h"']
        lines += [
            f"static void f{i}(VgThread*,u8**);" for f, i in self.functions.items() if not f.entry
        ]
        cases = "".join(
            f"case {FUNCTION_BASE + i}:return f{i};"
            for f, i in self.functions.items()
            if f in self.address_taken and not f.entry
        )
        lines.append(
            f"static inline VgFunction indirect(VgThread*t,u64 p){{switch(p){{{cases}}}vg_trap(t,0);}}"
        )
        lines += [self.bodies[f].source(f"f{i}") for f, i in self.functions.items()]
        return "\n".join(lines) + "\n"
