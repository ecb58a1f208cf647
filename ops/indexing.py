"""Reading and changing parts of a tensor, by slices, integers and integer arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symfx.graph import Apply, Constant, TensorLike, Variable, operands, producer
from symfx.ir.extent import which_dynamic
from symfx.ir.index import Index, Position, Reader, broadcast, loops
from symfx.ir.scalar import Scalar, clamp, const, select
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .axes import NEW_AXIS, AxisRule, broadcast_axes
from .base import Gradients, Primitive, broadcast_shapes
from .casts import operands_of
from .creation import Iota, is_zero, zeros, zeros_like
from .elemwise import eq, gate
from .shapes import as_shape, known_extents, static_int
from .views import broadcast_to, reshape, sum_to

__all__ = ["Entry", "IncSubtensor", "Key", "Scatter", "Subtensor", "inc_subtensor", "set_subtensor"]


class Scatter(NamedTuple):
    """What `Primitive.scatter` returns: a nest of loops that writes `value` at `target`."""

    serial: list[Scalar]
    """The loops that must run in order. Only their iterations may hit one target twice."""

    parallel: list[Scalar]
    """The loops whose iterations are independent."""

    target: Position
    value: Scalar

    add: bool
    """Whether the value is added to what is there, and not stored in its place."""


class Entry(NamedTuple):
    """One entry of a key.

    `extent`, `step` and `length` are integers, or None until shapes are known. They are typed as
    `Any`, since most code that reads them runs after that.
    """

    kind: str
    """One of "new" (None), "all" (:), "slice" and "index"."""

    axis: int
    """The axis of the tensor that it selects from."""

    extent: Any
    """The length of that axis."""

    place: int
    """The axis that it makes in the selection. An index makes none of its own."""

    operand: int
    """Which of the key's `parts` holds the index, or the slice's start."""

    step: Any
    length: Any


def _block_start(kinds: Sequence[str]) -> int:
    """The axis of the selection at which the block of the indices starts."""
    indexed = [i for i, kind in enumerate(kinds) if kind == "index"]
    if not indexed:
        return 0
    first, last = indexed[0], indexed[-1]
    are_adjacent = last - first < len(indexed)
    return first - kinds[:first].count("gap") if are_adjacent else 0


class Key:
    """A decoded subscript, which maps positions between a tensor and the selection from it.

    `kinds` has the kind of each entry, and "gap" for an ellipsis that stands for no axis. `layout`
    holds the step and the length of each slice. `parts` has each slice's start and each index.

    The indices broadcast to one *block* of the selection's axes. As in NumPy, it stands where they
    do if they are adjacent, and otherwise first.
    """

    def __init__(
        self, kinds: Sequence[str], x: Variable, layout: Variable, parts: Sequence[Variable]
    ) -> None:
        self.parts = parts
        part_kinds = [kind for kind in kinds if kind in ("slice", "index")]
        pairs = zip(parts, part_kinds, strict=True)
        index_shapes = [part.type.shape for part, kind in pairs if kind == "index"]
        self.block_shape = broadcast_shapes(*index_shapes)
        start = _block_start(kinds)
        self.block = range(start, start + len(self.block_shape))

        self.entries: list[Entry] = []
        self.shape: list[Any] = []
        """The shape of the selection. Its extents are None until they are known."""
        numbers = iter(known_extents(layout))
        axis = 0
        operand = 0
        for kind in kinds:
            if kind == "gap":
                continue
            extent = 1 if kind == "new" else x.type.shape[axis]
            step = next(numbers) if kind == "slice" else 1
            length = next(numbers) if kind == "slice" else extent
            if step == 0:
                raise ValueError("the step of a slice must not be 0")
            place = len(self.shape)
            if place >= start:
                place += len(self.block)
            self.entries.append(Entry(kind, axis, extent, place, operand, step, length))
            if kind != "index":
                self.shape.append(length)
            if kind != "new":
                axis += 1
            if kind in ("slice", "index"):
                operand += 1
        self.shape[start:start] = self.block_shape
        self.indices = [entry for entry in self.entries if entry.kind == "index"]

    def check_constants(self) -> None:
        """Raise an IndexError if a constant index is known to be out of bounds."""
        for entry in self.indices:
            index = self.parts[entry.operand]
            if not isinstance(index, Constant) or entry.extent is None:
                continue
            n = int(entry.extent)  # NumPy 2.0 would cast a `DynamicDim` to the index's dtype.
            bad = index.data[(index.data < -n) | (index.data >= n)]
            if bad.size:
                raise IndexError(
                    f"index {bad[0]} is out of bounds for axis {entry.axis} with size {n}"
                )

    def faults(self) -> list[Variable]:
        """For each index that must be checked at run time, where it is out of bounds."""
        found = []
        for entry in self.indices:
            index = self.parts[entry.operand]
            n = as_shape([entry.extent])[0]
            counts_up = isinstance(producer(index), Iota) and index.static_shape[0] <= entry.extent
            if not isinstance(index, Constant) and not counts_up and 0 not in self.block_shape:
                found.append((index < -n) | (index >= n))
        return found

    def _index(self, entry: Entry, block: Position, parts: Sequence[Reader]) -> Index:
        """Read an index at a position in the block, and count it from the start of its axis.

        One that is out of bounds is clamped here, and reported by `faults`.
        """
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
                start = Index.of(parts[entry.operand](()), entry.extent)
                position.append(start + at[entry.place] * entry.step)
            elif entry.kind == "all":
                position.append(at[entry.place])
        return position

    def counter(self) -> Entry | None:
        """The first index that runs 0, 1, 2, ... over the whole block, as in `x[arange(n), y]`."""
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

    def _tile(self, entry: Entry) -> int | None:
        """Which tile a slice is, if equal tiles of its length fill its axis; or else None.

        Kernels can then loop tile by tile.
        """
        start = static_int(self.parts[entry.operand])
        length: int = entry.length
        if start is None or entry.step != 1 or any(which_dynamic([start, length, entry.extent])):
            return None
        is_tile = length > 1 and start % length == 0 and entry.extent % length == 0
        return start // length if is_tile else None

    def is_whole(self) -> bool:
        """Whether the selection is the whole tensor, unchanged."""
        return all(
            entry.kind in ("all", "slice") and entry.step == 1 and entry.length == entry.extent
            for entry in self.entries
        )

    def inverse(self, at: Position, parts: Sequence[Reader]) -> tuple[Scalar, list[Index]]:
        """Whether a position in the tensor is selected, and its position in the selection.

        The key must have a `counter`, or no index arrays. Then no element is selected twice.
        """
        inside = const(True, "bool")
        position = [Index()] * len(self.shape)

        def set_position(place: int, index: Scalar) -> Scalar:
            """Set one axis of `position` to the nearest valid index; return whether it was one."""
            length: int = self.shape[place]
            position[place] = Index.of(clamp(index, 0, length - 1), length)
            return (index >= 0) & (index < length)

        counter = self.counter()
        if counter is not None and self.block_shape[0] == counter.extent:
            position[self.block[0]] = at[counter.axis]
        elif counter is not None:
            inside = set_position(self.block[0], at[counter.axis].scalar())
        for entry in self.entries:
            if entry.kind == "all":
                position[entry.place] = at[entry.axis]
            elif entry.kind == "slice" and (tile := self._tile(entry)) is not None:
                position[entry.place] = at[entry.axis] % entry.length
                inside &= (at[entry.axis] // entry.length).scalar().eq(tile)
            elif entry.kind == "slice":
                offset = at[entry.axis].scalar() - parts[entry.operand](())
                distance = offset if entry.step > 0 else -offset
                stride = abs(entry.step)
                steps = distance // stride if stride > 1 else distance
                inside &= set_position(entry.place, steps) & (steps * stride).eq(distance)
            elif entry.kind == "index" and entry is not counter:
                index = self._index(entry, [position[axis] for axis in self.block], parts)
                inside &= index.scalar().eq(at[entry.axis].scalar())
        return inside, position


_PLAIN = {"new": None, "all": slice(None), "gap": ...}
"""The NumPy entry for each kind that has no operand."""


def _numpy_key(kinds: Sequence[str], layout: Array, parts: Sequence[Array]) -> tuple[Any, ...]:
    """The subscript with which NumPy makes the same selection."""
    key: list[Any] = []
    numbers = iter(layout.tolist())
    remaining = iter(parts)
    for kind in kinds:
        if kind == "slice":
            step, length = next(numbers), next(numbers)
            key.append(_numpy_slice(int(next(remaining)), step, length))
        elif kind == "index":
            key.append(next(remaining))
        else:
            key.append(_PLAIN[kind])
    return tuple(key)


def _numpy_slice(start: int, step: int, length: int) -> slice:
    if not length:
        return slice(0)
    stop = start + step * length
    return slice(start, stop if stop >= 0 else None, step)  # A negative stop would wrap around.


def _show(kinds: Sequence[str]) -> str:
    return ",".join({"all": ":", "new": "None", "gap": "..."}.get(kind, kind) for kind in kinds)


@dataclass(frozen=True)
class Subtensor(Primitive):
    """Selects `x[key]`. The inputs are `x`, then the `layout` and the `parts` of a `Key`.

    `gathers` says that one of the indices is an array.
    """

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
        """Decode the key of a node with these inputs."""
        x, layout, *parts = inputs
        return Key(self.kinds, x, layout, parts)

    def make_node(self, *inputs: Variable) -> Apply:
        key = self.key(inputs)
        key.check_constants()
        return self.node(inputs, inputs[0].dtype, key.shape)

    def compute(self, node: Apply, x: Array, layout: Array, *parts: Array) -> Array:
        return np.asarray(x[_numpy_key(self.kinds, layout, parts)])

    def pullback(self, g: Variable, y: Variable, x: Variable, *key: Variable) -> Gradients:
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
        if 0 in node.inputs[0].static_shape:  # Every index is then out of bounds.
            return const(0, node.inputs[0].dtype)
        return x(self.key(node.inputs).source(at, parts))

    def __str__(self) -> str:
        return f"Subtensor{{{_show(self.kinds)}}}"


@dataclass(frozen=True)
class IncSubtensor(Primitive):
    """Gives `x` with `y` added to a selection, or put in its place.

    The inputs are `x` and `y`, then the `layout` and the `parts` of a `Key`. Where an index is
    repeated, its values add up, or the last one is kept.
    """

    selection: Subtensor
    add: bool

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (2,)

    @property
    def cost(self) -> int:
        return 12

    def key(self, inputs: Sequence[Variable]) -> Key:
        """Decode the key of a node with these inputs."""
        x, _, layout, *parts = inputs
        return Key(self.selection.kinds, x, layout, parts)

    def make_node(self, *inputs: Variable) -> Apply:
        x, y, *key = inputs
        broadcast_to(y, self.selection(x, *key).shape)  # This is built only to check the shapes.
        return self.node(inputs, x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array, y: Array, layout: Array, *parts: Array) -> Array:
        result = x.copy()
        key = _numpy_key(self.selection.kinds, layout, parts)
        if self.add:
            np.add.at(result, key, y)
        else:
            result[key] = y
        return result

    def pullback(
        self, g: Variable, _: Variable, x: Variable, y: Variable, *key: Variable
    ) -> Gradients:
        selected = self.selection(g, *key)
        if self.add:
            return [g, sum_to(selected, y.shape)]
        if self.selection.gathers:  # Of the values for one place, only the last has any effect.
            numbers = reshape(Iota()(selected.size), selected.shape)
            last = self(zeros(x.shape, "int64"), numbers, *key)
            selected = gate(eq(self.selection(last, *key), numbers), selected)
        return [self(g, Constant(np.zeros((), g.dtype)), *key), sum_to(selected, y.shape)]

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
        old = x(at)
        new = y(broadcast(position, node.inputs[1].static_shape))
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


def _change(selected: Variable, y: TensorLike, add: bool) -> Variable:
    """Add `y` to the part of a tensor that `selected` is, or put it there."""
    selection = producer(selected)
    if not isinstance(selection, Subtensor):
        raise TypeError(f"expected a part of a tensor, such as x[1:], not {selected}")
    x, *key = operands(selected)
    value = operands_of(x, y)[1]
    if value.dtype in dtypes.FLOATS and x.dtype not in dtypes.FLOATS:
        raise TypeError(f"cannot put {value.dtype} values in a tensor of {x.dtype}")
    return IncSubtensor(selection, add)(x, value.astype(x.dtype), *key)


def set_subtensor(x: Variable, y: TensorLike) -> Variable:
    """Given `x = t[key]`, return a copy of `t` with that part replaced by `y`, which broadcasts.

    Where an index is repeated, the last value is kept.
    """
    return _change(x, y, add=False)


def inc_subtensor(x: Variable, y: TensorLike) -> Variable:
    """Given `x = t[key]`, return a copy of `t` with `y`, which broadcasts, added to that part.

    Where an index is repeated, all its values are added.
    """
    return _change(x, y, add=True)
