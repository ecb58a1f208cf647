"""Every public function over every dtype, against NumPy or SciPy in float64.

The data reach the ends of each narrow dtype, where a formula would wrap, overflow or underflow if
it rounded along the way.
"""

import re
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim
from symfx.tensor.nnet import bn
from symfx.util.dtypes import DTYPES, FLOATS, float_for

from tools.library_table import LIBRARY
from tools.op_table import arguments
from tools.support import run, symbolic

RNG = np.random.default_rng(0)
ROWS, COLUMNS = 4, 400
MODULES = [T, T.nnet, T.extra_ops, bn, T.signal.pool, T.slinalg, T.fft, nn]


def data(dtype, number):
    """Rows of large values, of small ones, of both signs, and of anything."""
    rng = np.random.default_rng(number)
    if dtype == "bool":
        return rng.random((ROWS, COLUMNS)) < 0.5
    if dtype in FLOATS:
        sizes = [[300], [2e-4], [1], [5]] * rng.uniform(0.5, 2, (ROWS, COLUMNS))
        sizes[2:] *= rng.uniform(-1, 1, (2, COLUMNS))
        return sizes.astype(dtype)
    low, high = max(np.iinfo(dtype).min, -(2**31)), min(np.iinfo(dtype).max, 2**32 - 1)
    ends = [(high - 9, high), (low, low + 9), (max(low, -4), 4), (low, high)]
    return np.array([rng.integers(a, b + 1, COLUMNS) for a, b in ends], dtype)


class Case(NamedTuple):
    """With `wraps`, integers give integers of their own width, as in NumPy."""

    build: object
    oracle: object
    arity: int = 1
    wraps: bool = False


def like(name, oracle=None, arity=1, wraps=False, module=T):
    found = oracle or getattr(np, name, None) or getattr(special, name)
    return {name: Case(getattr(module, name), found, arity, wraps)}


def along_rows(name, oracle=None, **options):
    oracle = oracle or getattr(np, name)
    return {name: Case(lambda x: getattr(T, name)(x, 1), lambda x: oracle(x, 1), **options)}


def all_of(make, names, **options):
    return {key: case for name in names.split() for key, case in make(name, **options).items()}


def images(x):
    return x.reshape((ROWS, 1, 20, 20))


def normalised(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-4)


def elu(x, alpha=1):
    return np.where(x > 0, x, alpha * np.expm1(x))


def pair(z):
    return np.stack([z.real, z.imag], -1)


def filled(shape, value, x):
    """A parameter that is as narrow as the data allow."""
    return np.full(shape, value, float_for(x.dtype))


def per_row(x, *values):
    return [filled(ROWS, value, x) for value in values]


CASES = {
    **all_of(
        like,
        "arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh deg2rad erf erfc erfcinv erfcx "
        "erfinv exp exp2 expm1 floor gammaln isfinite isinf isnan log log10 log1p log2 rad2deg round sin sinh "
        "sqrt tan tanh trunc",
    ),
    **all_of(like, "arctan2 logaddexp maximum minimum isclose allclose", arity=2),
    **all_of(along_rows, "all any argmax argmin max mean min sort std sum var"),
    **along_rows("logsumexp", special.logsumexp),
    **like("inv", np.reciprocal),
    **like("sgn", np.sign),
    **like("true_div", np.divide, 2),
    **like("eq", np.equal, 2),
    **like("neq", np.not_equal, 2),
    **like("lt", np.less, 2),
    **like("le", np.less_equal, 2),
    **like("gt", np.greater, 2),
    **like("ge", np.greater_equal, 2),
    **like("iround", np.rint),
    **like("trace"),
    **like("clip", lambda x, a, b: np.where(x < a, a, np.where(x > b, b, x)), 3),
    **like("add", arity=2, wraps=True),
    **like("sub", np.subtract, 2, wraps=True),
    **like("mul", np.multiply, 2, wraps=True),
    **like("int_div", np.floor_divide, 2, wraps=True),
    **like("mod", arity=2, wraps=True),
    **like("neg", np.negative, wraps=True),
    **like("abs", wraps=True),
    **like("sqr", np.square, wraps=True),
    **like("diff", wraps=True, module=T.extra_ops),
    **along_rows("ptp", wraps=True),
    **like("sigmoid", special.expit, module=T.nnet),
    **like("softplus", lambda x: np.logaddexp(x, 0), module=T.nnet),
    **like("softsign", lambda x: x / (1 + abs(x)), module=T.nnet),
    **like("hard_sigmoid", lambda x: np.clip(x / 5 + 0.5, 0, 1), module=T.nnet),
    **like("rsqrt", lambda x: 1 / np.sqrt(x)),
    **like("gelu", lambda x: x * special.ndtr(x), module=T.nnet),
    **like("silu", lambda x: x * special.expit(x), module=T.nnet),
    **like("elu", elu, module=T.nnet),
    **like("selu", lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772), module=T.nnet),
    **like("softmax", lambda x: special.softmax(x, 1), module=T.nnet),
    **like("logsoftmax", lambda x: special.log_softmax(x, 1), module=T.nnet),
    "pow": Case(lambda x: T.pow(x, 0.5), np.sqrt),
    "prod": Case(lambda x: T.prod(x[2, :9]), lambda x: x[2, :9].prod()),
    "cumprod": Case(lambda x: T.cumprod(x[2, :9]), lambda x: x[2, :9].cumprod()),
    "cumsum": Case(lambda x: T.cumsum(x[:2], 1), lambda x: x[:2].cumsum(1)),
    "relu": Case(lambda x: T.nnet.relu(x, 0.3), lambda x: np.where(x > 0, x, 0.3 * x)),
    **{
        f"norm {order}": Case(
            lambda x, order=order: T.norm(x, order, 1),
            lambda x, order=order: np.linalg.norm(x, order, 1),
        )
        for order in (1, 2, 3, np.inf)
    },
    "max_norm": Case(
        lambda x: optim.max_norm(x, 2, 1),
        lambda x: x / (np.linalg.norm(x, axis=1, keepdims=True) / 2).clip(1),
    ),
    "pool_2d": Case(
        lambda x: T.signal.pool.pool_2d(images(x), 20, mode="average_exc_pad").flatten(),
        lambda x: x.mean(1),
    ),
    "pool_3d": Case(
        lambda x: T.signal.pool.pool_3d(images(x), (1, 20, 20), mode="sum").flatten(),
        lambda x: x.sum(1),
    ),
    "batch_normalization_train": Case(
        lambda x: bn.batch_normalization_train(x, *per_row(x, 1, 0), [1])[0], normalised
    ),
    "batch_normalization_test": Case(
        lambda x: bn.batch_normalization_test(x, *per_row(x, 1, 0, 1, 3), [1]),
        lambda x: (x - 1) / np.sqrt(3 + 1e-4),
    ),
    "cross_map_norm": Case(
        lambda x: T.nnet.cross_map_norm(images(x), 1, 0.5, 0.75),
        lambda x: images(x) * (1 + images(x) ** 2 / 2) ** -0.75,
    ),
    "binary_crossentropy": Case(
        lambda t: T.nnet.binary_crossentropy(filled((), 0.25, t), t),
        lambda t: -t * np.log(0.25) - (1 - t) * np.log(0.75),
    ),
    "categorical_crossentropy": Case(
        lambda p: T.nnet.categorical_crossentropy(p[:2], filled((2, COLUMNS), 2**-9, p)),
        lambda p: -np.log(p[:2]).sum(1) / 2**9,
    ),
    "masked_difference": Case(nn.masked_difference, np.subtract, 2, wraps=True),
    "sparsity": Case(lambda x: nn.sparsity(x)[0], np.mean),
    "rfft": Case(
        lambda x: T.fft.rfft(x, "ortho")[:2, 0], lambda x: pair(np.fft.rfft(x)[:2, 0] / 20)
    ),
    "linspace": Case(
        lambda x: T.linspace(x[1, 0], x[0, 0], 5, "float64"),
        lambda x: np.linspace(x[1, 0], x[0, 0], 5),
    ),
    "bincount": Case(
        lambda x: T.extra_ops.bincount(np.zeros(COLUMNS, "int8"), x[0]), lambda x: [x[0].sum()]
    ),
    "dot": Case(lambda x: T.dot(x[1:], x[1:].T), lambda x: x[1:] @ x[1:].T, wraps=True),
    "einsum": Case(
        lambda x: T.einsum("i,i,i", x[0], x[0], x[1]),
        lambda x: np.einsum("i,i,i", x[0], x[0], x[1]),
        wraps=True,
    ),
}

REFUSED = {
    "bool": "sgn sub int_div mod neg abs diff ptp masked_difference softmax logsoftmax",
    "integer": "softmax logsoftmax",
}
"""The functions that raise a TypeError for a kind of dtype."""

FROM_THE_MATH_LIBRARY = "gamma j0 j1 psi tri_gamma"
OTHER_NAMES = """
    abs_ power reciprocal sign square where matmul outer tensordot batched_dot batched_tensordot
"""
WITHOUT_ARITHMETIC = """
    addbroadcast alloc and_ arange argsort as_tensor_variable broadcast_to cast compress concatenate
    constant diag diagonal eye fill fill_diagonal flatnonzero flatten flip horizontal_stack
    identity_like invert max_and_argmax maxout nonzero nonzero_values ones ones_like or_ pad
    patternbroadcast repeat reshape roll searchsorted set_subtensor shape shape_padaxis
    shape_padleft shape_padright specify_shape split squeeze stack stacklists swapaxes switch take
    take_along_axis tile to_one_hot transpose tri tril triu unbroadcast unique vertical_stack xor
    zeros zeros_like as_tensor atleast_1d atleast_2d broadcast_arrays choose expand_dims full
    full_like matrix_transpose moveaxis tensor
"""
ELSEWHERE = """
    Lop Rop grad hessian jacobian inc_subtensor conv2d dropout gaussian_dropout fractional_regions
    crossentropy_softmax_argmax_1hot_with_bias lstm_2d nan_to_zero attention rotary
    ravel_multi_index unravel_index
"""


def test_the_sweep_names_every_public_function():
    lists = [FROM_THE_MATH_LIBRARY, OTHER_NAMES, WITHOUT_ARITHMETIC, ELSEWHERE, *CASES, *LIBRARY]
    names = {
        name
        for module in MODULES
        for name in module.__all__
        if callable(getattr(module, name))
        and not isinstance(getattr(module, name), type)
        and not re.fullmatch(r"[bwilfd]?(scalar|vector|matrix|row|col|tensor\d)|TensorLike", name)
    }
    assert names - set(" ".join(lists).split()) == set()


def check(name, dtype, device):
    case = CASES[name]
    arrays = [data(dtype, number) for number in range(case.arity)]
    kind = "float" if dtype in FLOATS else "bool" if dtype == "bool" else "integer"
    if name in REFUSED.get(kind, "").split():
        with pytest.raises(TypeError):
            case.build(*map(symbolic, arrays))
        return
    found = run(case.build, *arrays, device=device, lazy=True)
    keeps_dtype = case.wraps and dtype not in FLOATS
    with np.errstate(all="ignore"):
        expected = np.asarray(case.oracle(*(a if keeps_dtype else np.float64(a) for a in arrays)))
        if found.dtype.kind != "f":
            assert_array_equal(found, expected)
            return
        rounded = expected.astype(found.dtype)
    # float16 may miss the nearest number by one. The wider floats round along the way.
    limits = np.finfo(found.dtype)
    slack = 16 * np.finfo("float32" if found.dtype == "float16" else found.dtype).eps
    sizes = np.where(np.isfinite(rounded), abs(expected), 0)
    scale = sizes.max(-1, keepdims=True) if expected.ndim > 1 else 0
    tolerance = (limits.eps + 8 * slack) * abs(expected) + slack * scale + limits.smallest_subnormal
    with np.errstate(all="ignore"):
        is_right = (abs(found - expected) <= tolerance) | (found == rounded)
    is_right |= np.isnan(found) & np.isnan(expected)
    assert is_right.all(), f"{found[~is_right][:3]} for {expected[~is_right][:3]}"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_function_in_each_dtype(name, dtype):
    check(name, dtype, "numpy")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "float16"])
def test_kernels_in_the_narrowest_dtypes(name, dtype):
    check(name, dtype, "cpu")


@pytest.mark.parametrize("name", FROM_THE_MATH_LIBRARY.split())
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_special_function_in_each_dtype(name, dtype):
    """Their zeros and poles make a relative error meaningless, so these take tamer data."""
    x = np.arange(1, 8).astype(dtype)
    oracle = getattr(special, name, lambda x: special.polygamma(1, x))
    found = run(getattr(T, name), x, device="numpy")
    assert_allclose(found, oracle(np.float64(x)), 4 * np.finfo(found.dtype).eps)


@pytest.mark.parametrize("name", LIBRARY)
def test_a_layer_in_float16(name):
    row = LIBRARY[name]
    arrays = arguments(row, 0, np.random.default_rng(1))
    halves = [a.astype("float16") if a.dtype.kind == "f" else a for a in arrays]
    expected = row.oracle(*(np.float64(a) if a.dtype.kind == "f" else a for a in halves))
    assert_allclose(run(row.build, *halves, device="numpy"), expected, 4e-3, 2e-3)


@pytest.mark.parametrize("rule", ["sgd", "momentum", "nesterov", "rmsprop", "adam", "sarprop"])
def test_an_optimiser_rounds_only_a_float16_parameter(rule, device):
    """The same steps in float64, with the parameter rounded after each, are the oracle."""
    gradients = np.float16(RNG.normal(size=(5, 6)) * [0, 1e-7, 1e-4, 0.01, 1, 300])
    ends = []
    for dtype in ("float16", "float64"):
        w, g = sx.shared(np.full(6, 2.0**-7, dtype)), T.vector(dtype=dtype)
        updates = getattr(optim, rule)([g], [w])
        assert updates[w].dtype == dtype
        step = sx.function([g], [], updates, device=device, lazy=True)
        for gradient in gradients:
            step(gradient)
            w.set_value(np.float16(w.get_value()))
        ends.append(w.get_value())
    assert_allclose(*ends, 2.0**-10)


@pytest.mark.parametrize("name", ["int8", "fp8", "mxfp8", "mxfp4", "history"])
@pytest.mark.parametrize("size", [3e-7, 1e-4, 1, 2e4])
def test_a_scale_does_not_depend_on_a_float16_tensors_range(name, size, device):
    delayed = sx.Scaled(sx.float_format("float8_e5m2"), history=2)
    format = delayed if name == "history" else sx.number_format(name)
    x = np.float16(RNG.uniform(-1, 1, 40) * size)
    expected = run(lambda x: sx.quantize(x, format), np.float32(x), device="numpy")
    found = run(lambda x: sx.quantize(x, format), x, device=device, lazy=True)
    assert_array_equal(found, np.float16(expected), strict=True)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("float16", 0, 1),
        ("float16", -3, -2),
        ("float16", np.float16(-6e4), np.float16(6e4)),
        ("float32", 2**20, 2**20 + 3),
        ("float32", np.int8(-100), np.int8(100)),
        ("float64", 2.0**50, 2.0**50 + 1),
    ],
)
def test_uniform_draws_fill_their_interval_without_its_end(dtype, low, high, device):
    draws = sx.RandomStreams(1).uniform((50_000,), low, high, dtype=dtype)
    draws = sx.function([], draws, device=device, lazy=True)()
    shares = (np.float64(draws) - float(low)) / (float(high) - float(low))
    assert draws.dtype == dtype and 0 <= shares.min() < 0.01 and 0.7 < shares.max() < 1
    assert abs(shares.mean() - 0.5) < 0.04


def test_dropout_in_float16_rounds_once():
    x = np.float16(RNG.uniform(1, 2, 500))
    found = run(lambda x: nn.dropout(x, 0.3, sx.RandomStreams(0)), x, device="numpy")
    assert_array_equal(found[found > 0], np.float16(np.float64(x) / 0.7)[found > 0], strict=True)


def test_unsigned_labels_in_a_gradient(device):
    """Labels of type uint8 wrapping when the backward graph negates them."""
    p, t = T.vector("p"), T.vector("t", dtype="uint8")
    gradient = sx.grad(T.nnet.binary_crossentropy(p, t).sum(), p)
    assert_allclose(
        sx.function([p, t], gradient, device=device)([0.25, 0.75], np.uint8([1, 0])),
        [-4, 4],
        rtol=1e-6,
    )


def test_float16_mean_whose_sum_is_too_large(device):
    """The sum rounded to float16 before it is divided."""
    h = T.matrix(dtype="float16")
    pixels = np.float16(np.arange(784).reshape(28, 28) % 256)
    assert_allclose(
        sx.function([h], h.mean(), device=device)(pixels), np.float64(pixels).mean(), rtol=1e-3
    )


def test_float16_optimiser_with_small_gradients(device):
    """Adam's second moment and epsilon underflowing. No first step exceeds the learning rate."""
    w, h = sx.shared(np.float16([1, 1, 1]), name="w"), T.vector(dtype="float16")
    sx.function([h], updates=optim.adam((w * h).sum(), [w], 2.0**-6), device=device)(
        np.float16([0, 0.002, -1])
    )
    assert_allclose(w.get_value(), [1, 1 - 2.0**-6, 1 + 2.0**-6], atol=2.0**-6)


def test_float16_uniform_stays_below_one(device):
    """A draw that is rounded up to the end that the interval excludes."""
    draws = sx.function([], sx.RandomStreams(3).uniform((50000,), dtype="float16"), device=device)()
    assert 0.99 < draws.max() < 1


@pytest.mark.parametrize(
    ("build", "given", "expected"),
    [
        (lambda x: x.norm(2), np.uint8([30, 40]), 50),
        (lambda x: x.norm(2), np.int8([30, 40]), 50),
        (lambda x: T.nnet.relu(x, 0.5), np.uint8([1, 2]), [1, 2]),
        (T.logsumexp, np.uint8([1, 2]), np.logaddexp(1, 2)),
        (lambda x: T.isclose(x[0], x[1]), np.int8([-100, 100]), False),
    ],
    ids=["norm_uint8", "norm_int8", "leaky_relu", "logsumexp", "isclose"],
)
def test_formulas_do_not_wrap_small_integers(build, given, expected, device):
    """By hand, and as np.linalg.norm, np.logaddexp and np.isclose give."""
    assert_allclose(run(build, given, device=device), expected, 1e-6)
