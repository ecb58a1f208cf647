"""Loops, against the same computation written as a Python loop."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import ops

from tools.support import fixed_point, run, slopes, symbolic

F = np.float32


def draws(*shapes, dtype="float64"):
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.6, shape).astype(dtype) for shape in shapes]


def slopes_of_each(cost, arrays):
    """By finite differences of a NumPy function."""
    results = []
    for x in arrays:
        results.append(np.zeros(x.shape))
        for at in np.ndindex(x.shape):
            for move, sign in ((1e-6, 1), (-2e-6, -1)):
                x[at] += move
                results[-1][at] += sign * cost(*arrays) / 2e-6
            x[at] += 1e-6
    return results


def check(build, oracle, shapes, device):
    """The value of a cost, and all its gradients."""
    arrays = draws(*shapes)
    inputs = [symbolic(array) for array in arrays]
    cost = build(*inputs)
    f = sx.function(inputs, [cost, *sx.grad(cost, inputs)], device=device)
    for found, expected in zip(
        f(*arrays), [oracle(*arrays), *slopes_of_each(oracle, arrays)], strict=True
    ):
        assert_allclose(found, expected, rtol=1e-6, atol=1e-7)
    return f


def test_theanos_conventions(device):
    def build(x, y):
        zero, start = T.zeros(()), dict(initial=x[:2], taps=[-2, -1])
        return [
            sx.scan(lambda q, total, w: total * w + q, x, F(1), y[0])[0],
            sx.scan(lambda a, b: a + b, [x, y])[0],
            sx.scan(lambda a, total: a + total, x, zero, go_backwards=True)[0],
            sx.scan(lambda a, b: 10 * a + b, outputs_info=start, n_steps=2)[0],
            sx.map(lambda a, b: 10 * a + b, dict(input=x, taps=[-1, 1]))[0],
            sx.map(lambda a: a * 2, x[:0])[0],
            sx.foldl(lambda a, total: total * 10 + a, x, zero)[0],
            sx.foldr(lambda a, total: total * 10 + a, x, zero)[0],
            sx.reduce(lambda a, total: total + a, x[:0], y[1])[0],
            sx.grad(sx.scan(lambda a, c: a + c, x, zero, truncate_gradient=2)[0][-1], x),
            *sx.scan(lambda a, b: (b, a), outputs_info=[y[0], y[1]], n_steps=3)[0],
        ]

    expected = [[11, 112, 1123], [11, 22], [3, 5, 6], [12, 32], [13], [], 123, 321, 20, [0, 1, 1]]
    expected += [[20, 10, 20], [10, 20, 10]]
    results = run(build, F([1, 2, 3]), F([10, 20]), device=device)
    assert [result.tolist() for result in results] == expected


def test_a_recurrent_network_and_what_leaves_its_loop(device):
    def build(xs, h0, W, U, V):
        def step(x, h):
            h = T.tanh(T.dot(x, W) + T.dot(h, U))
            return h, T.sin(T.dot(h, V))

        (hs, ys), _ = sx.scan(step, xs, [h0, None])
        return (ys**2).sum() + hs[-1].sum()

    def oracle(xs, h, W, U, V):
        total = 0
        for x in xs:
            h = np.tanh(x @ W + h @ U)
            total += (np.sin(h @ V) ** 2).sum()
        return total + h.sum()

    f = check(build, oracle, [(5, 2, 3), (2, 4), (3, 4), (4, 4), (4, 2)], device)
    nodes = f.passes["specialise"].toposort()
    assert sum(isinstance(node.op, ops.Scan) for node in nodes) == 2
    assert sum(type(node.op) is ops.Dot and bool(node.outputs[0].loops) for node in nodes) == 2


def test_nested_loops(device):
    def build(xs, w):
        def row(x, outer):
            return sx.scan(lambda a, inner: T.sin(inner * w + a), x, outer)[0].sum()

        return (sx.scan(row, xs, w * 2)[0] ** 2).sum()

    def oracle(xs, w):
        outer, total = w * 2, 0
        for x in xs:
            inner, outer = outer, 0
            for a in x:
                inner = np.sin(inner * w + a)
                outer += inner
            total += outer**2
        return total

    check(build, oracle, [(3, 4), ()], device)


def test_second_derivatives(device):
    def build(x, w):
        last = sx.foldl(lambda a, h: T.sin(h * w + a), x, w)[0]
        return sx.grad(last, w) ** 2

    def oracle(x, w):
        h, slope = w, 1
        for a in x:
            h, slope = np.sin(h * w + a), np.cos(h * w + a) * (slope * w + h)
        return slope**2

    check(build, oracle, [(3,), ()], device)


def test_lookups_in_the_body(device):
    words = np.array([[0, 2], [2, 2], [1, 0]])

    def oracle(table, h):
        for word in words:
            h = np.tanh(h * table[word])
        return h.sum()

    def build(table, h):
        return sx.foldl(lambda word, h: T.tanh(h * table[word]), words, h)[0].sum()

    check(build, oracle, [(3, 2), (2, 2)], device)


def test_a_condition_ends_the_loop(device):
    def build(x, w):
        step = lambda a, p: (p * (2 + w**2) + a**2, sx.until(p > 3))  # noqa: E731
        return sx.scan(step, x, T.ones((), "float64"))[0].sum()

    def oracle(x, w):
        values = [1]
        while len(values) < 2 or values[-2] <= 3:
            values.append(values[-1] * (2 + w**2) + x[len(values) - 1] ** 2)
        return sum(values[1:])

    check(build, oracle, [(9,), ()], device)
    powers = sx.scan(lambda p: (p * 2, sx.until(p * 2 > 5)), None, F(1), n_steps=10**12)[0]
    assert sx.function([], powers, device=device)().tolist() == [2, 4, 8]


class Cube(sx.Op):
    itypes = otypes = [T.dscalar]

    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = inputs[0] ** 3

    def grad(self, inputs, output_grads):
        return [3 * inputs[0] ** 2 * output_grads[0]]


def test_changing_shapes_and_a_users_op_in_the_body(device):
    def build(x):
        step = lambda i, h: Cube()(T.sin(x[: i + 1] + h).sum())  # noqa: E731
        return sx.scan(step, T.arange(x.shape[0]), x[0])[0].sum()

    def oracle(x):
        hs = [x[0]]
        for i in range(len(x)):
            hs.append(np.sin(x[: i + 1] + hs[-1]).sum() ** 3)
        return sum(hs[1:])

    check(build, oracle, [(3,)], device)


def test_a_clone_is_another_loop(device):
    def build(x, y):
        sums = sx.scan(lambda a, total: total * y[0] + a, x, T.zeros(()))[0]
        return sx.clone(sums, {x: sums})

    assert run(build, F([1, 2, 3]), F([2]), device=device).tolist() == [1, 6, 23]


def test_updates_and_draws(device):
    count, rng, n = sx.shared(F(1)), sx.RandomStreams(0), T.iscalar()
    mask = rng.uniform((2,))
    step = lambda mask: ([count, rng.uniform((2,)), mask], {count: count * 2})  # noqa: E731
    outputs, updates = sx.scan(step, non_sequences=mask, n_steps=n)
    f = sx.function([n], outputs, updates, device=device)
    (counts, first, masks), (_, second, _) = f(3), f(3)
    assert counts.tolist() == [1, 2, 4] and count.get_value() == 64
    assert (masks == masks[0]).all() and len(np.unique([first, second])) == 12
    plain = sx.RandomStreams(0)
    draw = sx.function([], [plain.uniform((2,)) for _ in range(2)][1], device="numpy")
    assert_array_equal([*first, *second], [draw() for _ in range(6)])


def test_an_index_out_of_range_in_a_step_changes_nothing(device):
    table, picks = sx.shared(F([1, 2, 0])), T.lvector()
    last = sx.foldl(lambda i, at: table[at + i].astype("int64"), picks, np.int64(0))[0]
    f = sx.function([picks], last, {table: table + 1}, device=device)
    with pytest.raises(IndexError):
        f([0, 0, 1, 0])
    assert f([0, 0, 0, 0]) == 1 and table.get_value().tolist() == [2, 3, 1]


def test_the_op_that_gives_nan_in_a_step_is_named(device):
    x = T.vector()
    logs = sx.scan(lambda a, h: T.log(h + a) * 2, x, T.ones(()))[0]
    with pytest.raises(FloatingPointError, match="^log gave NaN"):
        sx.function([x], logs, device=device, check_finite=True, lazy=True)([1, -9, 1])


def test_kernels_do_not_depend_on_the_length(target):
    x = T.matrix()
    sums = sx.scan(lambda row, total: total + row, x, T.zeros_like(x[0]))[0]
    f, sources = sx.function([x], sums, device=target), []
    for n in (3, 40, 900):
        assert_array_equal(f(np.ones((n, 2), "float32"))[:, 0], np.arange(n) + 1)
        sources.append([line for line in f.source().splitlines() if not line.startswith("#")])
    assert sources[1] == sources[2]


def rnn(precision, device, lazy=False):
    xs, rng = T.tensor3("xs"), np.random.default_rng(0)
    W, U = (sx.shared(F(rng.normal(0, 0.4, (4, 4))), name) for name in "WU")
    hs = sx.scan(lambda x, h: T.nnet.relu(T.dot(x, W) + T.dot(h, U)), xs, T.zeros_like(xs[0]))[0]
    cost = T.sqr(hs).sum() / 2
    updates = [(p, p - g / 8) for p, g in zip([W, U], sx.grad(cost, [W, U]), strict=True)]
    f = sx.function([xs], hs, updates, precision=precision, device=device, lazy=lazy)
    return f, W, U, F(rng.normal(0, 0.5, (5, 3, 4)))


def test_the_precision_reaches_into_both_loops(device):
    number = sx.Fixed(8, 4)
    precision = sx.Precision(number, None, number)
    f, *weights, xs = rnn(precision, device)
    q = lambda x: fixed_point(x, 8, 4)  # noqa: E731
    W, U = (p.get_value() for p in weights)
    hs, zs = [np.zeros((3, 4), "float32")], []
    for x in xs:
        zs.append(q(q(x) @ q(W) + q(hs[-1]) @ q(U)))
        hs.append(np.maximum(zs[-1], 0))
    back, gW, gU = 0, 0, 0
    for t in reversed(range(5)):
        gz = q(q(hs[t + 1] + back) * (np.sign(zs[t]) + 1) / 2)
        back, gW, gU = q(gz @ q(U).T), gW + q(xs[t]).T @ gz, gU + hs[t].T @ gz
    assert_array_equal(f.trace(xs)["U.preactivation"], zs)
    assert_array_equal(f(xs), hs[1:])
    assert_array_equal([p.get_value() for p in weights], [W - q(gW) / 8, U - q(gU) / 8])
    assert precision.sites["U.preactivation"].peak == abs(np.array(zs)).max()
    assert "Dot(" not in precision.report()


@pytest.mark.parametrize(
    "number",
    [
        sx.number_format("mxfp8", "stochastic"),
        sx.Scaled(sx.float_format("float8_e4m3fn"), history=2),
    ],
    ids=["mx", "delayed"],
)
def test_shared_scales_in_a_loop(number, device):
    results = []
    for precision in (None, sx.Precision(number, inputs=number)):
        f, W, _, xs = rnn(precision, device, lazy=True)
        start = W.get_value()
        f(xs)
        results.append(W.get_value() - start)
    assert 0 < abs(results[1] - results[0]).max() < 0.25 * abs(results[0]).max()
    assert "Dot(" not in precision.report()


def test_exact_training_and_narrow_accumulators(target):
    number = sx.Fixed(8, 4)
    for accumulator in (sx.Accumulator(None), sx.Accumulator(9)):
        results = []
        for device in ("numpy", target):
            precision = sx.Precision(number, None, number, accumulator=accumulator)
            f, W, U, xs = rnn(precision, device, lazy=True)
            results.append([f(xs).tolist(), W.get_value().tolist(), U.get_value().tolist()])
        assert results[0] == results[1]


def test_each_step_rounds_with_fresh_bits(device):
    coin = sx.Fixed(8, 0, rounding="stochastic")
    step = lambda h: sx.quantize(h * 0 + 0.5, coin)  # noqa: E731
    bits = run(lambda h: sx.scan(step, None, h, n_steps=400)[0], np.zeros(2, "f"), device=device)
    assert abs(bits.mean(0) - 0.5).max() < 0.1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: sx.scan(lambda: x), "a sequence or n_steps"),
        (lambda x: sx.scan(lambda a, c: a + c, x, T.constant(0)), "cannot hold"),
        (lambda x: sx.scan(lambda a, c: (a, c), x, x[0]), "2 outputs, but outputs_info has 1"),
        (lambda x: sx.scan(lambda a: a, x, n_steps=4), "has 3 steps, and the loop needs 4"),
        (lambda x: sx.scan(lambda c: c[1:], None, x, n_steps=2), r"\(3,\) cannot become \(2,\)"),
        (lambda x: sx.scan(lambda c: c, None, dict(initial=x, taps=[0]), n_steps=2), "a tap"),
        (lambda x: sx.scan(lambda a: a * sx.shared(1), x, strict=True), "non_sequences"),
        (lambda x: sx.scan(lambda: x, n_steps=-x.shape[0]), "cannot have -3 steps"),
    ],
)
def test_bad_loops_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        run(lambda x: build(x)[0], F([1, 2, 3]), device="numpy")


def unrolled(step, sequences, outputs_info, go_backwards):
    state, rows = outputs_info[:2], []
    for t in range(3)[:: -1 if go_backwards else 1]:
        rows.append(step(sequences[0][t], *state))
        state = rows[-1][:2]
    return [T.stack(column) for column in zip(*rows, strict=True)], {}


@pytest.mark.parametrize("seed", range(12))
def test_random_bodies_equal_their_unrolled_form(seed):
    arrays = draws((3, 2, 3), (2, 3), (2, 3), (3, 3))
    xs, h, c, W = inputs = list(map(symbolic, arrays))
    moves = [
        lambda a, b: T.tanh(a) * b,
        lambda a, b: T.dot(a, W) + b[0],
        lambda a, b: T.dot(W, a.T).T,
        lambda a, b: T.dot(T.dot(a, b.T), a) / 3,
        lambda a, b: T.concatenate([a[:, 1:], T.nnet.softmax(b)[:, :1]], 1),
        lambda a, b: T.sort(a) - T.cumsum(b, 0),
        lambda a, b: sx.scan(lambda row, s: T.sin(T.dot(s, W) + row), a, b[-1])[0],
    ]

    def step(*values):
        rng, pool = np.random.default_rng(seed), [h, *values]
        for _ in range(5):
            pool.append(rng.choice(moves)(*(pool[-k] for k in rng.integers(1, 5, 2))))
        return [pool[-k] for k in rng.integers(1, 6, 3)]

    results = []
    for loop, device in ((unrolled, "numpy"), (sx.scan, "cpu")):
        first, second, third = loop(step, [xs], [h, c, None], go_backwards=seed % 2)[0]
        cost = T.sin(first).sum() + second[-1].sum() + (third**2).sum()
        outputs = [cost, *sx.grad(cost, inputs, disconnected_inputs="ignore")]
        results.append(sx.function(inputs, outputs, device=device, lazy=True)(*arrays))
    for expected, found in zip(*results, strict=True):
        assert_allclose(found, expected, 1e-9, 1e-11)


def test_a_row_of_the_states_other_than_the_last(device):
    x = T.vector()
    sums = sx.scan(lambda row, total: total + row, x, T.zeros(()))[0]
    f = sx.function([x], [sums[0], sums[-2], sums[-1]], device=device, lazy=True)
    assert [y.item() for y in f([1, 2, 4, 8])] == [1, 7, 15]


def test_scan_gradient_after_an_early_stop(device):
    """The initial rows of a state counted as steps, which shifts a sequence's gradient."""
    xs, start = T.vector("xs"), np.float32([0.5, 1])

    def step(x, older, old):
        return older + x * old, sx.until(older + x * old > 6)

    def reference(sequence):
        states = list(np.float64(start))
        for x in sequence:
            states.append(states[-2] + x * states[-1])
            if states[-1] > 6:
                break
        return sum(states[2:])

    ys, _ = sx.scan(step, xs, dict(initial=T.constant(start), taps=[-2, -1]))
    values = np.float32([1, 1.5, 2, 3, 4, 5])
    gradient = sx.function([xs], sx.grad(ys.sum(), xs), device=device)(values)
    assert_allclose(gradient, slopes(reference, values), atol=1e-5)


def test_last_state_of_no_steps(device):
    """A loop that keeps only its last state running once when asked for no steps."""
    x, n = T.vector("x"), T.iscalar("n")
    f = sx.function(
        [x, n], sx.scan(lambda h: h * 3, outputs_info=x, n_steps=n)[0][-1], device=device
    )
    assert_array_equal(f([1, 2], 2), [9, 18])
    with pytest.raises(IndexError):
        f([1, 2], 0)


def test_truncated_gradient_of_a_linear_recurrence(device):
    """A weight's gradient moved out of the loop, over stacks of different lengths."""
    rng = np.random.default_rng(1)
    data, weights = np.float32(rng.normal(size=(6, 2, 3))), np.float32(rng.normal(0, 0.4, (3, 3)))
    xs, U = T.tensor3("xs"), sx.shared(weights, name="U")
    hs, _ = sx.scan(lambda x, h: x + T.dot(h, U), xs, T.zeros([2, 3]), truncate_gradient=2)

    def reference(late):
        h, total = np.zeros((2, 3)), 0
        for i, x in enumerate(data):
            h = x + h @ (late if i >= 4 else weights)
            total += h.sum()
        return total

    gradient = sx.function([xs], sx.grad(hs.sum(), U), device=device)(data)
    assert_allclose(gradient, slopes(reference, weights), atol=1e-5)


def test_stochastic_rounding_in_a_step_draws_anew(device):
    """loops.md says that it does. 400 roundings of 0.5 have a mean of 0.5 and a deviation of 0.025."""
    x, fmt = T.vector(), sx.Fixed(4, 0, rounding="stochastic")
    draws, updates = sx.scan(lambda: sx.quantize(x, fmt), n_steps=400)
    assert_allclose(
        sx.function([x], draws.mean(0), updates, device=device)([0.5] * 4), 0.5, atol=0.12
    )


COIN = sx.Fixed(4, 0, rounding="stochastic")


def test_a_rounding_draws_in_each_loop_that_it_was_made_in(device):
    def build(x):
        outside = sx.quantize(x, COIN)

        def outer():
            between = sx.quantize(x, COIN)
            return sx.scan(lambda: [outside, between, sx.quantize(x, COIN)], n_steps=5)[0]

        return sx.scan(outer, n_steps=4)[0]

    stacks = run(build, np.full(64, 0.5, "float32"), device=device, lazy=True)
    assert [len(np.unique(stack.reshape(20, 64), axis=0)) for stack in stacks] == [1, 4, 20]


@pytest.mark.parametrize("truncate", [-1, 2])
@pytest.mark.parametrize("has_branch", [False, True])
def test_a_loops_gradient_sees_the_roundings_of_its_steps(has_branch, truncate, device):
    """With a branch, the gradient computes each step again. The slope is the rounded value itself."""

    def build(xs, w):
        def step(x):
            y = sx.quantize(x, COIN) * w
            return sx.ifelse(x.sum() > 0, y, -y) if has_branch else y

        ys = sx.scan(step, xs, truncate_gradient=truncate)[0]
        return [ys, sx.grad(ys.sum(), w)]

    ys, slope = run(build, np.full((4, 64), 0.5, "float32"), np.ones(64, "float32"), device=device)
    assert len(np.unique(ys, axis=0)) == 4
    assert_array_equal(slope, ys[-2:].sum(0) if truncate == 2 else ys.sum(0))
