"""Recurrent layers. Sequences are `(time, batch, features)`, and already hold the input's product.

`mask` is `(time, batch)`: where it is 0, a step outputs 0 and leaves the states as they were.
States start at 0, unless they are given as `(batch, n)` or `(n,)`.
"""

from __future__ import annotations

from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.tensor import flip, pad
from symfx.tensor.expecting import Expect
from symfx.tensor.nnet.images import inside
from symfx.util import dtypes


def _blocks(z: Variable, count: int) -> list[Variable]:
    n = z.shape[-1] // count
    return [z[..., k * n : (k + 1) * n] for k in range(count)]


def _kept(mask: Variable | None, new: Variable, old: Any) -> Variable:
    return new if mask is None else ops.switch(ops.shape_padright(mask), new, old)


def _start(expect: Expect, name: str, state: Any, *inputs: Variable) -> Variable:
    dtype = dtypes.promote(x.dtype for x in inputs)
    if state is None:
        return ops.zeros(expect["B n"], dtype)
    state = expect(name, state, "n" if as_variable(state).ndim == 1 else "B n")
    return ops.broadcast_to(state.astype(dtype), expect["B n"])


def _masks(expect: Expect, mask: Any) -> list[Variable]:
    return [] if mask is None else [expect("mask", mask, "time B")]


def _cell(z: Variable, c: Variable, mask: Variable | None) -> tuple[Variable, Variable]:
    i, f, o, g = _blocks(_kept(mask, z, 0), 4)  # so that NaN in a masked step reaches no gradient
    new = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return _kept(mask, ops.sigmoid(o) * ops.tanh(new), 0), _kept(mask, new, c)


def lstm_cell(z: Any, c: Any, mask: Any = None) -> tuple[Variable, Variable]:
    """`(h, c')` of one step. `z` is `(B, 4n)`, with the blocks i, f, o and g.

    `c' = sigmoid(f) * c + sigmoid(i) * tanh(g)`, and `h = sigmoid(o) * tanh(c')`.
    """
    expect = Expect("lstm_cell")
    c, z = expect("c", c, "B n"), expect("z", z, "B 4n")
    return _cell(z, c, None if mask is None else expect("mask", mask, "B"))


def lstm(
    z: Any, V: Any, h0: Any = None, c0: Any = None, mask: Any = None, reverse: bool = False
) -> tuple[Variable, Variable, Variable]:
    """`(y, h, c)`: the outputs of `lstm_cell` on `z[t] + h @ V`, and the last states.

    `y` is in the order of `z`, even if `reverse` visits the last step first.
    """
    expect = Expect("lstm")
    V, z = expect("V", V, "n 4n"), expect("z", z, "time B 4n")

    def step(h: Variable, c: Variable, z: Variable, mask: Variable | None = None) -> list[Variable]:
        y, c = _cell(z + ops.dot(h, V), c, mask)
        return [_kept(mask, y, h), c, y]

    states = [_start(expect, name, state, z, V) for name, state in (("h0", h0), ("c0", c0))]
    h, c, y = ops.recur(step, states, [z, *_masks(expect, mask)], reverse)
    return y, h, c


def blstm(
    z_f: Any, z_b: Any, V_f: Any, V_b: Any, c0_f: Any = None, c0_b: Any = None, mask: Any = None
) -> tuple[Variable, Variable]:
    """`(y, c)` of a forward and a reversed `lstm`, joined on the last axis."""
    y_f, _, c_f = lstm(z_f, V_f, None, c0_f, mask)
    y_b, _, c_b = lstm(z_b, V_b, None, c0_b, mask, reverse=True)
    return ops.concatenate([y_f, y_b], -1), ops.concatenate([c_f, c_b], -1)


def gru(
    x_h: Any, x_u: Any, x_r: Any, W_h: Any, W_u: Any, W_r: Any, h0: Any = None, mask: Any = None
) -> tuple[Variable, Variable]:
    """`(y, h)` of Cho's unit: `h' = u * tanh(x_h + (r * h) @ W_h) + (1 - u) * h`.

    `u = sigmoid(x_u + h @ W_u)`, and `r` likewise.
    """
    expect = Expect("gru")
    xs = [expect(f"x_{k}", x, "time B n") for k, x in zip("hur", (x_h, x_u, x_r), strict=True)]
    W_h, W_u, W_r = (
        expect(f"W_{k}", W, "n n") for k, W in zip("hur", (W_h, W_u, W_r), strict=True)
    )

    def step(h: Variable, *rows: Variable) -> list[Variable]:
        mask = rows[3] if rows[3:] else None
        x_h, x_u, x_r = (_kept(mask, x, 0) for x in rows[:3])
        u, r = ops.sigmoid(x_u + ops.dot(h, W_u)), ops.sigmoid(x_r + ops.dot(h, W_r))
        new = u * ops.tanh(x_h + ops.dot(r * h, W_h)) + (1 - u) * h
        return [_kept(mask, new, h), _kept(mask, new, 0)]

    start = _start(expect, "h0", h0, *xs, W_h, W_u, W_r)
    h, y = ops.recur(step, [start], [*xs, *_masks(expect, mask)])
    return y, h


def _turned(x: Variable) -> Variable:
    """`(D, ..., H, W)`, with each direction flipped so that it starts at the top left."""
    direction = ops.shape_padright(ops.arange(x.shape[0]), x.ndim - 1)
    x = ops.switch(direction % 2, flip(x, -1), x)
    return ops.switch(direction // 2, flip(x, -2), x)


def lstm_2d(x: Any, W: Any, V_h: Any, V_v: Any, b: Any, sizes: Any = None) -> Variable:
    """`(D, B, n, H, W)` from images `(B, C, H, W)`, in 1, 2 or 4 directions (Voigtlaender et al.).

    They start at the top left, top right, bottom left and bottom right. `W` is `(D, C, 5n)`, `V_h`
    and `V_v` are `(D, n, 5n)`, and `b` is `(D, 5n)`, with the blocks i, f, l, o and g. The cell is
    `c = sigmoid(f) * (sigmoid(l) * c_ver + (1 - sigmoid(l)) * c_hor) + sigmoid(i) * tanh(g)`.
    Outside `sizes`, which holds each image's height and width, `h = c = 0`.
    """
    expect = Expect("lstm_2d")
    x, V_h, V_v = (
        expect("x", x, "B C H W"),
        expect("V_h", V_h, "D n 5n"),
        expect("V_v", V_v, "D n 5n"),
    )
    W, b = expect("W", W, "D C 5n"), expect("b", b, "D 5n")
    D, B, C, height, width, n = expect["D B C H W n"]
    D = ops.specify_shape(b, [ops.switch(ops.eq(D, 1) | ops.eq(D, 2), D, 4), 5 * n]).shape[0]
    valid = ops.ones([B, 1, height, width], "bool") if sizes is None else inside(expect, sizes)
    rows = ops.arange(height)
    columns = ops.shape_padright(ops.arange(ops.maximum(height + width - 1, 0))) - rows

    def diagonals(images: Variable) -> Variable:
        """`(diagonals, D, B, H, channels)`."""
        turned = _turned(ops.broadcast_to(images, [D, *images.shape]))
        return turned[..., rows, ops.clip(columns, 0, width - 1)].transpose(3, 0, 1, 4, 2)

    def times(state: Variable, weights: Variable) -> Variable:
        return ops.Dot()(ops.reshape(state, [D, B * height, state.shape[-1]]), weights)

    def step(h: Variable, c: Variable, pixels: Variable, exists: Variable) -> list[Variable]:
        h_above, c_above = (pad(s, [(0, 0), (0, 0), (1, 0), (0, 0)])[:, :, :-1] for s in (h, c))
        z = times(pixels, W) + times(h, V_h) + times(h_above, V_v) + b[:, None]
        *gates, g = _blocks(ops.reshape(z, [D, B, height, 5 * n]), 5)
        i, f, share, o = map(ops.sigmoid, gates)
        c = ops.gate(exists, f * (share * c_above + (1 - share) * c) + i * ops.tanh(g))
        h = o * ops.tanh(c)
        return [h, c, h]

    on_image = ((columns >= 0) & (columns < width))[:, None, None, :, None]
    start = ops.zeros([D, B, height, n], dtypes.promote(t.dtype for t in (x, W, V_h, V_v, b)))
    sequences = [diagonals(ops.gate(valid, x)), diagonals(valid) & on_image]
    hs = ops.recur(step, [start, start], sequences)[2].transpose(1, 2, 4, 0, 3)
    return _turned(hs[..., rows[:, None] + ops.arange(width), rows[:, None]])
