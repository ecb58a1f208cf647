"""Rewrites that keep logarithms and sigmoids finite and accurate. None reassociates or cancels."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Constant, Op, Variable, operands, producer
from symfx.graph.rewrite import Graph, remake
from symfx.tensor.formulas import logaddexp, logsumexp
from symfx.util.dtypes import FLOATS, promote

PICKS = (
    ops.Subtensor,
    ops.DimShuffle,
    ops.Reshape,
    ops.Broadcast,
    ops.SpecifyShape,
    ops.Unbroadcast,
)
"""The ops that only pick elements of their first input, and so commute with an elementwise one."""


def stabilise(graph: Graph, named: Collection[Variable]) -> Graph:
    """Replace each formula that has a stable form. None of the `named` variables is bypassed."""
    forms = StableForms(named)

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        outputs = remake(node, inputs)
        stable = forms.of(outputs[0])
        if stable is not None:
            stable.name = node.outputs[0].name
            outputs = [stable]
        for new, old in zip(outputs, node.outputs, strict=True):
            if old in named:
                forms.opaque.add(new)
        return outputs

    return graph.rewritten(visit)


class Derivation(NamedTuple):
    """The op and the inputs that compute a value, and the picks that come after that op."""

    op: Op | None
    inputs: list[Variable]
    picks: list[tuple[Op, list[Variable]]]

    def picked(self, x: Variable) -> Variable:
        """Make the same picks from `x`, which has the shape of the op's result."""
        for pick, others in self.picks:
            x = pick(x, *others)
        return x


class StableForms:
    """The stable forms. Each takes the arguments of a formula, and gives None if it does not fit."""

    def __init__(self, opaque: Collection[Variable]) -> None:
        self.opaque = set(opaque)
        """The variables that a gradient or a given names, which no form may look into."""

    def of(self, y: Variable) -> Variable | None:
        """The stable form of the node that computes `y`."""
        op, inputs = producer(y), operands(y)
        if op == ops.log:
            (x,) = inputs
            forms = (
                self.log_softmax,
                self.log_sigmoid,
                self.log_one_plus,
                self.log_sum_exp,
                self.log_add_exp,
            )
            return next(filter(None, (form(x) for form in forms)), None)
        if op == ops.log1p:
            return self.log1p_exp(*inputs) or self.log1p_minus_sigmoid(*inputs)
        if op == ops.true_div:
            return self.logistic(inputs[0], inputs[1], y.dtype)
        if op == ops.inv or (op == ops.pow and self._is_number(inputs[1], -1)):
            return self.logistic(ops.cast(1, y.dtype), inputs[0], y.dtype)
        return None

    def log_softmax(self, x: Variable) -> Variable | None:
        """`log(softmax(z))` is `logsoftmax(z)`."""
        source = self._source(x)
        if not isinstance(source.op, ops.Softmax):
            return None
        return source.picked(ops.LogSoftmax(source.op.axis)(*source.inputs))

    def log_sigmoid(self, x: Variable) -> Variable | None:
        """`log(sigmoid(z))` is `-softplus(-z)`, and `log(1 - sigmoid(z))` is `-softplus(z)`."""
        complement = self._beside_one(ops.sub, x)
        z = self._argument(ops.sigmoid, complement or x)
        if z is None:
            return None
        z = z.astype(x.dtype)
        return -ops.softplus(z if complement else -z)

    def log_one_plus(self, x: Variable) -> Variable | None:
        """`log(1 + y)` is `log1p(y)`."""
        y = self._beside_one(ops.add, x)
        if y is None or x.dtype not in FLOATS:
            return None
        y = y.astype(x.dtype)
        return self.log1p_exp(y) or ops.log1p(y)

    def log1p_exp(self, x: Variable) -> Variable | None:
        """`log1p(exp(z))` is `softplus(z)`."""
        z = self._argument(ops.exp, x)
        return None if z is None else ops.softplus(z.astype(x.dtype))

    def log1p_minus_sigmoid(self, x: Variable) -> Variable | None:
        """`log1p(-sigmoid(z))` is `-softplus(z)`."""
        p = self._argument(ops.neg, x)
        z = None if p is None else self._argument(ops.sigmoid, p)
        return None if z is None else -ops.softplus(z.astype(x.dtype))

    def log_sum_exp(self, x: Variable) -> Variable | None:
        """`log(sum(exp(z)))` is `logsumexp(z)`. For a mean, the logarithm of the count comes off."""
        source = self._source(x)
        if source.op == ops.true_div and source.inputs[1].dtype not in FLOATS:
            total, count = source.inputs
            stable = self.log_sum_exp(total)
            return stable and source.picked(stable - ops.log(count.astype(stable.dtype)))
        if not isinstance(source.op, ops.Reduce) or source.op.kind != "sum":
            return None
        z = self._argument(ops.exp, *source.inputs)
        if z is None or source.op.dtype not in FLOATS or self._is_shifted(*source.inputs):
            return None
        return source.picked(logsumexp(z.astype(source.op.dtype), source.op.axes))

    def log_add_exp(self, x: Variable) -> Variable | None:
        """`log(exp(a) + exp(b))` is `logaddexp(a, b)`, and so for more terms."""
        source = self._source(x)
        if source.op != ops.add:
            return None
        exponents = []
        terms = list(source.inputs)
        while terms:
            term = terms.pop()
            inner = self._source(term)
            if inner.op == ops.add and not inner.picks:
                terms += inner.inputs
            elif (z := self._argument(ops.exp, term)) and not self._is_shifted(term):
                exponents.append(z.astype(x.dtype))
            else:
                return None
        return source.picked(functools.reduce(logaddexp, exponents))

    def logistic(self, top: Variable, bottom: Variable, dtype: str) -> Variable | None:
        """`a / (1 + exp(z))` is `a * sigmoid(-z)`, and `exp(z) / (1 + exp(z))` is `sigmoid(z)`."""
        power = self._beside_one(ops.add, bottom)
        z = None if power is None else self._argument(ops.exp, power)
        if z is None:
            return None
        if (exponent := self._argument(ops.exp, top)) and self._are_equal(exponent, z):
            return ops.sigmoid(z.astype(dtype))
        z = z.astype(dtype)
        share = ops.sigmoid(self._argument(ops.neg, z) or -z).astype(dtype)
        return share if self._is_number(top, 1) else top * share

    def _source(self, x: Variable) -> Derivation:
        """How `x` is computed, behind any marks and picks. An opaque variable has no op."""
        picks: list[tuple[Op, list[Variable]]] = []
        while x not in self.opaque:
            op, inputs = producer(x), operands(x)
            if op is None or not (isinstance(op, (ops.Mark, *PICKS)) or _widens(x)):
                return Derivation(op, inputs, picks)
            if not isinstance(op, ops.Mark):
                picks.insert(0, (op, inputs[1:]))
            x = inputs[0]
        return Derivation(None, [], picks)

    def _argument(self, op: Op, x: Variable) -> Variable | None:
        """The `z` for which `x` is `op(z)`."""
        source = self._source(x)
        return source.picked(source.inputs[0]) if source.op == op else None

    def _beside_one(self, op: Op, x: Variable) -> Variable | None:
        """The `y` for which `x` is `op(1, y)`, or for a sum also `y + 1`."""
        source = self._source(x)
        if source.op != op:
            return None
        a, b = source.inputs
        if self._is_number(a, 1):
            return source.picked(b)
        return source.picked(a) if op == ops.add and self._is_number(b, 1) else None

    def _is_shifted(self, power: Variable) -> bool:
        """Whether an exponential is of `z` less a maximum, so that it is stable as it stands."""
        exponent = self._source(self._source(power).inputs[0])
        if exponent.op != ops.sub:
            return False
        op, inputs, _ = self._source(exponent.inputs[1])
        while isinstance(op, ops.ChangeGradient) or op == ops.switch:
            op, inputs, _ = self._source(inputs[-1])
        return op == ops.maximum or (isinstance(op, ops.Reduce) and op.kind == "max")

    def _are_equal(self, a: Variable, b: Variable) -> bool:
        """Whether two variables are one, or are one formula written twice, as `-x` and `-x` are."""
        pairs, seen = [(a, b)], set()
        while pairs:
            a, b = pair = pairs.pop()
            if a is b or pair in seen:
                continue
            seen.add(pair)
            if a in self.opaque or b in self.opaque:
                return False
            if isinstance(a, Constant) and isinstance(b, Constant):
                if a.type != b.type or a.data.tobytes() != b.data.tobytes():
                    return False
            elif a.owner and b.owner and (a.owner.op, a.index) == (b.owner.op, b.index):
                if len(a.owner.inputs) != len(b.owner.inputs):
                    return False
                pairs += zip(a.owner.inputs, b.owner.inputs, strict=True)
            else:
                return False
        return True

    def _is_number(self, x: Variable, number: int) -> bool:
        if not isinstance(x, Constant) or x in self.opaque or x.ndim:
            return False
        return bool(x.data == number)


def _widens(x: Variable) -> bool:
    """Whether `x` is a float that was cast to a wider dtype."""
    if not isinstance(producer(x), ops.Cast):
        return False
    source = operands(x)[0].dtype
    return source in FLOATS and promote([source, x.dtype]) == x.dtype
