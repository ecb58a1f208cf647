"""Theano's output layers."""

from __future__ import annotations

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.ops import rounds_once
from symfx.tensor.contractions import batched_dot
from symfx.tensor.expecting import Expect


@rounds_once
def crossentropy_softmax_argmax_1hot_with_bias(
    x: TensorLike, b: TensorLike, y_idx: TensorLike
) -> list[Variable]:
    """For each row of `x + b`: its cross-entropy against the label `y_idx`, softmax and argmax."""
    expect = Expect("crossentropy_softmax_argmax_1hot_with_bias")
    z = expect("x", x, "B K") + expect("b", b, "K")
    logs = ops.logsoftmax(z)
    examples = ops.arange(z.shape[0])
    labels = expect("y_idx", y_idx, "B", integer=True)
    return [-logs[examples, labels], ops.softmax(z), z.argmax(1)]


@rounds_once
def h_softmax(
    x: TensorLike,
    batch_size: Variable | int,
    n_outputs: Variable | int,
    n_classes: Variable | int,
    n_outputs_per_class: Variable | int,
    W1: TensorLike,
    b1: TensorLike,
    W2: TensorLike,
    b2: TensorLike,
    target: TensorLike | None = None,
) -> Variable:
    """Goodman's two-level softmax, which gives the probabilities `(B, n_outputs)`.

    With `m` outputs for each class, output `o` has the probability
    `softmax(x @ W1 + b1)[o // m] * softmax(x @ W2[o // m] + b2[o // m])[o % m]`. Given `target`, it
    gives only that output's probability, `(B,)`, and skips the other classes. `batch_size` is
    unused.
    """
    m = n_outputs_per_class
    expect = Expect("h_softmax")
    expect.sizes.update(classes=ops.cast(n_classes, "int64"), m=ops.cast(m, "int64"))
    x = expect("x", x, "B d")
    W1 = expect("W1", W1, "d classes")
    b1 = expect("b1", b1, "classes")
    W2 = expect("W2", W2, "classes d m")
    b2 = expect("b2", b2, "classes m")
    p_class = ops.softmax(ops.dot(x, W1) + b1)
    if target is None:
        p = p_class[:, :, None] * ops.softmax(ops.dot(x, W2) + b2)
        p = p.flatten(2)[:, :n_outputs]
        return ops.SpecifyShape(ValueError, "h_softmax: the result")(p, [x.shape[0], n_outputs])

    shape = "B 1" if as_variable(target).ndim == 2 else "B"
    outputs = ops.arange(n_outputs)  # Indexing these checks the targets' range.
    target = outputs[expect("target", target, shape, integer=True).flatten()]
    examples = ops.arange(x.shape[0])
    target_class = target // m
    p_target_class = p_class[examples, target_class]
    p_within = ops.softmax(batched_dot(x, W2[target_class]) + b2[target_class])
    return p_target_class * p_within[examples, target % m]
