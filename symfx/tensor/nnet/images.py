"""Pooling, normalisation and sampling of images `(B, C, H, W)`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from symfx import ops
from symfx.graph import TensorLike, Variable
from symfx.ops import rounds_once
from symfx.tensor.arranging import pad, repeat
from symfx.tensor.expecting import Expect
from symfx.util.checks import check_integer

WIDEST_WINDOW = 3
"""A window of fractional pooling has up to this many cells along an axis, with both its ends."""


def inside(expect: Expect, sizes: TensorLike) -> Variable:
    """A mask `(B, 1, H, W)` of the cells within each image's (height, width) in `sizes`."""
    sizes = ops.shape_padright(expect("sizes", sizes, "B 2", integer=True), 3)
    rows, columns = map(ops.arange, expect["H W"])
    return (rows[:, None] < sizes[:, 0]) & (columns < sizes[:, 1])


def mask_images(x: TensorLike, sizes: TensorLike, fill: TensorLike = 0.0) -> Variable:
    """Put `fill` outside each image's (height, width) in `sizes`. Those cells get no gradient."""
    expect = Expect("mask_images")
    x = expect("x", x, "B C H W")
    return ops.switch(inside(expect, sizes), x, ops.cast(fill, x.dtype))


@rounds_once
def prob_max_pool_2d(
    z: TensorLike, ws: int | Sequence[int], top_down: TensorLike | None = None
) -> tuple[Variable, Variable]:
    """Probabilistic max pooling (Lee et al.), in windows of size `ws`. It returns `(p, h)`.

    `h = exp(z) / (exp(-top_down) + the window's sum of exp(z))`, and `p` is each window's sum of
    `h`. A last, partial window uses the cells it has.
    """
    expect = Expect("prob_max_pool_2d")
    z = ops.as_float(expect("z", z, "B C H W"))
    height, width = ops.per_axis("ws", ws, 2, 1)

    def unpooled(pooled: Variable) -> Variable:
        """Give each cell the value of its window."""
        return repeat(repeat(pooled, height, 2), width, 3)[:, :, : z.shape[2], : z.shape[3]]

    largest = ops.pool_2d(z, ws)
    expect("the pooled z", largest, "B C Ho Wo")
    # Each window is a softmax over its cells, and one more outcome in which all of them are off.
    off = ops.cast(0, z.dtype)
    if top_down is not None:
        off = -ops.as_float(expect("top_down", top_down, "B C Ho Wo"))
    shift = ops.zero_grad(ops.maximum(largest, off))
    weights = ops.exp(z - unpooled(shift))
    on = ops.pool_2d(weights, ws, mode="sum")
    total = on + ops.exp(off - shift)
    return on / total, weights / unpooled(total)


def _window_indices(ends: Variable) -> Variable:
    """The cells of each fractional window along one axis. A short one repeats its end."""
    starts = ops.maximum(pad(ends, [(0, 0), (1, 0)])[:, :-1], 0)
    indices = starts[..., None] + ops.arange(WIDEST_WINDOW)
    return ops.minimum(indices, ops.maximum(ends, 0)[..., None])


def fractional_max_pool_2d(
    x: TensorLike, rows: TensorLike, cols: TensorLike, fill: TensorLike = 0.0
) -> Variable:
    """Fractional max pooling (Graham). `rows (B, Ho)` and `cols (B, Wo)` hold the windows' ends.

    A window runs from the end before it, or 0, to its own, both included. Ends advance by 1 or 2,
    and trailing ones of -1 give `fill`. The gradient goes to a window's first maximum.
    """
    expect = Expect("fractional_max_pool_2d")
    x = expect("x", x, "B C H W")
    rows = expect("rows", rows, "B Ho", integer=True)
    cols = expect("cols", cols, "B Wo", integer=True)
    down = _window_indices(rows)
    across = _window_indices(cols)
    example = ops.shape_padright(ops.arange(x.shape[0]), 4)
    cells = x[example, :, down[:, :, None, :, None], across[:, None, :, None, :]]

    # Indexing put the channels last. They go back to axis 1, and each window becomes one axis.
    area = WIDEST_WINDOW**2
    cells = ops.reshape(cells.transpose(0, 5, 1, 2, 3, 4), [*expect["B C Ho Wo"], area])
    is_first_maximum = ops.eq(cells.argmax(-1, keepdims=True), ops.arange(area))
    maxima = ops.gate(is_first_maximum, cells).sum(-1)
    exists = (rows >= 0)[:, None, :, None] & (cols >= 0)[:, None, None, :]
    return ops.switch(exists, maxima, ops.cast(fill, x.dtype))


@rounds_once
def cross_map_norm(
    x: TensorLike,
    size: int,
    alpha: TensorLike,
    beta: TensorLike,
    k: TensorLike = 1.0,
    blocked: bool = False,
) -> Variable:
    """Local response normalisation across channels: `x * (k + alpha * sum(x**2)) ** -beta`.

    For channel `c`, the sum is over those of `size` channels that exist. They start at
    `c - size // 2`, or if `blocked` at `c - c % size`.
    """
    check_integer("cross_map_norm's size", size, 1, 2**31)
    expect = Expect("cross_map_norm")
    x = ops.as_float(expect("x", x, "B C H W"))
    squares = ops.sqr(x)
    window = (size, 1, 1)
    if blocked:
        sums = repeat(ops.pool_3d(squares, window, mode="sum"), size, axis=1)
    else:
        border = (size // 2, 0, 0)
        sums = ops.pool_3d(squares, window, ignore_border=True, stride=1, pad=border, mode="sum")
    k, alpha, beta = (ops.cast(number, x.dtype) for number in (k, alpha, beta))
    return x * ops.exp(ops.log(k + alpha * sums[:, : x.shape[1]]) * -beta)


@rounds_once
def sample_boxes(fmap: TensorLike, boxes: TensorLike, grid: int) -> Variable:
    """Sample `fmap` at `grid` by `grid` points in each of `boxes (B, S, T, 4)`, as DeNet does.

    A box is x0, y0, x1, y1, as shares of the image, and gets no gradient. The result is
    `(B, grid * grid * C + 2, S, T)`. Point `(i, j)` reads the nearest cell into the channels from
    `(i * grid + j) * C`. The last two channels are the box's height and width.
    """
    check_integer("sample_boxes' grid", grid, 2, math.isqrt(2**31))
    expect = Expect("sample_boxes")
    fmap = expect("fmap", fmap, "B C H W")
    boxes = expect("boxes", boxes, "B S T 4")
    B, C, H, W, S, T = expect["B C H W S T"]
    x0, y0, x1, y1 = (ops.zero_grad(boxes)[:, None, :, :, k] for k in range(4))

    def nearest_cells(low: Variable, high: Variable, length: Variable) -> Variable:
        """The indices `(B, grid, S, T)` of evenly spaced points along one axis."""
        steps = ops.shape_padright(ops.arange(grid), 2)
        position = length * (low + steps * (high - low) / (grid - 1))
        return ops.round(ops.clip(position, 0, length - 1), "half_away_from_zero").astype("int64")

    example = ops.shape_padright(ops.arange(B), 4)
    rows = nearest_cells(y0, y1, H)[:, :, None]
    columns = nearest_cells(x0, x1, W)[:, None]
    points = fmap[example, :, rows, columns]
    points = ops.reshape(points.transpose(0, 1, 2, 5, 3, 4), [B, grid * grid * C, S, T])
    sides = [side.astype(fmap.dtype) for side in (y1 - y0, x1 - x0)]
    return ops.concatenate([points, *sides], 1)
