"""Rewrites that keep a logarithm finite and accurate. None reassociates or cancels."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from symfx import ops
from symfx.graph import Apply, Constant, Op, Variable, operands, producer
from symfx.graph.rewrite import Graph, remake
from symfx.util.dtypes import FLOATS


def stabilise(graph: Graph, named: Collection[Variable]) -> Graph:
    """Replace each logarithm that has a stable form. None of the `named` variables is bypassed."""
    forms = StableForms(named)

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        stable = None
        if node.op == ops.log:
            (x,) = inputs
            stable = forms.log_softmax(x) or forms.log_sigmoid(x) or forms.log_one_plus(x)
        elif node.op == ops.log1p:
            stable = forms.log1p_exp(*inputs)
        outputs = remake(node, inputs) if stable is None else [stable]
        for new, old in zip(outputs, node.outputs, strict=True):
            if old in named:
                forms.opaque.add(new)
        return outputs

    return graph.rewritten(visit)


class StableForms:
    """The stable forms of a logarithm. Each takes its argument, and gives None if it does not fit."""

    def __init__(self, opaque: Collection[Variable]) -> None:
        self.opaque = set(opaque)
        """The variables that a gradient or a given names, which no form may look into."""

    def log_softmax(self, x: Variable) -> Variable | None:
        """`log(softmax(z)[key])` is `logsoftmax(z)[key]`, and so for other views."""
        picks: list[tuple[Op, list[Variable]]] = []
        op, inputs = self._look_into(x)
        while isinstance(op, (ops.Subtensor, ops.DimShuffle, ops.Reshape)):
            picks.append((op, inputs[1:]))
            op, inputs = self._look_into(inputs[0])
        if not isinstance(op, ops.Softmax):
            return None
        result = ops.LogSoftmax(op.axis)(*inputs)
        for pick, others in reversed(picks):
            result = pick(result, *others)
        return result

    def log_sigmoid(self, x: Variable) -> Variable | None:
        """`log(sigmoid(z))` is `-softplus(-z)`, and `log(1 - sigmoid(z))` is `-softplus(z)`."""
        op, inputs = self._look_into(x)
        is_complement = op == ops.sub and self._is_one(inputs[0])
        if is_complement:
            op, inputs = self._look_into(inputs[1])
        if op != ops.sigmoid:
            return None
        z = inputs[0].astype(x.dtype)
        return -ops.softplus(z if is_complement else -z)

    def log_one_plus(self, x: Variable) -> Variable | None:
        """`log(1 + y)` is `log1p(y)`."""
        op, inputs = self._look_into(x)
        if op != ops.add or not any(map(self._is_one, inputs)) or x.dtype not in FLOATS:
            return None
        a, b = inputs
        rest = (b if self._is_one(a) else a).astype(x.dtype)
        return self.log1p_exp(rest) or ops.log1p(rest)

    def log1p_exp(self, x: Variable) -> Variable | None:
        """`log1p(exp(z))` is `softplus(z)`."""
        op, inputs = self._look_into(x)
        return ops.softplus(*inputs) if op == ops.exp else None

    def _look_into(self, x: Variable) -> tuple[Op | None, list[Variable]]:
        """The op and the inputs that compute `x`, behind any marks. An opaque variable has none."""
        while isinstance(producer(x), ops.Mark) and x not in self.opaque:
            x = operands(x)[0]
        return (None, []) if x in self.opaque else (producer(x), operands(x))

    def _is_one(self, x: Variable) -> bool:
        return isinstance(x, Constant) and x not in self.opaque and not x.ndim and bool(x.data == 1)
