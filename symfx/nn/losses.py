"""Losses, and measures to watch."""

from __future__ import annotations

import string

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.ops import rounds_once
from symfx.tensor.expecting import Expect
from symfx.util import dtypes


@rounds_once
def softmax_cross_entropy(logits: TensorLike, targets: TensorLike) -> Variable:
    """The cross-entropy `-sum(targets * logsoftmax(logits))` over the last axis.

    Integer targets are classes. Float ones are shaped like the logits, and need not sum to 1.
    """
    expect = Expect("softmax_cross_entropy")
    logits = as_variable(logits)
    targets = as_variable(targets)
    # Each axis before the classes is named by a letter.
    leading = " ".join(string.ascii_lowercase[: max(0, logits.ndim - 1)])
    logs = ops.LogSoftmax(logits.ndim - 1)(expect("logits", logits, f"{leading} K"))
    if targets.dtype in dtypes.FLOATS:
        return -ops.weighted_log(expect("targets", targets, f"{leading} K"), logs).sum(-1)
    labels = expect("targets", targets, leading).flatten()
    rows = ops.reshape(logs, [labels.shape[0], logits.shape[-1]])
    return ops.reshape(-rows[ops.arange(labels.shape[0]), labels], targets.shape)


@rounds_once
def class_errors(p: TensorLike, targets: TensorLike, margin: TensorLike | None = None) -> Variable:
    """Mark the misclassified rows of `p (B, K)` with 1, and the others with 0.

    A row is wrong if its first maximum is not at the target, or is below `1 / K + margin`.
    """
    expect = Expect("class_errors")
    p = expect("p", p, "B K")
    targets = expect("targets", targets, "B", integer=True)
    wrong = ops.neq(p.argmax(1), targets)
    if margin is not None:
        wrong |= p.max(1) < ops.cast(1, p.dtype) / p.shape[1] + margin
    return wrong.astype("int32")


def masked_difference(a: TensorLike, b: TensorLike) -> Variable:
    """Compute `a - b`, but 0 with no gradient where either is NaN, as a missing target is."""
    return ops.switch(ops.isnan(a) | ops.isnan(b), 0, ops.sub(a, b))


def sparsity(h: TensorLike) -> tuple[Variable, Variable]:
    """A layer's mean activation, and the share of exact zeros."""
    mean = ops.mean(h)
    return mean, ops.eq(h, 0).mean().astype(mean.dtype)
