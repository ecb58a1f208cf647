"""Constants that compare equal and still differ."""

import numpy as np
from numpy.testing import assert_array_equal

from tools.support import run


def test_the_two_zeros_are_not_merged(device):
    x = np.float32([1, -2])
    found = run(lambda x: [x * 0.0, x * -0.0], x, device=device)
    assert_array_equal(np.signbit(found), np.signbit([x * 0.0, x * -0.0]))
