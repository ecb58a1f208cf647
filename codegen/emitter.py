"""Printing the scalar IR as Numba source, for both targets.

Each expression is printed once, in the outermost block where it can be. Users' names never reach
the code, so equal kernels have equal source and compile once.
"""

from __future__ import annotations

import math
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
    Affine,
    Bounded,
    Fold,
    Load,
    Quotient,
    RunningTotal,
    extent,
    neutral,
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

from .kernel import Kernel

INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "and": "&", "or": "|",
    "xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
PREFIX = {"neg": "-", "not": "~"}


class Parameter(NamedTuple):
    """A pointer to a buffer's `dtype`; or, if that is None, an int64 value."""

    name: str
    dtype: str | None
    value: Variable | int


class KernelSource(NamedTuple):
    """A kernel's code. It is to be run for each of `units` independent pieces of work."""

    parameters: list[Parameter]
    body: list[str]
    units: int
    scratch: int  # bytes
    label: str
    setup: str = ""  # source that goes before the definition

    def define(self, name: str, first: str, decorator: str = "") -> str:
        names = ", ".join([first, *(parameter.name for parameter in self.parameters)])
        return "".join(
            [
                self.setup,
                decorator,
                f"def {name}({names}):\n",
                *(f"    {line}\n" for line in self.body),
            ]
        )

    @property
    def comment(self) -> str:
        """What the routine computes, and on what. Users' names are escaped."""
        bound = (
            f"{name}={value.name or ''}{list(value.static_shape)}"
            for name, _, value in self.parameters
            if isinstance(value, Variable)
        )
        return "".join(f"# {ascii(line)[1:-1]}\n" for line in (self.label, " ".join(bound)))


@dataclass
class Scope:
    lines: list[str] = field(default_factory=list)
    names: dict[Scalar, str] = field(default_factory=dict)


class Emitter:
    """`calls` lists the float operations that the target wants as calls, not as operators."""

    def __init__(self, kernel: Kernel, calls: Sequence[str] = ()) -> None:
        self.kernel, self.calls = kernel, calls
        self.blocks = [Scope()]
        self.parameters: list[Parameter] = []
        self._known: dict[object, str] = {}
        self._counts: Counter[str] = Counter()
        self._written = set(kernel.written)
        if kernel.gate is not None:
            with self.block(f"if {self.buffer(kernel.gate)}[0]:"):
                self.line("return")
        self.totals = [self.fresh("count" if t.counts else "peak") for t in kernel.side_reductions]
        for total in self.totals:
            self.line(f"{total} = int32(0)")

    def routine(self, units: int, scratch: int = 0) -> KernelSource:
        return KernelSource(
            self.parameters, self.blocks[0].lines, units, scratch, self.kernel.label
        )

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def line(self, *lines: str) -> None:
        self.blocks[-1].lines += lines

    def argument(self, name: str, value: int, dtype: str | None = None) -> str:
        self.parameters.append(Parameter(name, dtype, value))
        return name

    def number(self, n: int) -> str:
        if not isinstance(n, DynamicDim):
            return str(n)
        if n not in self._known:
            self._known[n] = self.argument(self.fresh("n"), n)
        return self._known[n]

    def buffer(self, x: Variable, dtype: str | None = None) -> str:
        if x not in self._known:
            self._known[x] = self.fresh("out" if x in self._written else "in")
            element = dtype or in_memory(x.dtype)
            self.parameters.append(Parameter(self._known[x], element, x))
        return self._known[x]

    @contextmanager
    def block(self, header: str, names: Mapping[Scalar, str] = {}) -> Iterator[None]:
        """An indented block, in which `names` stand for loops or anchors.

        Without a header, it is only a scope for them.
        """
        self.blocks.append(Scope(names=dict(names)))
        yield
        lines = self.blocks.pop().lines
        self.line(*([header, *(f"    {line}" for line in lines)] if header else lines))

    def bind(self, value: Scalar, text: str, prefix: str = "i") -> str:
        """Say what a loop or an main_reduction is, for the rest of the current block."""
        name = self.blocks[-1].names[value] = text if text.isidentifier() else self.fresh(prefix)
        if name != text:
            self.line(f"{name} = {text}")
        return name

    def bind_flat(self, axes: Sequence[Scalar], flat: str) -> None:
        """Bind nested loops to the digits of one index."""
        for i, axis in enumerate(axes):
            stride = self.number(math.prod(map(extent, axes[i + 1 :])))
            digit = flat if stride == "1" else f"quotient({flat}, {stride})"
            self.bind(axis, f"remainder({digit}, {self.number(extent(axis))})" if i else digit)

    @contextmanager
    def loops(
        self, axes: Sequence[Scalar], spans: Mapping[Scalar, str] = {}, prefix: str = "i"
    ) -> Iterator[None]:
        """Nested loops, over their extents unless `spans` gives the arguments of `range`."""
        with ExitStack() as stack:
            for axis in axes:
                name, span = self.fresh(prefix), spans.get(axis) or self.number(extent(axis))
                stack.enter_context(self.block(f"for {name} in range({span}):", {axis: name}))
            yield

    def combined(self, kind: str, total: str, term: Scalar) -> str:
        """The next value of a fold's running `total`."""
        if kind == RECURRENCE:
            self.blocks[-1].names.update(
                (x, total) for x in term.free if isinstance(x, RunningTotal)
            )
            return self.value(term)
        running = RunningTotal(term.dtype)
        self.blocks[-1].names[running] = total
        return self.value(COMBINE[kind](running, term))

    def emit_epilogue(self) -> None:
        """Compute, store and count one iteration. Every load comes before the first store."""
        for value in self.kernel.values:
            self.value(value)
        for buffer, address, value, add in self.kernel.stores:
            target, text = f"{self.buffer(buffer)}[{self.value(address)}]", self.value(value)
            if value.dtype == "bool":
                text = f"uint8({target} | {text})" if add else f"uint8({text})"
            elif add:
                text = f"{value.dtype}({target} + {text})"
            self.line(f"{target} = {text}")
        self.emit_side_reductions()

    def emit_side_reductions(self) -> None:
        for total, side_reduction in zip(self.totals, self.kernel.side_reductions, strict=True):
            self.line(
                f"{total} = {'count' if side_reduction.counts else 'larger'}({total}, {self.value(side_reduction.value)})"
            )

    def value(self, root: Scalar) -> str:
        """Print whatever `root` needs, and return a short expression for it."""
        stack = [root]
        while stack:
            value = stack.pop()
            if self._name(value) is not None:
                continue
            missing = (
                []
                if isinstance(value, Fold)
                else [a for a in value.operands if self._name(a) is None]
            )
            if missing:
                stack += [value, *reversed(missing)]
            else:
                self._print(value)
        return str(self._name(root))

    def _name(self, value: Scalar) -> str | None:
        for block in reversed(self.blocks):
            if value in block.names:
                return block.names[value]
        return None

    def _print(self, value: Scalar) -> None:
        depths = (
            max(i for i, b in enumerate(self.blocks) if free in b.names) for free in value.free
        )
        depth = max(depths, default=0)
        self.blocks, inner = self.blocks[: depth + 1], self.blocks[depth + 1 :]
        text = self.fold(value) if isinstance(value, Fold) else self._expression(value)
        if not isinstance(value, (Const, Affine)) and not text.isidentifier():
            name = self.fresh("t")
            self.line(f"{name} = {text}")
            text = name
        self.blocks[-1].names[value] = text
        self.blocks += inner

    def fold(self, value: Fold, any_order: bool = False) -> str:
        """A reduction as a plain loop."""
        term, kind, over = value.term, value.kind, value.loops
        total = self.fresh("total")
        self.line(f"{total} = {self.value(neutral(kind, value.dtype))}")
        with self.loops(over, prefix="k"):
            if any_order and kind == "sum" and term.is_float:
                self.line(f"{total} = add_in_any_order({total}, {self.value(term)})")
            else:
                self.line(f"{total} = {self.combined(kind, total, term)}")
        return total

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
