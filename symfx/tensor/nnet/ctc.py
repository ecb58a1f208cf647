"""Connectionist temporal classification (Graves et al. 2006). Class 0 is the blank."""

from __future__ import annotations

import math
from typing import Any

from symfx import ops
from symfx.graph import Variable
from symfx.tensor.arranging import pad
from symfx.tensor.expecting import Expect

__all__ = ["best_path", "ctc"]

NEVER = -1e30  # stands for the logarithm of 0, which would give NaN gradients


def _frames(expect: Expect, input_lengths: Any) -> Variable:
    """`(time, B)`: which frames count. A length beyond the activations is an IndexError."""
    (time,), lengths = expect["time"], expect("input_lengths", input_lengths, "B", integer=True)
    return ops.arange(time)[:, None] < ops.arange(time + 1)[ops.maximum(lengths, 0)]


def _log_of_sum(*logs: Variable) -> Variable:
    top = ops.zero_grad(ops.maximum(ops.maximum(*logs[:2]), logs[-1]))
    return ops.log(ops.add_all(*(ops.exp(x - top) for x in logs))) + top


def ctc(activations: Any, labels: Any, input_lengths: Any) -> Variable:
    """`(B,)`: minus the log probability of the labels, under the softmax of `(time, B, K)`.

    Rows of `labels` end in negative padding, and may be empty. Frames from `input_lengths` on are
    ignored. Labels that no path gives cost infinity, with a gradient of zero.
    """
    expect = Expect("ctc")
    x, labels = (
        expect("activations", activations, "time B K"),
        expect("labels", labels, "B L", True),
    )
    frames, examples = _frames(expect, input_lengths), ops.arange(x.shape[1])
    logs = ops.logsoftmax(ops.gate(frames[:, :, None], x))
    classes = pad(ops.maximum(labels, 0), [(0, 0), (1, 0)])  # the blank, then each label
    emitted = logs[:, examples[:, None], classes]
    emitted = ops.switch(emitted < NEVER, NEVER, emitted)
    differs = ops.neq(classes, pad(classes, [(0, 0), (1, 0)])[:, :-1])

    def earlier(states: Variable) -> Variable:
        return pad(states, [(0, 0), (1, 0)], constant_values=NEVER)[:, :-1]

    def step(on: Variable, after: Variable, emitted: Variable, counts: Variable) -> list[Variable]:
        """Of the paths that have given `j` labels: those still on the last, and those on a blank."""
        skipping = ops.switch(differs, earlier(on), NEVER)
        new_on = ops.switch(places > 0, _log_of_sum(on, earlier(after), skipping) + emitted, NEVER)
        new_after = _log_of_sum(after, on) + emitted[:, :1]
        return [ops.switch(counts[:, None], *pair) for pair in ((new_on, on), (new_after, after))]

    places, never = (
        ops.arange(classes.shape[1]),
        ops.alloc(ops.cast(NEVER, x.dtype), *classes.shape),
    )
    ends = ops.recur(step, [never, ops.switch(places > 0, never, 0)], [emitted, frames])
    total = _log_of_sum(*(states[examples, (labels >= 0).sum(1)] for states in ends))
    return ops.switch(total < NEVER / 2, math.inf, -total)


def best_path(activations: Any, input_lengths: Any) -> Variable:
    """`(B, time)`: each frame's most likely class, without repeats and blanks, and then -1."""
    expect = Expect("best_path")
    path = expect("activations", activations, "time B K").argmax(2).T
    path = ops.gate(_frames(expect, input_lengths).T, path)
    kept = (path > 0) & ops.neq(path, pad(path, [(0, 0), (1, 0)])[:, :-1])
    B, time = expect["B time"]
    places = ops.switch(kept, ops.cumsum(kept, 1) - 1, time)  # the others go to a spare one
    empty = ops.alloc(ops.cast(-1, "int64"), B, time + 1)
    return ops.set_subtensor(empty[ops.arange(B)[:, None], places], path)[:, :time]
