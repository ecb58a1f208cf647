"""Each op's rules for a batch axis, against NumPy on the parts of a batch."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import symfx as sx
import symfx.tensor as T
from symfx import ops
from symfx.graph import Constant, producer, toposort
from symfx.passes.interpreter import evaluate
from symfx.passes.vectorise import vectorised

from tools.op_table import TABLE, arguments
from tools.support import symbolic


def nodes_on_constants(name):
    """The nodes of a row of the table and of its gradient, each with constants for its tensors."""
    row = TABLE[name]
    arrays = arguments(row, 4, np.random.default_rng(0))
    inputs = [symbolic(array) for array in arrays]
    outputs = [row.build(*inputs)]
    if row.gradient and outputs[0].dtype.startswith("float"):
        floats = [x for x in inputs if x.dtype.startswith("float")]
        outputs += sx.grad((outputs[0] ** 2).sum(), floats, disconnected_inputs="ignore")
    f = sx.function(inputs, outputs, device="numpy", on_unused_input="ignore")
    f(*arrays)
    *earlier, plan = f._program.latest
    if earlier or plan.graph.state:
        return
    leaves = {x: arrays[inputs.index(source)] for x, source in plan.graph.arguments.items()}
    for node in toposort(plan.graph.roots):
        if not node.outputs[0].loops and not isinstance(node.op, ops.Scan):
            tensors = [
                i for i in node.op.sources(node, 0) if producer(node.inputs[i]) != ops.Iota()
            ]
            values = {i: Constant(evaluate([node.inputs[i]], leaves)[0]) for i in tensors}
            yield changed(node, values)


def changed(node, inputs):
    return node.op.make_node(*(inputs.get(i, x) for i, x in enumerate(node.inputs)))


def value_of(x):
    return evaluate([x], {})[0]


def on_part(node, rule, part, expected_shape):
    """The node's first output, for a part of the rule's axis."""
    inputs = {
        i: Constant(np.take(value_of(node.inputs[i]), part, axis))
        for i, axis in rule.inputs.items()
    }
    if rule.shape is not None:
        inputs[rule.shape] = ops.as_shape(expected_shape)
    if rule.counter is not None:
        inputs[rule.counter] = T.arange(len(part))
    return value_of(changed(node, inputs).outputs[0])


def test_a_part_of_the_batch_gives_that_part_of_the_result():
    checked = set()
    for name in TABLE:
        for node in nodes_on_constants(name):
            whole = value_of(node.outputs[0])
            for rule in node.op.axis_rules(node):
                if rule.output in (None, ops.NEW_AXIS) or whole.shape[rule.output] < 2:
                    continue
                part = np.arange(1, whole.shape[rule.output])
                expected = np.take(whole, part, rule.output)
                found = on_part(node, rule, part, expected.shape)
                assert_allclose(found, expected, 1e-5, 1e-6, err_msg=f"{name}: {node.op}, {rule}")
                checked.add(type(node.op))
    families = {ops.Elemwise, ops.DimShuffle, ops.Reduce, ops.Dot, ops.Conv, ops.ConvInputGrad}
    families |= {ops.Pool, ops.Unpool, ops.Subtensor, ops.IncSubtensor, ops.Softmax, ops.Join}
    assert families <= checked


def test_a_stack_of_inputs_gives_the_stack_of_results():
    checked = set()
    for name in TABLE:
        for node in nodes_on_constants(name):
            for position in node.op.sources(node, 0):
                steps = [np.roll(value_of(node.inputs[position]), step) for step in range(3)]
                if (stack := vectorised(node, {position: Constant(np.stack(steps))})) is not None:
                    apart = [changed(node, {position: Constant(x)}).outputs[0] for x in steps]
                    expected = np.stack([value_of(y) for y in apart])
                    assert_allclose(value_of(stack), expected, 1e-5, 1e-6, err_msg=name)
                    checked.add(type(node.op))
    assert {ops.Elemwise, ops.DimShuffle, ops.Reshape, ops.Subtensor, ops.Dot} <= checked


@pytest.mark.parametrize(("has_rule", "products_in_loop"), [(False, 1), (True, 0)])
def test_a_users_rule_lets_a_product_leave_its_loop(has_rule, products_in_loop):
    @dataclass(frozen=True)
    class Mirror(ops.Primitive):
        def make_node(self, x):
            return self.node([x], x.dtype, x.type.shape)

        def compute(self, node, x):
            return x[..., ::-1]

        def axis_rules(self, node):
            return [ops.AxisRule({0: ops.NEW_AXIS}, ops.NEW_AXIS, op=self)] if has_rule else []

    xs, w = np.arange(24.0).reshape(4, 2, 3), np.arange(9.0).reshape(3, 3)
    x = T.dtensor3("x")
    sums, _ = sx.scan(lambda row, total: total + Mirror()(row) @ w, x, T.zeros((2, 3), "float64"))
    f = sx.function([x], sums, device="numpy")
    assert_allclose(f(xs), np.cumsum(xs[..., ::-1] @ w, 0))
    products = [node for node in f.passes["specialise"].toposort() if type(node.op) is ops.Dot]
    assert sum(bool(node.outputs[0].loops) for node in products) == products_in_loop
