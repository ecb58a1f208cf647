"""Convolution and pooling against PyTorch, over seeded random shapes and options."""

import os
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import symfx as sx
import symfx.tensor as T
from symfx.codegen.cpu.arena import Arena
from symfx.tensor.signal.pool import pool_2d

from tools.support import run, symbolic

SEEDS = range(int(os.environ.get("SYMFX_TEST_SEEDS", 4)))


def compare(build, oracle, arrays, rng, device):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    expected = oracle(torch.nn.functional, *tensors)
    weights = rng.normal(size=expected.shape).astype("float32")
    expected.backward(torch.tensor(weights, dtype=torch.float64))

    def with_gradients(seed, *inputs):
        y = build(*inputs)
        return [y, *sx.grad(None, list(inputs), known_grads={y: seed})]

    results = run(with_gradients, weights, *arrays, device=device)
    for got, want in zip(results, [expected.detach(), *(t.grad for t in tensors)], strict=True):
        assert got.shape == tuple(want.shape)
        assert_allclose(got, want.numpy(), rtol=1e-4, atol=1e-4)


def pair(rng, low, high):
    return tuple(rng.integers(low, high + 1, 2).tolist())


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution_agrees_with_pytorch(seed, device):
    rng = np.random.default_rng(seed)
    size, stride, dilation = pair(rng, 1, 4), pair(rng, 1, 3), pair(rng, 1, 2)
    groups, flip = int(rng.integers(1, 4)), bool(rng.integers(2))
    reach = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    border, pad = [
        ("valid", (0, 0)),
        ("full", [r - 1 for r in reach]),
        ("half", [r // 2 for r in reach]),
        (pair(rng, 0, 4),) * 2,
    ][seed % 4]
    batch, depth, count = rng.integers(1, [5, 7, 20])
    space = [max(1, r - 2 * p) + rng.integers(7) for r, p in zip(reach, pad, strict=True)]
    x = rng.normal(size=(batch, depth * groups, *space)).astype("float32")
    w = rng.normal(size=(count * groups, depth, *size)).astype("float32")
    options = dict(filter_flip=flip, filter_dilation=dilation, num_groups=groups)
    compare(
        lambda x, w: T.nnet.conv2d(x, w, border_mode=border, subsample=stride, **options),
        lambda F, x, w: F.conv2d(
            x, w.flip(2, 3) if flip else w, None, stride, pad, dilation, groups
        ),
        [x, w],
        rng,
        device,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling_agrees_with_pytorch(seed, device):
    rng = np.random.default_rng(seed)
    size, stride, overhang = pair(rng, 1, 6), pair(rng, 1, 4), bool(rng.integers(2))
    pad = tuple(int(rng.integers(k // 2 + 1)) for k in size)
    mode = ("max", "sum", "average_inc_pad", "average_exc_pad")[seed % 4]
    shape = *rng.integers(1, [4, 20]), *(k + rng.integers(8) for k in size)
    x = rng.integers(-4, 4, shape).astype("float32")  # with ties

    def oracle(F, x):
        if mode == "max":
            return F.max_pool2d(x, size, stride, pad, ceil_mode=overhang)
        return F.avg_pool2d(
            x, size, stride, pad, overhang, "inc" in mode, 1 if mode == "sum" else None
        )

    compare(
        lambda x: pool_2d(x, size, not overhang, stride, pad, mode, "first"),
        oracle,
        [x],
        rng,
        device,
    )


def test_every_tied_maximum_gets_the_gradient_of_each_window(device):
    x = np.float32([[1, 3, 3, 0, 2]])
    g = run(lambda x: sx.grad(pool_2d(x, (1, 3), stride=(1, 2)).sum(), x), x, device=device)
    assert_array_equal(g, [[0, 1, 2, 0, 0]])


def test_padding_never_wins_and_nan_shows(device):
    x = np.float32([[-5, -6, np.nan, -7]])
    y = run(lambda x: pool_2d(x, (1, 2), True, pad=(0, 1)), x, device=device)
    assert_array_equal(y, [[-5, np.nan, -7]])


def test_patches_are_never_stored(monkeypatch):
    x, w = np.ones((8, 16, 24, 24), "float32"), np.ones((16, 16, 5, 5), "float32")
    images, filters = symbolic(x), symbolic(w)
    y = T.nnet.conv2d(images, filters, border_mode="half")
    grads = sx.grad((y * y).sum(), [images, filters])
    first, f = (sx.function([images, filters], grads, device="cpu") for _ in range(2))
    first(x, w)  # compiles, which is slow when traced
    monkeypatch.setattr("symfx.codegen.cpu.executable.ARENA", Arena())
    tracemalloc.start()
    f(x, w)
    held = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    )
    tracemalloc.stop()
    assert x.nbytes < sum(trace.size for trace in held.traces) < 25 * x.nbytes


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 4, 3, 3), {}, "the images have 3 channels, the filters 4"),
        ((2, 3, 9, 3), {}, "does not fit"),
        ((2, 1, 3, 3), {"num_groups": 3}, "2 filters do not divide into 3 groups"),
        ((2, 3, 3, 3), {"border_mode": "same"}, "border_mode"),
        ((2, 3, 3, 3), {"subsample": (0, 1)}, "subsample"),
    ],
)
def test_a_bad_convolution_names_its_cause(shape, options, message):
    with pytest.raises(ValueError, match=message):
        run(lambda x, w: T.nnet.conv2d(x, w, **options), np.ones((1, 3, 8, 8)), np.ones(shape))


@pytest.mark.parametrize("stride", [1, 2])
def test_padding_meets_a_value_that_is_not_finite(stride, device):
    """SciPy convolves arrays in which the zeros are written out."""
    x, w = np.ones((1, 1, 4, 4), "float32"), np.ones((1, 1, 3, 3), "float32")
    g = np.ones((1, 1, 4 // stride, 4 // stride), "float32")
    w[0, 0, 0, 0] = g[0, 0, 0, 0] = np.inf

    def build(x, w, g):
        y = T.nnet.conv2d(x, w, border_mode=1, subsample=(stride, stride), filter_flip=False)
        return [y, *sx.grad(None, [x, w], known_grads={y: g})]

    padded, spread = np.pad(x[0, 0], 1), np.zeros((4, 4))
    spread[::stride, ::stride] = g[0, 0]
    with np.errstate(invalid="ignore"):
        expected = [
            signal.correlate2d(padded, w[0, 0], "valid")[::stride, ::stride],
            signal.convolve2d(np.pad(spread, 1), w[0, 0], "valid"),
            signal.correlate2d(padded, spread, "valid"),
        ]
    if stride > 1:  # A pixel meets only the cells of its own phase, here with the border's zeros.
        expected[1] = np.zeros((7, 7))
        with np.errstate(invalid="ignore"):
            for (i, j), window in np.ndenumerate(np.pad(g[0, 0], (0, 1))):
                expected[1][2 * i : 2 * i + 3, 2 * j : 2 * j + 3] += window * w[0, 0]
        expected[1] = expected[1][1:5, 1:5]
    for found, right in zip(run(build, x, w, g, device=device), expected, strict=True):
        assert_array_equal(found[0, 0], right)


@pytest.mark.parametrize(("size", "stride", "pad"), [(3, 2, 1), (16, 16, 0), (1, 2, 0), (4, 3, 2)])
def test_a_strided_input_gradient_multiplies_no_zeros_between_its_steps(size, stride, pad):
    x, w = np.ones((2, 4, 48, 48), "float32"), np.ones((8, 4, size, size), "float32")
    images, filters, g = T.tensor4(), T.tensor4(), T.tensor4()
    y = T.nnet.conv2d(images, filters, border_mode=pad, subsample=(stride, stride))
    f = sx.function([images, filters, g], sx.grad(None, images, known_grads={y: g}), device="cpu")
    side = (48 + 2 * pad - size) // stride + 1
    f(x, w, np.ones((2, 8, side, side)))
    products = [node for node in f.passes["expand"].toposort() if isinstance(node.op, sx.ops.Dot)]
    terms = sum(np.prod(node.outputs[0].static_shape) * node.op.terms(node) for node in products)
    assert 0 < terms <= 2 * side * side * w.size
