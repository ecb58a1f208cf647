"""Recurrent layers. Sequences are `(time, batch, features)`, and already hold the input's product.

`mask` is `(time, batch)`: where it is 0, a step outputs 0 and leaves the states as they were.
States start at 0, unless they are given as `(batch, n)` or `(n,)`.
"""

from __future__ import annotations

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.tensor import flip, pad
from symfx.tensor.expecting import Expect
from symfx.tensor.nnet.images import inside
from symfx.util import dtypes


def _blocks(z: Variable, count: int) -> list[Variable]:
    """Cut the last axis into `count` equal parts."""
    n = z.shape[-1] // count
    return [z[..., k * n : (k + 1) * n] for k in range(count)]


def _masked(mask: Variable | None, value: Variable, otherwise: TensorLike) -> Variable:
    """The rows of `value`, with those of `otherwise` where the mask is 0."""
    return value if mask is None else ops.switch(ops.shape_padright(mask), value, otherwise)


def _initial_state(
    expect: Expect, name: str, state: TensorLike | None, *inputs: Variable
) -> Variable:
    """A state `(B, n)` before the first step, in the common dtype of the layer's inputs."""
    dtype = dtypes.promote(x.dtype for x in inputs)
    if state is None:
        return ops.zeros(expect["B n"], dtype)
    state = expect(name, state, "n" if as_variable(state).ndim == 1 else "B n")
    return ops.broadcast_to(state.astype(dtype), expect["B n"])


def _with_mask(
    expect: Expect, sequences: list[Variable], mask: TensorLike | None
) -> list[Variable]:
    """The sequences that a loop reads. The mask, if there is one, is the last."""
    if mask is None:
        return sequences
    return [*sequences, expect("mask", mask, "time B")]


def _cell(z: Variable, c: Variable, mask: Variable | None) -> tuple[Variable, Variable]:
    """Compute `lstm_cell` from arguments that have been checked."""
    z = _masked(mask, z, 0)  # Otherwise, NaN in a masked step would reach the gradients.
    i, f, o, g = _blocks(z, 4)
    new_c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    h = ops.sigmoid(o) * ops.tanh(new_c)
    return _masked(mask, h, 0), _masked(mask, new_c, c)


def lstm_cell(
    z: TensorLike, c: TensorLike, mask: TensorLike | None = None
) -> tuple[Variable, Variable]:
    """One step of an LSTM, which returns `(h, c')`. `z` is `(B, 4n)`, in blocks i, f, o and g.

    `c' = sigmoid(f) * c + sigmoid(i) * tanh(g)`, and `h = sigmoid(o) * tanh(c')`. Where `mask (B,)`
    is 0, `h` is 0 and `c` stays.
    """
    expect = Expect("lstm_cell")
    c = expect("c", c, "B n")
    z = expect("z", z, "B 4n")
    return _cell(z, c, None if mask is None else expect("mask", mask, "B"))


def lstm(
    z: TensorLike,
    V: TensorLike,
    h0: TensorLike | None = None,
    c0: TensorLike | None = None,
    mask: TensorLike | None = None,
    reverse: bool = False,
) -> tuple[Variable, Variable, Variable]:
    """An LSTM layer, which applies `lstm_cell` to `z[t] + h @ V` in each step of `z (time, B, 4n)`.

    It returns `(y, h, c)`: the outputs, and the last states. `y` is in the order of `z`, even if
    `reverse` visits the last step first. Where `mask (time, B)` is 0, `y` is 0 and the states stay.
    """
    expect = Expect("lstm")
    V = expect("V", V, "n 4n")
    z = expect("z", z, "time B 4n")

    def step(h: Variable, c: Variable, z: Variable, mask: Variable | None = None) -> list[Variable]:
        y, c = _cell(z + ops.dot(h, V), c, mask)
        return [_masked(mask, y, h), c, y]

    h0 = _initial_state(expect, "h0", h0, z, V)
    c0 = _initial_state(expect, "c0", c0, z, V)
    h, c, y = ops.recur(step, [h0, c0], _with_mask(expect, [z], mask), reverse)
    return y, h, c


def blstm(
    z_f: TensorLike,
    z_b: TensorLike,
    V_f: TensorLike,
    V_b: TensorLike,
    c0_f: TensorLike | None = None,
    c0_b: TensorLike | None = None,
    mask: TensorLike | None = None,
) -> tuple[Variable, Variable]:
    """A bidirectional LSTM: `(y, c)` of a forward and a reverse `lstm`, joined on the last axis."""
    y_f, _, c_f = lstm(z_f, V_f, c0=c0_f, mask=mask)
    y_b, _, c_b = lstm(z_b, V_b, c0=c0_b, mask=mask, reverse=True)
    return ops.concatenate([y_f, y_b], -1), ops.concatenate([c_f, c_b], -1)


def gru(
    x_h: TensorLike,
    x_u: TensorLike,
    x_r: TensorLike,
    W_h: TensorLike,
    W_u: TensorLike,
    W_r: TensorLike,
    h0: TensorLike | None = None,
    mask: TensorLike | None = None,
) -> tuple[Variable, Variable]:
    """A layer of Cho's gated recurrent units. It returns `(y, h)`: the outputs, and the last state.

    `h' = u * tanh(x_h + (r * h) @ W_h) + (1 - u) * h`, with `u = sigmoid(x_u + h @ W_u)` and `r`
    likewise. Each `x` is `(time, B, n)`. Where `mask (time, B)` is 0, `y` is 0 and the state stays.
    """
    expect = Expect("gru")
    x_h = expect("x_h", x_h, "time B n")
    x_u = expect("x_u", x_u, "time B n")
    x_r = expect("x_r", x_r, "time B n")
    W_h = expect("W_h", W_h, "n n")
    W_u = expect("W_u", W_u, "n n")
    W_r = expect("W_r", W_r, "n n")

    def step(
        h: Variable, x_h: Variable, x_u: Variable, x_r: Variable, mask: Variable | None = None
    ) -> list[Variable]:
        x_h, x_u, x_r = (_masked(mask, x, 0) for x in (x_h, x_u, x_r))
        u = ops.sigmoid(x_u + ops.dot(h, W_u))
        r = ops.sigmoid(x_r + ops.dot(h, W_r))
        new_h = u * ops.tanh(x_h + ops.dot(r * h, W_h)) + (1 - u) * h
        return [_masked(mask, new_h, h), _masked(mask, new_h, 0)]

    h0 = _initial_state(expect, "h0", h0, x_h, x_u, x_r, W_h, W_u, W_r)
    h, y = ops.recur(step, [h0], _with_mask(expect, [x_h, x_u, x_r], mask))
    return y, h


def _flip_directions(x: Variable) -> Variable:
    """Flip each direction of `(D, ..., H, W)` so that it starts at the top left, or back."""
    direction = ops.shape_padright(ops.arange(x.shape[0]), x.ndim - 1)
    starts_right = direction % 2
    x = ops.switch(starts_right, flip(x, -1), x)
    starts_below = direction // 2
    return ops.switch(starts_below, flip(x, -2), x)


def lstm_2d(
    x: TensorLike,
    W: TensorLike,
    V_h: TensorLike,
    V_v: TensorLike,
    b: TensorLike,
    sizes: TensorLike | None = None,
) -> Variable:
    """A 2-D LSTM (Voigtlaender et al.), from images `(B, C, H, W)` to `(D, B, n, H, W)`.

    Its `D` directions, which are 1, 2 or 4, start at the top left, top right, bottom left and
    bottom right. `W` is `(D, C, 5n)`, `V_h` and `V_v` are `(D, n, 5n)`, and `b` is `(D, 5n)`, with
    the blocks i, f, l, o and g. The cell is
    `c = sigmoid(f) * (sigmoid(l) * c_ver + (1 - sigmoid(l)) * c_hor) + sigmoid(i) * tanh(g)`.
    Outside `sizes`, which holds each image's height and width, `h = c = 0`.
    """
    expect = Expect("lstm_2d")
    x = expect("x", x, "B C H W")
    V_h = expect("V_h", V_h, "D n 5n")
    V_v = expect("V_v", V_v, "D n 5n")
    W = expect("W", W, "D C 5n")
    b = expect("b", b, "D 5n")
    D, B, height, width, n = expect["D B H W n"]
    # This is a shape error unless D is 1, 2 or 4.
    allowed_D = ops.switch(ops.eq(D, 1) | ops.eq(D, 2), D, 4)
    D = ops.specify_shape(b, [allowed_D, 5 * n]).shape[0]
    valid = ops.ones([B, 1, height, width], "bool") if sizes is None else inside(expect, sizes)

    # A cell needs only those to its left and above it, so each step computes one antidiagonal.
    # `columns[t, i]` is where step `t` crosses row `i`, which may be off the image.
    rows = ops.arange(height)
    steps = ops.arange(ops.maximum(height + width - 1, 0))
    columns = ops.shape_padright(steps) - rows

    def antidiagonals(images: Variable) -> Variable:
        """Rearrange images into the sequence `(steps, D, B, H, channels)`."""
        flipped = _flip_directions(ops.broadcast_to(images, [D, *images.shape]))
        return flipped[..., rows, ops.clip(columns, 0, width - 1)].transpose(3, 0, 1, 4, 2)

    def times(state: Variable, weights: Variable) -> Variable:
        """Multiply each direction's cells by its own weights."""
        return ops.Dot()(ops.reshape(state, [D, B * height, state.shape[-1]]), weights)

    def from_above(state: Variable) -> Variable:
        return pad(state, [(0, 0), (0, 0), (1, 0), (0, 0)])[:, :, :-1]

    def step(h: Variable, c: Variable, pixels: Variable, exists: Variable) -> list[Variable]:
        h_above = from_above(h)
        c_above = from_above(c)
        z = times(pixels, W) + times(h, V_h) + times(h_above, V_v) + b[:, None]
        *gates, g = _blocks(ops.reshape(z, [D, B, height, 5 * n]), 5)
        i, f, share, o = map(ops.sigmoid, gates)
        c = ops.gate(exists, f * (share * c_above + (1 - share) * c) + i * ops.tanh(g))
        h = o * ops.tanh(c)
        return [h, c, h]

    on_image = ((columns >= 0) & (columns < width))[:, None, None, :, None]
    dtype = dtypes.promote(operand.dtype for operand in (x, W, V_h, V_v, b))
    zeros = ops.zeros([D, B, height, n], dtype)
    pixels = antidiagonals(ops.gate(valid, x))
    exists = antidiagonals(valid) & on_image
    _, _, outputs = ops.recur(step, [zeros, zeros], [pixels, exists])

    # The cell in row i and column j was computed in step i + j.
    outputs = outputs.transpose(1, 2, 4, 0, 3)
    return _flip_directions(outputs[..., rows[:, None] + ops.arange(width), rows[:, None]])
