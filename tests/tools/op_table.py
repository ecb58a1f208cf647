"""Every op, beside a function of NumPy or SciPy that gives its value."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from scipy import signal, special

import symfx as sx
import symfx.tensor as T
from symfx import ops
from symfx.tensor.signal.pool import pool_2d

from tools.support import fixed_point


class Arg(NamedTuple):
    """Random values. In `shape`, "n" is an extent that the tests vary."""

    shape: tuple
    low: float = -2
    high: float = 2
    dtype: str = "float32"


class Row(NamedTuple):
    build: Callable
    oracle: Callable
    args: tuple
    gradient: bool = True  # whether finite differences of the oracle give it
    least: int = 0  # the smallest "n" that is valid


X, V = Arg(("n", 6)), Arg((6,))
POSITIVE = Arg(("n", 6), 0.3, 3)
CUBE, WIDE = Arg(("n", 4, 3)), Arg(("n", 70))
INTS, DIVISORS = Arg(("n", 6), -90, 90, "int8"), Arg(("n", 6), -3, 4, "int8")
BOOLS, LABELS = Arg(("n", 6), 0, 2, "bool"), Arg(("n",), 0, 6, "int32")
PICKS = Arg((9,), -6, 6, "int64")
SHARE = Arg(("n", 6), 0.1, 0.9)
SPECIAL = "erf erfc erfinv erfcinv erfcx gamma gammaln psi j0 j1".split()
IMAGES, FILTERS, MAPS = Arg(("n", 2, 4, 5)), Arg((3, 2, 2, 3)), Arg(("n", 3, 3, 3))


def same(function, *args, **options):
    """For expressions that mean the same on variables and on arrays."""
    return Row(function, function, args, **options)


def changed(x, key, y, add):
    x = x.copy()
    if add:
        np.add.at(x, key, y)
    else:
        x[key] = y
    return x


def updating(key, *args, least=0):
    """Rows for inc_subtensor and set_subtensor. `key` takes NumPy or T, and the further arguments."""
    return [
        Row(
            lambda x, y, *rest, change=change: change(x[key(T, x, *rest)], y),
            lambda x, y, *rest, add=add: changed(x, key(np, x, *rest), y, add),
            args,
            least=least,
        )
        for change, add in ((T.inc_subtensor, True), (T.set_subtensor, False))
    ]


def sums_of(function, a, b, mode, size):
    """For each row of `a` and of `b`, the sum over their second axis of a 2-D function."""
    planes = [[sum(map(lambda *pair: function(*pair, mode), p, q)) for q in b] for p in a]
    return np.reshape(np.asarray(planes, a.dtype), (len(a), len(b), *size))


def windows(x, reduce):
    """Of 3 by 2 cells, every 2, with the last cut short."""
    cells = [[reduce(x[..., i : i + 3, j : j + 2], (2, 3)) for j in (0, 2, 4)] for i in (0, 2)]
    return np.transpose(cells, (2, 3, 0, 1))


TABLE = {
    # Elementwise
    "add": same(lambda a, b: a + b, X, V),
    "sub": same(lambda a, b: a - b, Arg(("n", 1)), Arg((1, 6))),
    "mul": same(lambda a, b: a * b, X, Arg(())),
    "true_div": same(lambda a, b: a / b, X, POSITIVE),
    "int_div": same(lambda a, b: a // b, X, POSITIVE),
    "mod": same(lambda a, b: a % -b, X, POSITIVE),
    "pow": same(lambda a, b: a**b + b**2, POSITIVE, X),
    "integer_arithmetic": same(lambda a, b: (a * a - b) // b + a % b, INTS, DIVISORS),
    "integer_pow": same(lambda a, b: a ** abs(b), INTS, DIVISORS),
    "unsigned": same(lambda a: (a - 7) // 3 + ~a, Arg(("n", 6), 0, 20, "uint32")),
    "neg_abs": same(lambda a: -abs(a), X),
    "sgn": Row(T.sgn, np.sign, (X,)),
    "sqr": Row(T.sqr, np.square, (X,)),
    "inv": Row(T.inv, np.reciprocal, (POSITIVE,)),
    **{
        name: Row(getattr(T, name), getattr(np, name), (POSITIVE,))
        for name in ("sqrt", "log", "log1p", "log2", "log10")
    },
    **{
        name: Row(getattr(T, name), getattr(np, name), (Arg(("n", 6), -1.4, 1.4),))
        for name in ("exp", "expm1", "sin", "cos", "tan", "tanh", "floor", "ceil", "trunc", "round")
    },
    "float64": Row(
        lambda a: T.exp(a) + T.tanh(a) * T.log(a) + T.floor(a),
        lambda a: np.exp(a) + np.tanh(a) * np.log(a) + np.floor(a),
        (POSITIVE._replace(dtype="float64"),),
    ),
    "round_away": Row(
        lambda a: T.round(a / 2, "half_away_from_zero"),
        lambda a: np.sign(a) * ((abs(a.astype(int)) + 1) // 2).astype("float32"),
        (INTS,),
    ),
    "sigmoid": Row(T.nnet.sigmoid, special.expit, (X,)),
    "softplus": Row(T.nnet.softplus, lambda a: np.logaddexp(a, 0), (X,)),
    "relu": Row(lambda a: T.nnet.relu(a, 0.25), lambda a: np.where(a > 0, a, a / 4), (X,)),
    "maximum": Row(T.maximum, np.maximum, (X, V)),
    "minimum": Row(T.minimum, np.minimum, (X, V)),
    "clip": Row(T.clip, np.clip, (X, Arg((6,), -1, 0), Arg((), 0.2, 1))),
    "switch": Row(T.switch, np.where, (BOOLS, X, V)),
    "comparisons": same(lambda a, b: ((a < b) ^ (a >= 1)) | ~(a > -1) & (a <= b), X, V),
    "equality": Row(
        lambda a, b: T.eq(a, b) | T.neq(a, 1),
        lambda a, b: (a == b) | (a != 1),
        (DIVISORS, DIVISORS),
    ),
    "not_finite": Row(
        lambda a: T.isnan(a / a) ^ T.isinf(1 / (a - 1)),
        lambda a: np.isnan(a / a) ^ np.isinf(1 / (a - 1)),
        (DIVISORS,),
    ),
    "cast": same(lambda a: a.astype("int16") + (a > 0).astype("uint8"), Arg(("n", 6), -99, 99)),
    "cast_float": same(lambda a: a.astype("float64"), X),
    # Reductions
    "sum": same(lambda a: a.sum(), WIDE),
    "sum_rows": same(lambda a: a.sum(1), WIDE),
    "sum_columns": same(lambda a: a.sum(0, keepdims=True), Arg((70, "n"))),
    "sum_apart": same(lambda a: a.sum((0, 2)), Arg((9, "n", 8))),
    "sum_integers": same(lambda a: a.sum(1), INTS),
    "prod": same(lambda a: a.prod(1), X),
    "max": same(lambda a: a.max(1), WIDE),
    "min": same(lambda a: a.min(0), Arg((40, "n"))),
    "mean": same(lambda a: a.mean(-1), X),
    "var": same(lambda a: a.var(1) + a.std(1, ddof=1), X),
    "any_all": same(lambda a: (a > 1.9).any(1) ^ (a > -1.9).all(1), WIDE),
    "argmax": same(lambda a: a.argmax(1), DIVISORS),
    "argmin": same(lambda a: a.argmin(), WIDE, least=1),
    # Products
    "dot": Row(T.dot, np.dot, (X, Arg((6, 19)))),
    "dot_transposed": same(lambda a, b: a.T @ b.T, Arg((21, "n")), Arg((5, 21))),
    "dot_float64": Row(T.dot, np.dot, (X._replace(dtype="float64"), Arg((6, 3)))),
    "dot_vector": Row(T.dot, np.dot, (X, V)),
    "dot_vectors": Row(T.dot, np.dot, (Arg(("n",)), Arg(("n",)))),
    "dot_tensors": Row(T.dot, np.dot, (CUBE, Arg((2, 3, 2)))),
    "dot_integers": Row(T.dot, np.dot, (INTS, Arg((6, 3), -9, 9, "int8"))),
    "outer": Row(T.outer, np.outer, (X, V)),
    "dot_stacked": Row(ops.Dot(), np.matmul, (CUBE, Arg(("n", 3, 5)))),
    # Convolution and pooling. test_convolution.py varies their options.
    "conv2d": Row(
        lambda x, w: T.nnet.conv2d(x, w, border_mode="full", subsample=(2, 1)),
        lambda x, w: sums_of(signal.convolve2d, x, w, "full", (5, 7))[:, :, ::2],
        (IMAGES, FILTERS),
    ),
    "conv2d_grad_wrt_inputs": Row(
        lambda g, w: ops.conv2d_grad_wrt_inputs(g, w, (None, 2, 4, 5), filter_flip=False),
        lambda g, w: sums_of(signal.convolve2d, g, w.swapaxes(0, 1), "full", (4, 5)),
        (MAPS, FILTERS),
    ),
    "conv2d_grad_wrt_weights": Row(
        lambda x, g: ops.conv2d_grad_wrt_weights(x, g, (3, 2, 2, 3), filter_flip=False),
        lambda x, g: sums_of(
            signal.correlate2d, x.swapaxes(0, 1), g.swapaxes(0, 1), "valid", (2, 3)
        ).swapaxes(0, 1),
        (IMAGES, MAPS),
        least=1,
    ),
    "max_pool": Row(
        lambda x: pool_2d(x, (3, 2), stride=2), lambda x: windows(x, np.max), (IMAGES,)
    ),
    "average_pool": Row(
        lambda x: pool_2d(x, (3, 2), stride=2, mode="average_exc_pad"),
        lambda x: windows(x, np.mean),
        (IMAGES,),
    ),
    # Views and shapes
    "transpose": same(lambda a: a.transpose(2, 0, 1).swapaxes(0, 1), CUBE),
    "dimshuffle": Row(lambda a: a.dimshuffle(1, "x", 0), lambda a: a.T[:, None], (X,)),
    "squeeze": same(lambda a: a.sum(1, keepdims=True).T.squeeze(), X, least=2),
    "reshape": same(lambda a: a.T.reshape((3, 2, a.shape[0])).transpose(1, 0, 2).flatten(), X),
    "reshape_inferred": same(lambda a: a.reshape((-1, 3)).T.reshape((2, -1)), X),
    "flatten": Row(lambda a: a.flatten(2), lambda a: a.reshape(len(a), 12), (CUBE,)),
    "alloc": Row(
        lambda a, b: T.alloc(b, a.shape[0], 2, 6), lambda a, b: np.tile(b, (len(a), 2, 1)), (X, V)
    ),
    "fill": Row(lambda a: T.ones_like(a) + T.zeros((6,)), np.ones_like, (X,)),
    "shape": Row(
        lambda a: a.shape[::-1] * a.size, lambda a: np.array(a.shape[::-1]) * a.size, (CUBE,)
    ),
    "arange": Row(
        lambda a: T.arange(a.shape[0], -3, -2), lambda a: np.arange(len(a), -3, -2), (X,)
    ),
    "concatenate": Row(
        lambda a, b: T.concatenate([a, b, a], 1), lambda a, b: np.hstack([a, b, a]), (X, WIDE)
    ),
    "stack": Row(
        lambda a: T.stack([a * k for k in range(10)], 1),
        lambda a: np.stack([a * k for k in range(10)], 1),
        (V,),
    ),
    # Indexing
    "slices": same(lambda a: a[::-2, None, 1:-1, ...], CUBE),
    "integer_index": same(lambda a, i: a[:, i, -1], CUBE, Arg((), -4, 4, "int32")),
    "moving_slice": same(lambda a, i: a[:, i : i + 3], X, Arg((), 1, 5, "int64")),
    "gather": same(lambda a, i: a[:, i], X, PICKS),
    "gather_apart": same(
        lambda a, i, j: a[i, :, j], Arg((6, "n", 6)), PICKS, Arg((2, 1), 0, 6, "uint8")
    ),
    "pick_labels": Row(
        lambda a, y: a[T.arange(y.shape[0]), y], lambda a, y: a[np.arange(len(y)), y], (X, LABELS)
    ),
    **dict(
        zip(
            ("inc_slice", "set_slice"),
            updating(lambda m, x: np.s_[:, 4::-2], X, Arg((3,))),
            strict=True,
        )
    ),
    **dict(
        zip(
            ("inc_labels", "set_labels"),
            updating(lambda m, x, y: (m.arange(x.shape[0]), y), X, Arg(("n",)), LABELS),
            strict=True,
        )
    ),
    "inc_repeated": updating(lambda m, x, i: np.s_[:, i], X, Arg(("n", 9)), PICKS)[0],
    "set_repeated": updating(lambda m, x, i: i, Arg((6, "n")), Arg((9, "n")), PICKS)[1],
    # Networks
    "softmax": Row(T.nnet.softmax, lambda a: special.softmax(a, -1), (X,)),
    "softmax_columns": Row(
        lambda a: T.nnet.softmax(a, 0), lambda a: special.softmax(a, 0), (Arg((40, "n")),)
    ),
    "logsoftmax": Row(T.nnet.logsoftmax, lambda a: special.log_softmax(a, -1), (WIDE,)),
    "maxout": Row(lambda a: T.nnet.maxout(a, 3), lambda a: a.reshape(len(a), 2, 3).max(2), (X,)),
    "crossentropy": Row(
        lambda a, y: T.nnet.categorical_crossentropy(T.nnet.softmax(a), y),
        lambda a, y: -special.log_softmax(a, 1)[np.arange(len(y)), y],
        (X, LABELS),
    ),
    "crossentropy_dense": Row(
        T.nnet.categorical_crossentropy,
        lambda p, t: -special.xlogy(t, p).sum(1),
        (POSITIVE, POSITIVE),
    ),
    "binary_crossentropy": Row(
        lambda a, t: T.nnet.binary_crossentropy(T.nnet.sigmoid(a), t),
        lambda a, t: -t * special.log_expit(a) - (1 - t) * special.log_expit(-a),
        (X, Arg(("n", 6), 0, 1)),
    ),
    "trigonometric": Row(
        lambda a: T.arcsin(a) * T.arccos(a) + T.arctan(a) * T.arctan2(a, a - 2) + T.exp2(a),
        lambda a: np.asin(a) * np.acos(a) + np.atan(a) * np.atan2(a, a - 2) + np.exp2(a),
        (SHARE,),
    ),
    "hyperbolic": Row(
        lambda a: T.sinh(a) * T.cosh(a) + T.arcsinh(a) * T.arccosh(a + 2) + T.arctanh(a),
        lambda a: np.sinh(a) * np.cosh(a) + np.asinh(a) * np.acosh(a + 2) + np.atanh(a),
        (SHARE,),
    ),
    "special": Row(
        lambda a: sum(getattr(T, name)(a) for name in SPECIAL),
        lambda a: sum(getattr(special, name)(a) for name in SPECIAL),
        (Arg((6,), 0.1, 0.9),),
    ),
    "tri_gamma": Row(T.tri_gamma, lambda a: np.float32(special.polygamma(1, a)), (V,), False),
    "cumsum": same(lambda a: a.cumsum(0).cumsum(1), X),
    "cumprod": same(lambda a: (a * (abs(a) > 0.3)).cumprod(1), X),
    "sort": Row(lambda a: T.sort(a, 0), lambda a: np.sort(a, 0), (X,)),
    "argsort": Row(T.argsort, lambda a: a.argsort(kind="stable"), (DIVISORS,)),
    "mask": same(lambda a: a[a > 0], X),
    "ifelse": Row(
        lambda a: sx.ifelse(a.size > 6, a[1:], -a), lambda a: a[1:] if a.size > 6 else -a, (X,)
    ),
    "scan": Row(
        lambda a, w: sx.scan(lambda row, h: h * w + row, a, w)[0],
        lambda a, w: np.array([*accumulate(a, lambda h, row: h * w + row, initial=w)])[1:],
        (X, Arg((6,), -1, 1)),
    ),
    "patterns": Row(
        lambda a: T.unbroadcast(T.addbroadcast(a[:, :1], 1), 1), lambda a: a[:, :1], (X,)
    ),
    # Their gradients are not derivatives, and are checked in test_gradient.py.
    "quantize": Row(
        lambda a: sx.quantize(a, sx.Fixed(4, 3)), lambda a: fixed_point(a, 4, 3), (X,), False
    ),
    "straight_through": Row(lambda a: sx.straight_through(a * 2, a), lambda a: a * 2, (X,), False),
    "grad_clip": Row(lambda a: sx.gradient.grad_clip(a, -9, 9), lambda a: a, (X,)),
    "elementwise": Row(sx.elementwise(lambda a: a * a, lambda a, g: 2 * a * g), np.square, (X,)),
    "mark": Row(lambda a: sx.mark(a, "a"), lambda a: a, (X,)),
}


def arguments(row, n, rng):
    def draw(arg):
        shape = [n if extent == "n" else extent for extent in arg.shape]
        sample = rng.uniform if arg.dtype.startswith("float") else rng.integers
        return np.asarray(sample(arg.low, arg.high, shape)).astype(arg.dtype)

    return [draw(arg) for arg in row.args]


def finite_differences(oracle, arrays, position, weights):
    arrays = [a.astype("float64") if a.dtype.kind == "f" else a for a in arrays]
    x, slopes, step = arrays[position], np.zeros(arrays[position].shape), 1e-6
    for at in np.ndindex(x.shape):
        for move, sign in ((step, 1), (-2 * step, -1)):
            x[at] += move
            slopes[at] += sign * (oracle(*arrays) * weights).sum() / (2 * step)
        x[at] += step
    return slopes
