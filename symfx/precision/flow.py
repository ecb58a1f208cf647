"""How values flow through a graph: who reads them, and what they are made of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Constant, Variable, operands, producer, toposort
from symfx.graph.rewrite import Graph, leaves, value_inputs
from symfx.graph.shared import SharedVariable
from symfx.util.dtypes import FLOATS

Use = tuple[Apply, int]
"""One input of a node."""


def is_float_state(x: Variable) -> bool:
    """Whether `x` is a shared variable of floats."""
    return isinstance(x, SharedVariable) and x.dtype in FLOATS


def is_declared_parameter(x: Variable) -> bool:
    """Whether `x` is a parameter, even if nothing trains it."""
    return isinstance(x, SharedVariable) and x.is_parameter is True


def is_declared_buffer(x: Variable) -> bool:
    """Whether `x` is a buffer, however it is used."""
    return isinstance(x, SharedVariable) and x.is_parameter is False


def is_float_carry(x: Variable) -> bool:
    """Whether `x` is a float state that a loop passes from step to step."""
    return isinstance(producer(x), ops.Carry) and x.dtype in FLOATS


def is_view(node: Apply) -> bool:
    """Whether the output holds values of the first input, unchanged."""
    op = node.op
    if isinstance(op, ops.Cast):
        return op.dtype in FLOATS and node.inputs[0].dtype in FLOATS
    return isinstance(op, (ops.Mark, ops.UsedAs, ops.ChangeGradient, ops.Unbroadcast)) or (
        isinstance(op, ops.Primitive) and op.is_view and not isinstance(op, ops.Iota)
    )


def is_lookup(node: Apply) -> bool:
    """Whether a node picks from a table by an array of indices."""
    return isinstance(node.op, ops.Subtensor) and node.op.gathers


def is_choice(node: Apply) -> bool:
    """Whether the output is the second input or the third, as the first decides."""
    return node.op == ops.switch or isinstance(node.op, ops.IfElse)


def behind_views(x: Variable) -> Variable:
    """The variable of which `x` is a view, or else `x`."""
    while x.owner is not None and is_view(x.owner):
        x = x.owner.inputs[0]
    return x


def state_behind(x: Variable) -> list[SharedVariable]:
    """The float shared variables on whose values `x` depends, in the order of the graph."""
    read = [y for node in toposort([x], follow=value_inputs) for y in value_inputs(node)]
    found = dict.fromkeys([*read, x])
    return [y for y in found if isinstance(y, SharedVariable) and y.dtype in FLOATS]


class Provenance(NamedTuple):
    """Where a value comes from. `path` leads from there, through views and masks, to its reader."""

    path: tuple[Use, ...]

    @property
    def edge(self) -> Use:
        """The input that reads the source itself."""
        return self.path[0]

    @property
    def variable(self) -> Variable:
        """The source."""
        node, position = self.edge
        return node.inputs[position]

    @property
    def marked(self) -> ops.Mark | None:
        """The mark that is nearest to the reader. It makes the value a site already."""
        on_the_way = (node.op for node, _ in reversed(self.path[:-1]))
        return next((op for op in on_the_way if isinstance(op, ops.Mark)), None)

    @property
    def scalings(self) -> list[Use]:
        """The steps on the way that multiply, divide or mask."""
        return [(node, position) for node, position in self.path[:-1] if not is_view(node)]

    def after(self, step: Use) -> Provenance:
        """The rest of the way, whose source is the result of `step`."""
        return Provenance(self.path[self.path.index(step) + 1 :])


def factor_of(scaling: Use) -> Variable:
    """What a scaling multiplies or divides by. For a switch, that is its condition."""
    node, position = scaling
    return node.inputs[0 if node.op == ops.switch else 1 - position]


class Flow:
    """The readers of each value of a graph, and which values depend on state or on gradients."""

    def __init__(self, graph: Graph, trained: Collection[Variable]) -> None:
        self.nodes = graph.toposort()
        self.requests = ops.requests_in(self.nodes)
        self.leaves = leaves([*graph.roots, *graph.updates])
        self.state = [x for x in self.leaves if isinstance(x, SharedVariable) and x.dtype in FLOATS]
        self.carries = [node.outputs[0] for node in self.nodes if is_float_carry(node.outputs[0])]

        self.readers: dict[Variable, list[Apply]] = defaultdict(list)
        gradients = []
        for node in self.nodes:
            if isinstance(node.op, ops.Gradient):
                gradients += node.outputs
            else:
                for x in dict.fromkeys(value_inputs(node)):
                    self.readers[x].append(node)

        tensors = [x for x in self.state if x.ndim or x in trained]
        self.parametric = self.downstream([*tensors, *self.carries])
        """The values that depend on a float tensor of the state, or on a trained scalar."""
        self.backward = self.downstream(gradients)
        """The values that depend on a gradient."""

    def downstream(self, sources: Iterable[Variable]) -> set[Variable]:
        """Some variables, and all that is computed from their values."""
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(value_inputs(node)):
                found.update(node.outputs)
        return found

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
        """Walk back through views and masks, but not from floats to integers, which cannot be rounded."""
        path = [edge]
        while (node := edge[0].inputs[edge[1]].owner) is not None:
            position = 0 if is_view(node) else self.scaled_input(node)
            if position is None:
                break
            if node.outputs[0].dtype in FLOATS and node.inputs[position].dtype not in FLOATS:
                break
            edge = (node, position)
            path.append(edge)
        return Provenance(tuple(reversed(path)))

    def parameters(self, edge: Use) -> list[Provenance]:
        """The float shared variables that a value is made of, through views, masks and joins."""
        source = self.source(edge)
        if any(node.inputs[i].ndim < node.outputs[0].ndim for node, i in source.scalings):
            return []  # What is broadcast is a gain, and the other factor is no mask.
        if (node := source.variable.owner) is None or not isinstance(node.op, ops.Join):
            return [source] if is_float_state(source.variable) else []
        parts = [self.parameters((node, i)) for i in range(len(node.inputs))]
        found = [part for own in parts for part in own] if all(parts) else []
        return [Provenance(part.path + source.path) for part in found]


def rounded_by(x: Variable) -> ops.Quantize | None:
    """The quantizer that `x` comes from, through views and scaling.

    If there is none but that of a site which is left in float, the result is that one.
    """
    in_float = None
    stack = [x]
    while stack:
        x = stack.pop()
        op = producer(x)
        if not isinstance(op, ops.Quantize):
            stack += _copied_from(x) or (_scaled_from(x) if in_float is None else [])
        elif op.format is None:
            in_float = in_float or op
            stack.append(operands(x)[0])
        else:
            return op
    return in_float


def _copied_from(x: Variable) -> list[Variable]:
    """The variable whose values `x` holds, up to their order and sign, if there is one."""
    if (collected := ops.stacked(x)) is not None:
        return [collected]
    if (node := x.owner) is None:
        return []
    op = node.op
    if isinstance(op, ops.Join):
        return node.inputs[:1] if all(map(rounded_by, node.inputs)) else []
    if isinstance(op, ops.Scan):
        return ops.Loop.of(node).results[x.index : x.index + 1]
    if isinstance(op, ops.IncSubtensor) and ops.is_zero(node.inputs[0]):
        return node.inputs[1:2]
    copies = is_view(node) or isinstance(op, (ops.Identity, ops.SumTo, ops.Contiguous))
    return node.inputs[:1] if copies or op == ops.neg else []


def _scaled_from(x: Variable) -> list[Variable]:
    """The variables of which `x` may be a scaled or a masked version."""
    if (node := x.owner) is None:
        return []
    if is_choice(node):
        return node.inputs[1:]
    if node.op == ops.mul:
        return node.inputs
    return node.inputs[:1] if node.op == ops.true_div else []
