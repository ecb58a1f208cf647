"""Theano's output layers."""

from __future__ import annotations

from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.tensor.contractions import batched_dot
from symfx.tensor.expecting import Expect


def crossentropy_softmax_argmax_1hot_with_bias(x: Any, b: Any, y_idx: Any) -> list[Variable]:
    """`(nll, softmax, argmax)` of the rows of `x + b`, against the labels `y_idx`."""
    expect = Expect("crossentropy_softmax_argmax_1hot_with_bias")
    z = expect("x", x, "B K") + expect("b", b, "K")
    nll = -ops.logsoftmax(z)[ops.arange(z.shape[0]), expect("y_idx", y_idx, "B", integer=True)]
    return [nll, ops.softmax(z), z.argmax(1)]


def h_softmax(
    x: Any,
    batch_size: Any,
    n_outputs: Any,
    n_classes: Any,
    n_outputs_per_class: Any,
    W1: Any,
    b1: Any,
    W2: Any,
    b2: Any,
    target: Any = None,
) -> Variable:
    """Goodman's two-level softmax, `(B, n_outputs)`; or `(B,)` for `target`, from its classes alone.

    With `m` outputs for each class, output `o` has the probability
    `softmax(x @ W1 + b1)[o // m] * softmax(x @ W2[o // m] + b2[o // m])[o % m]`.
    """
    expect, m = Expect("h_softmax"), n_outputs_per_class
    expect.sizes.update(classes=ops.cast(n_classes, "int64"), m=ops.cast(m, "int64"))
    x, W1, b1 = expect("x", x, "B d"), expect("W1", W1, "d classes"), expect("b1", b1, "classes")
    W2, b2 = expect("W2", W2, "classes d m"), expect("b2", b2, "classes m")
    classes = ops.softmax(ops.dot(x, W1) + b1)
    if target is None:
        p = (classes[:, :, None] * ops.softmax(ops.dot(x, W2) + b2)).flatten(2)[:, :n_outputs]
        return ops.SpecifyShape(ValueError, "h_softmax: the result")(p, [x.shape[0], n_outputs])
    shape = "B 1" if as_variable(target).ndim == 2 else "B"
    target = ops.arange(n_outputs)[expect("target", target, shape, integer=True).flatten()]
    rows, own = ops.arange(x.shape[0]), target // m
    return classes[rows, own] * ops.softmax(batched_dot(x, W2[own]) + b2[own])[rows, target % m]
