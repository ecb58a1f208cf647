"""Which tensors are divided among the ranks, and along which axis.

An op that is not named here gets whole inputs, which is right for any op.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Variable


class Shard(NamedTuple):
    """An axis that a reshape would turn into `(outer, batch, inner)`. A rank has part of `batch`."""

    axis: int
    batch: int
    inner: int = 1

    def cuboid(self, x: Variable) -> list[int]:
        """The whole tensor as three axes, with the batch in the middle."""
        before, n, after = x.extents[: self.axis], x.extents[self.axis], x.extents[self.axis + 1 :]
        outer = n // (self.batch * self.inner)
        return [math.prod(before) * outer, self.batch, self.inner * math.prod(after)]

    def extents(self, x: Variable, rows: int) -> list[int]:
        """Of the part with so many of the batch's rows."""
        return [n // self.batch * rows if a == self.axis else n for a, n in enumerate(x.extents)]


class Way(NamedTuple):
    """Axes of some inputs, by position, along which a node's work can be cut; and the output's."""

    inputs: Mapping[int, int]
    output: int | None  # None if the parts have to be combined
    counter: int | None = None  # the position of an index that runs through that axis


class Cut(NamedTuple):
    """How a node runs on each rank. Inputs without a shard are whole."""

    inputs: Mapping[int, Shard]
    outputs: Sequence[Shard | None]
    combines: bool = False
    counter: int | None = None


def _aligned(inputs: Mapping[int, Variable], ndim: int, axis: int) -> dict[int, int]:
    """Of tensors that broadcast to rank `ndim`, the axes that are not stretched along `axis`."""
    own = {i: axis - ndim + x.ndim for i, x in inputs.items()}
    return {i: a for i, a in own.items() if a >= 0 and inputs[i].extents[a] != 1}


def _of_indexing(node: Apply, op: ops.Subtensor | ops.IncSubtensor) -> Iterator[Way]:
    key, changes = op.key(node.inputs), isinstance(op, ops.IncSubtensor)
    values, first, ndim = {1: node.inputs[1]} if changes else {}, 2 + changes, len(key.shape)
    indices = {first + entry.operand: key.parts[entry.operand] for entry in key.indices}
    for entry in (entry for entry in key.entries if entry.kind == "all"):
        inputs = {0: entry.axis} | _aligned(values, ndim, entry.place)
        yield Way(inputs, entry.axis if changes else entry.place)
    if (counter := key.counter()) is not None and key.block_shape == (counter.extent,):
        inputs = {0: counter.axis} | _aligned(values, ndim, key.block[0]) | _aligned(indices, 1, 0)
        yield Way(inputs, counter.axis if changes else key.block[0], first + counter.operand)
    for axis, place in enumerate(() if changes else key.block):
        yield Way(_aligned(indices, len(key.block), axis), place)


def _independent_axes(node: Apply) -> list[int]:
    """Those that mean the same in the output and in all tensors that it is computed from."""
    op, axes = node.op, list(range(node.inputs[0].ndim))
    if isinstance(op, (ops.Normalising, ops.Running, ops.Join)):
        return [axis for axis in axes if axis != op.axis]
    if isinstance(op, ops.Pooling):
        return axes[: -len(op.slides)]
    if isinstance(op, (ops.ArgExtreme, ops.ArgSort)):
        return axes[:-1]
    return axes if isinstance(op, ops.Divide) else []


def _ways(node: Apply) -> Iterator[Way]:
    op, n = node.op, node.outputs[0].ndim
    inputs = {i: node.inputs[i] for i in op.sources(node, 0)}
    if isinstance(op, (ops.Pointwise, ops.Broadcast)):
        yield from (Way(_aligned(inputs, n, axis), axis) for axis in range(n))
    elif isinstance(op, ops.DimShuffle):
        yield from (Way({0: old}, new) for new, old in enumerate(op.order) if isinstance(old, int))
    elif isinstance(op, (ops.Reduce, ops.Peak, ops.Overflow)):
        axes = range(inputs[0].ndim)
        kept = [] if isinstance(op, ops.Overflow) else [a for a in axes if a not in op.axes]
        yield from (Way({0: a}, kept.index(a) if a in kept else None) for a in axes)
    elif isinstance(op, ops.Dot) or (isinstance(op, ops.OrderedDot) and len(inputs) == 2):
        yield from (Way({0: axis, 1: axis}, axis) for axis in range(n - 2))
        yield from (Way({0: n - 2}, n - 2), Way({1: n - 1}, n - 1))
        yield from [Way({0: n - 1, 1: n - 2}, None)] * isinstance(op, ops.Dot)
    elif isinstance(op, (ops.Conv, ops.ConvInputGrad)):
        yield Way({0: 0}, 0)
    elif isinstance(op, ops.ConvFilterGrad):
        yield Way({0: 0, 1: 0}, None)
    elif isinstance(op, (ops.Subtensor, ops.IncSubtensor)):
        yield from _of_indexing(node, op)
    elif isinstance(op, ops.Row):
        yield from (Way({0: axis + 1}, axis) for axis in range(n))
    else:
        yield from (Way(dict.fromkeys(inputs, axis), axis) for axis in _independent_axes(node))


def _reshaped(shard: Shard, x: Variable, y: Variable) -> Cut | None:
    stride = shard.cuboid(x)[2]
    for axis, n in enumerate(y.extents):
        inner, rest = divmod(stride, math.prod(y.extents[axis + 1 :]))
        if not rest and n % (inner * shard.batch) == 0:
            return Cut({0: shard}, [Shard(axis, shard.batch, inner)])
    return None


class Shards:
    """`cuts` has the nodes that work on parts, and `of` the tensors that they give in parts.

    Nothing is exchanged within a loop. One that would need that runs whole on every rank.
    """

    def __init__(self, nodes: Sequence[Apply], ranks: int) -> None:
        self._ranks = ranks
        self._carried: dict[Variable, Shard] = {}
        self._whole: set[Variable] = set()  # the steps of such loops
        known = None
        while known != (known := (len(self._carried), len(self._whole))):
            self.of: dict[Variable, Shard] = {}
            self.cuts: dict[Apply, Cut] = {}
            for node in nodes:
                self._visit(node)

    def _visit(self, node: Apply) -> None:
        loops = node.outputs[0].loops
        own = loops.union(node.inputs[:1] if isinstance(node.op, ops.Scan) else ())
        if cut := None if own & self._whole else self._cut(node):
            self.cuts[node] = cut
            self.of.update((y, s) for y, s in zip(node.outputs, cut.outputs, strict=True) if s)
            self._whole |= loops if cut.combines else frozenset()
        for i, x in enumerate(node.inputs):
            if x in self.of and (cut is None or cut.inputs.get(i) != self.of[x]):
                self._whole |= x.loops

    def _cut(self, node: Apply) -> Cut | None:
        op, y = node.op, node.outputs[0]
        if isinstance(op, ops.Scan):
            return self._of_loop(ops.Loop.of(node))
        if isinstance(op, ops.Carry):
            carried = self._carried.get(y) or self.of.get(node.inputs[1])
            return carried and Cut({1: carried}, [carried])
        if 0 in y.extents:
            return None
        for i, x in enumerate(node.inputs):
            if (shard := self.of.get(x)) is None:
                continue
            if isinstance(op, ops.Reshape):
                return _reshaped(shard, x, y)
            for way in (way for way in _ways(node) if way.inputs.get(i) == shard.axis):
                inputs = {k: shard._replace(axis=axis) for k, axis in way.inputs.items()}
                output = None if way.output is None else shard._replace(axis=way.output)
                return Cut(inputs, [output] * len(node.outputs), output is None, way.counter)
        if isinstance(op, ops.Divide) and y.extents[op.axis] >= self._ranks:
            shard = Shard(op.axis, y.extents[op.axis])
            return Cut({0: shard}, [shard])
        return None

    def _of_loop(self, loop: ops.Loop) -> Cut:
        for carry, new in zip(loop.carries, loop.nexts, strict=True):
            if carry not in self.of and new in self.of:
                self._carried[carry] = self.of[new]
        carries = [self._carried.get(x) or self.of.get(x) for x in loop.carries]
        rows = [self.of.get(x) for x in loop.collected]
        inputs = {i: shard for i, shard in enumerate([None, *carries * 3, *rows]) if shard}
        return Cut(inputs, [*carries, *(s and s._replace(axis=s.axis + 1) for s in rows)])
