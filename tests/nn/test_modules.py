"""Today's layers and learning rules, against PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim

from tools.support import run, symbolic

torch = pytest.importorskip("torch")
theirs = torch.nn.functional
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def float64(monkeypatch):
    monkeypatch.setattr(sx.config, "floatX", "float64")


def check(own, oracle, shapes, device, params=()):
    """The result, and the gradients of the inputs and the parameters."""
    for p in params:
        p.set_value(RNG.normal(size=p.get_value().shape))
    arrays = [RNG.normal(size=shape) for shape in shapes]
    tensors = [
        torch.tensor(x, requires_grad=True) for x in (*arrays, *(p.get_value() for p in params))
    ]
    expected = oracle(*tensors)
    weights = RNG.normal(size=expected.shape)
    slopes = torch.autograd.grad((expected * torch.tensor(weights)).sum(), tensors)
    inputs = [symbolic(x) for x in arrays]
    y = own(*inputs)
    outputs = [y, *sx.grad((y * weights).sum(), [*inputs, *params])]
    found = sx.function(inputs, outputs, device=device, lazy=True)(*arrays)
    for x, wanted in zip(found, [expected, *slopes], strict=True):
        assert_allclose(x, wanted.detach(), rtol=1e-9, atol=1e-11)


UNITS = {
    "gelu": (T.nnet.gelu, theirs.gelu),
    "tanh gelu": (lambda x: T.nnet.gelu(x, True), lambda x: theirs.gelu(x, approximate="tanh")),
    "silu": (T.nnet.silu, theirs.silu),
    "rsqrt": (lambda x: T.rsqrt(abs(x)), lambda x: abs(x).rsqrt()),
}


@pytest.mark.parametrize("name", UNITS)
def test_units(name, device):
    own, oracle = UNITS[name]
    check(lambda x: own(4 * x), lambda x: oracle(4 * x), [(50,)], device)


LAYERS = {
    "linear": (lambda: nn.Linear("a", 4, 5), lambda x, W, b: x @ W + b),
    "convolution": (
        lambda: nn.Conv2d("a", 6, 4, 3, stride=2, pad=1, groups=2),
        lambda x, W, b: theirs.conv2d(x, W, b, 2, 1, groups=2),
    ),
    "layer norm": (lambda: nn.LayerNorm("a", 4), lambda x, g, b: theirs.layer_norm(x, [4], g, b)),
    "RMS norm": (lambda: nn.RMSNorm("a", 4), lambda x, g: theirs.rms_norm(x, [4], g, 1e-5)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, device):
    make, oracle = LAYERS[name]
    layer = make()
    check(layer, oracle, [(2, 6, 5, 4)], device, layer.params)


def test_embedding(device):
    layer, words = nn.Embedding("a", 5, 3), np.array([[0, 4], [4, 1]])
    check(lambda: layer(words), lambda W: W[words], [], device, layer.params)


def test_batch_norm_keeps_running_statistics(device):
    class Model(nn.Module):
        def __init__(self):
            self.parts = [nn.BatchNorm("a", 3)]

    model, oracle, x = Model(), torch.nn.BatchNorm2d(3).double(), T.tensor4()
    (layer,) = model.parts
    train = sx.function([x], layer(x, training=True), model.updates, device=device, lazy=True)
    infer = sx.function([x], layer(x, training=False), device=device, lazy=True)
    for f in (train, train, infer):
        data = RNG.normal(2, 3, (4, 3, 2, 2))
        assert_allclose(f(data), oracle.train(f is train)(torch.tensor(data)).detach(), 1e-9)
    assert [p.name for p in model.params] == ["a.gain", "a.shift"]


SEES = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], bool)


@pytest.mark.parametrize(
    ("mask", "causal"),
    [(None, False), (None, True), (SEES, False), (np.where(SEES, 0.5, -np.inf), False)],
    ids=["plain", "causal", "boolean", "added"],
)
def test_attention(mask, causal, device):
    given = None if mask is None else torch.tensor(mask)
    check(
        lambda q, k, v: nn.attention(q, k, v, mask, causal),
        lambda q, k, v: theirs.scaled_dot_product_attention(q, k, v, given, is_causal=causal),
        [(2, 3, 6), (2, 4, 6), (2, 4, 5)],
        device,
    )


def turned(x):
    """Rotary positions, as a product of complex numbers."""
    length, depth = x.shape[-2:]
    angles = torch.tensor(np.outer(range(length), 1e4 ** (-np.arange(0, depth, 2) / depth)))
    z = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
    return torch.cat([z.real, z.imag], -1)


def test_self_attention_with_rotary_positions(device):
    def oracle(x, *weights):
        q, k, v = ((x @ W).reshape(2, 5, 2, 4).transpose(1, 2) for W in weights[:3])
        attended = theirs.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
        return attended.transpose(1, 2).reshape(x.shape) @ weights[3]

    layer = nn.SelfAttention("a", 8, 2, causal=True, rotary=True, bias=False)
    check(layer, oracle, [(2, 5, 8)], device, layer.params)


def test_adamw_with_clipping_and_a_schedule(device):
    rng = np.random.default_rng(0)
    starts = [rng.normal(size=shape) for shape in [(3, 2), (2,)]]
    params, t = [sx.shared(x) for x in starts], T.scalar()
    grads, norm = optim.clip_by_global_norm(sx.grad(sum((p**4).sum() for p in params), params), 9)
    rate = optim.warmup_cosine_schedule(t, 0.25, 2, 6, 0.125)
    updates = optim.adamw(grads, params, rate, 0.5, 0.75, weight_decay=[0.5, 0])
    step = sx.function([t], norm, updates, device=device, lazy=True)

    tensors = [torch.tensor(x, requires_grad=True) for x in starts]
    groups = [
        dict(params=[x], weight_decay=decay) for x, decay in zip(tensors, [0.5, 0], strict=True)
    ]
    oracle = torch.optim.AdamW(groups, betas=(0.5, 0.75))
    cosine = 0.1875 + 0.0625 * np.cos(np.arange(5) * np.pi / 4)
    for time, lr in enumerate([0, 0.125, *cosine, 0.125]):
        oracle.zero_grad()
        sum((x**4).sum() for x in tensors).backward()
        assert_allclose(step(time), torch.nn.utils.clip_grad_norm_(tensors, 9), 1e-5)
        for group in oracle.param_groups:
            group["lr"] = lr
        oracle.step()
    for p, x in zip(params, tensors, strict=True):
        assert_allclose(p.get_value(), x.detach(), 1e-5)


def test_narrow_state_is_rounded_when_it_is_stored(device):
    w, g = sx.shared(np.zeros(9, "float32"), "w"), np.float32(RNG.normal(size=9))
    updates = optim.adamw([T.constant(g)], [w], 1, 0.5, 0.75, state=sx.float_format("bfloat16"))
    sx.function([], [], updates, device=device)()
    state = {x.name: x.get_value() for x in updates}
    assert_array_equal(state["w.mean"], (g / 2).astype(ml_dtypes.bfloat16).astype("float32"))
    assert_array_equal(state["w.square"], (g * g / 4).astype(ml_dtypes.bfloat16).astype("float32"))
    assert_allclose(w.get_value(), -np.sign(g), 1e-5)


def test_loss_scaling_skips_overflows_and_saves_small_gradients(device):
    """The gradient 2**-30 is zero in float16 unscaled, and 1 overflows it at a scale of 2**16."""
    x, size, W = T.fmatrix(), T.fscalar(), sx.shared(np.zeros((1, 1), "float32"), "W")
    scaler = optim.LossScaler(interval=2)
    updates = scaler.guarded(optim.sgd(scaler.gradients((x @ W).sum() * size, [W]), [W], 1))
    precision = sx.Precision(sx.recipe("float16"))
    step = sx.function([x, size], scaler.is_finite, updates, precision=precision, device=device)
    seen = [
        (bool(step([[1]], own)), scaler.scale.get_value().item(), W.get_value().item())
        for own in (1, 2**-30, 2**-30)
    ]
    assert seen == [(False, 2**15, 0), (True, 2**15, -(2**-30)), (True, 2**16, -(2**-29))]


def test_isfinite(device):
    found = run(T.isfinite, np.float32([0, np.inf, -np.inf, np.nan]), device=device)
    assert found.tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.SelfAttention("a", 6, 2, rotary=True), "2 heads of an even width"),
        (lambda: nn.Conv2d("a", 3, 4, 1, groups=2), "2 groups do not divide"),
        (lambda: nn.Linear("a", 0, 4), "size must be between"),
        (lambda: nn.attention(*[T.matrix()] * 3, T.imatrix()), "mask must be boolean"),
        (lambda: nn.rotary(np.ones((2, 3))), "an even D"),
        (lambda: optim.warmup_cosine_schedule(0, 1, 5, 5), "warm-up must be"),
        (lambda: optim.LossScaler().guarded({}), "needs the gradients"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
