"""Turning the scalar IR into statements, for both targets.

A target's *template* writes a kernel's loops and its main reduction, and asks the emitter for the
expressions within. Each of those is computed once, in the outermost block where it can be. Users'
names never reach the code, so equal kernels have equal source and compile once.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from symfx.graph import Variable
from symfx.ir.extent import is_dynamic
from symfx.ir.index import (
    COMBINE,
    RECURRENCE,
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
from symfx.ir.scalar import Argument, Bitcast, Const, Convert, Operation, Scalar
from symfx.util.dtypes import in_memory
from symfx.util.traced import identity

from .kernel import Kernel, SideReduction
from .printer import as_comment, lines_of
from .syntax import (
    Accumulate,
    Assign,
    Call,
    Code,
    Declare,
    Expr,
    For,
    If,
    Let,
    Literal,
    Name,
    Nest,
    Parameter,
    Return,
    Routine,
    as_expr,
)

ZERO = Literal(0, "int64")

Span = tuple[Expr, Expr]
"""The start and the stop of a loop."""


@dataclass(eq=False)
class KernelSource:
    """A kernel's code for one target, and what has to be known to run it."""

    parameters: list[Parameter]
    body: list[Code]
    units: int
    """The number of independent pieces of work, for each of which the code is to be run."""
    scratch: int
    """The bytes that it needs of a thread's workspace, or of a block's shared memory."""
    label: str
    setup: str = ""
    """Source that goes before the definition."""
    routines: Sequence[Routine] = ()
    """The functions that it invokes."""

    @functools.cached_property
    def text(self) -> str:
        """The body, printed."""
        return "".join(f"{line}\n" for line in lines_of(self.body, "    "))

    def define(self, name: str, first: str, decorator: str = "") -> str:
        """Print the code as a function. `first` lists the parameters that say which units to do."""
        names = ", ".join([first, *(parameter.name for parameter in self.parameters)])
        return f"{self.setup}{decorator}def {name}({names}):\n{self.text}"

    @property
    def comment(self) -> str:
        """Two lines of comment, which say what the code computes and on which buffers."""
        buffers = []
        for name, _, value in self.parameters:
            if isinstance(value, Variable):
                buffers.append(f"{name}={value.name or ''}{list(value.static_shape)}")
        return as_comment(self.label) + as_comment(" ".join(buffers))


@dataclass
class Scope:
    """An open block: its statements so far, and the expressions that have a name in it."""

    body: list[Code] = field(default_factory=list)
    names: dict[Scalar, Expr] = field(default_factory=dict)


class CodeWriter:
    """Writes the statements of one function, block by block."""

    def __init__(self) -> None:
        self.scopes = [Scope()]
        self.parameters: list[Parameter] = []
        self._name_counts: Counter[str] = Counter()

    def fresh(self, prefix: str) -> str:
        """Make a name that the source does not have yet."""
        number = self._name_counts[prefix]
        self._name_counts[prefix] += 1
        return f"{prefix}{number}"

    def add(self, *statements: Code) -> None:
        """Append statements to the current block."""
        self.scopes[-1].body += statements

    def let(self, text: str, value: Expr) -> Name:
        """Give a value a name."""
        name = Name(text, value.dtype)
        self.add(Let(name, value))
        return name

    def declare(self, text: str, value: Expr) -> Name:
        """Make a variable that may change."""
        name = Name(text, value.dtype)
        self.add(Declare(name, value))
        return name

    def argument(self, name: str, value: int = 0, dtype: str | None = None) -> Name:
        """Add a parameter that receives an integer; or with a `dtype`, a pointer."""
        self.parameters.append(Parameter(name, dtype, value))
        return Name(name, dtype or "int64")

    @contextmanager
    def nested(self, nest: Nest | None, names: Mapping[Scalar, Expr] = {}) -> Iterator[None]:
        """Open the body of a statement, in which `names` stand for free variables.

        Without a statement, it is only a scope for them.
        """
        self.scopes.append(Scope([] if nest is None else nest.body, dict(names)))
        yield
        body = self.scopes.pop().body
        self.add(*(body if nest is None else [nest]))

    @contextmanager
    def loop(self, text: str, stop: Expr | int, start: Expr = ZERO) -> Iterator[Name]:
        """Open a loop, and give its counter."""
        counter = Name(text, "int64")
        with self.nested(For(counter, start, as_expr(stop))):
            yield counter


class Emitter(CodeWriter):
    """Writes the code of one kernel, or of several with one gate. `kernel` is the current one."""

    def __init__(self, kernel: Kernel, *later: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self._parameter_names: dict[object, Name] = {}
        self._written = {x for each in (kernel, *later) for x in each.written}
        if kernel.gate is not None:
            self.add(If(self.buffer(kernel.gate)[0].ne(0), [Return()]))

        self.side_totals: list[tuple[SideReduction, Name]] = []
        """Each side reduction, and the int32 in which one thread keeps its part of the result."""
        for reduction in (x for each in (kernel, *later) for x in each.side_reductions):
            name = self.fresh("count" if reduction.is_count else "peak")
            self.side_totals.append((reduction, self.declare(name, Literal(0, "int32"))))

    def source(self, units: int, scratch: int) -> KernelSource:
        """Return what has been written."""
        return KernelSource(self.parameters, self.scopes[0].body, units, scratch, self.kernel.label)

    def number(self, n: int) -> Expr:
        """An integer: as a parameter if it is dynamic, and otherwise as a literal."""
        if not is_dynamic(n):
            return Literal(n, "int64")
        key = identity(n)
        if key not in self._parameter_names:
            self._parameter_names[key] = self.argument(self.fresh("n"), n)
        return self._parameter_names[key]

    def buffer(self, x: Variable, dtype: str | None = None) -> Name:
        """The pointer to a buffer. The first call for it may give another dtype than its own."""
        if x not in self._parameter_names:
            text = self.fresh("out" if x in self._written else "in")
            name = self._parameter_names[x] = Name(text, dtype or in_memory(x.dtype))
            self.parameters.append(Parameter(text, name.dtype, x))
        return self._parameter_names[x]

    def bind(self, value: Scalar, source: Expr, prefix: str = "i") -> Expr:
        """Say that `source` computes an expression, for the rest of the current block."""
        if not isinstance(source, Name) or not source.text.isidentifier():
            source = self.let(self.fresh(prefix), source)
        self.scopes[-1].names[value] = source
        return source

    def bind_flat(self, axes: Sequence[Scalar], flat: Expr) -> None:
        """Bind nested loops to the digits of one index."""
        for i, axis in enumerate(axes):
            digit = flat // self.number(trip_count(axes[i + 1 :]))
            self.bind(axis, digit % self.number(extent(axis)) if i > 0 else digit)

    @contextmanager
    def loops(
        self, axes: Sequence[Scalar], spans: Mapping[Scalar, Span] = {}, prefix: str = "i"
    ) -> Iterator[None]:
        """Open nested loops, over their extents unless they have `spans`."""
        with ExitStack() as stack:
            for axis in axes:
                start, stop = spans.get(axis) or (ZERO, self.number(extent(axis)))
                self.bind(axis, stack.enter_context(self.loop(self.fresh(prefix), stop, start)))
            yield

    def fold(self, fold: Fold) -> Name:
        """Compute a reduction in a plain loop, and return the name of its result."""
        total = self.new_total(fold)
        self.take_in_order(fold, total)
        return total

    def new_total(self, fold: Fold) -> Name:
        """Declare the total of a fold that has taken no term yet."""
        return self.declare(self.fresh("total"), self.value(neutral(fold.kind, fold.dtype)))

    def take_in_order(self, fold: Fold, total: Name) -> None:
        """Take all the terms of a fold into `total`, one by one."""
        with self.loops(fold.loops, prefix="k"):
            self.add(Assign(total, self.next_total(fold, total)))

    def next_total(self, fold: Fold, total: Expr) -> Expr:
        """Compute one step of a fold whose total so far is `total`, and return the new total."""
        if fold.kind != RECURRENCE:
            return self.combined(fold.kind, total, fold.term)
        for placeholder in fold.running_totals:
            self.scopes[-1].names[placeholder] = total
        return self.value(fold.term)

    def combined(self, kind: str, total: Expr, term: Scalar) -> Expr:
        """Compute how one of `COMBINE` takes a term into `total`."""
        placeholder = RunningTotal(term.dtype)
        self.scopes[-1].names[placeholder] = total
        return self.value(COMBINE[kind](placeholder, term))

    def emit_epilogue(self) -> None:
        """Compute, store and count one iteration. Every load comes before the first store."""
        for value in self.kernel.values:
            self.value(value)
        for store in self.kernel.stores:
            target = self.buffer(store.buffer)[self.value(store.address)]
            new = self.value(store.value).to(target.dtype)
            if store.add:
                new = target | new if store.value.dtype == "bool" else target + new
            self.add(Assign(target, new))
        self.emit_side_reductions()

    def emit_side_reductions(self) -> None:
        """Take one iteration's terms into the thread's `side_totals`."""
        for reduction, total in self.side_totals:
            if any(reduction is own for own in self.kernel.side_reductions):
                kind = "sum" if reduction.is_count else "max"
                self.add(Accumulate(total, kind, self.value(reduction.value)))

    def value(self, root: Scalar) -> Expr:
        """Compute whatever `root` needs, and return a short expression for it."""
        stack = [root]
        while stack:
            value = stack.pop()
            if self._depth(value) is not None:
                continue
            # A fold computes its term itself, within its loops.
            operands = () if isinstance(value, Fold) else value.operands
            depths = [self._depth(operand) for operand in operands]
            if None in depths:
                stack += [value, *reversed(operands)]
                continue
            if isinstance(value, Fold):
                depths = list(map(self._depth, value.free))
            self._compute(value, max(filter(None, depths), default=0))
        return self._name(root)

    def _depth(self, value: Scalar) -> int | None:
        """The number of the innermost scope in which an expression has a name, if it has one."""
        scopes = self.scopes
        for depth in range(len(scopes) - 1, -1, -1):
            if value in scopes[depth].names:
                return depth
        return None

    def _name(self, value: Scalar) -> Expr:
        """What stands for an expression that has been computed or bound."""
        depth = self._depth(value)
        assert depth is not None
        return self.scopes[depth].names[value]

    def _compute(self, value: Scalar, depth: int) -> None:
        """Compute an expression in the block at `depth`, the outermost that has all that it reads."""
        inner = self.scopes[depth + 1 :]
        del self.scopes[depth + 1 :]
        source = self.fold(value) if isinstance(value, Fold) else self._expression(value)
        if isinstance(value, (Const, Affine)):  # These are spelt out wherever they are used.
            self.scopes[-1].names[value] = source
        else:
            self.bind(value, source, "t")
        self.scopes += inner

    def _expression(self, value: Scalar) -> Expr:
        """The statement IR for an expression whose operands have been computed."""
        operands = tuple(map(self._name, value.operands))
        match value:
            case Operation():
                return Call(self.function_of(value), operands, value.dtype)
            case Const():
                return Literal(value.value.item(), value.dtype)
            case Argument():
                return self.number(value.value)
            case Affine():
                pairs = zip(operands, value.factors, strict=True)
                terms = [atom * self.number(factor) for atom, factor in pairs]
                return functools.reduce(Expr.__add__, terms) + self.number(value.offset)
            case Load():
                return from_memory(self.buffer(value.buffer)[operands[0]], value.dtype)
            case Quotient():
                return operands[0] // self.number(value.divisor)
            case Bounded():
                return operands[0]
            case Convert():
                return operands[0].to(value.dtype)
            case Bitcast():
                return operands[0].view(value.dtype)
        raise AssertionError(f"no template has bound this {type(value).__name__}")

    def function_of(self, operation: Operation) -> str:
        """The function of the statement IR that does an operation."""
        return operation.opcode


def from_memory(element: Expr, dtype: str) -> Expr:
    """Read an element of an array as `dtype`. Memory holds a boolean as a byte."""
    return element.ne(0) if dtype == "bool" else element
