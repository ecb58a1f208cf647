"""cuda-convnet's convolution and pooling. Their tensors are `(channels, rows, columns, batch)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import symfx.tensor as T
from symfx import ops
from symfx.compat.promotion import as_tensor
from symfx.graph import TensorLike, Variable


def _batch_first(x: TensorLike) -> Variable:
    return as_tensor(x).transpose(3, 0, 1, 2)


def _batch_last(x: Variable) -> Variable:
    return x.transpose(1, 2, 3, 0)


@dataclass
class FilterActs:
    """Correlates images with filters. A last window that overhangs the padding counts too."""

    pad: int = 0
    partial_sum: int | None = None
    """It only tuned the gradient's kernel."""
    stride: int = 1

    def __call__(self, images: TensorLike, filters: TensorLike) -> Variable:
        x, w = _batch_first(images), _batch_first(filters)
        if self.stride > 1:
            lacking = [
                (w.shape[axis] - x.shape[axis] - 2 * self.pad) % self.stride for axis in (2, 3)
            ]
            x = T.pad(x, [(0, 0), (0, 0), *((0, n) for n in lacking)])
        y = ops.conv2d(x, w, border_mode=self.pad, subsample=self.stride, filter_flip=False)
        return _batch_last(y)


@dataclass
class MaxPool:
    """Takes maxima in windows of side `ds`, of which the last may overhang. All ties get the gradient."""

    ds: Any
    stride: Any
    start: int = 0
    outputs: int = 0

    def __post_init__(self) -> None:
        if self.start or self.outputs:
            raise NotImplementedError("symfx does not support MaxPool's start or outputs")

    def __call__(self, images: TensorLike) -> Variable:
        return _batch_last(ops.pool_2d(_batch_first(images), self.ds, stride=self.stride))


def max_pool_c01b(
    c01b: TensorLike, pool_shape: Any, pool_stride: Any, image_shape: Any = None
) -> Variable:
    """Apply a `MaxPool`."""
    return MaxPool(pool_shape, pool_stride)(c01b)
