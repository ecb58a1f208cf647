"""Finding the tensors that the ranks of an MPI job divide among them, and along which axis.

The analysis follows the batch axis from each `Divide` node, by each op's `axis_rules`. An op
without a rule gets whole inputs, which is right for any op.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Variable


class Shard(NamedTuple):
    """How a tensor is divided.

    A reshape would turn its `axis` into `(outer, batch, inner)`, and a rank has a part of `batch`.
    """

    axis: int
    batch: int
    inner: int = 1

    def cuboid(self, x: Variable) -> list[int]:
        """The shape of the whole tensor as three axes, with the batch in the middle."""
        shape = x.static_shape
        outer = shape[self.axis] // (self.batch * self.inner)
        before, after = math.prod(shape[: self.axis]), math.prod(shape[self.axis + 1 :])
        return [before * outer, self.batch, self.inner * after]

    def part_shape(self, x: Variable, rows: int) -> list[int]:
        """The shape of the part that has so many of the batch's rows."""
        shape = list(x.static_shape)
        shape[self.axis] = shape[self.axis] // self.batch * rows
        return shape


class Sharding(NamedTuple):
    """How a node runs on each rank. `shape` and `counter` are as in `ops.AxisRule`."""

    inputs: Mapping[int, Shard]
    """The shards of the divided inputs, by position. The other inputs are whole."""

    outputs: Sequence[Shard | None]

    reduces: bool = False
    """Whether the node reduces over the batch, so that the ranks must combine their results."""

    shape: int | None = None
    counter: int | None = None


class ShardingAnalysis:
    """`nodes` has the nodes that work on parts, and `tensors` the results that are in parts.

    Nothing is exchanged within a loop. A loop that would need that runs whole on every rank.
    """

    def __init__(self, nodes: Sequence[Apply], ranks: int) -> None:
        self._ranks = ranks
        self._carried: dict[Variable, Shard] = {}
        """The carries that start whole, and are divided by the end of a step."""
        self._whole_loops: set[Variable] = set()
        """The steps of the loops that run whole."""

        # What is learned at the end of a loop changes its start, so repeat until nothing is.
        while True:
            learned = len(self._carried), len(self._whole_loops)
            self.tensors: dict[Variable, Shard] = {}
            self.nodes: dict[Apply, Sharding] = {}
            for node in nodes:
                self._visit(node)
            if learned == (len(self._carried), len(self._whole_loops)):
                break

    def _visit(self, node: Apply) -> None:
        around = node.outputs[0].loops
        own = around | {node.inputs[0]} if isinstance(node.op, ops.Scan) else around
        sharding = None if own & self._whole_loops else self._sharding(node)
        if sharding is not None:
            self.nodes[node] = sharding
            pairs = zip(node.outputs, sharding.outputs, strict=True)
            self.tensors.update((y, shard) for y, shard in pairs if shard is not None)
            if sharding.reduces:
                self._whole_loops |= around
        for position, x in enumerate(node.inputs):
            wanted = None if sharding is None else sharding.inputs.get(position)
            if x in self.tensors and self.tensors[x] != wanted:  # It has to be gathered.
                self._whole_loops |= x.loops

    def _sharding(self, node: Apply) -> Sharding | None:
        op, y = node.op, node.outputs[0]
        assert isinstance(op, ops.Primitive)
        if isinstance(op, ops.Scan):
            return self._of_loop(ops.Loop.of(node))
        if isinstance(op, ops.Carry):
            shard = self._carried.get(y) or self.tensors.get(node.inputs[1])
            return None if shard is None else Sharding({1: shard}, [shard])
        if 0 in y.static_shape:
            return None
        for position, x in enumerate(node.inputs):
            if (shard := self.tensors.get(x)) is None:
                continue
            if isinstance(op, ops.Reshape):
                return _through_reshape(shard, x, y)
            for rule in op.axis_rules(node):
                if rule.inputs.get(position) == shard.axis:
                    return _by_rule(node, rule, shard)
        if isinstance(op, ops.Divide) and y.static_shape[op.axis] >= self._ranks:
            shard = Shard(op.axis, y.static_shape[op.axis])
            return Sharding({0: shard}, [shard])
        return None

    def _of_loop(self, loop: ops.Loop) -> Sharding:
        for carry, new in zip(loop.carries, loop.nexts, strict=True):
            if carry not in self.tensors and new in self.tensors:
                self._carried[carry] = self.tensors[new]
        carries = [self._carried.get(x) or self.tensors.get(x) for x in loop.carries]
        rows = [self.tensors.get(x) for x in loop.collected]
        stacks = [None if row is None else row._replace(axis=row.axis + 1) for row in rows]
        # A scan's inputs are its step, the initial state, the carries, their next values, and rows.
        inputs = [None, *carries, *carries, *carries, *rows]
        divided = {position: shard for position, shard in enumerate(inputs) if shard is not None}
        return Sharding(divided, [*carries, *stacks])


def _by_rule(node: Apply, rule: ops.AxisRule, shard: Shard) -> Sharding:
    inputs = {position: shard._replace(axis=axis) for position, axis in rule.inputs.items()}
    output = None if rule.output is None else shard._replace(axis=rule.output)
    return Sharding(inputs, [output] * len(node.outputs), output is None, rule.shape, rule.counter)


def _through_reshape(shard: Shard, x: Variable, y: Variable) -> Sharding | None:
    """Find the axis of `y` within which the batch lies whole, by the batch's stride in `x`."""
    _, _, stride = shard.cuboid(x)
    for axis, extent in enumerate(y.static_shape):
        inner, rest = divmod(stride, math.prod(y.static_shape[axis + 1 :]))
        if not rest and extent % (inner * shard.batch) == 0:
            return Sharding({0: shard}, [Shard(axis, shard.batch, inner)], shape=1)
    return None
