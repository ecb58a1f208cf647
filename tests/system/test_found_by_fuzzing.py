"""The smallest programs that show the faults which fuzz.py has found."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import run


@pytest.mark.parametrize(
    ("accumulator", "dtype"),
    [(sx.float_format("float16"), "float16"), (sx.Accumulator(8, "wrap"), "int8")],
    ids=["float", "integer"],
)
def test_a_narrow_accumulator_sums_a_product_of_constants(accumulator, dtype, device):
    """Constant folding comes before such a product has its loop, and so must leave it alone."""
    a = np.float32([[45, 5, 1, 1]])
    codes = sx.quantize(T.constant(a), sx.Fixed(8, 0))
    total = T.dot(codes, codes.T).sum()
    outputs = [total, T.ones([total.astype("int64") % 7]), sx.ifelse(total > 0, codes, -codes)]
    precision = sx.Precision(None, accumulator=accumulator)
    found = sx.function([], outputs, precision=precision, device=device)()

    terms = (a[0] ** 2).astype("int64").astype(dtype)
    expected = np.cumsum(terms, dtype=dtype)[-1]
    assert found[0] == expected
    assert_array_equal(found[1], np.ones(int(expected) % 7))
    assert_array_equal(found[2], a if expected > 0 else -a)


@pytest.mark.parametrize("rows", [3, 1500], ids=["even numbers", "too large to look into"])
def test_a_view_of_an_integer_constant_is_multiplied_as_codes(rows, device):
    """Such a view has the fixed-point type of its dtype, whereas the constant has its own."""
    a = np.tile(np.int8([2, 4, -6]), (rows, 1))
    b = np.ones((rows, 2), "float32")
    found = run(lambda x: T.dot(T.constant(a).T, sx.quantize(x, sx.Fixed(8, 1))), b, device=device)
    assert_array_equal(found, a.T @ b)
