"""The table of operators: PyTorch's own samples, and the cases that those leave out."""

import math

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402

import symfx.torch  # noqa: E402

pytestmark = pytest.mark.slow

SAMPLED = (
    """
_softmax_backward_data add addbmm addmm amax aminmax arange argmax atan2 baddbmm bucketize cat cdist
clamp constant_pad_nd copysign cumprod cumsum diagonal_scatter div.floor_rounding div.trunc_rounding
einsum expand flip fmax fmod full_like gather hypot index_add index_put index_select linalg.vector_norm
log_softmax logsumexp masked_fill masked_scatter matmul max.reduction_with_dim maximum mean mv nonzero
pow prod remainder repeat repeat_interleave roll round.decimals_3 scatter scatter_reduce.mean
select_scatter sign slice_scatter sort split squeeze std take topk tril unfold var_mean where __getitem__
""".split()
    + [
        f"nn.functional.{name}"
        for name in """
adaptive_avg_pool2d adaptive_max_pool2d avg_pool1d avg_pool2d avg_pool3d batch_norm bilinear
binary_cross_entropy conv1d conv2d conv3d conv_transpose1d conv_transpose2d cross_entropy elu embedding
embedding_bag gelu grid_sample group_norm hardswish instance_norm interpolate.bicubic interpolate.nearest
layer_norm linear logsigmoid max_pool2d max_pool3d max_unpool2d mish nll_loss normalize pad.circular
pad.reflect pad.replicate_negative pixel_shuffle prelu rms_norm scaled_dot_product_attention softplus unfold
""".split()
    ]
)


def kinds(name, device, most):
    pytest.importorskip("expecttest")
    from tools import op_samples

    outcomes = list(op_samples.outcomes(name, device, most))
    for outcome in outcomes:
        if op_samples.kind_of(outcome) == "failed":
            raise outcome
    return list(map(op_samples.kind_of, outcomes))


@pytest.mark.parametrize("name", SAMPLED)
def test_some_of_pytorchs_samples(name):
    assert "passed" in kinds(name, "numpy", most=5)


@pytest.mark.thorough
def test_every_entry_passes_or_is_refused():
    op_samples = pytest.importorskip("tools.op_samples")
    assert sum(set(kinds(name, "cpu", 20)) == {"passed"} for name in op_samples.ENTRIES) > 450


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


TIES = torch.tensor([[0.0, 0, -3, 3], [6, 6, 0, 6], [0, 0, 0, 0], [-1, 1, 1, -1]])
WHOLE = torch.tensor([[7, -7, 7, -7], [6, -6, 0, 1]])
BY = torch.tensor([2, 2, -2, -3])
LABELS = torch.tensor([1, 3, 1, 0])
KINKS = {
    "relu": lambda x: F.relu(x) + F.relu6(x) + F.leaky_relu(x) + F.elu(x, 0.5),
    "hard": lambda x: F.hardtanh(x) + F.hardswish(x) + F.hardsigmoid(x),
    "clamp": lambda x: x.clamp(0, 3) + x.clamp(min=-1) + x.clamp(x.T, x.flip(0) + 7) + x.abs(),
    "maximum": lambda x: torch.maximum(x, x.T) + 2 * torch.minimum(x, x[0]),
    "max": lambda x: x.max() + x.amax(1) + x.amin(0) + x.max(1).values + x.min(0).values,
    "sort": lambda x: x.sort(descending=True, stable=True).values + x.sort(dim=0, stable=True).values,
    "norm": lambda x: x.norm(dim=1) + x.std(1) + x.norm(3, 1) + x.norm(math.inf, 1),
    "max_pool": lambda x: F.max_pool2d(x[None], 2, 1, 1, (1, 2)),
    "ceil_mode": lambda x: F.max_pool2d(x[None], 3, 2, ceil_mode=True) + F.avg_pool2d(x[None], 3, 2, ceil_mode=True),
    "adaptive": lambda x: F.adaptive_max_pool2d(x[None], 3),
    "same": lambda x: F.conv2d(x[None, None], x[None, None, :2], padding="same"),
    "division": lambda x: x[:2] * (WHOLE // BY + WHOLE.div(BY, rounding_mode="trunc") * WHOLE.fmod(BY) + WHOLE % BY),
    "ignore_index": lambda x: F.cross_entropy(x, LABELS, x[1].detach() + 1, ignore_index=1, label_smoothing=0.1),
    "padding_idx": lambda x: F.embedding(LABELS, x, padding_idx=1),
    "masked_row": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], x > 0),
    "casts": lambda x: (x / 7).bfloat16().float() + (x / 7).half().float() + x.long(),
}  # fmt: skip


@pytest.mark.parametrize("name", KINKS)
def test_ties_kinks_and_conventions(name):
    results = []
    for module in (symfx.torch.wrap(Calling(KINKS[name])), Calling(KINKS[name])):
        y = module(x := TIES.clone().requires_grad_())
        seed = torch.arange(y.numel()).reshape(y.shape) / 3 + 1
        results.append([y, *torch.autograd.grad(y, x, seed)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.nn.LSTM, dict(proj_size=2, num_layers=2, bias=False)),
        (torch.nn.GRU, dict(bidirectional=True)),
        (torch.nn.RNN, dict(nonlinearity="relu", num_layers=2)),
        (torch.nn.RNN, dict(batch_first=True)),
    ],
)
def test_recurrent_layers(kind, options):
    torch.manual_seed(0)
    module, x = kind(3, 4, **options), torch.randn(5, 2, 3, requires_grad=True)
    results = []
    for model in (symfx.torch.wrap(module, device="numpy"), module):
        y, state = model(x)
        cost = y.sin().sum() + state[0].cos().sum()
        results.append([y, state, torch.autograd.grad(cost, [x, *module.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: F.dropout(x, 0.2), 1, 0.5),
        (lambda x: F.dropout1d(x[:, None], 0.2), 1, 0.5),
        (lambda x: x.new_empty(x.shape).bernoulli_(0.2), 0.2, 0.4),
        (lambda x: torch.bernoulli(x / 5), 0.2, 0.4),
        (lambda x: torch.rand(x.shape), 0.5, 12**-0.5),
        (lambda x: x.clone().uniform_(2, 5), 3.5, 3 * 12**-0.5),
        (torch.randn_like, 0, 1),
        (lambda x: torch.normal(3 * x, 2), 3, 2),
        (lambda x: x.clone().normal_(3, 2), 3, 2),
        (lambda x: x.clone().exponential_(4), 0.25, 0.25),
        (lambda x: torch.randint(2, 4, x.shape).float(), 2.5, 0.5),
    ],
)
def test_random_values_have_pytorchs_laws(draw, mean, deviation):
    torch.manual_seed(0)
    values = symfx.torch.wrap(Calling(draw), device="numpy")(torch.ones(40_000))
    assert values.mean().item() == pytest.approx(mean, abs=0.03 * deviation)
    assert values.std().item() == pytest.approx(deviation, rel=0.03)


@pytest.mark.parametrize(
    "pick", [F.embedding, lambda i, x: F.cross_entropy(x, i), lambda i, x: x.gather(1, i[None])]
)
def test_a_negative_index_is_an_error_where_pytorchs_is(pick):
    model = symfx.torch.wrap(Calling(pick))
    model(LABELS, TIES)
    with pytest.raises(IndexError, match="out of bounds"):
        model(LABELS - 1, TIES)
