"""Recipes: each operand of each of a layer's three products, against the definitions in NumPy."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import optim

from tools import recipe_definitions as defined

F = np.float32
KINDS = ("forward", "input_grad", "weight_grad")


@pytest.fixture(autouse=True)
def no_precision_warning():
    with warnings.catch_warnings(action="error", category=sx.PrecisionWarning):
        yield


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [F(rng.normal(size=shape) * 3 ** rng.normal(size=shape)) for shape in shapes]


def layer(precision, w, device, apply=T.dot, ndim=2, lazy=True):
    x, g = (T.TensorType("float32", [None] * ndim)() for _ in range(2))
    y = apply(x, W := sx.shared(w, "W"))
    outputs = [y, *sx.grad(None, [x, W], known_grads={y: g})]
    return sx.function([x, g], outputs, precision=precision, device=device, lazy=lazy)


def check(found, expected):
    for y, own in zip(found, expected, strict=True):
        assert_allclose(y, own, atol=2e-6 * abs(own).max())


@pytest.mark.parametrize("lazy", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", defined.RECIPES)
def test_named_recipes_equal_their_definitions(name, lazy, device):
    x, w, g = normal((37, 150), (150, 131), (37, 131))
    f = layer(sx.Precision(sx.recipe(name, stochastic=False)), w, device, lazy=lazy)
    traced = f.trace(x, g)
    for kind, (a, b) in defined.operands(name, x, w, g).items():
        assert_array_equal(traced[f"W.{kind}.a"], a, kind)
        assert_array_equal(traced[f"W.{kind}.b"], b.T, kind)
    check(f(x, g), defined.products(name, x, w, g))


def test_the_weight_may_come_first(device):
    x, w, g = normal((20, 35), (35, 18), (20, 18))
    f = layer(sx.Precision(sx.recipe("nvfp4", False)), w.T, device, lambda x, W: W @ x)
    check([y.T for y in f(x.T, g.T)], defined.products("nvfp4", x, w, g))


def test_a_convolution_of_one_cell_is_that_layer(device):
    x, w, g = normal((20, 35), (35, 18), (20, 18))
    f = layer(
        sx.Precision(sx.recipe("nvfp4", False)), w.T[..., None, None], device, T.nnet.conv2d, 4
    )
    y, dx, dw = (own[..., 0, 0] for own in f(x[..., None, None], g[..., None, None]))
    check([y, dx, dw.T], defined.products("nvfp4", x, w, g))


def test_a_rotation_alone_cancels_in_any_convolution(device):
    x, w, g = normal((3, 6, 5, 4), (4, 3, 3, 2), (3, 4, 3, 3))

    def convolve(x, W):
        return T.nnet.conv2d(x, W, border_mode=1, subsample=(2, 2), num_groups=2)

    recipe = sx.Recipe(*[sx.Product(None, None, rotation=sx.Hadamard(4))] * 3)
    expected = layer(None, w, "numpy", convolve, 4)(x, g)
    check(layer(sx.Precision(recipe), w, device, convolve, 4)(x, g), expected)


def test_each_step_of_a_loop_is_a_layer(device):
    xs, w, gs = normal((3, 20, 35), (35, 18), (3, 20, 18))

    def loop(xs, W):
        return sx.scan(lambda x: x @ W, xs)[0]

    found = layer(sx.Precision(sx.recipe("nvfp4", False)), w, device, loop, 3)(xs, gs)
    steps = [defined.products("nvfp4", x, w, g) for x, g in zip(xs, gs, strict=True)]
    ys, dxs, dws = map(np.array, zip(*steps, strict=True))
    check(found, [ys, dxs, dws.sum(0)])


def test_only_the_gradient_is_stochastic_in_nvfp4_and_it_is_unbiased(device):
    x, w, g = normal((16, 16), (16, 16), (16, 16))
    f = layer(sx.Precision(sx.recipe("nvfp4")), w, device)
    ys, dxs, _ = map(np.array, zip(*(f(x, g) for _ in range(200)), strict=True))
    assert (ys == ys[0]).all()
    exact = g @ defined.nvfp4(w, 16).T
    assert np.linalg.norm(dxs.mean(0) - exact) < 0.35 * np.linalg.norm(dxs[0] - exact)


def test_a_product_by_hand_is_that_of_the_layer(device):
    x, w, g = normal((37, 20), (20, 18), (37, 18))
    X, G = T.matrix(), T.matrix()
    y = sx.recipe("nvfp4", False).weight_grad(X.T, G)
    found, slope = sx.function([X, G], [y, sx.grad(y.sum(), X)], device=device, lazy=True)(x, g)
    check([found], defined.products("nvfp4", x, w, g)[2:])
    rotation = defined.rotated(np.eye(37, dtype=F))
    sums = rotation @ defined.nvfp4(defined.rotated(g.T)).sum(0)
    check([slope], [np.broadcast_to(sums[:, None], x.shape)])


def attention_model(precision, device="numpy"):
    names = ["table", "h0.wq", "h1.wq", "head"]
    params = [sx.shared(w / 4, n) for w, n in zip(normal(*[(8, 8)] * 4), names, strict=True)]
    table, first, second, head = params
    params.append(bias := sx.shared(np.zeros(8, F), "bias"))
    words = T.ivector()
    h = T.tanh(table[words] @ first + bias)
    with sx.scope("attn"):
        h = T.nnet.softmax((h @ second) @ h.T) @ h
    loss = T.sqr(h @ head - 1).mean()
    updates = optim.momentum(loss, params, 0.01)
    train = sx.function([words], loss, updates, precision=precision, device=device, lazy=True)
    return train, sx.function([words], loss, precision=precision, device=device, lazy=True)


def test_a_recipe_rounds_the_products_with_weights_and_nothing_else():
    bfloat16, nvfp4 = sx.recipe("bfloat16"), sx.recipe("nvfp4")
    precision = sx.Precision(nvfp4, layers={"h*": bfloat16, "h0.*": nvfp4, "head": None})
    attention_model(precision)
    for name, recipe in [
        ("h0.wq", nvfp4),
        ("h1.wq", bfloat16),
        ("head", sx.Recipe()),
        ("attn", sx.Recipe()),
    ]:
        for kind in KINDS:
            record, asked = precision.products[f"{name}.{kind}"], recipe.product(kind)
            assert (record.a, record.b, record.rotation) == (asked.a, asked.b, asked.rotation)
    expected = {f"h{i}.wq.{kind}.{x}" for i in range(2) for kind in KINDS for x in "ab"}
    assert set(precision.sites) == expected
    assert "Hadamard(16)" in precision.report()


def test_attention_storage_and_plain_formats_go_with_recipes():
    fp8, half = sx.recipe("fp8"), sx.float_format("float16")
    precision = sx.Precision(fp8, storage=half, attention="compute", layers={"head": half})
    attention_model(precision)
    assert precision.products["attn.input_grad"].a == fp8.input_grad.a
    assert (
        precision.products["head.weight_grad"].b == precision.sites["table.storage"].format == half
    )
    precision = sx.Precision(half, layers={"h1.wq": fp8})
    attention_model(precision)
    assert precision.products["h1.wq.forward"].a == fp8.forward.a
    assert precision.products["head.forward"].a == half


@pytest.mark.parametrize("name", ["nvfp4", "fp8_delayed"])
def test_a_checkpoint_and_a_pickle_resume_to_the_bit(name, tmp_path, device):
    words = np.arange(8, dtype="int32")
    train, _ = attention_model(sx.Precision(sx.recipe(name), diagnostics=1), device)
    train(words), train(words)
    sx.save(tmp_path / "c.npz", train)
    copy = pickle.loads(pickle.dumps(train))
    resumed, evaluate = attention_model(sx.Precision(sx.recipe(name)), device)
    sx.load(tmp_path / "c.npz", resumed)
    first = evaluate(words)
    losses = [[f(words) for _ in range(3)] for f in (train, resumed, copy)]
    assert losses[0] == losses[1] == losses[2] and losses[0][0] == first
    assert 5 < train.precision.sites["head.weight_grad.b"].samples[-1].snr < 40


def test_a_delayed_scale_follows_the_earlier_peak(device):
    x, w, g = normal((4, 4), (4, 4), (4, 4))
    f = layer(sx.Precision(sx.recipe("fp8_delayed")), w, device)
    f(x, g)
    assert abs(f.trace(8 * x, g)["W.forward.a"]).max() == pytest.approx(abs(x).max())


def test_dynamic_fixed_point_is_calibrated_for_each_operand(device):
    x, w, g = normal((4, 4), (4, 4), (4, 4))
    precision = sx.Precision(
        sx.Recipe(*[sx.Product(*[sx.DynamicFixed(12)] * 2, sx.Accumulator(30))] * 3)
    )
    f = layer(precision, w, device)
    with precision.calibrating():
        f(x, g / 1000)
    for y, expected in zip(f(x, g / 1000), [x @ w, g @ w.T / 1000, x.T @ g / 1000], strict=True):
        assert_allclose(y, expected, atol=0.01 * abs(expected).max())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sx.recipe("fp9"), "the recipe's name must be one of"),
        (lambda: sx.Recipe(sx.Fixed(8, 4)), "forward must be an sx.Product"),
        (lambda: sx.Product("fp8", None), "need formats"),
        (lambda: sx.Product(None, None, 24), "accumulator must be"),
        (lambda: sx.Product(None, None, multiplier=[[0.5]]), "whole numbers"),
        (lambda: sx.Chunked(sx.Float(5, 10), 4, sx.Accumulator(9)), "adds integers"),
        (lambda: sx.TensorCore("H900"), "the card must be one of"),
        (lambda: sx.Precision(sx.recipe("fp8"), placement="values"), 'cannot be "values"'),
        (lambda: sx.Precision(sx.recipe("fp8"), weights=sx.Fixed(8, 4)), "takes no weights="),
        (
            lambda: attention_model(sx.Precision(sx.recipe("fp8"), layers={"h9": None})),
            "matches no",
        ),
        (
            lambda: attention_model(sx.Precision(None, layers={"table": sx.recipe("fp8")})),
            "matches no",
        ),
    ],
)
def test_bad_recipes(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("rotation", [None, sx.Hadamard(4)])
def test_the_gradient_of_a_loop_that_the_host_steps_meets_the_same_draws(rotation):
    """The result is linear in `v`, so at ones it is its own gradient."""
    xs, v, W = T.tensor3("xs"), T.vector("v"), sx.shared(np.eye(64, dtype=F), "W")

    def step(x):
        y = (x @ W) * v
        return sx.ifelse(x.sum() > 0, y, -y)

    ys, _ = sx.scan(step, xs)
    noisy = sx.Product(sx.Fixed(4, 0, rounding="stochastic"), None, rotation=rotation)
    precision = sx.Precision(sx.Recipe(noisy))
    f = sx.function([xs, v], [ys, sx.grad(ys.sum(), v)], precision=precision, device="cpu")
    found, slope = f(np.full((4, 1, 64), 0.4), np.ones(64))
    assert_array_equal(slope, found.sum((0, 1)))
    assert not np.array_equal(found[0], found[1])
