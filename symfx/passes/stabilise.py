"""Rewrites that keep a logarithm finite and accurate. None reassociates or cancels."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from symfx import ops
from symfx.graph import Apply, Constant, Op, Variable, operands, producer
from symfx.graph.rewrite import Graph, remake
from symfx.util.dtypes import FLOATS


class Rules:
    """Each rule takes the argument of a logarithm, and returns its stable form or None."""

    def __init__(self) -> None:
        self.opaque: set[Variable] = set()  # named by a gradient or a given, so never bypassed

    def through_marks(self, x: Variable) -> Variable:
        while isinstance(producer(x), ops.Mark) and x not in self.opaque:
            x = operands(x)[0]
        return x

    def open(self, x: Variable) -> tuple[Op | None, list[Variable]]:
        x = self.through_marks(x)
        return (None, []) if x in self.opaque else (producer(x), operands(x))

    def is_one(self, x: Variable) -> bool:
        return isinstance(x, Constant) and x not in self.opaque and not x.ndim and bool(x.data == 1)

    def of_softmax(self, x: Variable) -> Variable | None:
        picks: list[tuple[Op, list[Variable]]] = []
        op, inputs = self.open(x)
        while isinstance(op, (ops.Subtensor, ops.DimShuffle, ops.Reshape)):
            picks.append((op, inputs[1:]))
            op, inputs = self.open(inputs[0])
        if not isinstance(op, ops.Softmax):
            return None
        result: Variable = ops.LogSoftmax(op.axis)(*inputs)
        for pick, others in reversed(picks):
            result = pick(result, *others)
        return result

    def of_sigmoid(self, x: Variable) -> Variable | None:
        op, inputs = self.open(x)
        complement = op == ops.sub and self.is_one(inputs[0])
        if complement:
            op, inputs = self.open(inputs[1])
        if op != ops.sigmoid:
            return None
        z = inputs[0].astype(x.dtype)
        return -ops.softplus(z if complement else -z)

    def of_one_plus(self, x: Variable) -> Variable | None:
        op, inputs = self.open(x)
        if op != ops.add or not any(map(self.is_one, inputs)) or x.dtype not in FLOATS:
            return None
        rest = (inputs[1] if self.is_one(inputs[0]) else inputs[0]).astype(x.dtype)
        return self.log1p_of_exp(rest) or ops.log1p(rest)

    def log1p_of_exp(self, x: Variable) -> Variable | None:
        op, inputs = self.open(x)
        return ops.softplus(*inputs) if op == ops.exp else None


def stabilise(graph: Graph, named: Collection[Variable]) -> Graph:
    rules = Rules()
    rules.opaque.update(named)

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        stable = None
        if node.op == ops.log:
            (x,) = inputs
            stable = rules.of_softmax(x) or rules.of_sigmoid(x) or rules.of_one_plus(x)
        elif node.op == ops.log1p:
            stable = rules.log1p_of_exp(*inputs)
        outputs = remake(node, inputs) if stable is None else [stable]
        rules.opaque.update(
            new for new, old in zip(outputs, node.outputs, strict=True) if old in named
        )
        return outputs

    return graph.rewritten(visit)
