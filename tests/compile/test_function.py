import os
import re
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import run

f32 = np.float32


def test_dtypes_follow_the_documented_rules():
    x, d, i, b = T.vector(), T.dvector(), T.ivector(), T.bvector()
    expected = {
        "float32": [
            x * 0.1,
            x * i,
            i / i,
            2.0**i,
            T.exp(b),
            x.var(),
            T.switch(x > 0, 1.0, 0.0),
            T.constant(0.1),
        ],
        "float64": [d * 0.1, x * np.float64(2), x * d, T.exp(i), (x > 0).mean(), sx.shared(1.0)],
        "int8": [b + 100, T.switch(x > 0, 1, -1), T.constant(1), b.max()],
        "int16": [b + 1000, T.constant(128)],
        "int64": [b.sum(), (x > 0).sum(), x.argmax(), x.shape[0], sx.shared(1)],
        "bool": [x > 0, (x > 0) + (x > 1), ~(x > 0)],
    }
    for dtype, variables in expected.items():
        assert [v.dtype for v in variables] == [dtype] * len(variables)
    assert run(lambda v: v * 0.1, np.float64(1), device="numpy") == 0.1


def test_updates_in_place_never_read_new_values(device):
    a, m, count = sx.shared(f32([0, 1, 2, 3])), sx.shared(f32([[0, 1], [2, 3]])), sx.shared(5)
    updates = {a: T.set_subtensor(a[1:], a[:-1]) - a.mean(), m: m + m.T, count: 0}
    assert sx.function([], updates=updates, device=device)() == []
    assert_array_equal(a.get_value(), [-1.5, -1.5, -0.5, 0.5])
    assert_array_equal(m.get_value(), [[0, 3], [3, 6]])
    assert count.get_value() == 0


def test_state_may_change_shape_and_device(device):
    a = sx.shared(f32([1, 2]))
    grow = sx.function([], a.sum(), updates=[(a, T.concatenate([a, a * 3]))], device=device)
    double = sx.function([], updates=[(a, a * 2)], device="numpy")
    assert [grow(), double(), grow()] == [3, [], 24]
    assert_array_equal(a.get_value(), [2, 4, 6, 12, 6, 12, 18, 36])
    a.set_value([5, 5])
    assert grow() == 10


def test_borrowed_memory_is_safe_to_update(device):
    array = np.arange(64, dtype="float32")
    a, b, x = sx.shared(array, borrow=True), sx.shared(array, borrow=True), T.vector()
    sx.function([], updates=[(a, a + b[::-1])], device=device)()
    assert_array_equal(a.get_value(), np.full(64, 63))
    reverse = sx.function([x], updates=[(b, x[::-1])], device=device)
    reverse(b.get_value(borrow=True))
    assert_array_equal(b.get_value(), np.arange(64)[::-1])


def test_givens(device):
    x, y, z = T.vector("x"), T.vector("y"), T.vector("z")
    h, a = x * 2, sx.shared(f32([1]))
    cases = [
        ([y], h + 1, {h: y}, 6),
        ([y], a * 2, {a: y}, 10),
        ([z], x * 10 + y, [(y, z), (x, y + 1)], 65),
        ([z], x * 10 + y, [(x, y + 1), (y, z)], 65),
        ([x], h + 1, {h: h * 3}, 31),
        ([h], h + 1, None, 6),
    ]
    for inputs, output, givens, expected in cases:
        assert sx.function(inputs, output, givens=givens, device=device)([5]) == [expected]
    assert sx.function([x, y], x - y, givens={x: y, y: x}, device=device)([1], [3]) == [2]


def test_a_moving_slice_of_shared_data(device):
    data, x, k = sx.shared(f32([0, 1, 2, 3, 4])), T.vector("x"), T.lscalar("k")
    f = sx.function([k], x * 2, givens={x: data[2 * k : 2 * k + 2]}, device=device)
    assert [f(k).tolist() for k in range(4)] == [[0, 2], [4, 6], [8], []]
    assert f.source(0) == f.source(1)


def test_a_shape_may_depend_on_data_or_state(device):
    x, n = T.vector("x"), sx.shared(2)
    f = sx.function([x], [T.arange((x > 0).sum()), x[:n]], updates=[(n, n + 1)], device=device)
    assert [r.tolist() for r in f([1, -1, 1, 1])] == [[0, 1, 2], [1, -1]]
    assert [r.tolist() for r in f([1, -1, 0, 0])] == [[0], [1, -1, 0]]


def test_further_batch_sizes_compile_nothing(target):
    x, y, W = T.matrix("x"), T.ivector("y"), sx.shared(np.ones((6, 4), "float32"), "W")
    cost = T.nnet.categorical_crossentropy(T.nnet.softmax(T.dot(x, W)), y).mean()
    f = sx.function([x, y], [cost, sx.grad(cost, W)], device=target)
    code = {}
    for n in (3, 5, 7, 50, 301):
        cost, _ = f(np.ones((n, 6)), np.zeros(n, "int32"))
        assert cost == pytest.approx(np.log(4))
        code[n] = re.sub(r"#.*\n", "", f.source())
    assert code[3] != code[5] == code[7] == code[50] == code[301]


def test_arguments_are_cast_within_their_kind():
    x, i = T.vector("x"), T.bvector("i")
    f = sx.function([x, i], {"sum": x + i}, device="numpy")
    assert_array_equal(f(np.array([0.5]), i=[2])["sum"], [2.5])
    for args, error, message in [
        (([1], [0.5]), TypeError, r"argument 1 \(i\) has dtype float64"),
        (([1], [300]), ValueError, "do not fit in int8"),
        (([[1]], [1]), TypeError, r"must be float32\(\?,\), but has shape \(1, 1\)"),
        ((["a"], [1]), TypeError, "real numbers"),
        (([1],), TypeError, "expected 2 arguments"),
    ]:
        with pytest.raises(error, match=message):
            f(*args)


def test_bad_definitions_are_refused():
    x, y, a, n = T.vector("x"), T.vector("y"), sx.shared(f32(1), "a"), sx.shared(1, "n")
    for options, error, message in [
        (dict(inputs=[x], outputs=x + y), sx.MissingInputError, "y .* is not an input"),
        (dict(inputs=[x, y], outputs=x), sx.UnusedInputError, r"input 1 \(y\)"),
        (dict(inputs=[a], outputs=a), TypeError, "cannot be an input"),
        (dict(inputs=x, outputs=x), TypeError, "must be a list"),
        (dict(inputs=[], updates=[(a, a), (a, a)]), ValueError, "a appears twice"),
        (dict(inputs=[x], updates=[(a, x)]), TypeError, "update of a"),
        (dict(inputs=[], updates=[(n, a)]), TypeError, "update of n"),
        (dict(inputs=[x], updates=[(x, x)]), TypeError, "only shared variables"),
        (dict(inputs=[], outputs=x, givens={x: sx.shared(np.zeros(2))}), TypeError, "given for x"),
        (dict(inputs=[x], outputs=x, device="gpu"), ValueError, "device must be one of"),
    ]:
        with pytest.raises(error, match=message):
            sx.function(**options)


def test_a_shape_error_names_the_op_the_shapes_and_the_line(device):
    a, b, calls = T.matrix("a"), T.matrix("b"), sx.shared(0)
    product = T.dot(a, b)
    f = sx.function(
        [a, b], sx.grad(T.tanh(product).sum(), a), updates=[(calls, calls + 1)], device=device
    )
    with pytest.raises(ValueError) as error:
        f(np.ones((2, 3)), np.ones((4, 5)))
    line = test_a_shape_error_names_the_op_the_shapes_and_the_line.__code__.co_firstlineno + 2
    assert f"Dot(a: float32(2, 3), b: float32(4, 5)), created at {__file__}, line {line}" in str(
        error.value
    )
    assert calls.get_value() == 0


def test_a_bad_index_fails_without_an_output(device):
    table, rows = sx.shared(f32([1, 2, 3])), T.ivector("rows")
    f = sx.function([rows], updates=[(table, T.inc_subtensor(table[rows], 1))], device=device)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        f([0, 3])
    f([0, -3])
    assert_array_equal(table.get_value(), [3, 2, 3])


def test_a_bad_index_computed_on_the_device_changes_nothing(device):
    table, at, total = sx.shared(f32([1, 2, 3])), sx.shared(np.int32([2])), sx.shared(f32([0]))
    f = sx.function([], updates=[(total, total + table[at]), (at, at + 1)], device=device)
    f()
    with pytest.raises(IndexError, match="Subtensor"):
        f()
        total.get_value()  # CUDA reports it here
    assert (total.get_value(), at.get_value()) == ([3], [3])
    at.set_value([0])
    f()
    assert total.get_value() == [4]


def test_check_finite_names_the_op_and_commits_nothing(device):
    x, w, calls = T.vector("x"), sx.shared(f32([1, 1])), sx.shared(0)
    updates = [(calls, calls + 1), (w, w + T.tanh(T.sqrt(x)))]
    f = sx.function([x], updates=updates, device=device, check_finite=True)
    with pytest.raises(FloatingPointError, match="(?s)sqrt gave NaN.*test_function.py"):
        f([1, -1])
    f([0, 0])
    assert calls.get_value() == 1
    assert_array_equal(w.get_value(), [1, 1])


def test_calls_from_several_threads(target):
    total = sx.shared(np.zeros(1000, "float32"))
    f = sx.function([], updates=[(total, total + 1)], device=target)
    threads = [threading.Thread(target=lambda: [f() for _ in range(50)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(total.get_value(), np.full(1000, 200))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_call():
    a, ones = T.matrix("a"), np.ones((300, 300), "float32")
    f = sx.function([a], T.dot(a, a), device="cpu")
    f(ones)
    if (child := os.fork()) == 0:
        os._exit(int((f(ones) != 300).any()))
    assert os.waitpid(child, 0)[1] == 0
