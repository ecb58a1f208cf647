"""Exported files in onnxruntime: at the ends of the number line, and with a free batch axis."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx.tensor.nnet.abstract_conv import conv2d_grad_wrt_inputs

from fuzz import Fuzzer
from tools.support import small_model, symbolic

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

RNG = np.random.default_rng(0)
SIZES = [
    0,
    1e-44,
    1e-30,
    1e-9,
    3e-7,
    1e-4,
    0.3,
    0.49999997,
    0.5,
    1,
    2.5,
    18,
    80,
    1e10,
    3e38,
    np.inf,
]
EDGES = np.float32([*SIZES, *np.negative(SIZES), np.nan])
E4M3 = sx.float_format("float8_e4m3fn")


def scaled(x, largest, rounding, axis=None):
    """Rounding under a scale that takes the greatest finite magnitude to `largest`."""
    x = np.float64(x)
    finite = np.isfinite(x)
    scale = np.abs(np.where(finite, x, 0)).max(axis, keepdims=True) / largest
    return np.where(finite, rounding(np.where(finite, x, 0) / scale) * scale, x)


def in_runtime(path, *arguments):
    session = runtime.InferenceSession(str(path))
    names = [x.name for x in session.get_inputs()]
    return session.run(None, dict(zip(names, arguments, strict=True)))


def both(folder, build, *arguments):
    """The result in onnxruntime, and that of the function."""
    inputs = list(map(symbolic, arguments))
    f = sx.function(inputs, build(*inputs), device="numpy")
    sx.export_onnx(folder / "f.onnx", f, *arguments)
    return in_runtime(folder / "f.onnx", *arguments)[0], f(*arguments)


FUNCTIONS = {
    **{
        name: getattr(T, name)
        for name in "exp expm1 exp2 log log1p log2 log10 sqrt inv tanh erf sgn abs floor ceil trunc "
        "round sinh cosh arcsin arctan arcsinh arctanh isnan isinf".split()
    },
    **{
        name: getattr(T.nnet, name)
        for name in "sigmoid softplus relu elu selu softsign hard_sigmoid".split()
    },
    "round away": lambda x: T.round(x, "half_away_from_zero"),
    "clip": lambda x: T.clip(x, -1, 2),
    "maximum": lambda x: T.maximum(x[:, None], x),
    "max": lambda x: T.stack([x, x[::-1], x]).max(0),
    "min": lambda x: T.stack([x, x, x[::-1]]).min(0),
    "max of one": lambda x: x[:, None].max(1),
    "argmax": lambda x: T.stack([x, x[::-1]], 1).argmax(1),
    "max pool": lambda x: T.signal.pool.pool_2d(x[None, None, None], (1, 2), stride=1, pad=(0, 1)),
    "softmax": lambda x: T.nnet.softmax(T.stack([x, T.zeros_like(x)], 1)),
    "logsoftmax": lambda x: T.nnet.logsoftmax(T.stack([x, T.zeros_like(x)], 1)),
    "logsumexp": lambda x: T.logsumexp(T.stack([x, x]), 0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_at_the_edges(name, tmp_path):
    assert_allclose(*both(tmp_path, FUNCTIONS[name], EDGES), rtol=2e-5, atol=1e-37, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "format",
    [
        *(sx.Fixed(5, -3, rounding=r) for r in ("even", "away", "zero", "up", "down")),
        sx.Fixed(5, 2, rounding="away"),
        sx.Fixed(5, 9, overflow="wrap"),
        sx.Fixed(4, 0, signed=False, overflow="wrap"),
        sx.Binary(),
        *map(sx.float_format, ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn"]),
        sx.float_format("float6_e2m3fn", rounding="up"),
        *map(sx.number_format, ["fp8", "int8", "mxfp4", "mxfp8", "mxint8"]),
        sx.Scaled(E4M3, "row"),
    ],
    ids=str,
)
def test_a_quantizer_at_the_edges(format, dtype, tmp_path):
    with np.errstate(over="ignore"):
        rows = np.stack([EDGES, EDGES / 3, 0 * np.isnan(EDGES)], 1).astype(dtype)
    assert_array_equal(*both(tmp_path, lambda x: sx.quantize(x, format), rows), strict=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "wrap", "reflect", "symmetric"])
def test_padding(mode, tmp_path):
    x, widths = np.float32(RNG.normal(size=(3, 4))), [(1, 0), (2, 3)]
    found, _ = both(tmp_path, lambda x: T.pad(x, widths, mode), x)
    assert_array_equal(found, np.pad(x, widths, mode))
    kinds = {node.op_type for node in onnx.load(tmp_path / "f.onnx").graph.node}
    assert ("Pad" if mode == "constant" else "Gather") in kinds


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(("border", "stride", "groups"), [(0, 1, 1), (1, 2, 1), ((2, 0), 3, 2)])
def test_a_transposed_convolution(border, stride, groups, flip, tmp_path):
    torch = pytest.importorskip("torch")
    x = torch.zeros(2, 4, 8, 9, requires_grad=True)
    w = np.float32(RNG.normal(size=(6, 4 // groups, 3, 2)))
    filters = torch.tensor(w).flip(2, 3) if flip else torch.tensor(w)
    y = torch.nn.functional.conv2d(x, filters, None, stride, border, (1, 2), groups)
    g = np.float32(RNG.normal(size=y.shape))
    y.backward(torch.tensor(g))

    def build(g):
        return conv2d_grad_wrt_inputs(
            g, w, (None, 4, 8, 9), None, border, stride, flip, (1, 2), groups
        )

    assert_allclose(both(tmp_path, build, g)[0], x.grad, atol=1e-5)


@pytest.mark.parametrize("conv", [False, True])
@pytest.mark.parametrize("name", [None, "int8", "mxfp8"])
def test_a_trained_model_with_a_free_batch(name, conv, tmp_path):
    precision = name and sx.Precision(sx.number_format(name))
    train, predict, data = small_model(precision, "numpy", conv)
    train(*data)
    sx.export_onnx(tmp_path / "f.onnx", predict, data[0], batch=True)
    graph = onnx.load(tmp_path / "f.onnx").graph
    for end in (*graph.input, *graph.output):
        assert end.type.tensor_type.shape.dim[0].dim_param == "batch"
    for size in (1, 2, 4, 37):
        x = np.float32(RNG.normal(size=(size, *data[0].shape[1:])))
        assert_allclose(in_runtime(tmp_path / "f.onnx", x)[0], predict(x), rtol=2e-5)


def test_a_free_batch_reaches_shapes_counts_and_indices(tmp_path):
    x, y, scale = T.tensor3("x"), T.ivector("y"), T.vector("scale")
    h = (x * scale).swapaxes(0, 1).flatten(2)
    outputs = [
        T.nnet.categorical_crossentropy(T.nnet.softmax(h), y).mean(),
        T.concatenate([h, T.ones((x.shape[1], 1))], 1)[1:],
        T.pad(x, 1).reshape((-1, 5)),
    ]
    f = sx.function([scale, x, y], outputs, device="numpy")

    def arguments(size):
        values = np.float32(RNG.normal(size=(2, size, 3)))
        return np.float32([1, 2, 3]), values, RNG.integers(6, size=size, dtype="int32")

    sx.export_onnx(tmp_path / "f.onnx", f, *arguments(1), batch={x: 1, y: 0})
    for given in map(arguments, (1, 2, 3, 50)):
        for found, expected in zip(in_runtime(tmp_path / "f.onnx", *given), f(*given), strict=True):
            assert_allclose(found, expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("build", "batch", "error", "message"),
    [
        (lambda x: x[::2], True, NotImplementedError, "free batch axis"),
        (
            lambda x: sx.quantize(x, sx.MX(E4M3, axis=0)),
            True,
            NotImplementedError,
            "free batch axis",
        ),
        (lambda x: x.reshape((12,)), True, ValueError, "takes any batch size"),
        (lambda x: x, {T.matrix(): 0}, ValueError, "axes of the function's inputs"),
    ],
)
def test_a_batch_that_cannot_be_free_is_refused(build, batch, error, message, tmp_path):
    x = T.matrix("x")
    f = sx.function([x], build(x), device="numpy")
    with pytest.raises(error, match=message):
        sx.export_onnx(tmp_path / "f.onnx", f, np.ones((4, 3)), batch=batch)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [40, pytest.param(500, marks=pytest.mark.thorough)])
def test_random_graphs(count):
    fuzzer = Fuzzer([True], device="onnx")
    reports = list(fuzzer.failures(range(count)))
    assert not reports, "\n".join(reports)
    assert fuzzer.counts["exported"] > 2 * count


def e4m3(x):
    return x.astype(ml_dtypes.float8_e4m3fn).astype("float64")


def exported(folder, f, argument):
    """The first output of the exported function, as onnxruntime computes it."""
    sx.export_onnx(folder / "f.onnx", f, argument)
    return in_runtime(folder / "f.onnx", argument)[0]


def test_export_keeps_log1p_accurate(tmp_path):
    """log1p written as the logarithm of a sum."""
    x = T.vector("x")
    values = np.float32([1e-9, -3e-7, 1e-4, 2])
    result = exported(tmp_path, sx.function([x], T.log1p(x), device="numpy"), values)
    assert_allclose(result, np.log1p(np.float64(values)), rtol=1e-5)


def test_export_of_a_quantizer_that_meets_infinity(tmp_path):
    """File and function treating infinity differently. It passes, and has no say in the scale."""
    x = T.vector("x")
    f, values = (
        sx.function([x], sx.quantize(x, sx.number_format("fp8")), device="numpy"),
        np.float32([2, -np.inf, 0.3]),
    )
    assert_allclose(f(values), scaled(values, 448, e4m3), rtol=1e-6)
    assert_allclose(exported(tmp_path, f, values), f(values), rtol=1e-6)


def test_export_of_rounding_down(tmp_path):
    """A quantizer exported as rounding to nearest, whatever its own mode."""
    x = T.vector("x")
    values = np.float32([0.49, -0.01, 0.74, -1.3, 5])
    f = sx.function([x], sx.quantize(x, sx.Fixed(4, 2, rounding="down")), device="numpy")
    assert_array_equal(exported(tmp_path, f, values), np.clip(np.floor(values * 4), -8, 7) / 4)


def test_export_of_average_pooling_with_padding_and_overhang(tmp_path):
    """A last window that is cut short, divided by the size of a whole one."""
    x = T.tensor4("x")
    image = np.float32(np.arange(36).reshape(6, 6) % 7)
    padded, starts = np.pad(image, 1), (0, 2, 4, 6)
    expected = [[padded[i : i + 3, j : j + 3].mean() for j in starts] for i in starts]
    f = sx.function(
        [x],
        T.signal.pool.pool_2d(x, (3, 3), False, (2, 2), (1, 1), "average_inc_pad"),
        device="numpy",
    )
    assert_allclose(f(image[None, None])[0, 0], expected, rtol=1e-6)
    assert_allclose(exported(tmp_path, f, image[None, None])[0, 0], expected, rtol=1e-6)
