"""Printing the scalar IR as Numba source, for both targets.

A target's *template* writes a kernel's loops and its main reduction, and asks the emitter for the
expressions within. Each of those is printed once, in the outermost block where it can be. Users'
names never reach the code, so equal kernels have equal source and compile once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from symfx.graph import Variable
from symfx.ir.extent import DynamicDim
from symfx.ir.index import (
    COMBINE,
    RECURRENCE,
    SHORT,
    Affine,
    Bounded,
    Fold,
    Load,
    Quotient,
    RunningTotal,
    extent,
    neutral,
    trip_count,
)
from symfx.ir.scalar import (
    Argument,
    Bitcast,
    Const,
    Convert,
    Opcode,
    Operation,
    Scalar,
)
from symfx.util.dtypes import SIGNED, in_memory

from .kernel import Kernel, SideReduction

INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "and": "&", "or": "|",
    "xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
PREFIX = {"neg": "-", "not": "~"}


class Parameter(NamedTuple):
    """A parameter of generated code: a pointer to elements of `dtype`, or else an int64."""

    name: str
    dtype: str | None
    value: Variable | int
    """The buffer, or the integer. For a pointer, an integer is an offset in the CPU's workspace."""


class KernelSource(NamedTuple):
    """A kernel's code for one target, and what has to be known to run it."""

    parameters: list[Parameter]
    body: list[str]
    units: int
    """The number of independent pieces of work, for each of which the code is to be run."""
    scratch: int
    """The bytes that it needs of a thread's workspace, or of a block's shared memory."""
    label: str
    setup: str = ""
    """Source that goes before the definition."""

    def define(self, name: str, first: str, decorator: str = "") -> str:
        """Print the code as a function. `first` lists the parameters that say which units to do."""
        names = ", ".join([first, *(parameter.name for parameter in self.parameters)])
        body = "".join(f"{line}\n" for line in indented(self.body))
        return f"{self.setup}{decorator}def {name}({names}):\n{body}"

    @property
    def comment(self) -> str:
        """Two lines of comment, which say what the code computes and on which buffers."""
        buffers = []
        for name, _, value in self.parameters:
            if isinstance(value, Variable):
                buffers.append(f"{name}={value.name or ''}{list(value.static_shape)}")
        return as_comment(self.label) + as_comment(" ".join(buffers))


def as_comment(text: str) -> str:
    """Make text one line of comment. It may hold users' names, so it is escaped."""
    return f"# {ascii(text)[1:-1]}\n"


def indented(lines: Sequence[str]) -> list[str]:
    """Indent lines of source by one level."""
    return [f"    {line}" for line in lines]


@dataclass
class Scope:
    """An open block of source: its lines so far, and the expressions that have a name in it."""

    lines: list[str] = field(default_factory=list)
    names: dict[Scalar, str] = field(default_factory=dict)


class Emitter:
    """Writes the source of one kernel, line by line.

    `calls` lists the float operations that the target wants as calls, not as operators.
    """

    def __init__(self, kernel: Kernel, calls: Sequence[str] = ()) -> None:
        self.kernel = kernel
        self.calls = calls
        self.scopes = [Scope()]
        self.parameters: list[Parameter] = []
        self._parameter_names: dict[Variable | int, str] = {}
        self._name_counts: Counter[str] = Counter()
        self._written = set(kernel.written)
        if kernel.gate is not None:
            with self.block(f"if {self.buffer(kernel.gate)}[0]:"):
                self.line("return")

        self.side_totals: list[tuple[SideReduction, str]] = []
        """Each side reduction, and the int32 in which one thread keeps its part of the result."""
        for reduction in kernel.side_reductions:
            total = self.fresh("count" if reduction.is_count else "peak")
            self.side_totals.append((reduction, total))
            self.line(f"{total} = int32(0)")

    def source(self, units: int, scratch: int) -> KernelSource:
        """Return what has been written."""
        lines = self.scopes[0].lines
        return KernelSource(self.parameters, lines, units, scratch, self.kernel.label)

    def fresh(self, prefix: str) -> str:
        """Make a name that the source does not have yet."""
        number = self._name_counts[prefix]
        self._name_counts[prefix] += 1
        return f"{prefix}{number}"

    def line(self, *lines: str) -> None:
        """Append lines to the current block."""
        self.scopes[-1].lines += lines

    def argument(self, name: str, value: int, dtype: str | None = None) -> str:
        """Add a parameter that receives an integer, and return its name."""
        self.parameters.append(Parameter(name, dtype, value))
        return name

    def number(self, n: int) -> str:
        """Spell an integer: as a parameter if it is a `DynamicDim`, and otherwise as a literal."""
        if not isinstance(n, DynamicDim):
            return str(n)
        if n not in self._parameter_names:
            self._parameter_names[n] = self.argument(self.fresh("n"), n)
        return self._parameter_names[n]

    def buffer(self, x: Variable, dtype: str | None = None) -> str:
        """Name the pointer to a buffer. The first call for it may give another dtype than its own."""
        if x not in self._parameter_names:
            name = self._parameter_names[x] = self.fresh("out" if x in self._written else "in")
            self.parameters.append(Parameter(name, dtype or in_memory(x.dtype), x))
        return self._parameter_names[x]

    @contextmanager
    def block(self, header: str, names: Mapping[Scalar, str] = {}) -> Iterator[None]:
        """Open an indented block, in which `names` stand for free variables.

        Without a header, it is only a scope for them.
        """
        self.scopes.append(Scope(names=dict(names)))
        yield
        lines = self.scopes.pop().lines
        if header:
            self.line(header, *indented(lines))
        else:
            self.line(*lines)

    def bind(self, value: Scalar, text: str, prefix: str = "i") -> None:
        """Say that `text` computes an expression, for the rest of the current block."""
        name = text
        if not text.isidentifier():
            name = self.fresh(prefix)
            self.line(f"{name} = {text}")
        self.scopes[-1].names[value] = name

    def bind_flat(self, axes: Sequence[Scalar], flat: str) -> None:
        """Bind nested loops to the digits of one index."""
        for i, axis in enumerate(axes):
            stride = self.number(trip_count(axes[i + 1 :]))
            digit = flat if stride == "1" else f"quotient({flat}, {stride})"
            if i > 0:
                digit = f"remainder({digit}, {self.number(extent(axis))})"
            self.bind(axis, digit)

    @contextmanager
    def loops(
        self, axes: Sequence[Scalar], spans: Mapping[Scalar, str] = {}, prefix: str = "i"
    ) -> Iterator[None]:
        """Open nested loops, over their extents unless `spans` gives the arguments of `range`."""
        with ExitStack() as stack:
            for axis in axes:
                name = self.fresh(prefix)
                span = spans.get(axis) or self.number(extent(axis))
                stack.enter_context(self.block(f"for {name} in range({span}):", {axis: name}))
            yield

    def fold(self, fold: Fold, any_order: bool = False) -> str:
        """Print a reduction as a plain loop, and return the name of its result.

        With `any_order`, a float sum of more than `SHORT` terms may be reassociated, which lets it
        be vectorised.
        """
        total = self.fresh("total")
        self.line(f"{total} = {self.value(neutral(fold.kind, fold.dtype))}")
        terms = trip_count(fold.loops)
        if not (any_order and fold.kind == "sum" and fold.is_float):
            self._fold_in_order(fold, total)
        elif isinstance(terms, DynamicDim):
            with self.block(f"if {self.number(terms)} <= {SHORT}:"):
                self._fold_in_order(fold, total)
            with self.block("else:"):
                self._sum_in_any_order(fold, total)
        else:
            self._sum_in_any_order(fold, total)
        return total

    def _fold_in_order(self, fold: Fold, total: str) -> None:
        with self.loops(fold.loops, prefix="k"):
            self.line(f"{total} = {self.next_total(fold, total)}")

    def _sum_in_any_order(self, fold: Fold, total: str) -> None:
        """The extents are always arguments, since LLVM would choose another order for a literal."""
        spans = {loop: self.argument(self.fresh("terms"), extent(loop)) for loop in fold.loops}
        with self.loops(fold.loops, spans, prefix="k"):
            self.line(f"{total} = add_in_any_order({total}, {self.value(fold.term)})")

    def next_total(self, fold: Fold, total: str) -> str:
        """Print one step of a fold whose total so far is `total`, and return the new total."""
        if fold.kind != RECURRENCE:
            return self.combined(fold.kind, total, fold.term)
        for placeholder in fold.running_totals:
            self.scopes[-1].names[placeholder] = total
        return self.value(fold.term)

    def combined(self, kind: str, total: str, term: Scalar) -> str:
        """Print how one of `COMBINE` takes a term into `total`, and return the result."""
        placeholder = RunningTotal(term.dtype)
        self.scopes[-1].names[placeholder] = total
        return self.value(COMBINE[kind](placeholder, term))

    def emit_epilogue(self) -> None:
        """Compute, store and count one iteration. Every load comes before the first store."""
        for value in self.kernel.values:
            self.value(value)
        for store in self.kernel.stores:
            target = f"{self.buffer(store.buffer)}[{self.value(store.address)}]"
            text = self.value(store.value)
            if store.value.dtype == "bool":
                text = f"uint8({target} | {text})" if store.add else f"uint8({text})"
            elif store.add:
                text = f"{store.value.dtype}({target} + {text})"
            self.line(f"{target} = {text}")
        self.emit_side_reductions()

    def emit_side_reductions(self) -> None:
        """Take one iteration's terms into the thread's `side_totals`."""
        for reduction, total in self.side_totals:
            function = "count" if reduction.is_count else "larger"
            self.line(f"{total} = {function}({total}, {self.value(reduction.value)})")

    def value(self, root: Scalar) -> str:
        """Print whatever `root` needs, and return a short expression for it."""
        stack = [root]
        while stack:
            value = stack.pop()
            if self._name(value) is not None:
                continue
            # A fold prints its term itself, within its loops.
            operands = () if isinstance(value, Fold) else value.operands
            missing = [operand for operand in operands if self._name(operand) is None]
            if missing:
                stack += [value, *reversed(missing)]
            else:
                self._print(value)
        return str(self._name(root))

    def _name(self, value: Scalar) -> str | None:
        """What stands for an expression in the current block, if it has been printed or bound."""
        for scope in reversed(self.scopes):
            if value in scope.names:
                return scope.names[value]
        return None

    def _depth(self, variable: Scalar) -> int:
        """The number of the innermost scope that binds a free variable."""
        return max(i for i, scope in enumerate(self.scopes) if variable in scope.names)

    def _print(self, value: Scalar) -> None:
        """Print an expression in the outermost block that has all of its free variables."""
        depth = max(map(self._depth, value.free), default=0)
        inner = self.scopes[depth + 1 :]
        del self.scopes[depth + 1 :]
        text = self.fold(value) if isinstance(value, Fold) else self._expression(value)
        if isinstance(value, (Const, Affine)):  # These are spelt out wherever they are used.
            self.scopes[-1].names[value] = text
        else:
            self.bind(value, text, "t")
        self.scopes += inner

    def _expression(self, value: Scalar) -> str:
        """The source of an expression whose operands have been printed."""
        dtype = value.dtype
        match value:
            case Operation():
                return self._operation(value)
            case Const():
                literal = repr(value.value.item())
                return literal if dtype in ("bool", "int64") else f"{dtype}({literal})"
            case Argument():
                return self.number(value.value)
            case Affine():
                return self._affine(value)
            case Load():
                return from_memory(
                    f"{self.buffer(value.buffer)}[{self._name(value.address)}]", dtype
                )
            case Quotient():
                return f"quotient({self._name(value.dividend)}, {self.number(value.divisor)})"
            case Bounded():
                return str(self._name(value.operand))
            case Convert():
                return f"{dtype}({self._name(value.operand)})"
            case Bitcast():
                return f"as_{dtype}({self._name(value.operand)})"
        raise AssertionError(f"no template has bound this {type(value).__name__}")

    def _affine(self, index: Affine) -> str:
        offset = self.number(index.offset)
        terms = []
        for atom, factor in index.terms.items():
            name = str(self._name(atom))
            multiplier = self.number(factor)
            terms.append(name if multiplier == "1" else f"{name} * {multiplier}")
        if offset != "0":
            terms.append(offset)
        return " + ".join(terms)

    def _operation(self, value: Operation) -> str:
        opcode = value.opcode
        operands = [self._operand(opcode, operand) for operand in value.operands]
        if opcode in PREFIX:
            symbol = "not " if opcode == "not" and value.dtype == "bool" else PREFIX[opcode]
            text = symbol + _bracketed(*operands)
        elif opcode in INFIX and not (value.is_float and opcode in self.calls):
            text = f" {INFIX[opcode]} ".join(map(_bracketed, operands))
        else:
            return f"{_function_name(value)}({', '.join(operands)})"
        # Numba computes integers in 64 bits, so a narrower result has to be wrapped.
        if value.is_float or value.dtype in ("bool", "int64"):
            return text
        return f"{value.dtype}({text})"

    def _operand(self, opcode: Opcode, operand: Scalar) -> str:
        if isinstance(operand, Const) and operand.dtype in SIGNED and opcode in INFIX:
            return repr(operand.value.item())  # A bare literal is signed too.
        return str(self._name(operand))


def _bracketed(text: str) -> str:
    return f"({text})" if " " in text or text.startswith("-") else text


def _function_name(operation: Operation) -> str:
    """The intrinsic that generated code calls for an operation."""
    if operation.opcode == "abs":
        return "fabs"
    if operation.opcode == "power_of_two":
        return f"power_of_two_{operation.dtype}"
    return operation.opcode


def from_memory(element: str, dtype: str) -> str:
    """The source that reads an element of an array as `dtype`. Memory holds a boolean as a byte."""
    return f"{element} != 0" if dtype == "bool" else element
