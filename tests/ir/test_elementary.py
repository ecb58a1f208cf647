"""The fixed-point parts of a softmax. Exact training depends on each of their bits."""

import math

import numpy as np
from numpy.testing import assert_array_equal

from symfx.ir.elementary import nearest_int64, precise_exp
from symfx.ir.scalar import evaluator


def exp_in_python_integers(x):
    n = int(np.rint(x * np.float32(1 / math.log(2))))
    rest = (int(float(x) * 2**40) - n * round(math.log(2) * 2**40) + 2**7) >> 8
    total = 0
    for k in reversed(range(10)):
        total = ((total * rest + 2**31) >> 32) + round(2**32 / math.factorial(k))
    return np.float32(math.ldexp(float(np.float32(total)), n - 32))


def test_the_exponential_equals_its_series_in_unbounded_integers():
    x = np.float32(-(2.0 ** np.random.default_rng(0).uniform(-30, 6.7, 5000)))
    assert_array_equal(evaluator(precise_exp)(x), list(map(exp_in_python_integers, x)))
    ends = np.float32([0, -105, -1e9, -np.inf, np.nan])
    assert_array_equal(evaluator(precise_exp)(ends), [1, 0, 0, 0, 0])


def test_rounding_by_halves_equals_numpys():
    x = np.float32([0, 0.5, 1.5, 2**20 + 0.5, 2**21 - 0.5, 2**50, *(1.37 ** np.arange(100))])
    assert_array_equal(evaluator(nearest_int64)(x), np.rint(x).astype("int64"))
