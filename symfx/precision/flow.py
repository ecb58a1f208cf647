"""Facts about how values flow through a graph, from which roles are found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Constant, Variable, operands, producer
from symfx.graph.rewrite import Graph, value_inputs
from symfx.graph.shared import SharedVariable
from symfx.util.dtypes import FLOATS

Use = tuple[Apply, int]
"""One input of a node."""


def is_float_state(x: Variable) -> bool:
    """Whether `x` is a shared variable of floats."""
    return isinstance(x, SharedVariable) and x.dtype in FLOATS


def is_float_carry(x: Variable) -> bool:
    """Whether `x` is a float state that a loop passes from step to step."""
    return isinstance(producer(x), ops.Carry) and x.dtype in FLOATS


def is_view(node: Apply) -> bool:
    """Whether the output holds values of the first input, unchanged."""
    op = node.op
    if isinstance(op, ops.Cast):
        return op.dtype in FLOATS and node.inputs[0].dtype in FLOATS
    return isinstance(op, (ops.Mark, ops.ChangeGradient, ops.Unbroadcast)) or (
        isinstance(op, ops.Primitive) and op.is_view and not isinstance(op, ops.Iota)
    )


class Provenance(NamedTuple):
    """Where a value comes from."""

    variable: Variable
    edge: Use  # that reads it
    marked: ops.Mark | None  # the nearest on the way, which is a site already


class Flow:
    """The readers of each value of a graph, and which values depend on parameters or gradients."""

    def __init__(self, graph: Graph, trained: Collection[Variable] = ()) -> None:
        self.nodes = graph.toposort()
        self.readers: dict[Variable, list[Apply]] = defaultdict(list)
        self.parametric: set[Variable] = set(trained)  # depends on a float tensor of the state
        self.backward: set[Variable] = set()  # depends on a gradient
        for node in self.nodes:
            inputs = value_inputs(node)
            self.parametric.update(x for x in inputs if is_float_state(x) and x.ndim)
            is_gradient = isinstance(node.op, ops.Gradient)
            for x in () if is_gradient else dict.fromkeys(inputs):
                self.readers[x].append(node)
            if self.parametric.intersection(inputs) or is_float_carry(node.outputs[0]):
                self.parametric.update(node.outputs)
            if is_gradient or self.backward.intersection(inputs):
                self.backward.update(node.outputs)

    def scaled_input(self, node: Apply) -> int | None:
        """If a node multiplies one input by a parameter-free value, such as a mask: which one."""
        live = [i for i, x in enumerate(node.inputs) if x in self.parametric]
        if node.op == ops.switch and len(live) == 1 and live != [0]:
            other = node.inputs[3 - live[0]]
            return live[0] if isinstance(other, Constant) and not other.data.any() else None
        scales = (node.op == ops.mul and len(live) == 1) or (
            node.op == ops.true_div and live == [0]
        )
        return live[0] if scales else None

    def source(self, edge: Use) -> Provenance:
        """Walk back through views and masks."""
        marked = None
        while (node := edge[0].inputs[edge[1]].owner) is not None:
            position = 0 if is_view(node) else self.scaled_input(node)
            if position is None:
                break
            marked = marked or (node.op if isinstance(node.op, ops.Mark) else None)
            edge = (node, position)
        return Provenance(edge[0].inputs[edge[1]], edge, marked)

    def parameters(self, edge: Use) -> list[Provenance]:
        """The float shared variables that a value is made of, through views, masks and joins."""
        source = self.source(edge)
        if (node := source.variable.owner) is None or not isinstance(node.op, ops.Join):
            return [source] if is_float_state(source.variable) else []
        parts = [self.parameters((node, i)) for i in range(len(node.inputs))]
        found = [part for own in parts for part in own] if all(parts) else []
        return [part._replace(marked=source.marked or part.marked) for part in found]

    def leads_to_log(self, node: Apply) -> bool:
        """Whether a node is a logarithm, or feeds one through views and arithmetic with constants."""
        stack = [node]
        while stack:
            node = stack.pop()
            if node.op in (ops.log, ops.log1p, ops.log2, ops.log10):
                return True
            single = sum(not isinstance(x, Constant) for x in node.inputs) == 1
            if (
                is_view(node)
                or isinstance(node.op, ops.Subtensor)
                or (single and isinstance(node.op, ops.Elemwise))
            ):
                stack += self.readers[node.outputs[0]]
        return False

    def nonlinearity(self, z: Variable) -> Variable | None:
        """The result of a nonlinearity that is applied to `z` alone."""
        kinds = (ops.sigmoid, ops.tanh, ops.rectify, ops.maximum, ops.clip, ops.switch)
        own, stack = {z}, [z]
        while stack:
            for node in self.readers[stack.pop(0)]:
                op, y = node.op, node.outputs[0]
                if y in own or not all(
                    x in own or isinstance(x, Constant)
                    for x in value_inputs(node)[: 1 if is_view(node) else None]
                ):
                    continue
                is_maxout = isinstance(op, ops.Reduce) and op.kind == "max" and y.ndim >= z.ndim
                if is_maxout or isinstance(op, ops.Softmax) or op in kinds:
                    return self._seeded(y)
                if is_view(node) or op in (ops.lt, ops.le, ops.gt, ops.ge, ops.mul):
                    own.add(y)
                    stack.append(y)
        return None

    def _seeded(self, y: Variable) -> Variable:
        """`straight_through(y, z)` if there is one: the gradient comes back through that."""
        for node in self.readers[y]:
            if isinstance(node.op, ops.StraightThrough) and node.inputs[0] is y:
                return node.outputs[0]
        return y


def rounded_by(x: Variable) -> ops.Quantize | None:
    """The quantizer that `x` comes from, through views and scaling."""
    stack = [x]
    while stack:
        x = stack.pop()
        op = producer(x)
        if isinstance(op, ops.Quantize):
            return op
        if (collected := ops.stacked(x)) is not None:
            stack.append(collected)
        elif isinstance(op, ops.Join):
            stack += operands(x)[:1] if all(map(rounded_by, operands(x))) else []
        elif op == ops.mul:
            stack += operands(x)
        elif x.owner and isinstance(op, ops.Scan):
            stack += ops.Loop.of(x.owner).results[x.index : x.index + 1]
        elif x.owner and (is_view(x.owner) or op in (ops.true_div, ops.SumTo(), ops.Contiguous())):
            stack += operands(x)[:1]
    return None
