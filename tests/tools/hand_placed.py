"""Quantizers placed by hand in PyTorch, as a researcher would write them. Nothing here uses symfx.

A *rounding* is a function of a tensor and of the axis that a product sums over.
"""

from dataclasses import dataclass, field, replace

import gfloat
import torch
import torch.nn.functional as F
from torch.nn.grad import conv2d_input, conv2d_weight


def unrounded(x, axis=None):
    return x


def fixed(bits, frac_bits):
    def rounding(x, axis=None):
        codes = torch.round(x * 2**frac_bits).clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        return codes / 2**frac_bits

    return rounding


def floating(info):
    """The saturating rounding to a format that gfloat describes."""

    def rounding(x, axis=None):
        return torch.tensor(gfloat.round_ndarray(info, x.double().numpy(), sat=True)).to(x.dtype)

    return rounding


def by_tensor(element, largest):
    def rounding(x, axis=None):
        scale = (x.abs().max() / largest).clamp(min=torch.finfo(x.dtype).tiny)
        return element(x / scale) * scale

    return rounding


def by_block(element, emax):
    """OCP's microscaling."""

    def of_block(x, axis):
        _, exponent = torch.frexp(x.abs().amax(axis, keepdim=True))
        scale = 2.0 ** (exponent - 1 - emax).clamp(-127, 127).to(x.dtype)
        return element(x / scale) * scale

    return lambda x, axis: torch.cat([of_block(block, axis) for block in x.split(32, axis)], axis)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x, rounding, gradient_rounding):
        context.rounding = gradient_rounding
        return rounding(x.detach()).clone()

    @staticmethod
    def backward(context, g):
        return context.rounding(g), None, None


class RoundedProduct(torch.autograd.Function):
    """A product of matrices or of stacks. Each of its three products rounds its own operands."""

    @staticmethod
    def forward(context, a, b, roundings):
        context.kept = a.detach(), b.detach(), roundings
        round_a, round_b, _ = roundings
        return round_a(a.detach(), -1) @ round_b(b.detach(), -2)

    @staticmethod
    def backward(context, g):
        a, b, (round_a, round_b, round_g) = context.kept
        return round_g(g, -1) @ round_b(b, -1).mT, round_a(a, -2).mT @ round_g(g, -2), None


class RoundedConvolution(torch.autograd.Function):
    """Likewise. The three products sum over the channels, the filters and the batch."""

    @staticmethod
    def forward(context, x, w, roundings, geometry):
        context.kept = x.detach(), w.detach(), roundings, geometry
        round_x, round_w, _ = roundings
        return F.conv2d(round_x(x.detach(), 1), round_w(w.detach(), 1), **geometry)

    @staticmethod
    def backward(context, g):
        x, w, (round_x, round_w, round_g), geometry = context.kept
        for_x = conv2d_input(x.shape, round_w(w, 0), round_g(g, 1), **geometry)
        return for_x, conv2d_weight(round_x(x, 0), w.shape, round_g(g, 0), **geometry), None, None


@dataclass(frozen=True)
class Quantizers:
    """The roundings of one experiment, on all `"values"` or on the `"operands"` of products."""

    placement: str
    weights: object = unrounded
    activations: object = unrounded
    gradients: object = unrounded
    inputs: object = unrounded
    storage: object = unrounded
    momentum: object = unrounded
    layers: dict = field(default_factory=dict)
    """The one rounding of some layers, by name. "attention" stands for the products of two values."""

    def layer(self, name):
        if name not in self.layers:
            return self
        roles = "weights", "activations", "gradients", "inputs"
        return replace(self, **dict.fromkeys(roles, self.layers[name]))

    def _on_values(self, x, rounding):
        return Rounded.apply(x, rounding, self.gradients) if self.placement == "values" else x

    def weight(self, w):
        """A weight or a bias, for all its uses."""
        return self._on_values(w, self.weights)

    def value(self, x):
        """A pre-activation or an activation, for all its readers."""
        return self._on_values(x, self.activations)

    def result(self, z):
        """Another layer's pre-activation, whose gradient is for that layer to round."""
        return Rounded.apply(z, self.activations, unrounded) if self.placement == "values" else z

    def raw(self, x):
        return self.inputs(x) if self.placement == "values" else x

    def _roundings(self, first, second):
        if self.placement == "values":
            return unrounded, unrounded, unrounded
        return first, second, self.gradients

    def times_weight(self, x, w, is_raw=False):
        roundings = self._roundings(self.inputs if is_raw else self.activations, self.weights)
        rows = RoundedProduct.apply(x.flatten(0, -2), w, roundings)
        return rows.unflatten(0, x.shape[:-1])

    def times_value(self, a, b):
        return RoundedProduct.apply(a, b, self._roundings(self.activations, self.activations))

    def convolved(self, x, w, stride=1, is_raw=False):
        roundings = self._roundings(self.inputs if is_raw else self.activations, self.weights)
        geometry = {"stride": stride, "padding": w.shape[-1] // 2}
        return RoundedConvolution.apply(x, w, roundings, geometry)
