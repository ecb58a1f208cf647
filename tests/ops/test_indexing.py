"""Random index expressions, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import run, symbolic


def random_entry(rng, shape):
    """One entry of a key for the remaining axes, and how many it takes."""
    n, kind = shape[0], rng.integers(8)
    if kind < 3:
        bounds = [rng.choice([None, *range(-n - 2, n + 3)]) for _ in range(2)]
        return slice(*bounds, rng.choice([None, 1, 2, -1, -3])), 1
    if kind == 3:
        return None, 0
    if kind == 4:
        rank = rng.integers(1, min(2, len(shape)) + 1)
        return rng.random(shape[:rank]) < 0.6, rank
    index = rng.integers(-n, n, [(), (), (2,), (3, 1), (1, 2)][rng.integers(5)])
    return index.astype(rng.choice(["int8", "int32", "int64"])), 1


def random_case(rng):
    while True:
        shape = tuple(rng.integers(1, 5, rng.integers(1, 5)).tolist())
        key, rest, gap = [], shape, rng.integers(5)
        while rest and rng.random() < 0.9:
            if len(key) == gap:
                entry, taken = ..., rng.integers(len(rest))
            else:
                entry, taken = random_entry(rng, rest)
            key, rest = [*key, entry], rest[taken:]
        x = rng.integers(-9, 9, shape).astype("float32")
        try:
            return x, tuple(key), rng.integers(-9, 9, x[tuple(key)].shape).astype("float32")
        except IndexError:  # the arrays do not broadcast, or the ellipsis took other axes
            continue


def check(rng, **options):
    x, key, y = random_case(rng)
    arguments = {symbolic(x): x, symbolic(y): y}
    X, Y = arguments

    def perhaps_symbolic(entry):
        if isinstance(entry, slice):
            return slice(*map(perhaps_symbolic, (entry.start, entry.stop, entry.step)))
        if entry is None or entry is ... or rng.random() < 0.4:
            return entry
        arguments[variable := symbolic(entry)] = entry
        return variable

    part = X[tuple(map(perhaps_symbolic, key))]
    added, put = T.inc_subtensor(part, Y), T.set_subtensor(part, Y)
    grads = [sx.grad((part * Y).sum(), X), *sx.grad((put * sx.gradient.zero_grad(X)).sum(), [X, Y])]
    f = sx.function(list(arguments), [part, added, put, *grads], **options)
    spread, replaced, kept = np.zeros_like(x), x.copy(), x.copy()
    np.add.at(spread, key, y)
    replaced[key], kept[key] = y, 0
    writers = np.zeros(x.shape, int)
    writers[key] = numbers = np.arange(np.size(y)).reshape(np.shape(y))
    reaching = np.where(writers[key] == numbers, x[key], np.float32(0))  # The last write counts.
    expected = [x[key], x + spread, replaced, spread, kept, reaching]
    for found, value in zip(f(*arguments.values()), expected, strict=True):
        assert_array_equal(found, value, f"{x.shape} {key}", strict=True)


@pytest.mark.parametrize(("chosen", "count"), [("numpy", 300), ("cpu", 150)])
def test_many_expressions_without_compiling(chosen, count):
    rng = np.random.default_rng(count)
    for _ in range(count):
        check(rng, device=chosen, lazy=True)


def test_compiled_expressions(target):
    rng = np.random.default_rng(0)
    for _ in range(6):
        check(rng, device=target)


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(IndexError, match=r"expected the shape \(3,\), not \(2,\)"):
        run(lambda x, mask: x[mask], np.ones(3), np.ones(2, bool), device="numpy")


def test_gradient_of_a_fill_at_repeated_indices(device):
    """A place that is written twice, counted twice."""
    v, at = T.scalar("v"), T.ivector("at")
    cost = (T.set_subtensor(T.zeros([4])[at], v) * np.float32([1, 10, 100, 1000])).sum()
    assert sx.function([v, at], [cost, sx.grad(cost, v)], device=device)(
        1, np.int32([2, 0, 2])
    ) == [101, 101]
