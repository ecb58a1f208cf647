"""MX and Scaled, by hand and on the operands of products."""

from dataclasses import dataclass

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx.formats import FloatScale, SharedScale

from tools.support import run, small_model

E4M3 = sx.float_format("float8_e4m3fn")
ORACLES = {
    "mxfp8": "mxfp8_e4m3", "mxfp8_e5m2": "mxfp8_e5m2", "mxfp6": "mxfp6_e2m3",
    "mxfp6_e3m2": "mxfp6_e3m2", "mxfp4": "mxfp4_e2m1", "mxint8": "mxint8",
}  # fmt: skip


def mx(x, axis, name="mxfp4", block=32):
    info = getattr(gfloat.formats, f"format_info_{ORACLES[name]}")

    def line(values):
        blocks = (values[i : i + block] for i in range(0, len(values), block))
        return np.concatenate(
            [gfloat.quantize_block(info, b, gfloat.compute_scale_amax) for b in blocks]
        )

    return np.apply_along_axis(line, axis, x.astype(float)).astype(x.dtype)


def scaled(x, axis=None, peak=None):
    scale = (abs(x).max(axis, keepdims=True) if peak is None else np.float32(peak)) / np.float32(
        448
    )
    return np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype("float32") * scale


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [np.float32(rng.normal(size=s) * 2.0 ** rng.integers(-2, 3, s)) for s in shapes]


@pytest.mark.parametrize("name", ORACLES)
def test_mx_equals_gfloat(name, device):
    (x,) = normal((36, 70))
    x *= np.float32([0, 2.0**-140, 2.0**-125, 2.0**120, *[1] * 32])[:, None]
    fmt = sx.number_format(name)
    formats = fmt, sx.MX(fmt.element, block=5, axis=0)
    rows, columns = run(lambda x: [sx.quantize(x, f) for f in formats], x, device=device)
    assert_array_equal(rows, mx(x, 1, name))
    assert_array_equal(columns, mx(x, 0, name, 5))


def test_nan_takes_its_block_but_not_its_scaled_tensor(device):
    x = np.float32([1, np.nan, 448, -np.inf, 3, 2])
    formats = sx.MX(E4M3, block=2), sx.Scaled(E4M3)
    blocks, whole = run(lambda x: [sx.quantize(x, f) for f in formats], x, device=device)
    assert_array_equal(blocks, [np.nan, np.nan, 0, -np.inf, 3, 2])
    assert_array_equal(whole, x)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (1, 1)])
def test_tensors_with_one_element_or_none(shape, device):
    formats = sx.MX(E4M3), sx.Scaled(E4M3, "row", history=2), sx.Scaled(E4M3)
    x = np.full(shape, 3.5, "float32")
    for result in run(lambda x: [sx.quantize(x, f) for f in formats], x, device=device):
        assert_array_equal(result, x, strict=True)


def test_current_scaling(device):
    (x,) = normal((5, 50))
    formats = sx.Scaled(E4M3), sx.Scaled(E4M3, "row"), sx.Scaled(E4M3, margin=3)
    results = run(lambda x: [sx.quantize(x, f) for f in formats], x, device=device)
    assert_array_equal(results, [scaled(x), scaled(x, 1), scaled(x, peak=abs(x).max() * 8)])


@pytest.mark.parametrize("per", ["tensor", "row"])
def test_delayed_scaling_uses_earlier_peaks(per, device):
    x, (base,) = T.matrix(), normal((3, 20))
    f = sx.function([x], sx.quantize(x, sx.Scaled(E4M3, per, history=2)), device=device)
    peak = abs(base).max(1 if per == "row" else None, keepdims=True)
    for size, earlier in [(1, 1), (8, 1), (2, 8), (1, 8), (1, 2)]:
        assert_array_equal(f(base * size), scaled(base * size, peak=peak * earlier))
    expected = scaled(base[:2], 1) if per == "row" else scaled(base[:2], peak=peak)
    assert_array_equal(f(base[:2]), expected)


@pytest.mark.parametrize(
    ("fmt", "rounded"),
    [
        (sx.number_format("mxfp4"), mx),
        (sx.Scaled(E4M3, "row"), scaled),
        (sx.Scaled(E4M3), lambda x, axis: scaled(x)),
        (E4M3, lambda x, axis: x.astype(ml_dtypes.float8_e4m3fn).astype("float32")),
    ],
    ids=["mx", "row", "tensor", "plain"],
)
def test_each_product_rounds_along_its_own_sum(fmt, rounded, device):
    data, w1, w2, seed = normal((35, 40), (40, 33), (33, 34), (35, 34))
    x, g, W1, W2 = T.matrix("x"), T.matrix("g"), sx.shared(w1 / 8, "W1"), sx.shared(w2 / 8, "W2")
    y = T.dot(T.dot(x, W1) * 0.5, W2)
    precision = sx.Precision(fmt, inputs=fmt, placement="operands")
    grads = sx.grad(None, [W1, W2], known_grads={y: g})
    updates = [(W, W - dW) for W, dW in zip((W1, W2), grads, strict=True)]
    result = sx.function([x, g], y, updates, precision=precision, device=device)(data, seed)

    def dot(a, b):
        return np.float32(rounded(a, 1).astype(float) @ rounded(b, 0))

    h = dot(data, w1 / 8) / 2
    expected = (
        dot(h, w2 / 8),
        w1 / 8 - dot(data.T, dot(seed, w2.T / 8) / 2),
        w2 / 8 - dot(h.T, seed),
    )
    for actual, wanted in zip((result, W1.get_value(), W2.get_value()), expected, strict=True):
        assert_allclose(actual, wanted, atol=2e-4)
    parts = ["weight", "preactivation.grad"]
    names = ["W1.input", "W1.preactivation", *(f"W{n}.{part}" for n in "12" for part in parts)]
    assert sorted(precision.sites) == sorted(names)


def test_convolutions_take_blocks_along_channels_filters_and_the_batch(device):
    images, w, seed = normal((5, 6, 4, 4), (10, 3, 2, 2), (5, 10, 3, 3))
    fmt = sx.MX(sx.float_format("float4_e2m1fn"), block=2)

    def results(images, w, seed, precision=None, device="numpy"):
        x, g, W = T.tensor4("x"), T.tensor4("g"), sx.shared(w, "W")
        y = T.nnet.conv2d(x, W, num_groups=2)
        outputs = [y, *sx.grad(None, [x, W], known_grads={y: g})]
        return sx.function([x, g], outputs, precision=precision, device=device)(images, seed)

    def q(x, axis, groups=1):
        return np.concatenate([mx(part, axis, block=2) for part in np.split(x, groups, axis)], axis)

    y, dx, dw = results(images, w, seed, sx.Precision(fmt, inputs=fmt), device)
    assert_array_equal(y, results(q(images, 1, 2), q(w, 1), seed)[0])
    assert_array_equal(dx, results(images, q(w, 0, 2), q(seed, 1, 2))[1])
    assert_array_equal(dw, results(q(images, 0), w, q(seed, 0))[2])


@pytest.mark.parametrize("placement", ["operands", "values"])
def test_draws_and_histories_resume_and_ignore_evaluation(placement, tmp_path):
    def model():
        fmt = sx.Scaled(sx.float_format("float8_e4m3fn", rounding="stochastic"), "row", history=3)
        return small_model(sx.Precision(fmt, placement=placement), "numpy")

    (train, _, data), (resumed, predict, _) = model(), model()
    first = [train(*data) for _ in range(4)][0]
    sx.save(tmp_path / "c.npz", train)
    sx.load(tmp_path / "c.npz", model()[1])
    sx.load(tmp_path / "c.npz", resumed)
    for _ in range(4):
        predict(data[0] * 100)
        assert resumed(*data) == train(*data) < first


def test_further_batch_sizes_give_the_same_as_numpy(target):
    fmt = sx.number_format("mxfp8", "stochastic")
    x, W = T.matrix(), sx.shared(*normal((33, 3)))
    grad = sx.grad(T.sum(T.dot(x, W)), W)
    own, oracle = (
        sx.function([x], grad, precision=sx.Precision(fmt, inputs=fmt), device=d)
        for d in (target, "numpy")
    )
    for batch in normal((40, 33), (64, 33), (7, 33)):
        assert_array_equal(own(batch), oracle(batch))


@dataclass(frozen=True)
class Quads(SharedScale):
    """A user's block format: four elements share a float scale."""

    element: sx.Format

    @property
    def scales(self):
        return (FloatScale(self.element.largest, per="block", block=4),)


def test_a_users_block_format_follows_each_products_sum(device):
    def rounded(rows):
        blocks = rows.reshape(len(rows), -1, 4)
        scales = abs(blocks).max(-1, keepdims=True) / np.float32(7)
        return (np.rint(blocks / scales) * scales).reshape(rows.shape)

    a, b = np.float32(np.random.default_rng(0).normal(size=(2, 8, 8)))
    x, W = T.matrix("x"), sx.shared(b, "W")
    precision = sx.Precision(Quads(sx.Fixed(4, 0, symmetric=True)), inputs="compute")
    f = sx.function([x], x @ W, precision=precision, device=device, lazy=True)
    assert precision.placement == "operands"
    np.testing.assert_allclose(f(a), rounded(a) @ rounded(b.T).T, rtol=1e-5, atol=1e-6)


def test_scale_of_a_small_float16_tensor(device):
    """A scale kept in float16, where it underflows although every value is a normal number."""
    h = T.vector(dtype="float16")
    values = np.float16([4e-4, -1.5e-4, 8e-5, 2.7e-4])
    result = sx.function([h], sx.quantize(h, sx.number_format("int8")), device=device)(values)
    scale = float(values[0]) / 127
    assert_allclose(result, np.rint(np.float64(values) / scale) * scale, rtol=2e-3)


def test_tiny_peak_gives_a_finite_scale(device):
    """A largest value so small that the scale, or its inverse, leaves float32."""
    x = T.vector("x")
    delayed = sx.Scaled(sx.float_format("float8_e4m3fn"), history=2)
    f = sx.function([x], sx.quantize(x, delayed), device=device)
    values = np.float32([3e-37, -1e-37, 0])
    for _ in range(3):
        assert_allclose(f(values), values, rtol=2.0**-4)
