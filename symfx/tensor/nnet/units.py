"""Units and learning rules of spiking and competitive networks."""

from __future__ import annotations

import math
from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.tensor.arranging import pad
from symfx.tensor.contractions import einsum
from symfx.tensor.expecting import Expect
from symfx.tensor.nnet.abstract_conv import patches
from symfx.util.checks import check_integer


def lwta(x: Any, size: int) -> Variable:
    """Local winner-take-all: each run of `size` along the last axis keeps only its first maximum."""
    check_integer("lwta's size", size, 1, 2**31)
    if not (x := as_variable(x)).ndim:
        raise TypeError(f"lwta needs at least one axis, not {x.type}")
    *rows, n = ops.lengths(x)
    padded = pad(x, [*[(0, 0)] * len(rows), (0, -n % size)], constant_values=-math.inf)
    winners = ops.reshape(padded, [*rows, (n + size - 1) // size, size]).argmax(-1, keepdims=True)
    return ops.gate(ops.eq(winners, ops.arange(size)).flatten(x.ndim)[..., :n], x)


def nan_to_zero(x: Any) -> Variable:
    """NaN becomes 0, with a gradient of 0. Infinities stay."""
    return ops.switch(ops.isnan(x), 0, x)


def stdp(spikes: Any, history: Any, W: Any) -> Variable:
    """Each example's change `(B, F, C, kh, kw)` to the weights of a same-size convolution, by the
    spike-timing rule of Kheradpisheh et al.

    It is `W * (1 - W)`, times a sum over `spikes (B, F, H, W)`: of 1 where the weight's input in
    `history (B, C, H, W)` is not zero, -1 where it is, and 0 off the image.
    """
    expect = Expect("stdp")
    W, spikes = expect("W", W, "F C kh kw"), expect("spikes", spikes, "B F H W")
    signs = ops.switch(expect("history", history, "B C H W"), 1, -1).astype(W.dtype)
    cells = patches(signs, expect["kh kw"], [(k // 2, (k - 1) // 2) for k in expect["kh kw"]])
    return W * (1 - W) * einsum("bfyx,bcyxij->bfcij", spikes.astype(W.dtype), cells)
