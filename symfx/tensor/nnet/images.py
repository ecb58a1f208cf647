"""Pooling, normalisation and sampling of images `(B, C, H, W)`."""

from __future__ import annotations

import math
from typing import Any

from symfx import ops
from symfx.graph import Variable
from symfx.tensor.arranging import pad, repeat
from symfx.tensor.expecting import Expect
from symfx.util.checks import check_integer


def inside(expect: Expect, sizes: Any) -> Variable:
    """`(B, 1, H, W)`: whether each cell lies within its image."""
    sizes = ops.shape_padright(expect("sizes", sizes, "B 2", integer=True), 3)
    rows, columns = map(ops.arange, expect["H W"])
    return (rows[:, None] < sizes[:, 0]) & (columns < sizes[:, 1])


def mask_images(x: Any, sizes: Any, fill: Any = 0.0) -> Variable:
    """`fill` outside each image's (height, width) in `sizes`. Those cells get no gradient."""
    expect = Expect("mask_images")
    x = expect("x", x, "B C H W")
    return ops.switch(inside(expect, sizes), x, ops.cast(fill, x.dtype))


def prob_max_pool_2d(z: Any, ws: Any, top_down: Any = None) -> tuple[Variable, Variable]:
    """`(p, h)` of Lee et al.: `h = exp(z) / (exp(-top_down) + the window's sum of exp(z))`, and
    `p` is each window's sum of `h`. A last, partial window uses the cells it has."""
    expect = Expect("prob_max_pool_2d")
    z, (high, wide) = expect("z", z, "B C H W"), ops.per_axis("ws", ws, 2, 1)

    def spread(pooled: Variable) -> Variable:
        return repeat(repeat(pooled, high, 2), wide, 3)[:, :, : z.shape[2], : z.shape[3]]

    top = ops.pool_2d(z, ws)
    expect("the pooled z", top, "B C Ho Wo")
    off = ops.cast(0, z.dtype) if top_down is None else -expect("top_down", top_down, "B C Ho Wo")
    shift = ops.zero_grad(ops.maximum(top, off))
    weights = ops.exp(z - spread(shift))
    on = ops.pool_2d(weights, ws, mode="sum")
    total = on + ops.exp(off - shift)
    return on / total, weights / spread(total)


def fractional_max_pool_2d(x: Any, rows: Any, cols: Any, fill: Any = 0.0) -> Variable:
    """Graham's pooling. `rows (B, Ho)` and `cols (B, Wo)` hold each example's window ends.

    A window runs from the end before it, or 0, to its own, both included. Ends advance by 1 or 2,
    and trailing ones of -1 give `fill`. The gradient goes to a window's first maximum.
    """
    expect = Expect("fractional_max_pool_2d")
    x = expect("x", x, "B C H W")
    ends = expect("rows", rows, "B Ho", True), expect("cols", cols, "B Wo", True)
    starts = (ops.maximum(pad(end, [(0, 0), (1, 0)])[:, :-1], 0) for end in ends)
    down, across = (
        ops.minimum(start[..., None] + ops.arange(3), ops.maximum(end, 0)[..., None])
        for start, end in zip(starts, ends, strict=True)
    )
    example = ops.shape_padright(ops.arange(x.shape[0]), 4)
    cells = x[example, :, down[:, :, None, :, None], across[:, None, :, None, :]]
    cells = ops.reshape(cells.transpose(0, 5, 1, 2, 3, 4), [*expect["B C Ho Wo"], 9])
    best = ops.gate(ops.eq(cells.argmax(-1, keepdims=True), ops.arange(9)), cells).sum(-1)
    exists = (ends[0] >= 0)[:, None, :, None] & (ends[1] >= 0)[:, None, None, :]
    return ops.switch(exists, best, ops.cast(fill, x.dtype))


def cross_map_norm(
    x: Any, size: int, alpha: Any, beta: Any, k: Any = 1.0, blocked: bool = False
) -> Variable:
    """`x * (k + alpha * sum(x**2)) ** -beta`. For channel `c`, the sum is over the `size` channels
    from `c - size // 2`, or if `blocked` from `c - c % size`, that exist."""
    check_integer("cross_map_norm's size", size, 1, 2**31)
    x = Expect("cross_map_norm")("x", x, "B C H W")
    if blocked:
        sums = repeat(ops.pool_3d(ops.sqr(x), (size, 1, 1), mode="sum"), size, 1)
    else:
        sums = ops.pool_3d(ops.sqr(x), (size, 1, 1), True, 1, (size // 2, 0, 0), "sum")
    k, alpha, beta = (ops.cast(number, x.dtype) for number in (k, alpha, beta))
    return x * ops.exp(ops.log(k + alpha * sums[:, : x.shape[1]]) * -beta)


def sample_boxes(fmap: Any, boxes: Any, grid: int) -> Variable:
    """DeNet's sampling: `(B, grid * grid * C + 2, S1, S2)` from `boxes (B, S1, S2, 4)`.

    A box is x0, y0, x1, y1, as shares of the image, and gets no gradient. Point `(i, j)` reads the
    nearest cell into the channels from `(i * grid + j) * C`. The last two are the height and width.
    """
    check_integer("sample_boxes' grid", grid, 2, math.isqrt(2**31))
    expect = Expect("sample_boxes")
    fmap, boxes = expect("fmap", fmap, "B C H W"), expect("boxes", boxes, "B S T 4")
    B, C, H, W, *places = expect["B C H W S T"]
    x0, y0, x1, y1 = (ops.zero_grad(boxes)[:, None, :, :, k] for k in range(4))

    def cells(low: Variable, high: Variable, n: Variable) -> Variable:
        at = n * (low + ops.shape_padright(ops.arange(grid), 2) * (high - low) / (grid - 1))
        return ops.round(ops.clip(at, 0, n - 1), "half_away_from_zero").astype("int64")

    example = ops.shape_padright(ops.arange(B), 4)
    points = fmap[example, :, cells(y0, y1, H)[:, :, None], cells(x0, x1, W)[:, None]]
    points = ops.reshape(points.transpose(0, 1, 2, 5, 3, 4), [B, grid * grid * C, *places])
    return ops.concatenate([points, *(side.astype(fmap.dtype) for side in (y1 - y0, x1 - x0))], 1)
