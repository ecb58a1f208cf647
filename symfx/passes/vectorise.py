"""Computing a value of a loop's body for all steps at once, with the steps as its first axis."""

from __future__ import annotations

from collections.abc import Mapping

from symfx import ops
from symfx.graph import Apply, Variable, operands, producer
from symfx.graph.rewrite import value_inputs


def lifted(loop: ops.Loop) -> dict[Variable, Variable]:
    """Those values of the body that can be computed without running it."""
    ahead = loop.rows() | {loop.step: ops.arange(loop.length)}
    for node in loop.body(ops.needs):
        inside = [x for x in value_inputs(node) if loop.step in x.loops]
        if node.outputs[0] not in ahead and all(x in ahead for x in inside):
            if (result := _lift(node, ahead)) is not None:
                ahead[node.outputs[0]] = result
    return ahead


def _is_lookup(op: object) -> bool:
    return isinstance(op, ops.Subtensor) and op.kinds[0] == "index" and set(op.kinds[1:]) <= {"all"}


def _lift(node: Apply, ahead: Mapping[Variable, Variable]) -> Variable | None:
    op, y, inputs = node.op, node.outputs[0], node.inputs
    moving = [i for i, x in enumerate(inputs) if x in ahead]
    x = ahead[inputs[moving[0]]]
    shape = x.extents[0], *y.extents
    if isinstance(op, ops.Pointwise) and len(node.outputs) == 1:
        pads = {x: range(1, 1 + y.ndim - x.ndim) for x in inputs if x in ahead}
        return op(*(ops.restore_axes(ahead[x], pads[x]) if x in pads else x for x in inputs))
    if isinstance(op, ops.DimShuffle):
        return x.dimshuffle(0, *(axis if axis == "x" else int(axis) + 1 for axis in op.order))
    if isinstance(op, ops.Reshape):
        return ops.reshape(x, shape)
    if isinstance(op, ops.Subtensor) and moving == [0] and not op.gathers:
        return ops.Subtensor(("all", *op.kinds), False)(x, *inputs[1:])
    if _is_lookup(op) and moving == [2]:
        return inputs[0][x]
    if type(op) is ops.Dot and y.ndim == 2 and moving == [0]:
        return ops.reshape(op(_as_rows(x), inputs[1]), shape)
    if type(op) is ops.Dot and y.ndim == 2 and moving == [1]:
        columns = op(_as_rows(x.swapaxes(1, 2)), inputs[0].T)
        return ops.reshape(columns, [shape[0], shape[2], shape[1]]).swapaxes(1, 2)
    return None


def _as_rows(stack: Variable) -> Variable:
    steps, rows, columns = stack.extents
    return ops.reshape(stack, [steps * rows, columns])


def _stack(loop: ops.Loop, x: Variable) -> Variable:
    """Views are taken of the stack, so that it keeps the order in which the body has it."""
    if x.owner and loop.step in x.loops and isinstance(x.owner.op, (ops.DimShuffle, ops.Reshape)):
        source = x.owner.inputs[0]
        return _lift(x.owner, {source: _stack(loop, source)}) or x
    return loop.stacks(x)[0]


def summed(loop: ops.Loop, term: Variable) -> Variable | None:
    """The sum of a term over all steps, if that is quicker after the loop than within it."""
    op, inputs = producer(term), operands(term)
    if loop.step not in term.loops:
        return None
    if isinstance(op, (ops.DimShuffle, ops.Reshape, ops.Cast)):
        return None if (total := summed(loop, inputs[0])) is None else op(total, *inputs[1:])
    if isinstance(op, ops.SumTo):
        return op(_stack(loop, inputs[0]), ops.as_shape(term.extents))
    if type(op) is ops.Dot and term.ndim == 2:
        a, b = (_stack(loop, x) for x in inputs)
        return op(_as_rows(a.swapaxes(1, 2)).T, _as_rows(b))
    if isinstance(op, ops.IncSubtensor) and op.add and _is_lookup(op.selection):
        table, rows, _, index = inputs
        if ops.is_zero(table) and rows.extents == (*index.extents, *table.extents[1:]):
            return ops.inc_subtensor(table[_stack(loop, index)], _stack(loop, rows))
    return None
