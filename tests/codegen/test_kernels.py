"""Shapes that exercise each template's edges, and what fusion promises."""

import re

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx.ir.elementary import add_as_bits
from symfx.ir.scalar import evaluator

from tools.support import output_of, run


def whole_numbers(*shape):
    """Small enough that every order of summation is exact."""
    return np.random.default_rng(sum(shape)).integers(-8, 9, shape).astype("float32")


@pytest.mark.parametrize("transposed", [False, True])
def test_products_that_divide_no_tile(transposed, target):
    a, b = T.matrix("a"), T.matrix("b")
    left, right = (a.T, b.T) if transposed else (a, b)
    f = sx.function([a, b], T.dot(left * 2, right + 1) - 3, device=target)
    for m, k, n in [(131, 19, 150), (2, 2, 2), (7, 530, 17), (301, 257, 5), (3, 11, 1301)]:
        x, y = whole_numbers(m, k), whole_numbers(k, n)
        assert_array_equal(f(x.T, y.T) if transposed else f(x, y), (x * 2) @ (y + 1) - 3)


def test_long_reductions(target):
    a = T.matrix("a")
    f = sx.function([a], [a.sum(0), a.sum(1), a.max(0), a.min(1), a.sum()], device=target)
    for shape in [(33, 2501), (2600, 35), (2, 2)]:
        x = whole_numbers(*shape)
        for got, want in zip(f(x), [x.sum(0), x.sum(1), x.max(0), x.min(1), x.sum()], strict=True):
            assert_array_equal(got, want)


def test_float32_sums_accumulate_in_float64(device):
    assert run(T.sum, np.float32([2**24] + [1] * 100), device=device) == 2**24 + 100


def test_no_multiply_add_is_fused_outside_products(device):
    x = np.float32([1 + 2.0**-12] * 40)
    assert_array_equal(run(lambda a, b: a * a - b, x, x * x, device=device), np.zeros(40))


@pytest.mark.parametrize(
    ("name", "ulps"), [("exp", 1.5), ("log", 1.5), ("log1p", 3), ("tanh", 3), ("erfc", 5)]
)
def test_elementary_functions_over_all_of_float32(name, ulps, target):
    x = np.arange(0, 2**32, 65521, dtype="uint64").astype("uint32").view("float32")
    x = np.concatenate([x, np.float32([0, -0.0, 1, np.inf, -np.inf, 88.72, 88.73, -103.9, -104])])
    with np.errstate(all="ignore"):
        exact = getattr(np, name, scipy.special.erfc)(x.astype("float64"))
        rounded, got = exact.astype("float32"), run(getattr(T, name), x, device=target)
    finite = np.isfinite(rounded)
    assert_array_equal(got[~finite], rounded[~finite])
    assert (abs(got[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))).max() <= ulps


def test_integer_division_never_traps(device):
    low = np.iinfo("int64").min
    a, b = np.array([7, -7, low, 7]), np.array([-2, 2, -1, 0])
    assert_array_equal(
        run(lambda x, y: [x // y, x % y], a, b, device=device), [[-4, -4, low, 0], [-1, 1, 0, 0]]
    )


def test_a_layer_and_its_update_are_two_kernels():
    x, W = T.matrix("x"), sx.shared(whole_numbers(40, 50), "W")
    cost = T.tanh(T.dot(x, W)).sum()
    f = sx.function([x], updates=[(W, W - 0.5 * sx.grad(cost, W))], device="cpu")
    assert f.source(whole_numbers(8, 40)).count("def ") == 2


def test_reshapes_cancel_in_indices():
    x = T.matrix("x")
    f = sx.function([x], x.reshape((6, 5, 4)).max(2).reshape((3, 10)) + T.arange(10), device="cpu")
    assert "quotient" not in f.source(whole_numbers(6, 20))


THREADED = """
import hashlib, numpy as np, symfx as sx, symfx.tensor as T
a = T.matrix()
f = sx.function([a], [T.dot(a, a.T), a.sum(0), a.sum(1), T.exp(a)], device="cpu")
x = np.random.default_rng(0).normal(size=(333, 777)).astype("float32")
print(hashlib.sha256(b"".join(r.tobytes() for r in f(x))).hexdigest())
assert np.allclose(f(x)[0], x @ x.T, atol=1e-3)
"""


def test_results_do_not_depend_on_the_threads():
    assert len({output_of("-c", THREADED, NUMBA_NUM_THREADS=n) for n in (1, 2, 5)}) == 1


def test_the_tile_for_a_plain_cpu():
    assert output_of("-c", THREADED, NUMBA_CPU_NAME="generic")


STEPS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * m.clip(b, -1, 1),
    lambda m, a, b: m.where(a > b, a, -b),
    lambda m, a, b: a.T,
    lambda m, a, b: a[::-1],
    lambda m, a, b: a.reshape((2, 3, 6)).transpose(2, 0, 1).reshape((6, 6)),
    lambda m, a, b: a - b.max(1, keepdims=True),
    lambda m, a, b: m.clip(a + b.sum(), -9, 9),
    lambda m, a, b: m.clip(m.dot(a, b), -9, 9),
    lambda m, a, b: m.concatenate([a[:, 4:], b[:, :4]], 1),
    lambda m, a, b: a[[3, 3, 0, 1, 5, 2]] + b[0],
]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_with_updates(seed, target):
    rng = np.random.default_rng(seed)
    arrays = list(rng.integers(-3, 4, (3, 6, 6)).astype("float32"))
    state = [sx.shared(array) for array in arrays]
    variables = list(state)
    for _ in range(10):
        step, (i, j) = STEPS[rng.integers(len(STEPS))], rng.integers(len(arrays), size=2)
        arrays.append(step(np, arrays[i], arrays[j]))
        variables.append(step(T, variables[i], variables[j]))
    *new, shown = rng.integers(len(arrays), size=4)
    updates = [(x, variables[i]) for x, i in zip(state, new, strict=True)]
    outputs = sx.function([], [variables[shown], variables[-1]], updates, device=target)()
    assert_allclose(
        outputs + [x.get_value() for x in state], [arrays[i] for i in (shown, -1, *new)], rtol=0
    )


def test_counters_add_as_float64_does():
    rng = np.random.default_rng(0)
    a, b = np.exp(rng.uniform(-45, 20, (2, 50_000))) * (rng.random((2, 50_000)) < 0.9)
    assert_array_equal(evaluator(add_as_bits)(a, b.astype("float32")), a + b.astype("float32"))


def test_softmax_is_nearly_always_correctly_rounded(target):
    x = np.random.default_rng(0).normal(0, 4, (2000, 10)).astype("float32")
    x[0, 0], x[1, 0], x[2, 0], x[3] = np.nan, np.inf, -np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        e = np.exp((x - x.max(1, keepdims=True)).astype("float64")).astype("float32")
    expected = (e / e.sum(1, "float64", keepdims=True)).astype("float32")
    got = run(T.nnet.softmax, x, device=target)
    assert_allclose(got, expected, rtol=3e-7)
    assert np.mean(got[4:] == expected[4:]) > 0.99


def test_a_table_is_updated_in_place_unless_an_index_is_bad(target):
    table, rows = sx.shared(whole_numbers(50, 8)), T.ivector("rows")
    f = sx.function(
        [rows], updates=[(table, T.inc_subtensor(table[rows], table[rows] * 2))], device=target
    )
    expected = whole_numbers(50, 8)
    np.add.at(expected, [3, 3, 7], 2 * expected[[3, 3, 7]])
    f([3, 3, 7])
    with pytest.raises(IndexError):
        f([1, 2, 50])
    assert_array_equal(table.get_value(), expected)


def test_rounding_loops_are_vectorised():
    x = T.vector()
    f = sx.function([x], sx.quantize(x * 0.731, sx.DynamicFixed(9)), device="cpu")
    assert re.search(r"in vectors\(.*\n(        .*\n)*        .*trunc", f.source(np.ones(999)))


def test_large_transposes_go_in_strips():
    x, a = T.tensor3(), whole_numbers(48, 3 * 500).reshape(48, 3, 500)
    f = sx.function([x], [x.T + 1, x.flatten(2).T], device="cpu")
    for found, expected in zip(f(a), [a.T + 1, a.reshape(48, -1).T], strict=True):
        assert_array_equal(found, expected)
    assert "for strip" in f.source()


def test_booleans_are_reduced_over_many_rows(target):
    x = np.arange(120).reshape(40, 3) % [200, 200, 7] == [3, 999, 0]
    found = run(lambda x: [x.any(0), (~x).all(0), x.max(0)], x, device=target)
    assert [y.tolist() for y in found] == [
        [True, False, True],
        [False, True, False],
        [True, False, True],
    ]


def test_a_reader_of_other_positions_stays_out_of_its_siblings_kernel(target):
    x = np.arange(9, dtype="float32").reshape(3, 3)
    squares, mixed = run(lambda x: [x * x, x + (x * x).T], x, device=target)
    assert (squares == x * x).all() and (mixed == x + (x * x).T).all()


def test_a_function_follows_its_temporaries_when_the_arena_moves():
    from symfx.codegen.cpu.arena import ARENA

    x, values = T.matrix(), whole_numbers(40, 40)
    f = sx.function([x], x - x.sum(1), device="cpu")
    f(values)
    abandoned = ARENA.take(0, f)
    ARENA.take(abandoned.size + 1, f)
    abandoned[:] = 0
    assert_array_equal(f(values), values - values.sum(1))
    assert abandoned.size and not abandoned.any()
