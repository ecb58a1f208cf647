"""Losses, and measures to watch."""

from __future__ import annotations

from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.tensor.expecting import Expect
from symfx.util import dtypes


def softmax_cross_entropy(logits: Any, targets: Any) -> Variable:
    """`-sum(t * logsoftmax(logits))` over the last axis.

    Integer targets are classes. Float ones are shaped like the logits, and need not sum to 1.
    """
    expect, x, t = Expect("softmax_cross_entropy"), as_variable(logits), as_variable(targets)
    leading = " ".join("abcdefghijklmnopqrstuvwxyz"[: max(0, x.ndim - 1)])
    logs = ops.LogSoftmax(x.ndim - 1)(expect("logits", x, f"{leading} K"))
    if t.dtype in dtypes.FLOATS:
        return -(expect("targets", t, f"{leading} K") * logs).sum(-1)
    labels = expect("targets", t, leading).flatten()
    rows = ops.reshape(logs, [labels.shape[0], x.shape[-1]])
    return ops.reshape(-rows[ops.arange(labels.shape[0]), labels], t.shape)


def class_errors(p: Any, targets: Any, margin: Any = None) -> Variable:
    """1 for each row whose first maximum is not the target, or is below `1 / K + margin`; else 0."""
    expect = Expect("class_errors")
    p, targets = expect("p", p, "B K"), expect("targets", targets, "B", integer=True)
    wrong = ops.neq(p.argmax(1), targets)
    if margin is not None:
        wrong |= p.max(1) < ops.cast(1, p.dtype) / p.shape[1] + margin
    return wrong.astype("int32")


def masked_difference(a: Any, b: Any) -> Variable:
    """`a - b`; but 0, with no gradient, where either is NaN, as a missing target is."""
    return ops.switch(ops.isnan(a) | ops.isnan(b), 0, ops.sub(a, b))


def sparsity(h: Any) -> tuple[Variable, Variable]:
    """A layer's mean activation, and the share of exact zeros."""
    mean = ops.mean(h)
    return mean, ops.eq(h, 0).mean().astype(mean.dtype)
