"""Translating the statement IR to an LLVM module.

In a vector loop, each expression is a vector if it depends on the counter, and else stays a scalar.
So a loop vectorises because its template says so, and LLVM has nothing to prove.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from symfx.graph import Variable
from symfx.ir.index import neutral
from symfx.util.dtypes import FLOATS

from ...syntax import (
    Accumulate,
    Assign,
    Call,
    Code,
    Declare,
    Element,
    Expr,
    For,
    If,
    Invoke,
    Let,
    Literal,
    Name,
    Nest,
    Parameter,
    Return,
    Routine,
    VectorFor,
    statements_in,
)
from ..host import SUM_LANES, register_lanes
from . import memory
from .builder import FunctionBuilder, Value, constant, type_of
from .functions import FUNCTIONS, RETYPING, combine, compare, convert

UNROLLED = 100
"""An inner loop with literal bounds is unrolled, if that makes at most so many statements."""
VECTOR_WEIGHT = 3
"""The statements of a vector loop count so many times, since they are slower to compile."""

# Without the last two, LLVM keeps to 256 bits on Intel's cores with AVX-512.
ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'

_ATOMICS = {"atomic_add": "add", "atomic_max": "max"}


class _Slot(NamedTuple):
    """The place of a variable that may change."""

    pointer: str
    dtype: str
    lanes: int


class _Total(NamedTuple):
    """A variable into which vector loops accumulate. Its parts are joined whenever it is read."""

    kind: str
    scalar: _Slot
    vector: _Slot


class Translation:
    """Translates the body of one function. `names` has what each name stands for."""

    def __init__(self, body: Sequence[Code]) -> None:
        self.builder = FunctionBuilder()
        self.names: dict[str, Value | _Slot | _Total] = {}
        self._lanes = 0  # of the vector loop that is open
        self._active = 0  # how many of those stand for an iteration
        self._kinds = {
            statement.target: statement.kind
            for loop in statements_in(body)
            if isinstance(loop, VectorFor)
            for statement in statements_in(loop.body)
            if isinstance(statement, Accumulate)
        }

    def module(self, header: str, body: Sequence[Code]) -> str:
        """Translate the body, and return a module that defines the function with this header."""
        self._block(body, {})
        builder = self.builder
        lines = [f"define void {header} {ATTRIBUTES} {{", *builder.lines, "ret void", "}"]
        return "\n".join([*lines, *builder.declarations.values()])

    def _block(self, body: Sequence[Code], counters: dict[str, Value]) -> None:
        outer = self.names
        self.names = {**outer, **counters}
        for statement in body:
            self._statement(statement)
        self.names = outer

    def _statement(self, statement: Code) -> None:
        builder = self.builder
        match statement:
            case Let(target, value):
                self.names[target.text] = self._value(value)
            case Declare(target, value):
                self._declare(target, self._value(value))
            case Assign(Element(pointer, index), value):
                memory.store(builder, *map(self._value, (pointer, index, value)))
            case Assign(Name(text), value):
                slot = self.names[text]
                assert isinstance(slot, _Slot)
                self._set(slot, self._value(value))
            case Accumulate(target, kind, value):
                self._accumulate(target, kind, convert(builder, self._value(value), target.dtype))
            case Invoke():
                self._invoke(statement)
            case Return():
                builder.do("ret void")
                builder.start(builder.fresh("unreached"))
            case For():
                self._for(statement)
            case VectorFor():
                self._vector_for(statement)
            case If(condition, body):
                taken, after = builder.fresh("then"), builder.fresh("after")
                builder.do(f"br {self._value(condition).typed}, label %{taken}, label %{after}")
                builder.start(taken)
                self._block(body, {})
                builder.do(f"br label %{after}")
                builder.start(after)
            case _:
                raise AssertionError(f"the CPU has no {type(statement).__name__}")

    def _value(self, expression: Expr) -> Value:
        builder = self.builder
        match expression:
            case Name(text):
                named = self.names[text]
                if isinstance(named, _Total):
                    return self._joined(named)
                return self._get(named) if isinstance(named, _Slot) else named
            case Literal(number, dtype):
                return constant(number, dtype)
            case Element(pointer, index, dtype):
                return memory.load(builder, self._value(pointer), self._value(index), dtype)
        assert isinstance(expression, Call)
        function = expression.function
        first, *others = map(self._value, expression.arguments)
        if function == "pointer":
            return memory.pointer_to(builder, first, others[0], expression.arguments[0].dtype)
        if function in RETYPING:
            return RETYPING[function](builder, first, expression.dtype)
        return FUNCTIONS[function](builder, first, *others)

    def _invoke(self, statement: Invoke) -> None:
        builder = self.builder
        arguments = list(map(self._value, statement.arguments))
        if statement.function in _ATOMICS:
            pointer, total = arguments
            term = convert(builder, total, statement.arguments[0].dtype)
            operation = _ATOMICS[statement.function]
            builder.do(f"atomicrmw {operation} {pointer.typed}, {term.typed} monotonic")
        elif statement.function == "transpose_square":
            source, source_pitch, target, pitch = arguments
            dtype = statement.arguments[0].dtype
            memory.transpose(builder, source, source_pitch, target, pitch, dtype)
        else:
            builder.do(builder.call(statement.function, None, arguments))

    def _new_slot(self, value: Value, lanes: int) -> _Slot:
        slot = _Slot(self.builder.slot(type_of(value.dtype, lanes)), value.dtype, lanes)
        self._set(slot, value)
        return slot

    def _get(self, slot: _Slot) -> Value:
        type = type_of(slot.dtype, slot.lanes)
        return self.builder.emit(f"load {type}, ptr {slot.pointer}", slot.dtype, slot.lanes)

    def _set(self, slot: _Slot, value: Value) -> None:
        self.builder.do(f"store {self.builder.spread(value, slot.lanes).typed}, ptr {slot.pointer}")

    def _declare(self, target: Name, value: Value) -> None:
        slot = self._new_slot(value, self._lanes)
        if self._lanes or target not in self._kinds:
            self.names[target.text] = slot
            return
        kind = self._kinds[target]
        lanes = SUM_LANES if value.dtype in FLOATS else register_lanes()
        vector = self._new_slot(_nothing(kind, value.dtype), lanes)
        self.names[target.text] = _Total(kind, slot, vector)

    def _accumulate(self, target: Name, kind: str, term: Value) -> None:
        builder = self.builder
        named = self.names[target.text]
        assert not isinstance(named, Value)
        if isinstance(named, _Slot) or not self._lanes:
            slot = named if isinstance(named, _Slot) else named.scalar
            self._set(slot, combine(kind, builder, self._get(slot), term))
            return
        # The term is cut to the total's length. Lanes that lie beyond it take the neutral element.
        term = builder.spread(term, self._lanes)
        nothing = builder.spread(_nothing(kind, term.dtype), term.lanes)
        total = self._get(named.vector)
        for first in range(0, self._active, total.lanes):
            lanes = (
                n if n < self._active else term.lanes for n in range(first, first + total.lanes)
            )
            total = combine(kind, builder, total, builder.shuffle(lanes, term, nothing))
        self._set(named.vector, total)

    def _joined(self, total: _Total) -> Value:
        """Combine the two halves of a total's vector until one lane is left, and then its scalar."""
        builder = self.builder
        vector = self._get(total.vector)
        while half := vector.lanes // 2:
            low, high = (builder.shuffle(range(n, n + half), vector) for n in (0, half))
            vector = combine(total.kind, builder, low, high)
        return combine(total.kind, builder, builder.lane(vector, 0), self._get(total.scalar))

    def _for(self, loop: For) -> None:
        start, stop = self._value(loop.start), self._value(loop.stop)
        is_innermost = not any(isinstance(statement, Nest) for statement in loop.body)
        size = sum(1 for _ in statements_in(loop.body)) if self._lanes or is_innermost else UNROLLED
        self._repeat(start, stop, 1, size, lambda i: self._block(loop.body, {loop.counter.text: i}))

    def _vector_for(self, loop: VectorFor) -> None:
        assert not self._lanes, "vector loops cannot be nested"
        builder = self.builder
        start, stop = self._value(loop.start), self._value(loop.stop)
        inner, extent = loop.inner or (None, 1)
        active = loop.lanes * extent
        # LLVM takes any other vector apart between blocks, so the last lane is repeated up to a
        # power of two. Registers that hold only such lanes are never computed.
        lanes = [min(n, active - 1) for n in range(1 << (active - 1).bit_length())]

        def in_vectors(counter: Value) -> None:
            counters = {
                loop.counter.text: counter._replace(offsets=tuple(n // extent for n in lanes))
            }
            if inner:
                counters[inner.text] = Value("0", "int64", 0, tuple(n % extent for n in lanes))
            self._lanes, self._active = len(lanes), active
            self._block(loop.body, counters)
            self._lanes = 0

        if not loop.has_rest:
            size = min(UNROLLED, VECTOR_WEIGHT * sum(1 for _ in statements_in(loop.body)))
            self._repeat(start, stop, loop.lanes, size, in_vectors)
            return
        count = builder.binary("sub", stop, start)
        rest = builder.binary("srem", count, constant(loop.lanes, "int64"))
        end = builder.binary("sub", stop, rest)
        self._repeat(start, end, loop.lanes, UNROLLED, in_vectors)
        body: list[Code] = loop.body
        if inner:
            body = [For(inner, Literal(0, "int64"), Literal(extent, "int64"), body)]
        self._repeat(end, stop, 1, UNROLLED, lambda i: self._block(body, {loop.counter.text: i}))

    def _repeat(
        self, start: Value, stop: Value, step: int, size: int, body: Callable[[Value], None]
    ) -> None:
        """Make a loop over `range(start, stop, step)`, whose body has `size` statements."""
        builder = self.builder
        if start.is_constant and stop.is_constant:
            counters = range(int(start.text), int(stop.text), step)
            if len(counters) * size <= UNROLLED:
                for counter in counters:
                    body(constant(counter, "int64"))
                return
        top, bottom, after = (builder.fresh(name) for name in ("loop", "next", "after"))
        following = builder.fresh()
        builder.do(f"br {compare('lt', builder, start, stop).typed}, label %{top}, label %{after}")
        sources = f"[{start.text}, %{builder.block}], [{following}, %{bottom}]"
        builder.start(top)
        index = builder.emit(f"phi i64 {sources}", "int64")
        body(index)
        builder.do(f"br label %{bottom}")
        builder.start(bottom)
        advanced = builder.emit(f"add nsw {index.typed}, {step}", "int64", 0, following)
        again = compare("lt", builder, advanced, stop)
        builder.do(f"br {again.typed}, label %{top}, label %{after}")
        builder.start(after)


def _nothing(kind: str, dtype: str) -> Value:
    return constant(neutral(kind, dtype).evaluated().item(), dtype)


def routine_module(routine: Routine) -> str:
    """Translate a routine, which takes its parameters as any function does."""
    translation = Translation(routine.body)
    values = {
        name: Value(f"%{name}", "pointer" if dtype else "int64")
        for name, dtype, _ in routine.parameters
    }
    translation.names.update(values)
    header = f"@{routine.name}({', '.join(value.typed for value in values.values())})"
    return translation.module(header, routine.body)


def kernel_module(symbol: str, parameters: Sequence[Parameter], body: Sequence[Code]) -> str:
    """Translate a kernel as `symbol(start, stop, workspace, slots, indices)`.

    Its parameter i is `slots[indices[i]]`. So the pool's driver can call every kernel in one way.
    """
    translation = Translation(body)
    builder = translation.builder
    translation.names.update((name, Value(f"%{name}", "int64")) for name in ("start", "stop"))
    for i, (name, dtype, given) in enumerate(parameters):
        slot = memory.load(builder, Value("%indices", "pointer"), constant(i, "int64"), "int64")
        value = memory.load(builder, Value("%slots", "pointer"), slot, "int64")
        if dtype and not isinstance(given, Variable):
            value = memory.pointer_to(builder, Value("%workspace", "pointer"), value, "uint8")
        elif dtype:
            value = builder.cast("inttoptr", value, "pointer")
        translation.names[name] = value
    header = f"@{symbol}(i64 %start, i64 %stop, ptr %workspace, ptr %slots, ptr %indices)"
    return translation.module(header, body)
