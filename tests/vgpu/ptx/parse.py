"""PTX text -> variables, functions and nested blocks of instructions."""

import re
from dataclasses import dataclass, field


class Unsupported(Exception):
    """PTX that vgpu cannot run. The message names the construct."""


BITS = {f"{k}{n}": n for k in "bus" for n in (8, 16, 32, 64)}
BITS.update(f16=16, bf16=16, f16x2=32, bf16x2=32, tf32=32, f32=32, f64=64, pred=8)
BITS.update(e4m3x2=16, e5m2x2=16)
SPACES = ("reg", "param", "local", "shared", "global", "const")
LINKAGE = (".visible", ".extern", ".weak", ".common")

COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|//[^\n]*|/\*.*?\*/', re.S)
TOKEN = re.compile(
    r'"(?:[^"\\]|\\.)*"|\d+\.\d*(?:[eE][-+]?\d+)?|\.\w+|[%$\w][$\w.]*(?:::[\w.]+)*|\S'
)
LINE_DIRECTIVES = (".loc", ".file", ".target", ".address_size")


@dataclass(eq=False)
class Var:
    name: str
    space: str
    type: str
    align: int
    count: int  # array elements; 0 for an unsized array
    lanes: int = 1  # .v2 / .v4
    numbered: int = 0  # %r<N>
    init: list = None  # one token list per element
    linkage: str = ""
    unit: dict = None  # names private to the PTX file it came from

    @property
    def size(self):
        return self.count * self.lanes * BITS[self.type] // 8


@dataclass
class Instr:
    op: str
    mods: list
    args: list  # str, or (kind, items) with kind one of { ( [ |
    guard: str
    line: int


@dataclass
class Block:
    vars: list = field(default_factory=list)
    labels: list = field(default_factory=list)
    tables: dict = field(default_factory=dict)  # .branchtargets
    items: list = field(default_factory=list)  # Instr, Block or label name


@dataclass(eq=False)
class Func:
    name: str
    entry: bool
    results: list
    params: list
    limits: dict
    body: Block
    linkage: str
    unit: dict


def integer(text):
    text = text.rstrip("U")
    return int(text, 8) if re.fullmatch(r"-?0\d+", text) else int(text, 0)


class Parser:
    def __init__(self, text):
        text = COMMENT.sub(lambda m: m[0] if m[0][0] == '"' else "\n" * m[0].count("\n"), text)
        self.tokens, self.lines, self.at = [], [], 0
        in_section = False
        for number, line in enumerate(text.split("\n"), 1):
            if in_section or line.lstrip().startswith(".section"):
                in_section = "}" not in line
                continue
            found = TOKEN.findall(line)
            if found and found[0] not in LINE_DIRECTIVES:
                self.tokens += found
                self.lines += [number] * len(found)
        self.tokens.append("")
        self.unit = {}

    def peek(self, ahead=0):
        return self.tokens[self.at + ahead]

    def take(self):
        token = self.tokens[self.at]
        if not token:
            raise Unsupported("PTX ends in the middle of a statement")
        self.at += 1
        return token

    def accept(self, token):
        found = self.peek() == token
        self.at += found
        return found

    def expect(self, token):
        if not self.accept(token):
            raise Unsupported(
                f"line {self.lines[self.at - 1]}: expected '{token}', found '{self.peek()}'"
            )

    def until(self, end):
        tokens = []
        while not self.accept(end):
            tokens.append(self.take())
        return tokens

    def module(self):
        """Every top-level Var and Func. Each .version starts a new file."""
        found = []
        while self.peek():
            if self.accept(".version"):
                self.take()
                self.unit = {}
            elif self.accept(".pragma"):
                self.until(";")
            elif not self.accept(";"):
                linkage = self.take() if self.peek() in LINKAGE else ""
                if self.peek() in (".entry", ".func"):
                    found.append(self.function(linkage))
                else:
                    found += self.variables(linkage)
        return found

    def variables(self, linkage="", single=False):
        space = type_ = None
        align, lanes = 0, 1
        pointee = False
        while self.peek().startswith("."):
            word = self.take()[1:]
            if word == "align":
                value = integer(self.take())
                align = align if pointee else value
            elif word == "ptr":
                pointee = True
            elif word in SPACES:
                space = space or word
            elif word in BITS:
                type_ = word
            elif word in ("v2", "v4"):
                lanes = int(word[1])
            elif word == "attribute":
                self.until(")")
            else:
                raise Unsupported(f"line {self.lines[self.at]}: directive .{word}")
        if not (space and type_):
            raise Unsupported(f"line {self.lines[self.at]}: cannot parse '{self.peek()}'")
        found = []
        while True:
            var = Var(
                self.take(),
                space,
                type_,
                align or lanes * BITS[type_] // 8,
                1,
                lanes,
                linkage=linkage,
                unit=self.unit,
            )
            if self.accept("<"):
                var.numbered = integer(self.until(">")[0])
            while self.accept("["):
                var.count *= integer("".join(self.until("]")) or "0")
            if self.accept("="):
                var.init = self.initializer()
                var.count = var.count or len(var.init)
            found.append(var)
            if single or not self.accept(","):
                return found

    def initializer(self):
        elements = [[]]
        while self.peek() != ";":
            token = self.take()
            if token == ",":
                elements.append([])
            elif token not in "{}":
                elements[-1].append(token)
        return [e for e in elements if e]

    def parameters(self):
        found = []
        if self.accept("("):
            while not self.accept(")"):
                found += self.variables(single=True)
                self.accept(",")
        return found

    def function(self, linkage):
        entry = self.take() == ".entry"
        results, name, params, limits = self.parameters(), self.take(), self.parameters(), {}
        while self.peek().startswith("."):
            values = limits.setdefault(self.take()[1:], [])
            while self.peek()[0].isdigit():
                values.append(integer(self.take()))
                self.accept(",")
        body = self.block() if self.accept("{") else None
        return Func(name, entry, results, params, limits, body, linkage, self.unit)

    def block(self):
        block = Block()
        while not self.accept("}"):
            if self.accept(";"):
                pass
            elif self.accept("{"):
                block.items.append(self.block())
            elif self.accept(".pragma"):
                self.until(";")
            elif self.peek().startswith("."):
                block.vars += self.variables()
            elif self.peek(1) == ":":
                name = self.take()
                self.take()
                if self.peek() in (".callprototype", ".calltargets", ".branchtargets"):
                    block.tables[name] = self.until(";")[1::2]
                else:
                    block.labels.append(name)
                    block.items.append(name)
            else:
                block.items.append(self.instruction())
        return block

    def instruction(self):
        line = self.lines[self.at]
        guard = self.operand() if self.accept("@") else None
        op, *mods = self.take().split(".")
        while self.peek().startswith("."):
            mods.append(self.take()[1:])
        return Instr(op, mods, self.operands(";"), guard, line)

    def operands(self, end):
        found = []
        while not self.accept(end):
            found.append(self.operand())
            self.accept(",")
        return found

    def operand(self):
        token = self.take()
        if token in "{(":
            return token, self.operands("}" if token == "{" else ")")
        if token == "[":
            base, *offset = self.until("]")
            return "[", [base, self.offset(offset)]
        if token in "-!":
            token += self.take()
        if self.accept("|"):
            return "|", [token, self.take()]
        if self.accept("+"):
            return "+", [token, integer(self.operand())]
        return token

    def offset(self, tokens):
        try:
            return sum(integer(term) for term in "".join(tokens).split("+") if term)
        except ValueError:
            raise Unsupported(
                f"line {self.lines[self.at]}: address offset '{''.join(tokens)}'"
            ) from None
