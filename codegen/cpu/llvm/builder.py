"""Writing LLVM instructions as text, on scalars and on vectors alike."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from symfx.util.dtypes import FLOATS, SIGNED, UNSIGNED

TYPES = {
    **{dtype: f"i{dtype.split('int')[1]}" for dtype in (*SIGNED, *UNSIGNED)},
    "bool": "i1",
    "float16": "half",
    "bfloat16": "bfloat",
    "float32": "float",
    "float64": "double",
    "pointer": "ptr",
}


class Value(NamedTuple):
    """An LLVM value. It is a vector of `lanes`, or with 0 a scalar, which all lanes share."""

    text: str
    dtype: str
    lanes: int = 0
    offsets: tuple[int, ...] = ()
    """If there are any, the value is a scalar index, to which each lane adds its own offset.

    Counters stay in this form through sums and multiples, so that loads see how their lanes lie.
    """

    @property
    def type(self) -> str:
        """LLVM's name for the type."""
        return type_of(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        """The value as an operand, with its type."""
        return f"{self.type} {self.text}"

    @property
    def width(self) -> int:
        """The number of lanes that differ, or 0."""
        return self.lanes or len(self.offsets)

    @property
    def is_float(self) -> bool:
        """Whether the dtype is a floating-point one."""
        return self.dtype in FLOATS

    @property
    def is_constant(self) -> bool:
        """Whether it is a literal, or a vector of them."""
        return not self.text.startswith("%") and not self.offsets

    @property
    def suffix(self) -> str:
        """How the name of an overloaded intrinsic spells the type."""
        element = self.dtype.replace("float", "f") if self.is_float else TYPES[self.dtype]
        return f"v{self.lanes}{element}" if self.lanes else element


def type_of(dtype: str, lanes: int) -> str:
    """LLVM's name for a scalar, or for a vector of so many lanes."""
    return f"<{lanes} x {TYPES[dtype]}>" if lanes else TYPES[dtype]


def constant(number: float, dtype: str) -> Value:
    """A literal. LLVM spells every float as the bits of a float64."""
    if dtype not in FLOATS:
        return Value(str(int(number)), dtype)
    bits = struct.pack(">d", number if number == number else math.nan)
    return Value(f"0x{bits.hex()}", dtype)


def constants(numbers: Sequence[int | None], dtype: str) -> Value:
    """A vector of integer literals. None leaves a lane undefined."""
    items = (f"{TYPES[dtype]} {'poison' if n is None else n}" for n in numbers)
    return Value(f"<{', '.join(items)}>", dtype, len(numbers))


class FunctionBuilder:
    """Collects the instructions of one function, and the declarations that it needs."""

    def __init__(self) -> None:
        self.lines = ["entry:"]
        self.block = "entry"
        self.declarations: dict[str, str] = {}
        self._count = 0
        self._defined_at: dict[str, int] = {}
        self._splats: dict[tuple[str, int], str] = {}

    def fresh(self, prefix: str = "%v") -> str:
        """Make a name for a value or a block."""
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self.lines.append(instruction)

    def emit(self, instruction: str, dtype: str, lanes: int = 0, name: str = "") -> Value:
        """Append an instruction, and return its result."""
        name = name or self.fresh()
        self._defined_at[name] = len(self.lines)
        self.lines.append(f"{name} = {instruction}")
        return Value(name, dtype, lanes)

    def start(self, block: str) -> None:
        """Begin a basic block."""
        self.lines.append(f"{block}:")
        self.block = block

    def slot(self, type: str) -> str:
        """Make room for a variable, which LLVM will move to registers."""
        name = self.fresh()
        self.lines[0] += f"\n{name} = alloca {type}"
        return name

    def binary(self, instruction: str, a: Value, b: Value, dtype: str = "") -> Value:
        """Append an instruction with two operands of one type, which the result has by default."""
        a, b = self.alike(a, b)
        return self.emit(f"{instruction} {a.typed}, {b.text}", dtype or a.dtype, a.lanes)

    def cast(self, instruction: str, x: Value, dtype: str, lanes: int | None = None) -> Value:
        """Append an instruction that changes the dtype, and perhaps the number of lanes."""
        (x,) = self.alike(x)
        lanes = x.lanes if lanes is None else lanes
        return self.emit(f"{instruction} {x.typed} to {type_of(dtype, lanes)}", dtype, lanes)

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        """Choose between two values, lane by lane."""
        lanes = max(condition.width, yes.width, no.width)
        yes, no = self.spread(yes, lanes), self.spread(no, lanes)
        return self.emit(f"select {condition.typed}, {yes.typed}, {no.typed}", yes.dtype, lanes)

    def call(
        self, name: str, result: Value | None, arguments: Sequence[Value], how: str = ""
    ) -> str:
        """Spell a call of an external function, whose result is like `result`, and declare that."""
        returned = "void" if result is None else result.type
        types = ", ".join(x.type for x in arguments)
        self.declarations[name] = f"declare {returned} @{name}({types})"
        return f"call {returned} @{name}({', '.join(x.typed for x in arguments)}) {how}"

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """Call one of LLVM's own functions, whose arguments and result have one type."""
        first, *others = self.alike(*arguments)
        text = self.call(f"llvm.{name}.{first.suffix}", first, [first, *others])
        return self.emit(text, first.dtype, first.lanes)

    def alike(self, *values: Value) -> list[Value]:
        """Make vectors of all of some values, if any of them differs between lanes."""
        lanes = max(x.width for x in values)
        return [self.spread(x, lanes) for x in values]

    def spread(self, x: Value, lanes: int) -> Value:
        """The value as a vector of `lanes`. A scalar is broadcast right where it was computed."""
        if x.lanes == lanes and not x.offsets:
            return x
        if x.offsets:
            return self.binary("add", x._replace(offsets=()), constants(x.offsets, x.dtype))
        if x.is_constant:
            return Value(f"splat ({x.typed})", x.dtype, lanes)
        if (x.text, lanes) not in self._splats:
            first = self.fresh()
            name = self._splats[x.text, lanes] = self.fresh()
            type = type_of(x.dtype, lanes)
            self.lines[self._defined_at.get(x.text, 0)] += (
                f"\n{first} = insertelement {type} poison, {x.typed}, i32 0"
                f"\n{name} = shufflevector {type} {first}, {type} poison, "
                f"<{lanes} x i32> zeroinitializer"
            )
        return Value(self._splats[x.text, lanes], x.dtype, lanes)

    def shuffle(self, lanes: Iterable[int | None], a: Value, b: Value | None = None) -> Value:
        """Make a vector from lanes of one vector, or of two whose lanes are numbered in a row."""
        mask = constants(list(lanes), "int32")
        other = f"{a.type} poison" if b is None else b.typed
        return self.emit(f"shufflevector {a.typed}, {other}, {mask.typed}", a.dtype, mask.lanes)

    def lane(self, x: Value, number: int) -> Value:
        """One lane of a vector."""
        return self.emit(f"extractelement {x.typed}, i32 {number}", x.dtype)

    def from_lanes(self, scalars: Sequence[Value]) -> Value:
        """Make a vector of some scalars."""
        vector = Value("poison", scalars[0].dtype, len(scalars))
        for number, x in enumerate(scalars):
            text = f"insertelement {vector.typed}, {x.typed}, i32 {number}"
            vector = self.emit(text, x.dtype, vector.lanes)
        return vector

    def with_lanes(self, whole: Value, part: Value, sources: dict[int, int]) -> Value:
        """Replace some lanes of a vector. `sources` gives for each the lane of `part` to take."""
        lanes = range(whole.lanes)
        placed = self.shuffle(map(sources.get, lanes), part)
        return self.shuffle((n + len(lanes) if n in sources else n for n in lanes), whole, placed)
