"""The branch of an `ifelse` that is not taken has no effect: on values, gradients or errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import run

X = np.float32([0, -1, 2])


def slope(cost, device, *others, x=X):
    return run(lambda x, *rest: sx.grad(cost(x, *rest), x), x, *others, device=device, lazy=True)


@pytest.mark.parametrize("at", [1, 7])
def test_an_index_is_checked_only_in_its_branch(at, device):
    found = slope(lambda x, i: sx.ifelse(i < 3, x[i] * 5, x.sum()), device, np.int32(at))
    assert found.tolist() == ([0, 5, 0] if at == 1 else [1, 1, 1])


def test_shapes_need_to_fit_only_in_the_branch_that_is_taken(device):
    def cost(x):
        return sx.ifelse(T.eq(x.size, 4), T.sqrt(x.reshape((2, 2))).sum(), x.sum())

    assert slope(cost, device).tolist() == [1, 1, 1]


@pytest.mark.parametrize(("at", "expected"), [(7, [1, 1, 1]), (1, [0, 0, 0]), (2, [0, 0, 0.5])])
def test_an_inner_condition_is_computed_only_in_its_branch(at, expected, device):
    def cost(x, i):
        return sx.ifelse(i < 3, sx.ifelse(x[i] > 0, T.log(x[i]), 0 * x[0]), x.sum())

    assert slope(cost, device, np.int32(at)).tolist() == expected


@pytest.mark.parametrize("flags", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_value_that_two_conditions_share(flags, device):
    def cost(x, flags):
        logs = T.log(x).sum()
        return x.sum() + sx.ifelse(flags[0], logs, 0) + sx.ifelse(flags[1], 2 * logs, 0)

    x = np.float32([1, 2]) if any(flags) else np.float32([0, 2])
    expected = 1 + (flags[0] + 2 * flags[1]) / np.float32([1, 2])
    assert_array_equal(slope(cost, device, np.int8(flags), x=x), expected)


def test_many_layers_of_experts_stay_small(device):
    """Each layer is needed in one of 3**depth ways."""

    def cost(x, choices):
        for layer in range(12):
            x = sum(
                sx.ifelse(T.eq(choices[layer], k), x * (k + 1), T.zeros_like(x)) for k in range(3)
            )
        return x.sum()

    assert slope(cost, device, np.int8([0, 1, 2] * 4)).tolist() == [6**4] * 3


def test_a_branch_in_each_step_of_a_loop(device):
    def cost(x):
        return sx.scan(lambda a: sx.ifelse(a > 0, T.log(a), 3 * a), x)[0].sum()

    assert slope(cost, device).tolist() == [3, 3, 0.5]


def test_a_second_derivative(device):
    def cost(x):
        return sx.grad(sx.ifelse(x.min() > 0, T.log(x).sum(), (x**3).sum()), x).sum()

    assert_allclose(slope(cost, device), 6 * X)


class Checked(sx.Op):
    def make_node(self, x):
        return sx.Apply(self, [x], [x.type()])

    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = np.linalg.cholesky(np.diag(inputs[0])).diagonal()


def test_a_users_op_runs_only_in_its_branch(device):
    x = T.vector()
    f = sx.function(
        [x], sx.ifelse(x.min() > 0, Checked()(x) + 1, x[x > 0]), device=device, lazy=True
    )
    assert [f(values).tolist() for values in (X, [4, 9], X)] == [[2], [3, 4], [2]]


def test_the_gradient_of_ifelse_skips_the_other_branch(device):
    """The cost is x.sum() here, so the gradient is ones."""

    def build(x):
        return sx.grad(sx.ifelse(x.min() > 0, T.log(x).sum(), x.sum()), x)

    assert run(build, np.float32([0, 1]), device=device).tolist() == [1, 1]
