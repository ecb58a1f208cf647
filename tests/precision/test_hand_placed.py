"""The precision pass against PyTorch, where the quantizers are placed by hand.

The networks are in float64, so that the order of a sum moves no value across a rounding boundary.
Then a quantizer in another place shows as an error that is many times the tolerance.
"""

import numpy as np
import pytest
from gfloat import formats as described

import symfx as sx

pytest.importorskip("torch")

from tools import hand_placed as by_hand  # noqa: E402
from tools.paired_layers import Both  # noqa: E402
from tools.paired_networks import gpt, random_network, resnet20  # noqa: E402

TOLERANCE = 1e-9

E4M3, E5M2, E2M1, BFLOAT16, FLOAT16 = (
    by_hand.floating(getattr(described, f"format_info_{name}"))
    for name in ("ocp_e4m3", "ocp_e5m2", "ocp_e2m1", "bfloat16", "binary16")
)
NAMED = {
    "bfloat16": BFLOAT16,
    "float16": FLOAT16,
    "fp8": by_hand.by_tensor(E4M3, 448),
    "fp8_e5m2": by_hand.by_tensor(E5M2, 57344),
    "int8": by_hand.by_tensor(by_hand.fixed(8, 0), 127),
    "mxfp8": by_hand.by_block(E4M3, 8),
    "mxfp4": by_hand.by_block(E2M1, 2),
}


def both(format):
    """A format, from its name, from the bits and fraction bits of fixed point, or from None."""
    if format is None:
        return Both(None, by_hand.unrounded)
    if isinstance(format, str):
        return Both(sx.number_format(format), NAMED[format])
    return Both(sx.Fixed(*format), by_hand.fixed(*format))


def experiment(placement, layers=None, **roles):
    """The same experiment as a Precision, and as quantizers."""
    roles = dict.fromkeys(["storage", "momentum"]) | roles
    layers = layers or {}
    own = {name: both(format).symfx for name, format in layers.items()}
    precision = sx.Precision(
        None,
        placement=placement,
        attention=own.pop("attention", "default"),
        layers=own,
        **{role: both(format).symfx for role, format in roles.items()},
    )
    quantizers = by_hand.Quantizers(
        placement,
        layers={name: both(format).torch for name, format in layers.items()},
        **{role: both(format).torch for role, format in roles.items()},
    )
    return Both(precision, quantizers)


def errors(network, precision, quantizers, device, steps=2):
    """The relative error of each loss, gradient, parameter and buffer. Some gradients are zero."""
    found = network.trained_in_symfx(precision, device, steps)
    expected = network.trained_in_torch(quantizers, steps)
    return {
        name: np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-3)
        for name, a, b in zip(network.names(steps), found, expected, strict=True)
    }


def check(network, precision, quantizers, device):
    found = errors(network, precision, quantizers, device)
    assert {name: error for name, error in found.items() if not error < TOLERANCE} == {}


def random_experiment(seed, placement, network):
    """Each role has a format of its own, so that none can pass for another.

    All scales are powers of two. With others, attention's short sums come within a last bit of
    ties, and either side is right. The GPT and the ResNet have such scales.
    """
    rng = np.random.default_rng([seed, 1])

    def choose(*options):
        return options[rng.integers(len(options))]

    if placement == "values":
        roles = {
            "weights": (8, 6),
            "activations": (9, 5),
            "gradients": choose("bfloat16", (14, 12)),
        }
    else:
        weights, activations = choose(("mxfp4", "mxfp8"), ("mxfp8", (9, 5)), ((8, 6), (9, 5)))
        gradients = choose("mxfp8", "bfloat16")
        roles = {"weights": weights, "activations": activations, "gradients": gradients}
    roles |= {"inputs": choose(None, (6, 3)), "storage": choose(None, (14, 11))}
    roles |= {"momentum": choose(None, "float16")}

    has_head = any(both.symfx.name == "head" for both in network.pair.params + network.pair.buffers)
    names = [name for name in ["attention", "head"][: 1 + has_head] if rng.random() < 0.4]
    return experiment(placement, {name: choose(None, (11, 6)) for name in names}, **roles)


def check_random_network(seed, placement, device):
    network = random_network(seed)
    check(network, *random_experiment(seed, placement, network), device)


@pytest.mark.parametrize("placement", ["values", "operands"])
@pytest.mark.parametrize("seed", range(30))
def test_random_networks(seed, placement):
    check_random_network(seed, placement, "numpy")


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "placement"), [(0, "values"), (1, "operands")])
def test_random_networks_compiled(seed, placement, target):
    check_random_network(seed, placement, target)


def gpt_experiment(format):
    gradients = "fp8_e5m2" if format == "fp8" else format
    roles = {"weights": format, "activations": format, "gradients": gradients}
    return experiment("operands", {"head": None, "attention": None}, **roles)


def resnet_experiment():
    return experiment("operands", **dict.fromkeys(["weights", "activations", "gradients"], "int8"))


ON_BOTH = pytest.mark.parametrize(
    "where", ["numpy", pytest.param("cpu", marks=pytest.mark.thorough)]
)


@ON_BOTH
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_a_gpt_with_its_head_and_attention_in_float(format, where):
    check(gpt(), *gpt_experiment(format), where)


@ON_BOTH
def test_a_resnet20_in_int8(where):
    check(resnet20(), *resnet_experiment(), where)


@pytest.mark.parametrize("layers", [{"head": None}, {"attention": None}])
def test_the_comparison_sees_one_layer_too_many(layers):
    roles = dict.fromkeys(["weights", "activations", "gradients"], "fp8")
    precision = experiment("operands", {"head": None, "attention": None}, **roles).symfx
    quantizers = experiment("operands", layers, **roles).torch
    found = errors(gpt(blocks=1, length=8, width=8), precision, quantizers, "numpy", steps=1)
    assert found["the gradient of h0.up in step 0"] > 1e-3
