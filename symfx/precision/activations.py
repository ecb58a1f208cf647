"""Finding where one mathematical step ends, so that nothing is rounded in the middle of it."""

from __future__ import annotations

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable, operands, producer
from symfx.graph.rewrite import value_inputs
from symfx.precision.flow import (
    Flow,
    Provenance,
    Use,
    behind_views,
    factor_of,
    is_view,
    state_behind,
)

NONLINEARITIES = (ops.sigmoid, ops.tanh, ops.rectify, ops.maximum, ops.clip)
LOGARITHMS = (ops.log, ops.log1p, ops.log2, ops.log10)


def finished(source: Provenance) -> Provenance:
    """Move an operand's source past the scalings that belong to its formula.

    An activation is rounded before dropout, so that training and inference share its range. But the
    division of a mean, or the last factor of a norm, is no dropout.
    """
    if source.marked or not _may_go_on(source.variable):
        return source
    scalings = source.scalings
    count = next((i for i, step in enumerate(scalings) if is_mask(step)), len(scalings))
    own, rest = scalings[:count], scalings[count:]
    if own and rest and all(map(is_mask, rest)) and _is_rescaling(own[-1]):
        own.pop()  # This dropout rescales first, and masks afterwards.
    return source.after(own[-1]) if own else source


def _may_go_on(x: Variable) -> bool:
    """Whether `x` is a sum or other arithmetic, rather than the result of a whole function."""
    op = producer(x)
    if isinstance(op, (ops.Reduce, ops.Pool, ops.Cumulative)):
        return op.kind == "sum"
    return op in (ops.add, ops.sub, ops.mul, ops.true_div, ops.switch) or isinstance(op, ops.Scan)


def is_mask(scaling: Use) -> bool:
    """Whether a scaling may be dropout's mask: it multiplies by a tensor that is no reciprocal."""
    node, _ = scaling
    factor = behind_views(factor_of(scaling))
    if node.op == ops.switch:
        return True
    if node.op == ops.true_div or not factor.ndim or isinstance(factor, Constant):
        return False
    op = producer(factor)
    return op not in (ops.inv, ops.pow) and not (
        op == ops.true_div and not operands(factor)[0].ndim
    )


def _is_rescaling(scaling: Use) -> bool:
    """Whether a scaling may make up for what dropout removes: it enlarges, or a setting decides it."""
    node, _ = scaling
    factor = behind_views(factor_of(scaling))
    if isinstance(factor, Constant):
        return bool(np.all(factor.data < 1 if node.op == ops.true_div else factor.data > 1))
    return not factor.ndim and bool(state_behind(factor))


def nonlinearity(flow: Flow, z: Variable) -> Variable | None:
    """The result of a nonlinearity that is applied to `z` alone, and that is a step of its own."""
    own, stack = {z}, [z]
    while stack:
        for node in flow.readers[stack.pop(0)]:
            op, y = node.op, node.outputs[0]
            read = value_inputs(node)[: 1 if is_view(node) else None]
            if y in own or not all(x in own or isinstance(x, Constant) for x in read):
                continue
            is_maxout = isinstance(op, ops.Reduce) and op.kind == "max" and y.ndim >= z.ndim
            is_piecewise = op == ops.switch and node.inputs[0] in own  # Other switches are masks.
            if is_maxout or is_piecewise or isinstance(op, ops.Softmax) or op in NONLINEARITIES:
                return None if _meets_again(flow, z, y) else _seeded(flow, y)
            if is_view(node) or op in (ops.lt, ops.le, ops.gt, ops.ge, ops.mul):
                own.add(y)
                stack.append(y)
    return None


def _meets_again(flow: Flow, z: Variable, y: Variable) -> bool:
    """Whether `y` is only a part of a formula in `z`, as the sigmoid is in `z * sigmoid(z)`."""
    from_z, from_y = {z}, {y}
    for node in flow.nodes:
        # The stable logarithm of `y` is made from `z` too, but it belongs to the loss.
        is_aside = isinstance(node.op, (ops.Gradient, ops.StraightThrough, ops.LogSoftmax))
        inputs = [x for x in value_inputs(node) if x in flow.parametric]
        if is_aside or node.op == ops.softplus or not inputs or not from_z.issuperset(inputs):
            continue
        from_z.update(node.outputs)
        if not from_y.isdisjoint(inputs):
            if not from_y.issuperset(inputs) and node.outputs[0].ndim >= z.ndim:
                return True
            from_y.update(node.outputs)
    return False


def _seeded(flow: Flow, y: Variable) -> Variable:
    """`straight_through(y, z)` if there is one: the gradient comes back through that."""
    for node in flow.readers[y]:
        if isinstance(node.op, ops.StraightThrough) and node.inputs[0] is y:
            return node.outputs[0]
    return y


def leads_to_log(flow: Flow, node: Apply) -> bool:
    """Whether a node is a logarithm, or feeds one through views and arithmetic with constants."""
    stack = [node]
    while stack:
        node = stack.pop()
        if node.op in LOGARITHMS:
            return True
        is_unary = sum(not isinstance(x, Constant) for x in node.inputs) == 1
        picks = is_view(node) or isinstance(node.op, ops.Subtensor)
        if picks or (is_unary and isinstance(node.op, ops.Elemwise)):
            stack += flow.readers[node.outputs[0]]
    return False
