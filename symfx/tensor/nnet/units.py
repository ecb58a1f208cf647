"""Units that are composed of other ops, and the learning rule of spiking networks."""

from __future__ import annotations

import math

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.ops import rounds_once
from symfx.tensor.arranging import pad
from symfx.tensor.contractions import einsum
from symfx.tensor.expecting import Expect
from symfx.tensor.nnet.abstract_conv import patches
from symfx.util.checks import check_integer


@rounds_once
def gelu(x: TensorLike, approximate: bool = False) -> Variable:
    """The Gaussian error linear unit: `x` times the normal distribution's share below `x`.

    With `approximate`, that share is `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`.
    """
    x = ops.as_float(x)
    if approximate:
        return x * ops.sigmoid(x * (1 + 0.044715 * x * x) * (2 * math.sqrt(2 / math.pi)))
    return x * (0.5 * ops.erfc(x * -math.sqrt(0.5)))


@rounds_once
def silu(x: TensorLike) -> Variable:
    """The sigmoid linear unit, `x * sigmoid(x)`, which is also called swish."""
    x = ops.as_float(x)
    return x * ops.sigmoid(x)


def lwta(x: TensorLike, size: int) -> Variable:
    """Local winner-take-all: each run of `size` along the last axis keeps only its first maximum.

    The other elements become 0. The last run may be shorter.
    """
    check_integer("lwta's size", size, 1, 2**31)
    x = as_variable(x)
    if not x.ndim:
        raise TypeError(f"lwta needs at least one axis, not {x.type}")
    *rows, n = ops.lengths(x)
    leading = [(0, 0)] * len(rows)
    padded = pad(x, [*leading, (0, -n % size)], constant_values=-math.inf)
    runs = ops.reshape(padded, [*rows, (n + size - 1) // size, size])
    is_winner = ops.eq(runs.argmax(-1, keepdims=True), ops.arange(size))
    return ops.gate(is_winner.flatten(x.ndim)[..., :n], x)


def nan_to_zero(x: TensorLike) -> Variable:
    """Replace NaN by 0, with a gradient of 0. Infinities stay."""
    return ops.switch(ops.isnan(x), 0, x)


@rounds_once
def stdp(spikes: TensorLike, history: TensorLike, W: TensorLike) -> Variable:
    """Spike-timing-dependent plasticity (Kheradpisheh et al.), for a same-size convolution.

    The result is each example's change `(B, F, C, kh, kw)` to the weights. It is `W * (1 - W)`,
    times a sum over `spikes (B, F, H, W)`: of 1 where the weight's input in `history (B, C, H, W)`
    is not zero, -1 where it is, and 0 off the image.
    """
    expect = Expect("stdp")
    W = expect("W", W, "F C kh kw")
    spikes = expect("spikes", spikes, "B F H W")
    history = expect("history", history, "B C H W")
    signs = ops.switch(history, 1, -1).astype(W.dtype)
    window = expect["kh kw"]
    borders = [(size // 2, (size - 1) // 2) for size in window]
    cells = patches(signs, window, borders)
    return W * (1 - W) * einsum("bfyx,bcyxij->bfcij", spikes.astype(W.dtype), cells)
