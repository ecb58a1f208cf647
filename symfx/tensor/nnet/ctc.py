"""Connectionist temporal classification (Graves et al. 2006). Class 0 is the blank."""

from __future__ import annotations

import math

from symfx import ops
from symfx.graph import TensorLike, Variable
from symfx.ops import rounds_once
from symfx.tensor.arranging import pad
from symfx.tensor.expecting import Expect

__all__ = ["best_path", "ctc"]

NEVER = -1e30
"""Stands for the logarithm of 0, which would give NaN gradients."""


def _frames(expect: Expect, input_lengths: TensorLike) -> Variable:
    """A mask `(time, B)` of the frames that count. A length beyond `time` is an IndexError."""
    (time,) = expect["time"]
    lengths = expect("input_lengths", input_lengths, "B", integer=True)
    frames = ops.arange(time)[:, None]
    checked_lengths = ops.arange(time + 1)[ops.maximum(lengths, 0)]
    return frames < checked_lengths


def _log_of_sum(*logs: Variable) -> Variable:
    """Add two or three probabilities that are given as logarithms."""
    largest = ops.zero_grad(ops.maximum(ops.maximum(logs[0], logs[1]), logs[-1]))
    return ops.log(ops.add_all(*(ops.exp(x - largest) for x in logs))) + largest


def _previous(rows: Variable, first: float = 0) -> Variable:
    """For each element of a matrix, the one to its left. The first column holds `first`."""
    return pad(rows, [(0, 0), (1, 0)], constant_values=first)[:, :-1]


@rounds_once
def ctc(activations: TensorLike, labels: TensorLike, input_lengths: TensorLike) -> Variable:
    """The loss `(B,)`: minus the labels' log probability, under the softmax of `(time, B, K)`.

    Rows of `labels` end in negative padding, and may be empty. Frames from `input_lengths` on are
    ignored. Labels that no path gives cost infinity, with a gradient of zero.
    """
    expect = Expect("ctc")
    x = expect("activations", activations, "time B K")
    labels = expect("labels", labels, "B L", integer=True)
    frames = _frames(expect, input_lengths)
    examples = ops.arange(x.shape[1])
    logs = ops.logsoftmax(ops.gate(frames[:, :, None], x))
    classes = pad(ops.maximum(labels, 0), [(0, 0), (1, 0)])  # The blank comes before the labels.
    emitted = logs[:, examples[:, None], classes]
    emitted = ops.switch(emitted < NEVER, NEVER, emitted)
    may_skip_blank = ops.neq(classes, _previous(classes))
    labels_given = ops.arange(classes.shape[1])

    def step(
        on_label: Variable, on_blank: Variable, emitted: Variable, counts: Variable
    ) -> list[Variable]:
        """Advance the forward algorithm by one frame, for the examples in which that `counts`.

        Column `j` of a state is the log probability of the paths that have given `j` labels: those
        that are still on the last label, or those that are on a blank after it.
        """
        skipping = ops.switch(may_skip_blank, _previous(on_label, NEVER), NEVER)
        has_label = labels_given > 0
        arriving = _log_of_sum(on_label, _previous(on_blank, NEVER), skipping)
        new_on_label = ops.switch(has_label, arriving + emitted, NEVER)
        new_on_blank = _log_of_sum(on_blank, on_label) + emitted[:, :1]
        return [
            ops.switch(counts[:, None], new_on_label, on_label),
            ops.switch(counts[:, None], new_on_blank, on_blank),
        ]

    never = ops.alloc(ops.cast(NEVER, x.dtype), *classes.shape)
    before_any_label = ops.switch(labels_given > 0, never, 0)
    states = ops.recur(step, [never, before_any_label], [emitted, frames])
    complete = [state[examples, (labels >= 0).sum(1)] for state in states]
    total = _log_of_sum(*complete)
    return ops.switch(total < NEVER / 2, math.inf, -total)


def best_path(activations: TensorLike, input_lengths: TensorLike) -> Variable:
    """Decode greedily: take each frame's most likely class, and drop repeats and blanks.

    The activations are `(time, B, K)`. The result is `(B, time)`, and its rows are padded with -1.
    """
    expect = Expect("best_path")
    path = expect("activations", activations, "time B K").argmax(2).T
    path = ops.gate(_frames(expect, input_lengths).T, path)
    kept = (path > 0) & ops.neq(path, _previous(path))
    B, time = expect["B time"]
    places = ops.switch(kept, ops.cumsum(kept, 1) - 1, time)  # The others go to a spare column.
    empty = ops.alloc(ops.cast(-1, "int64"), B, time + 1)
    return ops.set_subtensor(empty[ops.arange(B)[:, None], places], path)[:, :time]
