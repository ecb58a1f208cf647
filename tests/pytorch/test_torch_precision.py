"""Imported modules under a precision, and with the rest of symfx's tools."""

import copy
import warnings

import numpy as np
import pytest

import symfx as sx
from symfx import optim

from tools import recipe_definitions as defined
from tools.pages import data_of

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from symfx.torch import to_graph, wrap  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded_and_strict():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="error", category=sx.PrecisionWarning):
        yield


@pytest.fixture
def models():
    pytest.importorskip("transformers")
    from tools import torch_models

    return torch_models


class RoundedByHand(torch.autograd.Function):
    """A linear layer's three products, as NumPy computes them from a recipe's definition."""

    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.operands = recipe, x.detach().flatten(0, -2).numpy(), weight.detach().numpy().T
        y, _, _ = defined.products(
            *ctx.operands, np.ones((len(ctx.operands[1]), len(weight)), "float32")
        )
        return torch.tensor(y).float().reshape(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx, g):
        _, dx, dw = defined.products(*ctx.operands, g.flatten(0, -2).numpy())
        return torch.tensor(dx).float().reshape(*g.shape[:-1], -1), torch.tensor(dw).float().T, None


def by_hand(module, recipe, but=None):
    module = copy.deepcopy(module)
    for name, part in module.named_modules():
        if isinstance(part, nn.Linear) and name != but:
            part.forward = lambda x, part=part: RoundedByHand.apply(x, part.weight, recipe)
    return module


@pytest.mark.parametrize(
    ("recipe", "is_tied", "in_float"),
    [("fp8", True, None), ("nvfp4", True, "lm_head"), ("mxfp8_rceil", False, "lm_head")],
)
def test_a_recipe_equals_quantizers_placed_by_hand(recipe, is_tied, in_float, models):
    module, batch = models.llama(tie_word_embeddings=is_tied), models.tokens()
    twin = by_hand(module, recipe, but=in_float)
    layers = {"lm_head*": None} if in_float else {}
    model = wrap(module, sx.Precision(sx.recipe(recipe, stochastic=False), layers=layers))
    found, expected = model(**batch), twin(**batch)
    found.loss.backward()
    expected.loss.backward()
    models.close(found.logits, expected.logits)
    for (name, p), right in zip(module.named_parameters(), twin.parameters(), strict=True):
        models.close(p.grad, right.grad, name)

    products = model.precision.products
    rounded = {name.rpartition(".")[0] for name, product in products.items() if product.a}
    linear = {name for name, part in module.named_modules() if isinstance(part, nn.Linear)}
    assert rounded == {f"{name}.weight" for name in linear - {in_float}}
    assert {"lm_head.weight.forward", "model.layers.1.self_attn#2.forward"} <= set(products)


class Tied(nn.Module):
    """Two layers with one weight, and buffers where a weight and a bias might be."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.fixed = nn.Module()
        self.fixed.register_buffer("basis", torch.randn(4, 4))
        self.fixed.register_buffer("offset", torch.randn(4))

    def forward(self, x):
        return self.second((self.first(x) + self.fixed.offset).tanh() @ self.fixed.basis)


@pytest.mark.parametrize("chosen", ["first", "second"])
def test_each_use_of_a_tied_weight_answers_to_its_own_path(chosen):
    m = to_graph(Tied(), torch.randn(3, 4))
    precision = sx.Precision(sx.recipe("fp8"), layers={f"{chosen}*": None})
    sx.function(m.inputs, m.outputs, precision=precision)
    assert list(m.params) == ["first.weight", "second.bias"]
    other = "second" if chosen == "first" else "first"
    assert [name for name, x in precision.products.items() if x.a] == [f"{other}.weight.forward"]


def test_a_buffer_is_no_weight_and_no_bias():
    m = to_graph(Tied(), torch.randn(3, 4))
    precision = sx.Precision(sx.Fixed(8, 4))
    sx.function(m.inputs, m.outputs, precision=precision)
    roles = {
        name: site.role for name, site in precision.sites.items() if site.role in ("weight", "bias")
    }
    assert roles == {"first.weight.weight": "weight", "second.bias.bias": "bias"}


def convnet():
    layers = [nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3)]
    return nn.Sequential(*layers)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = convnet()

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.net(x), y)


def batch(n=6):
    return torch.randn(n, 1, 8, 8), torch.randint(3, (n,))


def test_two_halves_give_the_bits_of_one_function(target):
    """The ranges move after each step, and so between the passes of a wrapped model."""

    def exact():
        moving = sx.DynamicFixed(8, interval=1)
        return sx.Precision(
            moving, None, "compute", momentum=None, accumulator=sx.Accumulator(None)
        )

    module, whole, halved = WithLoss(), exact(), exact()
    m = to_graph(module, *batch())
    step = sx.function(
        m.inputs, [m.outputs, *sx.grad(m.outputs, m.trainable)], precision=whole, device=target
    )
    model = wrap(module, halved, target)
    for arguments in (batch() for _ in range(4)):
        loss = model(*arguments)
        found = [loss, *torch.autograd.grad(loss, list(module.parameters()))]
        assert_close(found, list(map(torch.tensor, step(*arguments))), rtol=0, atol=0)
    ranges = [{name: site.range for name, site in own.sites.items()} for own in (whole, halved)]
    assert ranges[0] == ranges[1] and len(set(ranges[0].values())) > 1


def test_roles_that_pytorchs_optimiser_keeps_are_named():
    model = wrap(convnet(), sx.Precision(sx.Fixed(8, 4)))
    with pytest.warns(sx.PrecisionWarning, match="not applied.*storage, momentum") as caught:
        model(batch()[0])
    assert caught[0].filename == __file__
    assert "the role momentum" in model.precision.report()


def test_a_wrapped_model_is_calibrated_diagnosed_saved_and_shown(tmp_path):
    def wrapped():
        return wrap(
            WithLoss(), sx.Precision(sx.DynamicFixed(8), None, momentum=None, diagnostics=1)
        )

    model, other, (x, y) = wrapped(), wrapped(), batch()
    with model.precision.calibrating():
        model(100 * x, y).backward()
    model(100 * x, y).backward()
    site = model.precision.sites["net.0.weight.preactivation"]
    assert 2 ** (site.range - 1) < model.net[0](100 * x).abs().max() <= 2**site.range
    assert all(len(own.samples) == 1 for own in model.precision.sites.values())

    other(x, y)
    sx.save(tmp_path / "model.npz", model.functions)
    sx.load(tmp_path / "model.npz", other.functions)
    assert_close(other.state_dict(), model.state_dict())
    assert other(100 * x, y) == model(100 * x, y)
    assert "net.0.weight.preactivation" in model.functions[0].to_html()


def test_the_page_of_a_wrapped_module_has_its_shapes_and_times_and_changes_nothing():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2)
    model = wrap(nn.Sequential(*layers), sx.Precision(sx.number_format("fp8"), diagnostics=1))
    for _ in range(2):
        model(torch.randn(5, 3, 8, 8)).sum().backward()
    pending = model(torch.randn(5, 3, 8, 8)).sum()
    before = copy.deepcopy(model.state_dict())
    data = data_of(model.functions[0])
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    pending.backward()
    convolution, linear = data["layers"][:2]
    assert (convolution["shape"], linear["shape"]) == ("(5, 4, 6, 6)", "(5, 2)")
    assert all(seconds > 0 for seconds in convolution["seconds"][:2]) and not data["notices"]
    steps = {tuple(x.step for x in site.samples) for site in model.precision.sites.values()}
    assert steps == {(0, 1, 2)}


def trainer(precision):
    torch.manual_seed(0)
    arguments = batch()
    m = to_graph(WithLoss(), *arguments)
    updates = optim.adamw(m.outputs, m.trainable, 0.01) | m.updates
    return sx.function(m.inputs, m.outputs, updates, precision=precision, device="numpy"), arguments


def test_a_graph_resumes_from_a_checkpoint(tmp_path):
    (first, arguments), (second, _) = (trainer(sx.Precision(sx.recipe("nvfp4"))) for _ in range(2))
    first(*arguments)
    sx.save(tmp_path / "step.npz", first)
    sx.load(tmp_path / "step.npz", second)
    assert [first(*arguments) for _ in range(2)] == [second(*arguments) for _ in range(2)]


def test_the_search_counts_the_same_products_both_ways():
    def as_graph(precision):
        train, arguments = trainer(precision)
        return train(*arguments)

    def wrapped(precision):
        with warnings.catch_warnings(action="ignore"):  # It warns of storage.
            loss = wrap(WithLoss(), precision, "numpy")(*batch())
        loss.backward()
        return loss.item()

    # The convolution has two products, since images need no gradient, and the last layer three.
    for score in (as_graph, wrapped):
        search = sx.search_widths(score, tolerance=1, trials=2)
        assert (
            sorted(n for *_, n in search.workload.products)
            == [6 * 36 * 3] * 3 + [6 * 4 * 36 * 9] * 2
        )


@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
def test_export_to_onnx(name, models, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    make, make_batch = models.MODELS[name]
    module, arguments = make().eval(), make_batch()
    del arguments["labels"]
    m = to_graph(module, **arguments)
    sx.export_onnx(
        tmp_path / "m.onnx",
        sx.function(m.inputs, m.outputs.logits),
        *arguments.values(),
        batch=True,
    )

    arguments = {key: x for key, x in make_batch(5).items() if key != "labels"}
    session = runtime.InferenceSession(tmp_path / "m.onnx")
    (found,) = session.run(None, {key: x.numpy() for key, x in arguments.items()})
    models.close(found, module(**arguments).logits)
