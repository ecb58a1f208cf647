"""Computing a value of a loop's body for all steps at once, with the steps as a batch axis.

The value for all steps is a *stack*, whose first axis is the step. Each op's `axis_rules` say
whether it can take stacks.
"""

from __future__ import annotations

from collections.abc import Mapping

from symfx import ops
from symfx.graph import Apply, Variable, operands, producer
from symfx.graph.origin import inheriting
from symfx.graph.rewrite import value_inputs

Stacks = Mapping[int, Variable]
"""The stacks of some inputs of a node, by position. The other inputs are the same in every step."""


def stacks_ahead(loop: ops.Loop) -> dict[Variable, Variable]:
    """The stack of each value of the body that can be computed without running the loop."""
    ahead = loop.rows() | {loop.step: ops.arange(loop.length)}
    for node in loop.body(ops.needs):
        changing = [x for x in value_inputs(node) if loop.step in x.loops]
        if node.outputs[0] in ahead or not all(x in ahead for x in changing):
            continue
        stacks = {position: ahead[x] for position, x in enumerate(node.inputs) if x in ahead}
        with inheriting(node.origin, node.lineage):
            stack = vectorised(node, stacks)
        if stack is not None:
            ahead[node.outputs[0]] = stack
    return ahead


def vectorised(node: Apply, stacks: Stacks) -> Variable | None:
    """The stack of a node's output, or None if the node has to stay in its loop."""
    if len(node.outputs) > 1:
        return None
    if is_matrix_product(node) and list(stacks) == [1]:
        # In the transposed product, the result of each step is one run in memory.
        a, b = node.inputs
        stack = vectorised(ops.Dot().make_node(b.T, a.T), {0: stacks[1].swapaxes(1, 2)})
        return None if stack is None else stack.swapaxes(1, 2)
    for rule in _rules(node):
        if rule.output == ops.NEW_AXIS and stacks.keys() <= rule.inputs.keys():
            return _along_new_axis(node, rule, stacks)
        if rule.output == 0 and stacks.keys() == rule.inputs.keys() and is_matrix_product(node):
            merged = _along_old_axis(node, rule, stacks)
            return ops.reshape(merged, _stack_shape(node, stacks))
    return None


def sum_over_steps(loop: ops.Loop, term: Variable) -> Variable | None:
    """The sum of a term over all steps, if that is quicker after the loop than within it."""
    node = term.owner
    if node is None or loop.step not in term.loops:
        return None
    with inheriting(node.origin, node.lineage):
        return _summed_output(loop, node, term)


def _summed_output(loop: ops.Loop, node: Apply, term: Variable) -> Variable | None:
    op, inputs = node.op, node.inputs
    if isinstance(op, (ops.DimShuffle, ops.Reshape, ops.Cast)):
        total = sum_over_steps(loop, inputs[0])
        return None if total is None else op(total, *inputs[1:])
    if isinstance(op, ops.SumTo):
        return op(_stack_after(loop, inputs[0]), ops.as_shape(term.static_shape))
    if is_matrix_product(node):
        (summing,) = [rule for rule in _rules(node) if rule.output is None]
        stacks = {position: _stack_after(loop, inputs[position]) for position in summing.inputs}
        return _along_old_axis(node, summing, stacks)
    if isinstance(op, ops.IncSubtensor) and op.add and op.selection.is_lookup:
        table, rows, _, index = inputs
        is_whole = rows.static_shape == (*index.static_shape, *table.static_shape[1:])
        if ops.is_zero(table) and is_whole:
            return ops.inc_subtensor(table[_stack_after(loop, index)], _stack_after(loop, rows))
    return None


def is_matrix_product(node: Apply) -> bool:
    """Whether a node multiplies two matrices, which is the work that loops are rearranged for.

    Only for these are the steps merged into an axis that the node has already. That changes the
    order of float sums, and other ops would gain little by it.
    """
    return type(node.op) is ops.Dot and node.outputs[0].ndim == 2


def _rules(node: Apply) -> list[ops.AxisRule]:
    assert isinstance(node.op, ops.Primitive)
    return list(node.op.axis_rules(node))


def _stack_shape(node: Apply, stacks: Stacks) -> list[int]:
    steps = next(iter(stacks.values())).static_shape[0]
    return [steps, *node.outputs[0].static_shape]


def _along_new_axis(node: Apply, rule: ops.AxisRule, stacks: Stacks) -> Variable:
    """Apply the op to tensors that have the steps as one more axis."""
    assert rule.op is not None
    inputs = list(node.inputs)
    for position, stack in stacks.items():
        gap = ops.NEW_AXIS - rule.inputs[position]  # These axes lie between the steps and axis 0.
        inputs[position] = ops.restore_axes(stack, range(1, 1 + gap))
    if rule.shape is not None:
        inputs[rule.shape] = ops.as_shape(_stack_shape(node, stacks))
    return rule.op(*inputs)


def _along_old_axis(node: Apply, rule: ops.AxisRule, stacks: Stacks) -> Variable:
    """Apply the op to matrices in which the steps are merged into the rule's batch axis."""
    inputs = list(node.inputs)
    for position, stack in stacks.items():
        by_rows = rule.inputs[position] == 0
        stack = stack if by_rows else stack.swapaxes(1, 2)
        steps, batch, other = stack.static_shape
        merged = ops.reshape(stack, [steps * batch, other])
        inputs[position] = merged if by_rows else merged.T
    return node.op(*inputs)


def _stack_after(loop: ops.Loop, x: Variable) -> Variable:
    """The stack that the loop collects of `x`.

    A view is taken of its source's stack, which so keeps the order that the body has it in.
    """
    if x.owner and loop.step in x.loops and isinstance(producer(x), (ops.DimShuffle, ops.Reshape)):
        stack = vectorised(x.owner, {0: _stack_after(loop, operands(x)[0])})
        assert stack is not None
        return stack
    return loop.stacks(x)[0]
