import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.exported import check_integer_layer, executed
from tools.support import small_model

E4M3 = sx.float_format("float8_e4m3fn")


def export(path, f, *arguments):
    onnx = pytest.importorskip("onnx")
    sx.export_onnx(path, f, *arguments)
    return {node.op_type for node in onnx.load(path).graph.node if node.domain}


@pytest.mark.parametrize("conv", [False, True])
@pytest.mark.parametrize(
    ("fmt", "custom"),
    [
        (None, set()),
        (sx.DynamicFixed(8, initial_range=3, interval=1), {"Quant"}),
        (E4M3, {"FloatQuant"}),
        (sx.MX(sx.float_format("float4_e2m1fn"), block=16), {"FloatQuant"}),
        (sx.number_format("mxint8"), {"Quant"}),
    ],
    ids=str,
)
def test_trained_models_give_the_same_outputs(fmt, custom, conv, tmp_path):
    train, predict, data = small_model(fmt and sx.Precision(fmt, inputs=fmt), "numpy", conv)
    train(*data), train(*data)
    assert export(tmp_path / "m.onnx", predict, data[0]) == custom
    unseen = np.float32(np.random.default_rng(1).normal(size=data[0].shape))
    for (result,) in executed(tmp_path / "m.onnx", unseen):
        assert_allclose(result, predict(unseen), rtol=2e-6 if fmt else 2e-5)


def test_each_quantizer_is_exact(tmp_path):
    formats = [sx.Fixed(5, 2, rounding=r) for r in ("even", "away", "zero", "up", "down")]
    formats += [
        sx.Fixed(5, 2, overflow="wrap"),
        sx.Fixed(3, 1, signed=False),
        sx.Ternary(),
        sx.Binary(2),
    ]
    formats += [
        sx.float_format(name) for name in ("float16", "bfloat16", "float8_e5m2", "float8_e4m3fn")
    ]
    formats += [sx.float_format("float6_e2m3fn", rounding="down"), sx.Scaled(E4M3, "row")]
    x, rng = T.matrix("x"), np.random.default_rng(0)
    values = np.float32(
        [np.arange(-200, 200) / 16, rng.normal(size=400) * 8.0 ** rng.integers(-9, 8, 400)]
    )
    f = sx.function([x], [sx.quantize(x, fmt) for fmt in formats], device="numpy")
    assert export(tmp_path / "q.onnx", f, values) == {"Quant", "BipolarQuant", "FloatQuant"}
    for results in executed(tmp_path / "q.onnx", values):
        for fmt, result, expected in zip(formats, results, f(values), strict=True):
            assert_array_equal(result, expected, str(fmt))


def test_other_ops(tmp_path):
    rng = np.random.default_rng(0)
    x, i = T.tensor4("x"), T.imatrix("x")
    table, w = (sx.shared(np.float32(rng.normal(size=s))) for s in ((9, 4), (4, 1, 2, 3)))
    h = table[i] / T.sqrt(T.var(table[i], -1, keepdims=True) + 1e-3)
    outputs = [
        T.nnet.logsoftmax(h @ h.swapaxes(1, 2)),
        T.nnet.conv2d(x, w, border_mode="full", subsample=(2, 1), num_groups=2),
        T.signal.pool.pool_2d(x, 2, mode="average_exc_pad", pad=1),
        T.concatenate([x[:, 1, ::-2], T.tanh(x[:, 0, 1:4]) ** 2], 1).dimshuffle(2, "x", 0, 1),
        T.argmax(T.switch(T.any(x > 2, 1), 0, T.clip(x.min(1), -1, 1)), 1),
    ]
    arguments = np.float32(rng.normal(size=(3, 2, 5, 5))), np.int32(rng.integers(-9, 9, (2, 3)))
    f = sx.function([x, i], outputs, device="numpy")
    assert not export(tmp_path / "m.onnx", f, *arguments)
    for results in executed(tmp_path / "m.onnx", *arguments):
        for result, expected in zip(results, f(*arguments), strict=True):
            assert_allclose(result, expected, rtol=1e-5, atol=1e-5)


def test_what_onnx_cannot_hold_is_named(tmp_path):
    train, predict, data = small_model(sx.Precision(sx.Fixed(8, 4, rounding="stochastic")), "numpy")
    with pytest.raises(ValueError, match="this function updates W1"):
        export(tmp_path / "m.onnx", train, *data)
    with pytest.raises(NotImplementedError, match="stochastic"):
        export(tmp_path / "m.onnx", predict, data[0])
    assert not list(tmp_path.iterdir())


def test_codes_are_test_vectors(tmp_path):
    fmt = sx.Fixed(8, 5)
    train, predict, data = small_model(sx.Precision(fmt, inputs=fmt), "cpu")
    sx.export_codes(tmp_path / "c.npz", predict, data[0])
    file = np.load(tmp_path / "c.npz")
    check_integer_layer(file)
    assert_array_equal(file["output/0"], predict(data[0]))


@pytest.mark.parametrize("name", ["mxfp8", "fp8"])
def test_codes_times_scales_are_the_rounded_values(name, tmp_path):
    train, _, data = small_model(sx.Precision(sx.number_format(name, "down")), "numpy")
    sx.export_codes(tmp_path / "c.npz", train, *data)
    file = np.load(tmp_path / "c.npz")
    elements = file["W1.weight/codes"].view(ml_dtypes.float8_e4m3fn).astype(float)
    assert_array_equal(
        np.float32(elements * file["W1.weight/scale"]), train.trace(*data)["W1.weight"]
    )
