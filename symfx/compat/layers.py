"""The functions of `theano.tensor.nnet` and of cuDNN that symfx has under no name of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import symfx.tensor as T
from symfx import ops
from symfx.compat.promotion import as_tensor, promoted
from symfx.graph import TensorLike, Variable
from symfx.util.checks import check_choice


def relu(x: TensorLike, alpha: TensorLike = 0) -> Any:
    """The rectifier. Theano's is plain arithmetic, so it turns arrays into arrays."""
    is_plain = not isinstance(alpha, Variable) and np.ndim(alpha) == 0 and alpha == 0
    if is_plain and not isinstance(x, Variable):
        return 0.5 * (x + np.abs(x))
    value, _ = promoted(x, 0.5)
    if is_plain:
        return T.nnet.relu(value.astype((value * 0.5).dtype))
    return T.nnet.relu(*promoted(value, promoted(alpha, 0.5)[0]))


def ultra_fast_sigmoid(x: TensorLike) -> Variable:
    """Theano's approximation of the sigmoid, in three pieces on each side. It has no gradient there."""
    half = ops.as_float(as_tensor(x)) / 2
    size = abs(half)
    line = ops.switch(
        size < 3, 0.935409070603099 + 0.0458812946797165 * (size - 1.7), 0.99505475368673
    )
    return (ops.sgn(half) * ops.switch(size < 1.7, 1.5 * size / (1 + size), line) + 1) / 2


def softmax_with_bias(x: TensorLike, b: TensorLike) -> Variable:
    """The softmax of each row of `x + b`."""
    return ops.softmax(ops.add(x, b))


def sigmoid_binary_crossentropy(output: TensorLike, target: TensorLike) -> Variable:
    """The binary cross-entropy of `sigmoid(output)`, computed from the logits."""
    z, t = promoted(output, target)
    return ops.softplus(z) - t * z


def crossentropy_softmax_1hot_with_bias(
    x: TensorLike, b: TensorLike, y_idx: TensorLike
) -> list[Variable]:
    """For each row of `x + b`: its cross-entropy against a label, and its softmax."""
    return T.nnet.crossentropy_softmax_argmax_1hot_with_bias(x, b, y_idx)[:2]


def crossentropy_softmax_1hot(x: TensorLike, y_idx: TensorLike) -> list[Variable]:
    """For each row of `x`: its cross-entropy against a label, and its softmax."""
    z = as_tensor(x)
    return crossentropy_softmax_1hot_with_bias(z, ops.zeros([z.shape[1]], z.dtype), y_idx)


def batch_normalization(
    inputs: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    mean: TensorLike,
    std: TensorLike,
    mode: str = "low_mem",
) -> Variable:
    """`(inputs - mean) * (gamma / std) + beta`, where all broadcast. `mode` has no effect."""
    check_choice("mode", mode, ("low_mem", "high_mem"))
    x, gain, shift, centre, deviation = promoted(inputs, gamma, beta, mean, std)
    return (x - centre) * (gain / deviation) + shift


def get_conv_shape_1axis(
    image_shape: Any, kernel_shape: Any, border_mode: Any, subsample: Any, dilation: Any = 1
) -> Any:
    """The number of a convolution's outputs along one axis, or None if an extent is None."""
    if any(n is None for n in (image_shape, kernel_shape, border_mode, subsample, dilation)):
        return None
    reach = (kernel_shape - 1) * dilation + 1
    named = {"valid": 0, "half": reach // 2, "full": reach - 1}
    border = named[border_mode] if isinstance(border_mode, str) else border_mode
    padding = sum(border) if isinstance(border, tuple) else 2 * border
    return (image_shape + padding - reach) // subsample + 1


def get_conv_output_shape(
    image_shape: Sequence[Any],
    kernel_shape: Sequence[Any],
    border_mode: Any,
    subsample: Sequence[int],
    filter_dilation: Sequence[int] | None = None,
) -> tuple[Any, ...]:
    """The shape of a convolution's result. An extent may be symbolic, or None."""
    rank = len(subsample)
    borders = border_mode if isinstance(border_mode, tuple) else [border_mode] * rank
    axes = image_shape[2:], kernel_shape[-rank:], borders, subsample, filter_dilation or [1] * rank
    return image_shape[0], kernel_shape[0], *map(get_conv_shape_1axis, *axes)


def bilinear_upsampling(
    input: TensorLike,
    ratio: Any = None,
    frac_ratio: Any = None,
    batch_size: Any = None,
    num_input_channels: Any = None,
    use_1D_kernel: bool = True,
) -> Variable:
    """Enlarge images `(B, C, H, W)` by a whole `ratio`. Pixel `i` goes to `i * ratio + (ratio - 1) // 2`."""
    if frac_ratio is not None or ratio is None:
        raise NotImplementedError(
            "symfx supports bilinear_upsampling with a ratio, but no frac_ratio"
        )
    x = as_tensor(input)
    for axis in (2, 3):
        before, rest = divmod(ops.arange(x.shape[axis] * ratio) - (ratio - 1) // 2, ratio)
        share = ops.shape_padright(rest.astype(x.dtype) / ratio, 3 - axis)
        left, right = (T.take(x, index, axis, "clip") for index in (before, before + 1))
        x = left * (1 - share) + right * share
    return x


def separable_conv2d(
    input: TensorLike,
    depthwise_filters: TensorLike,
    pointwise_filters: TensorLike,
    num_channels: int,
    input_shape: Any = None,
    depthwise_filter_shape: Any = None,
    pointwise_filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1),
) -> Variable:
    """Convolve each channel by itself, and then mix the channels with filters of one cell."""
    shapes: Any = input_shape, depthwise_filter_shape
    options: Any = border_mode, subsample, filter_flip, None, filter_dilation, num_channels
    each = ops.conv2d(input, depthwise_filters, *shapes, *options)
    return ops.conv2d(each, pointwise_filters, None, pointwise_filter_shape)


def _cells(length: Variable, size: Variable, step: Variable, mode: str) -> Variable:
    """The indices of the cells of each of `images2neibs`'s windows along one axis."""
    if mode == "wrap_centered":
        starts = ops.arange(0, length, step) - size // 2
        return (ops.shape_padright(starts) + ops.arange(size)) % length
    if mode != "ignore_borders":
        fits = (length >= size) & ops.eq((length - size) % step, 0)
        size = ops.Require("images2neibs: the windows do not fill the image")(size, fits)
    return ops.shape_padright(ops.arange(0, length - size + 1, step)) + ops.arange(size)


def images2neibs(
    ten4: TensorLike, neib_shape: Any, neib_step: Any = None, mode: str = "valid"
) -> Variable:
    """A matrix with a row for each window of each channel of some images."""
    check_choice("mode", mode, ("valid", "half", "full", "ignore_borders", "wrap_centered"))
    x = as_tensor(ten4)
    sizes = list(ops.as_shape(neib_shape, 2))
    steps = sizes if neib_step is None else list(ops.as_shape(neib_step, 2))
    if mode in ("half", "full"):
        borders = [size // 2 if mode == "half" else size - 1 for size in sizes]
        x = T.pad(x, [(0, 0), (0, 0), *((n, n) for n in borders)])
    rows, columns = (_cells(*axis, mode) for axis in zip(x.shape[2:], sizes, steps, strict=True))
    return ops.reshape(x[:, :, rows[:, None, :, None], columns[:, None]], [-1, sizes[0] * sizes[1]])


def neibs2images(
    neibs: TensorLike, neib_shape: Any, original_shape: Any, mode: str = "valid"
) -> Variable:
    """Put the windows of `images2neibs` together again. They must not overlap."""
    check_choice("mode", mode, ("valid", "ignore_borders"))
    batch, channels, *space = ops.as_shape(original_shape, 4)
    sizes = list(ops.as_shape(neib_shape, 2))
    counts = [n // size for n, size in zip(space, sizes, strict=True)]
    windows = ops.reshape(neibs, [batch, channels, *counts, *sizes]).swapaxes(3, 4)
    if mode == "valid":
        return ops.reshape(windows, [batch, channels, *space])
    images = ops.reshape(windows, [batch, channels, counts[0] * sizes[0], counts[1] * sizes[1]])
    return T.pad(
        images, [(0, 0), (0, 0), *((0, n % size) for n, size in zip(space, sizes, strict=True))]
    )


def dnn_conv(
    img: TensorLike,
    kerns: TensorLike,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    dilation: Any = (1, 1),
    conv_mode: str = "conv",
    direction_hint: Any = None,
    workmem: Any = None,
    algo: Any = None,
    precision: Any = None,
    num_groups: int = 1,
) -> Variable:
    """cuDNN's convolution, or with "cross" its correlation. The options for tuning have no effect."""
    check_choice("conv_mode", conv_mode, ("conv", "cross"))
    options = border_mode, subsample, conv_mode == "conv", None, dilation, num_groups
    return ops.conv2d(img, kerns, None, None, *options)


def dnn_pool(
    img: TensorLike, ws: Any, stride: Any = None, mode: str = "max", pad: Any = None
) -> Variable:
    """cuDNN's pooling over two or three axes. Its stride is 1 by default."""
    x = as_tensor(img)
    mode = {"average": "average_inc_pad", "max_deterministic": "max"}.get(mode, mode)
    pool = ops.pool_2d if x.ndim == 4 else ops.pool_3d
    return pool(x, ws, True, 1 if stride is None else stride, 0 if pad is None else pad, mode)
