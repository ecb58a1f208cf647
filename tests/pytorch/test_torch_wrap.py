"""A wrapped module within PyTorch's own autograd, and what it refuses."""

import copy
import inspect
import pickle

import pytest

import symfx as sx

from tools.support import output_of, python

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, prune  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from symfx.torch import UnsupportedError, to_graph, wrap  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network(p=0.0):
    return nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(p), nn.Linear(6, 3)
    )


def twins(module, device="cpu"):
    """A wrapped module, and a copy for PyTorch to run."""
    return wrap(module, device=device), copy.deepcopy(module)


def assert_same_state(model, twin):
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


class Layer(nn.Module):
    """A linear layer, with a `forward` of the test's own."""

    def __init__(self, forward):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.other = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))
        self.run = forward

    def forward(self, x):
        return self.run(self, x)


def test_symfx_does_not_import_torch():
    assert (
        output_of("-c", "import sys, symfx, symfx.cli; print('torch' in sys.modules)") == "False\n"
    )


def test_without_pytorch_the_extra_is_named():
    errors = python("-c", "import sys; sys.modules['torch'] = None; import symfx.torch").stderr
    assert "symfx[torch]" in errors


def test_gradients_add_up_over_calls_in_any_order(device):
    pair = twins(network(), device)
    batches = [torch.randn(n, 4, requires_grad=True) for n in (5, 7, 3)]
    found = []
    for model in pair:
        first, second, third = (model(x).square().sum() for x in batches)
        second.backward(retain_graph=True)
        (first + second * third).backward()
        found.append([x.grad for x in batches])
        for x in batches:
            x.grad = None
    assert_close(*found, rtol=1e-4, atol=1e-4)
    assert_close(*([p.grad for p in m[4].parameters()] for m in pair), rtol=1e-4, atol=1e-4)
    assert_close(*(m.state_dict() for m in pair))


def test_modes_and_frozen_parameters(device):
    pair, x = twins(network(0.5), device), torch.randn(5, 4)
    for model in pair:
        model.eval()
        model[0].weight.requires_grad_(False)
        model(x).sum().backward()
        with torch.no_grad():
            assert not model(x).requires_grad
        with torch.inference_mode():
            model(x[:2])
    assert_same_state(*pair)
    assert pair[0][0].weight.grad is None
    assert not torch.equal(pair[0].train()(x), pair[0](x))


def test_the_module_is_shared_and_followed(device):
    module, x = network().eval(), torch.randn(5, 4)
    model = wrap(module, device=device)
    assert isinstance(model, nn.Sequential) and not model.training
    assert all(a is b for a, b in zip(model.parameters(), module.parameters(), strict=True))
    changes = [
        lambda: None,
        lambda: model.load_state_dict(network().state_dict()),
        lambda: model.load_state_dict(network().state_dict(), assign=True),
        lambda: module[0].weight.data.mul_(2),
        lambda: setattr(module[4].weight, "data", torch.randn(6, 3).T),
        lambda: module[4].weight.data.mul_(2),
        lambda: setattr(module[1], "eps", 0.5),
        lambda: module.__setitem__(2, nn.ReLU()),
        lambda: module[2].register_forward_hook(lambda part, args, y: y + 1),
    ]
    for change in changes:
        change()
        assert_close(model(x), module(x))
    assert_close(model.double()(x.double()), module(x.double()))


def test_kernels_read_the_modules_memory_and_repeat_no_product():
    module = network()
    model = wrap(module)
    model(torch.randn(50, 4, requires_grad=True)).sum().backward()
    (whole,) = model.functions
    read = {x.name: x for x in sx.graph.rewrite.leaves(whole.graph.roots)}
    for name, p in module.named_parameters():
        assert read[name].buffer.ctypes.data == p.data_ptr()
    halves = [half.latest[-1].records() for half in whole.compilation.program.halves]
    assert [sum(kernel.instruction is not None for kernel in own) for own in halves] == [2, 4]


def test_dropout_follows_pytorchs_seed_and_keeps_its_mask(device):
    model, x = wrap(nn.Dropout(0.5), device=device), torch.ones(200, requires_grad=True)
    torch.manual_seed(1)
    first, second = model(x), model(x)
    assert not torch.equal(first, second)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(1)
    assert_close(model(x), first)


def test_an_output_without_a_gradient_reaches_nothing(device):
    """The root's slope at 0 is infinite, so a gradient of zero would give NaN."""

    def forward(self, x):
        y = self.linear(x)
        return {
            "y": y,
            "root": (self.other(y) * 0).sqrt(),
            "best": y.argmax(1),
            "rows": x.shape[0],
            "note": "text",
        }

    pair, x = twins(Layer(forward), device), torch.randn(5, 4)
    for model in pair:
        result = model(x)
        result["y"].sum().backward()
        assert (result["rows"], result["note"], result["best"].requires_grad) == (5, "text", False)
    assert_same_state(*pair)
    assert pair[0].other.weight.grad is None
    assert [pair[0](x[:n])["rows"] for n in (2, 3)] == [2, 3]


def test_arguments_and_outputs_may_change_in_place():
    pair = twins(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.Softplus()))
    x, found = torch.randn(5, 4, requires_grad=True), []
    for model in pair:
        h = x * 2
        y = model(h).mul_(3)
        found.append([h, y, torch.autograd.grad(y.sum() + h.sum(), x)])
    assert_close(*found)


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bound):
        ctx.save_for_backward(x)
        ctx.bound = bound
        return x.sign()

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        g = g.clone()
        g[x.abs() > ctx.bound] = 0
        return g, None


sign = Sign.apply


def with_no_grad(self, x):
    y = self.linear(x)
    with torch.no_grad():
        scale = y.abs().max()
        self.total += y.sum(0)
    return y / scale * self.total


def clamping_its_weight(self, x):
    with torch.no_grad():
        self.linear.weight.clamp_(-0.2, 0.2)
    return self.linear(x)


def by_way_of_data(self, x):
    y = self.linear(x)
    y.data = y.data.round()
    z = self.other(y)
    z.data[0].mul_(3)
    return z.square()


def changing_much_without_gradients(self, x):
    y = self.linear(x)
    with torch.no_grad():
        self.other.bias -= 0.1
        peaks = y.amax(1)
        peaks.unsqueeze_(1)
        y.chunk(2, 1)[1].clamp_(min=0)
    return self.other(y * peaks)


def reassigning_a_buffer(self, x):
    self.total = self.total + x.sum(0)
    return self.linear(x) * self.total


def checkpointed(self, x):
    return torch.utils.checkpoint.checkpoint(self.other, self.linear(x), use_reentrant=False)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.other(sign(self.linear(x), 0.5)),
        lambda self, x: nn.functional.linear(x, sign(self.linear.weight, 0.3)),
        lambda self, x: (y := self.linear(x)) + (y.round() - y).detach(),
        lambda self, x: self.linear(x) * self.other.bias.data,
        lambda self, x: (y := self.linear(x))[y > 0].square(),
        lambda self, x: self.linear(x) * x.abs().max().item(),
        with_no_grad,
        clamping_its_weight,
        by_way_of_data,
        changing_much_without_gradients,
        reassigning_a_buffer,
        checkpointed,
    ],
)
def test_what_steers_gradients_and_state_is_kept(forward):
    pair = twins(Layer(forward))
    for x in torch.randn(2, 5, 4):
        results = [model(x) for model in pair]
        assert_close(*results)
        for y in results:
            y.sum().backward()
        assert_same_state(*pair)


@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_weights_that_are_computed(change):
    def made():
        torch.manual_seed(0)
        return change(nn.Linear(4, 3))

    pair = wrap(made()), made()
    for x in torch.randn(2, 5, 4):
        for model in pair:
            model(x).sin().sum().backward()
        assert_same_state(*pair)


def test_a_branch_on_a_shape_is_taken_anew():
    module = Layer(lambda self, x: self.linear(x) if x.shape[0] < 6 else self.other(x))
    model = wrap(module, device="numpy")
    for x in (torch.randn(n, 4) for n in (2, 3, 8, 5, 1, 9)):
        assert_close(model(x), module(x))

    m = to_graph(module, torch.randn(3, 4))
    f = sx.function(m.inputs, m.outputs, device="numpy")
    for x in (torch.randn(n, 4) for n in (5, 1)):
        assert_close(torch.from_numpy(f(x)), module(x))
    with pytest.raises(ValueError, match=r"import it again for \(8, 4\)"):
        f(torch.randn(8, 4))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_model_of_its_own(clone):
    model, x = wrap(network().eval(), sx.Precision(sx.recipe("fp8"))), torch.randn(5, 4)
    before = model(x)
    other = clone(model)
    assert_close(other(x), before)
    other[4].bias.data += 1
    assert_close([other(x), model(x)], [before + 1, before])
    assert list(other.precision.products) == list(model.precision.products)


def line_of(function, offset):
    return f"test_torch_wrap.py, line {inspect.getsourcelines(function)[1] + offset}"


class Inverting(nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x)


class Deciding(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x
        return -x


class Conditional(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


class Hooking(nn.Module):
    def forward(self, x):
        x.register_hook(torch.neg)
        return x


@pytest.mark.parametrize(
    "run", [lambda module, x: wrap(module)(x), to_graph], ids=["wrap", "to_graph"]
)
@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Inverting, "aten.linalg_inv_ex"),
        (Deciding, "control flow that depends on data.*__bool__.*aten.item"),
        (Conditional, "cond"),
        (Hooking, "register_hook"),
    ],
)
def test_an_error_names_the_operator_the_module_and_the_line(run, kind, words, capfd):
    module = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), kind()))
    with pytest.raises(UnsupportedError, match=words) as caught:
        run(module, torch.randn(4, 4))
    assert "the module '1.1'" in str(caught.value)
    assert line_of(kind.forward, 1) in str(caught.value)
    assert capfd.readouterr().err == ""


def test_state_in_a_plain_attribute_is_warned_of():
    def forward(self, x):
        self.last = self.linear(x)
        return self.last

    with pytest.warns(UserWarning, match="the module sets last as it runs"):
        wrap(Layer(forward))(torch.randn(2, 4))


def test_what_autograd_cannot_have_is_refused():
    model, x = wrap(network()), torch.randn(5, 4, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    y = model(x).sum()
    with torch.no_grad():
        model[4].weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    with torch.autocast("cpu"), pytest.raises(ValueError, match="autocast"):
        model(x)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: wrap(torch.relu), "expected a torch.nn.Module"),
        (lambda: wrap(wrap(network())), "wrapped already"),
        (lambda: wrap(network(), sx.recipe("fp8")), "must be an sx.Precision"),
        (lambda: wrap(network(), device="gpu"), "device"),
        (lambda: wrap(nn.LazyLinear(3))(torch.ones(2, 2)), "weight has no value yet"),
        (lambda: to_graph(network(), torch.ones(2, 4)).copy_to(nn.Linear(2, 2)), "only the"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
