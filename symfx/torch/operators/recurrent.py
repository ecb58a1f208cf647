"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, each as a loop for each layer and direction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from symfx import ops
from symfx.graph import Variable
from symfx.tensor import arranging
from symfx.tensor.random import RandomStreams
from symfx.torch.operators.products import linear
from symfx.torch.operators.random import dropout
from symfx.torch.operators.table import RuleTable
from symfx.torch.sizes import fixed

table = RuleTable()

Cell = Callable[..., list[Variable]]
"""Gives the next states, from the products of the input and of the first state, and from the states."""


class Direction(NamedTuple):
    """The parameters of one layer in one direction, in PyTorch's order."""

    input_weight: Variable
    state_weight: Variable
    input_bias: Variable | None = None
    state_bias: Variable | None = None
    projection: Variable | None = None


def _gates(z: Variable, count: int) -> list[Variable]:
    return arranging.split(z, [z.shape[-1] // count] * count, count, axis=-1)


def _lstm(of_input: Variable, of_state: Variable, h: Variable, c: Variable) -> list[Variable]:
    i, f, g, o = _gates(of_input + of_state, 4)
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return [ops.sigmoid(o) * ops.tanh(c), c]


def _gru(of_input: Variable, of_state: Variable, h: Variable) -> list[Variable]:
    input_r, input_z, input_n = _gates(of_input, 3)
    state_r, state_z, state_n = _gates(of_state, 3)
    n = ops.tanh(input_n + ops.sigmoid(input_r + state_r) * state_n)
    return [n + ops.sigmoid(input_z + state_z) * (h - n)]


def _run(
    cell: Cell, x: Variable, states: Sequence[Variable], own: Direction, reverse: bool
) -> list[Variable]:
    """Run one direction of one layer, and return its last states and then its outputs."""

    def step(*values: Variable) -> list[Variable]:
        *old, of_input = values
        h, *others = cell(of_input, linear(old[0], own.state_weight, own.state_bias), *old)
        if own.projection is not None:
            h = linear(h, own.projection, None)
        return [h, *others, h]

    return ops.recur(step, states, [linear(x, own.input_weight, own.input_bias)], reverse)


def _layers(
    cell: Cell,
    x: Variable,
    initial: Variable | Sequence[Variable],
    params: Sequence[Variable],
    has_biases: bool,
    layers: int,
    p: float,
    is_training: bool,
    is_bidirectional: bool,
    has_batch_first: bool,
    *,
    rng: RandomStreams,
) -> list[Variable]:
    """It gives the last layer's outputs, and then each last state of all layers and directions."""
    initial = [initial] if isinstance(initial, Variable) else initial
    directions = [False, True] if is_bidirectional else [False]
    count = len(params) // (fixed(layers) * len(directions))
    x = x.swapaxes(0, 1) if has_batch_first else x
    last: list[list[Variable]] = []
    for layer in range(layers):
        x = dropout(x, p, is_training and layer > 0, rng=rng)
        outputs = []
        for reverse in directions:
            number = len(last)
            own = params[number * count : (number + 1) * count]
            parts = own if has_biases else [*own[:2], None, None, *own[2:]]
            *states, y = _run(cell, x, [s[number] for s in initial], Direction(*parts), reverse)
            last.append(states)
            outputs.append(y)
        x = ops.concatenate(outputs, -1) if is_bidirectional else outputs[0]
    x = x.swapaxes(0, 1) if has_batch_first else x
    return [x, *map(ops.stack, zip(*last, strict=True))]


CELLS: dict[str, Cell] = {
    "lstm.input": _lstm,
    "gru.input": _gru,
    "rnn_tanh.input": lambda of_input, of_state, h: [ops.tanh(of_input + of_state)],
    "rnn_relu.input": lambda of_input, of_state, h: [ops.maximum(0, of_input + of_state)],
}
for _name, _cell in CELLS.items():
    table(_name)(functools.partial(_layers, _cell))
