import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import symfx as sx
import symfx.tensor as T
from symfx import ops


def philox(counter, key):
    """Philox4x32-10 in Python's integers."""
    for _ in range(10):
        (hi0, lo0), (hi1, lo1) = (
            divmod(0xD2511F53 * counter[0], 2**32),
            divmod(0xCD9E8D57 * counter[2], 2**32),
        )
        counter = [hi1 ^ counter[1] ^ key[0], lo1, hi0 ^ counter[3] ^ key[1], lo0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


@pytest.mark.parametrize("count", [12, 11])
def test_bits_are_philox_on_every_device(count, device):
    assert philox([0] * 4, [0] * 2) == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]  # Random123's vector
    state = sx.shared(np.array([5 << 32 | 9, 3, 7], "uint64"))
    bits = sx.function([], ops.RandomBits()(state, ops.run_time(count)), device=device)()
    assert (
        bits.tolist()
        == [word for block in range(3) for word in philox([block, 3, 7, 0], [9, 5])][:count]
    )


def test_distributions(device):
    rng, n = sx.RandomStreams(1), 4000
    draws = [rng.uniform((n,), 1, 3), rng.normal((n,), 2, 0.5), rng.binomial((n,), n=4, p=0.25)]
    uniform, normal, binomial = sx.function([], draws, device=device)()
    assert [x.dtype for x in (uniform, normal, binomial)] == ["float32", "float32", "int64"]
    assert stats.kstest(uniform, stats.uniform(1, 2).cdf).pvalue > 1e-3
    assert stats.kstest(normal, stats.norm(2, 0.5).cdf).pvalue > 1e-3
    assert (
        stats.chisquare(np.bincount(binomial), n * stats.binom(4, 0.25).pmf(range(5))).pvalue > 1e-3
    )


def test_one_value_for_each_call_and_each_variable():
    rng = sx.RandomStreams(1)
    u, v = rng.uniform((4,)), rng.uniform((4,))
    f = sx.function([], [u, u + 0, v], device="numpy")
    frozen = sx.function([], u, no_default_updates=True, device="numpy")
    first = frozen()
    a, again, other = f()
    assert_array_equal([a, again], [first, first])
    assert (other != a).all() and (f()[0] != a).all()
    rng.seed(1)
    assert_array_equal(f()[0], a)


def test_dropout_uses_one_mask_forward_and_backward(device):
    x = T.matrix("x")
    y = T.nnet.dropout(x, 0.75, sx.RandomStreams(2))
    value, gradient = sx.function([x], [y, sx.grad(y.sum(), x)], device=device)(np.ones((50, 40)))
    assert_array_equal(value, gradient)
    assert set(value.ravel()) == {0, 4}
    assert value.mean() == pytest.approx(1, abs=0.15)


def frequencies(draws, count):
    return np.bincount(draws.ravel(), minlength=count) / draws.size


def test_discrete_distributions():
    rng, n, p = sx.RandomStreams(1), 20000, np.array([0.2, 0, 0.5, 0.3])
    draws = [
        (rng.random_integers([n], 1, 3), [0, 1 / 3, 1 / 3, 1 / 3]),
        (rng.choice([n], 4, p=p), p),
        (rng.choice([n // 2, 2], [3, 0]), [0.5, 0, 0, 0.5]),
        (rng.choice([1], 4, False, np.tile(p, (n, 1))), p),
        (rng.multinomial([n], 1, p).argmax(1), p),
        (rng.permutation([n], 4)[:, 2], [0.25] * 4),
        (rng.binomial([n, 2], np.array([9, 3]), 0.4)[:, 1], stats.binom.pmf(range(4), 3, 0.4)),
        (rng.poisson([n], 2.5), stats.poisson.pmf(range(25), 2.5)),
        (rng.poisson([n], 0), [1]),
    ]
    for draw, expected in draws:
        assert_allclose(frequencies(draw.eval(), len(expected)), expected, atol=0.015)
    large = rng.poisson([2000], 900).eval()
    assert abs(large.mean() - 900) < 3 and abs(large.std() - 30) < 2
    assert rng.multinomial(None, [2, 7], [p, p]).eval().sum(1).tolist() == [2, 7]
    assert sorted(rng.shuffle_row_elements([5, 6, 7]).eval()) == [5, 6, 7]


def test_truncated_normal():
    draws = sx.RandomStreams(1).truncated_normal([20000], 1, 3).eval()
    law = stats.truncnorm(-2, 2, 1, 3 / stats.truncnorm.std(-2, 2))
    assert stats.kstest(draws, law.cdf).pvalue > 0.01


def test_choice_never_gives_an_impossible_item(device):
    """Without replacement, more items asked for than have any probability. NumPy refuses."""
    p = T.vector("p")
    f = sx.function([p], sx.RandomStreams(0).choice((3,), 5, replace=False, p=p), device=device)
    assert sorted(f(np.float32([0, 0.5, 0.25, 0, 0.25]))) == [1, 2, 4]
    with pytest.raises((ValueError, IndexError)):
        f(np.float32([0, 0.5, 0, 0, 0.5]))


@pytest.mark.parametrize(
    ("draw", "p", "message"),
    [
        (lambda rng, p: rng.choice((2,), 2, p=p), [0, 0], "too few items"),
        (lambda rng, p: rng.choice((2,), 2, p=p), [2, -1], "negative or NaN"),
        (lambda rng, p: rng.choice((1,), 2, False, p), [np.nan, 1], "negative or NaN"),
        (lambda rng, p: rng.multinomial(pvals=p), [np.nan, 1], "negative or NaN"),
    ],
)
def test_impossible_probabilities_are_refused(draw, p, message, device):
    x = T.vector()
    with pytest.raises(ValueError, match=message):
        sx.function([x], draw(sx.RandomStreams(0), x), device=device, lazy=True)(p)
