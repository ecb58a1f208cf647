"""The names that NumPy, SciPy and PyTensor have, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.special

import symfx as sx
import symfx.tensor as T

A = np.random.default_rng(0).uniform(0.1, 0.9, (3, 3))
INDICES = np.array([2, 0, 1])

CALLS = {
    "expand_dims": lambda m, x: m.expand_dims(x, (0, -1)),
    "atleast_1d": lambda m, x: m.atleast_1d(x[0, 0]),
    "atleast_2d": lambda m, x: m.atleast_2d(x[0]),
    "moveaxis": lambda m, x: m.moveaxis(x[None, :2], 0, -1),
    "matrix_transpose": lambda m, x: m.matrix_transpose(x[None, :2]) + x[None, :2].mT,
    "full": lambda m, x: m.full((2, 3), x[0]),
    "full_like": lambda m, x: m.full_like(x, 2),
    "broadcast_arrays": lambda m, x: m.broadcast_arrays(x[:, :1], x[0])[1],
    "choose": lambda m, x: m.choose(INDICES + 2, x, mode="wrap"),
    "unravel_index": lambda m, x: x[m.unravel_index(INDICES * 4, (3, 3))],
    "ravel_multi_index": lambda m, x: x.ravel()[
        m.ravel_multi_index((INDICES, INDICES[::-1]), (3, 3))
    ],
    "inv": lambda m, x: m.linalg.inv(x),
    "pinv": lambda m, x: m.linalg.pinv(x[:2]),
    "slogdet": lambda m, x: m.linalg.slogdet(x)[1],
    "eigh": lambda m, x: m.linalg.eigh(x, "U")[0],
    "svd": lambda m, x: m.linalg.svd(x[:2], compute_uv=False),
    "qr": lambda m, x: m.linalg.qr(x[:, :2])[0],
    "cholesky": lambda m, x: m.linalg.cholesky(x @ x.T),
    "matrix_power": lambda m, x: m.linalg.matrix_power(x, -2),
    "norm": lambda m, x: m.linalg.norm(x, 1, axis=1),
}
SPECIAL = {
    "softmax": lambda m, x: m.softmax(x),
    "log_softmax": lambda m, x: m.log_softmax(x, axis=0),
    "logit": lambda m, x: m.logit(x),
    "xlogy": lambda m, x: m.xlogy(x * (x > 0.5), x * (x > 0.5)),
}


@pytest.mark.parametrize("name", [*CALLS, *SPECIAL])
def test_values(name):
    call, ours, theirs = (
        (CALLS[name], T, np) if name in CALLS else (SPECIAL[name], T.special, scipy.special)
    )
    x = T.dmatrix()
    found, expected = sx.function([x], call(ours, x), device="numpy")(A), call(theirs, A)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, 1e-10)


def test_inputs_with_a_shape_and_parts_that_are_set():
    x = T.vector(dtype="float64", shape=(3,))
    assert x.type.shape == (3,) and T.tensor(shape=(None, 2)).type.shape == (None, 2)
    assert x[0].set(5)[1:].inc(1).eval({x: [0, 0, 1]}).tolist() == [5, 1, 2]
    with pytest.raises(ValueError, match="a row cannot have the shape"):
        T.row(shape=(2, 2))
