"""The statement IR: the loops, branches, assignments and stores of a kernel's code.

Emitters build it, and every expression in it has a dtype. `printer` shows it as Python, which Numba
compiles for CUDA. The CPU translates it to LLVM itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from symfx.graph import Variable
from symfx.ir.scalar import COMPARISONS


def _operator(function: str) -> Callable[[Expr, Expr | int], Expr]:
    return lambda self, other: call(function, self, other)


class Expr:
    """An expression. Its `//` and `%` are for indices, which are not negative."""

    __slots__ = ()
    dtype: str
    """The dtype of the value; or for a pointer, that of the elements."""

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __floordiv__ = _operator("quotient")
    __mod__ = _operator("remainder")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    __lt__ = _operator("lt")
    eq = _operator("eq")
    ne = _operator("ne")

    def __getitem__(self, index: Expr | int) -> Element:
        return Element(self, as_expr(index), self.dtype)

    def to(self, dtype: str) -> Expr:
        """The value converted to a dtype other than bool."""
        return self if dtype == self.dtype else Call("convert", (self,), dtype)

    def view(self, dtype: str) -> Expr:
        """The same bits as another dtype of the same size."""
        return Call("bitcast", (self,), dtype)

    def shifted(self, index: Expr | int, dtype: str | None = None) -> Expr:
        """A pointer to `self[index]`, through which elements of `dtype` are read."""
        return Call("pointer", (self, as_expr(index)), dtype or self.dtype)


@dataclass(slots=True, eq=False)
class Name(Expr):
    """A parameter, a loop's counter or a local variable."""

    text: str
    dtype: str


@dataclass(slots=True, eq=False)
class Literal(Expr):
    """A number."""

    value: float
    dtype: str


@dataclass(slots=True, eq=False)
class Element(Expr):
    """One element in memory."""

    pointer: Expr
    index: Expr
    dtype: str


@dataclass(slots=True, eq=False)
class Call(Expr):
    """An `Opcode` of the scalar IR, or one of a target's further functions, applied to arguments."""

    function: str
    arguments: tuple[Expr, ...]
    dtype: str


def as_expr(value: Expr | int, dtype: str = "int64") -> Expr:
    """Make a literal of a number, and leave an expression as it is."""
    return value if isinstance(value, Expr) else Literal(int(value), dtype)


_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "quotient": 1, "shl": 0}


def call(function: str, first: Expr, *others: Expr | int) -> Expr:
    """Apply a function to arguments of one dtype. An integer operand without effect is left out."""
    rest = [as_expr(other, first.dtype) for other in others]
    if "int" in first.dtype and function in _IDENTITY:
        (second,) = rest
        if isinstance(second, Literal) and second.value == _IDENTITY[function]:
            return first
        if function == "add" and isinstance(first, Literal) and first.value == 0:
            return second
    return Call(function, (first, *rest), "bool" if function in COMPARISONS else first.dtype)


def smaller(a: Expr, b: Expr | int) -> Expr:
    """The smaller of two integers."""
    return call("smaller", a, b)


def larger(a: Expr, b: Expr | int) -> Expr:
    """The larger of two integers."""
    return call("larger", a, b)


def choose(condition: Expr, yes: Expr, no: Expr | int) -> Expr:
    """One of two values, both of which are computed."""
    return Call("select", (condition, yes, as_expr(no, yes.dtype)), yes.dtype)


def parts_of(total: Expr, each: Expr | int) -> Expr:
    """How many parts of `each` it takes to hold `total`."""
    return (total + (each - 1)) // each


@dataclass(slots=True)
class Let:
    """Gives a value a name, for the rest of the block."""

    target: Name
    value: Expr


@dataclass(slots=True)
class Declare:
    """Makes a variable that may change, and gives it its first value."""

    target: Name
    value: Expr


@dataclass(slots=True)
class Assign:
    """Changes a variable, or an element in memory."""

    target: Name | Element
    value: Expr


@dataclass(slots=True)
class Accumulate:
    """Takes a term into a variable, in an order that is left open. `kind` is a key of `COMBINE`.

    A boolean term of an integer sum counts as 0 or 1.
    """

    target: Name
    kind: str
    value: Expr


@dataclass(slots=True)
class Invoke:
    """Calls a function for its effect."""

    function: str
    arguments: Sequence[Expr]


@dataclass(slots=True)
class Return:
    """Leaves the kernel."""


@dataclass(slots=True)
class For:
    """A loop over `range(start, stop)`."""

    counter: Name
    start: Expr
    stop: Expr
    body: list[Code] = field(default_factory=list)


@dataclass(slots=True)
class VectorFor:
    """A loop over `range(start, stop)`, which does `lanes` independent iterations at once.

    If it `has_rest`, the iterations that fill no vector follow one by one. `inner` may give the
    counter and the extent of a short loop within it, all of whose iterations get lanes too.

    The bounds of a loop in its body, and the condition of a branch, must be the same in all lanes.
    Only `Accumulate` may change a variable from outside.
    """

    counter: Name
    start: Expr
    stop: Expr
    lanes: int
    has_rest: bool
    inner: tuple[Name, int] | None = None
    body: list[Code] = field(default_factory=list)


@dataclass(slots=True)
class If:
    """A branch."""

    condition: Expr
    body: list[Code] = field(default_factory=list)


@dataclass(slots=True)
class Verbatim:
    """A line of Numba CUDA, for what only a GPU has. With a `body`, it is that block's header."""

    text: str
    body: list[Code] = field(default_factory=list)


Nest = For | VectorFor | If | Verbatim
"""The statements that have a body."""

Code = Let | Declare | Assign | Accumulate | Invoke | Return | Nest
"""Any statement."""


def statements_in(body: Sequence[Code]) -> Iterator[Code]:
    """Yield the statements of a block, and of all the blocks within it."""
    for statement in body:
        yield statement
        if isinstance(statement, Nest):
            yield from statements_in(statement.body)


class Parameter(NamedTuple):
    """A parameter of generated code: a pointer to elements of `dtype`, or else an int64."""

    name: str
    dtype: str | None
    value: Variable | int
    """The buffer, or the integer. For a pointer, an integer is an offset in the CPU's workspace."""


class Routine(NamedTuple):
    """A function that many kernels invoke. The values of its parameters mean nothing."""

    name: str
    parameters: list[Parameter]
    body: list[Code]
