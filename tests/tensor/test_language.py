"""Functions that are composed of other ops, against NumPy and SciPy. The kernels are emulated."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, special

import symfx as sx
import symfx.tensor as T
from symfx.tensor import extra_ops

from tools.support import run, slopes

RNG = np.random.default_rng(0)
V, M, C = (RNG.normal(size=shape) for shape in [(5,), (3, 4), (2, 3, 4)])
INTS = np.array([3, 0, 1, 3, 2, 0, 3])
ODD = np.array([2, np.nan, -0.0, np.inf, 0, 2, -np.inf, np.nan, 1])

SAME = [  # in NumPy and in symfx: (name, tensors, other arguments)
    ("tile", [M], [(2, 1, 3)]),
    ("tile", [M, np.int64(2)], []),
    ("repeat", [M], [2, 0]),
    ("repeat", [INTS * 1.5, INTS], []),
    ("roll", [M, np.int32(-5)], []),
    ("roll", [M], [2, 1]),
    ("flip", [C], [(0, 2)]),
    ("take", [M, INTS], [1]),
    *(
        ("pad", [M], [((0, 7), (2, 1)), mode])
        for mode in "constant edge wrap reflect symmetric".split()
    ),
    ("tril", [C], [1]),
    ("triu", [M], [-1]),
    ("diag", [V], [-2]),
    ("diag", [V], [1]),
    ("diag", [M], [2]),
    ("diagonal", [C], [-1, 2, 0]),
    ("trace", [M], []),
    ("compress", [INTS[:3], M], [1]),
    ("flatnonzero", [M > 0], []),
    ("nonzero", [C > 0], []),
    ("cumsum", [INTS > 0], []),
    ("sort", [ODD], []),
    ("sort", [RNG.normal(size=(3, 70))], [None]),
    ("take_along_axis", [M, M.argsort(0)], [0]),
    *(("searchsorted", [np.sort(ODD), ODD], [side]) for side in ("left", "right")),
    ("searchsorted", [V[:0], V], []),
    ("tensordot", [C, M], []),
    ("tensordot", [C, M], [0]),
    ("tensordot", [C, C], [[(2, 0), (2, 0)]]),
    ("isclose", [ODD, ODD + 1e-9], []),
    ("ptp", [M], [0]),
    ("logaddexp", [M * 900, M[0]], []),
    ("deg2rad", [V], []),
    ("diff", [C], [2, 1]),
    ("bincount", [INTS], []),
    ("bincount", [INTS, INTS / 3], [9]),
    ("unique", [INTS], [True, True, True]),
    ("unique", [INTS[:0]], []),
]


@pytest.fixture(params=["numpy", "cpu"])
def check(request):
    def compare(build, oracle, *arrays):
        found, expected = run(build, *arrays, device=request.param, lazy=True), oracle(*arrays)
        pairs = (
            zip(found, expected, strict=True) if isinstance(found, list) else [(found, expected)]
        )
        for ours, theirs in pairs:
            assert_allclose(ours, theirs, 1e-12, 1e-14, strict=True)

    return compare


@pytest.mark.parametrize(("name", "arrays", "options"), SAME, ids=[row[0] for row in SAME])
def test_as_in_numpy(name, arrays, options, check):
    ours, theirs = getattr(T, name, None) or getattr(extra_ops, name), getattr(np, name)
    check(lambda *xs: ours(*xs, *options), lambda *xs: theirs(*xs, *options), *arrays)


@pytest.mark.parametrize(
    ("subscripts", "arrays"),
    [
        ("ij,kj", [M, M]),
        ("bij,bkj->kbi", [C, C]),
        ("...j,...j->...", [C, M[:1]]),
        ("ii->i", [M[:, :3]]),
        ("iij,j,k->k", [C[:, :2], V[:4], V]),
        ("ba...", [C]),
        (",ij->", [np.float64(2), M]),
    ],
)
def test_einsum(subscripts, arrays, check):
    check(lambda *xs: T.einsum(subscripts, *xs), lambda *xs: np.einsum(subscripts, *xs), *arrays)


def test_theanos_own(check):
    check(T.batched_dot, np.matmul, C, C.swapaxes(1, 2))
    check(T.batched_dot, lambda a, b: (a * b).sum(1), M, M)
    check(lambda a: T.batched_tensordot(a, a, [2, 2]), lambda a: a @ a.swapaxes(1, 2), C)
    check(lambda y: extra_ops.to_one_hot(y, 5, "float64"), np.eye(5).__getitem__, INTS)
    check(lambda a: T.split(a, [1, 3], 2, 1), lambda a: np.split(a, [1], 1), M)
    check(lambda n: T.eye(n, 4, 1, "int8"), lambda n: np.eye(n, 4, 1, "int8"), np.int64(3))
    check(
        lambda a: [a.norm(3), a.norm(np.inf)],
        lambda a: [np.linalg.norm(a, k) for k in (3, np.inf)],
        V,
    )
    check(lambda a: T.logsumexp(a * 900, 1), lambda a: special.logsumexp(a * 900, 1), M)
    check(T.nnet.elu, lambda a: np.where(a > 0, a, np.expm1(a)), V)


def test_a_dtype_may_be_a_numpy_string():
    x = T.vector(dtype=np.array(["int8"])[0])
    assert (x < 2).eval({x: [1, 2]}).tolist() == [True, False]


def test_symbolic_windows(check):
    check(
        lambda a: T.signal.pool.pool_2d(a, (a.shape[1] - 1, a.shape[0]), True, (1, 2)),
        lambda a: sliding_window_view(a, (2, 2), (1, 2))[:, :, ::2].max((3, 4)),
        C,
    )


def test_windows_in_three_dimensions(check):
    volume, window = RNG.normal(size=(1, 1, 4, 4, 6)), C[None, None]
    check(T.nnet.conv3d, lambda a, b: signal.convolve(a, b, "valid", "direct"), volume, window)
    check(
        lambda a: T.signal.pool.pool_3d(a, 2, mode="average_exc_pad"),
        lambda a: a.reshape(1, 1, 2, 2, 2, 2, 3, 2).mean((3, 5, 7)),
        volume,
    )


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("erfinv", [0, 1e-300, 1e-9, -0.02, 0.49, 0.5, 0.999, 1 - 2e-16, 1, -1, 2]),
        ("erfcinv", [0, 1e-300, 1e-20, 0.3, 1, 1.01, 1.999, 2, -1]),
        ("erfcx", [-30, -3, 0, 1, 24.9, 25.1, 1e9, np.inf]),
        ("psi", [-7.3, -2, -0.5, 0, 1e-9, 1, 9.5, 1e12]),
        ("tri_gamma", [-2.3, 1e-3, 1, 30]),
    ],
)
def test_special_functions_at_their_edges(name, points, check):
    oracle = getattr(special, name, lambda x: special.polygamma(1, x))
    check(getattr(T, name), oracle, np.array(points, "float64"))


def test_ifelse_computes_one_branch(device):
    s, x = T.scalar(), T.vector()
    y = sx.ifelse(s > 0, x[0] * 2, x[5])
    f = sx.function([s, x], [y, *sx.ifelse(s > 0, [x, s], [x[1:], -s])], device=device, lazy=True)
    assert [z.tolist() for z in f(1, [7])] == [14, [7], 1]
    with pytest.raises(IndexError):
        f(-1, [7])
    assert_array_equal(sx.grad(y, x).eval({s: -1, x: np.ones(6)}), np.eye(6)[5])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: T.tensordot(m, m, 1), "expected the shape"),
        (lambda m: T.einsum("ij,jk->l", m, m), "must be in an operand"),
        (lambda m: T.einsum("ii", m), "expected the shape"),
        (lambda m: T.split(m, [1, 1], 2), "expected the shape"),
        (lambda m: T.addbroadcast(m, 0), "expected the shape"),
        (lambda m: T.pad(m, -1), "widths of 0 or more"),
        (lambda m: T.repeat(m, 1.5), "needs an integer"),
        (lambda m: sx.ifelse(m, m, m), "scalar condition"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(build, M, device="numpy")


def test_running_product_with_zeros(device):
    """A gradient that divides by the input."""
    m = T.matrix("m")
    values = np.float32([[0, 4, 5, 2], [3, 0, 0, 7], [2, 5, 3, 0]])
    gradient = sx.function([m], sx.grad(T.cumprod(m, axis=1).sum(), m), device=device)(values)
    assert_allclose(gradient, slopes(lambda v: v.cumprod(1).sum(), values), atol=1e-5)
