"""Reading and changing parts of a tensor, by slices, integers and integer arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symfx.graph import Apply, Constant, Variable, as_variable, operands, producer
from symfx.ir.extent import which_dynamic
from symfx.ir.index import Index, Position, Reader, broadcast, loops
from symfx.ir.scalar import Scalar, clamp, const, select
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .axes import NEW_AXIS, AxisRule, broadcast_axes
from .base import Primitive, broadcast_shapes
from .creation import Iota, is_zero, zeros_like
from .elemwise import operands_of
from .shapes import as_shape, known_extents, static_int
from .views import broadcast_to, sum_to

__all__ = ["IncSubtensor", "Scatter", "Subtensor", "inc_subtensor", "set_subtensor"]


class Scatter(NamedTuple):
    """Values to store or add. Only iterations of `serial` may hit one target twice."""

    serial: list[Scalar]
    parallel: list[Scalar]
    target: Position
    value: Scalar
    add: bool


class Entry(NamedTuple):
    """One entry of a key: "new" (None), "all" (:), "slice" or "index"."""

    kind: str
    axis: int  # of the tensor
    extent: Any  # of that axis
    place: int  # the axis of the selection, except for an index
    operand: int  # which of the operands holds the index, or the slice's start
    step: Any
    length: Any


class Key:
    """How a selection lies in a tensor.

    `layout` holds the step and the length of each slice. The indices broadcast to one block of
    axes, which stands where they do if they are adjacent, and otherwise first.
    """

    def __init__(
        self, kinds: Sequence[str], x: Variable, layout: Variable, parts: Sequence[Variable]
    ):
        self.parts = parts
        indexed = [i for i, kind in enumerate(kinds) if kind == "index"]
        with_operand = [kind for kind in kinds if kind in ("slice", "index")]
        shapes = [p.type.shape for p, k in zip(parts, with_operand, strict=True) if k == "index"]
        self.block_shape: Any = broadcast_shapes(*shapes)
        start = indexed[0] if indexed and indexed[-1] - indexed[0] < len(indexed) else 0
        start -= kinds[:start].count("gap")
        self.block = range(start, start + len(self.block_shape))
        self.entries: list[Entry] = []
        self.shape: list[Any] = []
        numbers, axis, operand = iter(known_extents(layout)), 0, 0
        for kind in (kind for kind in kinds if kind != "gap"):
            extent = 1 if kind == "new" else x.type.shape[axis]
            step, length = (next(numbers), next(numbers)) if kind == "slice" else (1, extent)
            if step == 0:
                raise ValueError("the step of a slice must not be 0")
            place = len(self.shape) + len(self.block) * (len(self.shape) >= start)
            self.entries.append(Entry(kind, axis, extent, place, operand, step, length))
            self.shape += [length] * (kind != "index")
            axis += kind != "new"
            operand += kind in ("slice", "index")
        self.shape[start:start] = self.block_shape
        self.indices = [entry for entry in self.entries if entry.kind == "index"]

    def check_constants(self) -> None:
        for entry in self.indices:
            index, n = self.parts[entry.operand], entry.extent
            if isinstance(index, Constant) and n is not None:
                n = int(n)  # NumPy 2.0 would cast a `DynamicDim` to the index's dtype
                for bad in index.data[(index.data < -n) | (index.data >= n)][:1]:
                    raise IndexError(
                        f"index {bad} is out of bounds for axis {entry.axis} with size {n}"
                    )

    def faults(self) -> list[Variable]:
        found = []
        for entry in self.indices:
            index, n = self.parts[entry.operand], as_shape([entry.extent])[0]
            counts_up = isinstance(producer(index), Iota) and index.static_shape[0] <= entry.extent
            if not isinstance(index, Constant) and not counts_up and 0 not in self.block_shape:
                found.append((index < -n) | (index >= n))
        return found

    def _index(self, entry: Entry, block: Position, parts: Sequence[Reader]) -> Index:
        """An index counted from the start. A bad one is clamped here, and reported by `faults`."""
        value = parts[entry.operand](broadcast(block, self.parts[entry.operand].static_shape))
        if (affine := Index.if_affine(value)) is not None:
            low, high = affine.bounds()
            if low == 0 and high < entry.extent:
                return affine
        value = value.to("int64")
        wrapped = select(value < 0, value + entry.extent, value)
        return Index.of(clamp(wrapped, 0, entry.extent - 1), entry.extent)

    def source(self, at: Position, parts: Sequence[Reader]) -> list[Index]:
        """The position in the tensor of a position in the selection."""
        position = []
        for entry in self.entries:
            if entry.kind == "index":
                position.append(self._index(entry, [at[axis] for axis in self.block], parts))
            elif entry.kind == "slice":
                position.append(
                    Index.of(parts[entry.operand](()), entry.extent) + at[entry.place] * entry.step
                )
            elif entry.kind == "all":
                position.append(at[entry.place])
        return position

    def counter(self) -> Entry | None:
        """An index that runs 0, 1, 2, ... over the whole block, as in x[arange(n), y]."""
        for entry in self.indices:
            index = self.parts[entry.operand]
            if isinstance(producer(index), Iota) and index.static_shape == self.block_shape:
                return entry
        return None

    def whole_counter(self) -> Entry | None:
        """The `counter`, if it runs through the whole of its axis."""
        counter = self.counter()
        return counter if counter is not None and self.block_shape == (counter.extent,) else None

    def index_inputs(self, first: int) -> dict[int, Variable]:
        """The indices by their positions among a node's inputs, where the parts start at `first`."""
        return {first + entry.operand: self.parts[entry.operand] for entry in self.indices}

    def _block(self, entry: Entry) -> int | None:
        """If a slice is one of equal parts of its axis: which. Kernels then loop part by part."""
        start = static_int(self.parts[entry.operand])
        if (
            start is None
            or entry.step != 1
            or any(which_dynamic([start, entry.length, entry.extent]))
        ):
            return None
        is_part = entry.length > 1 and not start % entry.length and not entry.extent % entry.length
        return start // entry.length if is_part else None

    def is_whole(self) -> bool:
        """Whether the selection is the tensor."""
        kept = (e.kind in ("all", "slice") and e.step == 1 for e in self.entries)
        return all(kept) and all(e.length == e.extent for e in self.entries)

    def inverse(self, at: Position, parts: Sequence[Reader]) -> tuple[Scalar, list[Index]]:
        """Whether a position in the tensor is selected, and where. It needs no block, or a counter."""
        inside, position, counter = const(True, "bool"), [Index()] * len(self.shape), self.counter()

        def within(place: int, index: Scalar) -> Scalar:
            position[place] = Index.of(clamp(index, 0, self.shape[place] - 1), self.shape[place])
            return (index >= 0) & (index < self.shape[place])

        if counter is not None and self.block_shape[0] == counter.extent:
            position[self.block[0]] = at[counter.axis]
        elif counter is not None:
            inside = within(self.block[0], at[counter.axis].scalar())
        for entry in self.entries:
            if entry.kind == "all":
                position[entry.place] = at[entry.axis]
            elif entry.kind == "slice" and (block := self._block(entry)) is not None:
                position[entry.place] = at[entry.axis] % entry.length
                inside &= (at[entry.axis] // entry.length).scalar().eq(block)
            elif entry.kind == "slice":
                distance = at[entry.axis].scalar() - parts[entry.operand](())
                distance = distance if entry.step > 0 else -distance
                steps = distance // abs(entry.step) if abs(entry.step) > 1 else distance
                inside &= within(entry.place, steps) & (steps * abs(entry.step)).eq(distance)
            elif entry.kind == "index" and entry is not counter:
                index = self._index(entry, [position[axis] for axis in self.block], parts)
                inside &= index.scalar().eq(at[entry.axis].scalar())
        return inside, position


_PLAIN = {"new": None, "all": slice(None), "gap": ...}


def _numpy_key(kinds: Sequence[str], layout: Array, parts: Sequence[Array]) -> tuple[Any, ...]:
    key: list[Any] = []
    numbers, rest = iter(layout.tolist()), iter(parts)
    for kind in kinds:
        if kind == "slice":
            start, step, length = int(next(rest)), next(numbers), next(numbers)
            stop = start + step * length
            key.append(slice(start, stop if stop >= 0 else None, step) if length else slice(0))
        else:
            key.append(next(rest) if kind == "index" else _PLAIN[kind])
    return tuple(key)


def _show(kinds: Sequence[str]) -> str:
    return ",".join({"all": ":", "new": "None", "gap": "..."}.get(kind, kind) for kind in kinds)


@dataclass(frozen=True)
class Subtensor(Primitive):
    """`x[key]`. The inputs after `x` are those of a `Key`; `gathers` says that one is an array."""

    kinds: tuple[str, ...]
    gathers: bool

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (1,)

    @property
    def is_view(self) -> bool:
        return not self.gathers

    @property
    def cost(self) -> int:
        return 8 if "index" in self.kinds else 1

    def key(self, inputs: Sequence[Variable]) -> Key:
        return Key(self.kinds, inputs[0], inputs[1], inputs[2:])

    def make_node(self, *inputs: Any) -> Apply:
        key = self.key(inputs)
        key.check_constants()
        return self.node(inputs, inputs[0].dtype, key.shape)

    def compute(self, node: Apply, x: Array, layout: Array, *parts: Array) -> Any:
        return x[_numpy_key(self.kinds, layout, parts)]

    def pullback(self, g: Variable, y: Variable, x: Variable, *key: Variable) -> Sequence[Any]:
        return [IncSubtensor(self, add=True)(zeros_like(x), g, *key)]

    @property
    def is_lookup(self) -> bool:
        """Whether it takes whole rows, as `table[i]` does."""
        return self.kinds[0] == "index" and set(self.kinds[1:]) <= {"all"}

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        key = self.key(node.inputs)
        indices = key.index_inputs(first=2)
        for entry in key.entries:
            if entry.kind == "all":
                yield AxisRule({0: entry.axis}, entry.place)
        if (counter := key.whole_counter()) is not None:
            inputs = {0: counter.axis} | broadcast_axes(indices, 1, 0)
            yield AxisRule(inputs, key.block[0], counter=2 + counter.operand)
        for axis, place in enumerate(key.block):
            yield AxisRule(broadcast_axes(indices, len(key.block), axis), place)
        if not self.gathers:
            yield AxisRule({0: NEW_AXIS}, NEW_AXIS, op=Subtensor(("all", *self.kinds), False))
        if self.is_lookup:
            yield AxisRule({2: NEW_AXIS}, NEW_AXIS, op=Subtensor(self.kinds, gathers=True))

    def faults(self, node: Apply) -> list[Variable]:
        return self.key(node.inputs).faults()

    def simplify(self, node: Apply) -> Variable | None:
        return node.inputs[0] if self.key(node.inputs).is_whole() else None

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,)

    def element(self, node: Apply, at: Position, x: Reader, _: Reader, *parts: Reader) -> Scalar:
        if 0 in node.inputs[0].static_shape:  # then every index is a fault
            return const(0, node.inputs[0].dtype)
        return x(self.key(node.inputs).source(at, parts))

    def __str__(self) -> str:
        return f"Subtensor{{{_show(self.kinds)}}}"


@dataclass(frozen=True)
class IncSubtensor(Primitive):
    """`x` with `y` added to, or put in, a selection. Repeated indices add up, or the last wins."""

    selection: Subtensor
    add: bool

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (2,)

    @property
    def cost(self) -> int:
        return 12

    def key(self, inputs: Sequence[Variable]) -> Key:
        return Key(self.selection.kinds, inputs[0], inputs[2], inputs[3:])

    def make_node(self, *inputs: Any) -> Apply:
        x, y, *key = inputs
        broadcast_to(y, self.selection(x, *key).shape)  # checks the shapes
        return self.node(inputs, x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array, y: Array, layout: Array, *parts: Array) -> Any:
        result, key = x.copy(), _numpy_key(self.selection.kinds, layout, parts)
        if self.add:
            np.add.at(result, key, y)
        else:
            result[key] = y
        return result

    def pullback(
        self, g: Variable, _: Variable, x: Variable, y: Variable, *key: Variable
    ) -> Sequence[Any]:
        kept = g if self.add else self(g, Constant(np.zeros((), g.dtype)), *key)
        return [kept, sum_to(self.selection(g, *key), y.shape)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        key = self.key(node.inputs)

        def with_values(axis: int, place: int) -> dict[int, int]:
            return {0: axis} | broadcast_axes({1: node.inputs[1]}, len(key.shape), place)

        for entry in key.entries:
            if entry.kind == "all":
                yield AxisRule(with_values(entry.axis, entry.place), entry.axis)
        if (counter := key.whole_counter()) is not None:
            inputs = with_values(counter.axis, key.block[0])
            inputs |= broadcast_axes(key.index_inputs(first=3), 1, 0)
            yield AxisRule(inputs, counter.axis, counter=3 + counter.operand)

    def faults(self, node: Apply) -> list[Variable]:
        return self.key(node.inputs).faults()

    def simplify(self, node: Apply) -> Variable | None:
        x, y, *_ = node.inputs
        if not self.key(node.inputs).is_whole():
            return None
        return x + y if self.add and not is_zero(x) else broadcast_to(y, x.shape)

    def expand(self, node: Apply) -> Variable | None:
        empty = 0 in (*self.key(node.inputs).shape, *node.inputs[0].static_shape)
        return node.inputs[0] if empty else None

    def scatters(self, node: Apply) -> bool:
        return self.selection.gathers and self.key(node.inputs).counter() is None

    def element(
        self, node: Apply, at: Position, x: Reader, y: Reader, _: Reader, *parts: Reader
    ) -> Scalar:
        inside, position = self.key(node.inputs).inverse(at, parts)
        old, new = x(at), y(broadcast(position, node.inputs[1].static_shape))
        return select(inside, old + new if self.add else new, old)

    def scatter(
        self, node: Apply, output: Reader, x: Reader, y: Reader, _: Reader, *parts: Reader
    ) -> Scatter:
        key = self.key(node.inputs)
        every, at = loops(key.shape)
        serial = [loop for axis in key.block for loop in at[axis].terms]
        value = y(broadcast(at, node.inputs[1].static_shape))
        parallel = [loop for loop in every if loop not in serial]
        return Scatter(serial, parallel, key.source(at, parts), value, self.add)

    def __str__(self) -> str:
        return f"{'Inc' if self.add else 'Set'}Subtensor{{{_show(self.selection.kinds)}}}"


def _change(selected: Variable, y: Any, add: bool) -> Variable:
    selection = producer(selected)
    if not isinstance(selection, Subtensor):
        raise TypeError(f"expected a part of a tensor, such as x[1:], not {selected}")
    x, *key = operands(selected)
    value = operands_of(x, y)[1]
    if value.dtype in dtypes.FLOATS and x.dtype not in dtypes.FLOATS:
        raise TypeError(f"cannot put {value.dtype} values in a tensor of {x.dtype}")
    result: Variable = IncSubtensor(selection, add)(x, as_variable(value).astype(x.dtype), *key)
    return result


def set_subtensor(x: Variable, y: Any) -> Variable:
    """Given `x = t[key]`, a copy of `t` with that part replaced by `y`."""
    return _change(x, y, add=False)


def inc_subtensor(x: Variable, y: Any) -> Variable:
    """Given `x = t[key]`, a copy of `t` with `y` added to that part."""
    return _change(x, y, add=True)
