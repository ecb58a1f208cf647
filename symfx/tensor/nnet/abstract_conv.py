"""Convolution and its adjoints, under Theano's path. In 2-D they may be locally connected."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from symfx import ops
from symfx.autodiff.backprop import backward_graph
from symfx.graph import TensorLike, Variable
from symfx.ops import conv3d, conv3d_grad_wrt_inputs, conv3d_grad_wrt_weights
from symfx.tensor.arranging import pad
from symfx.tensor.contractions import einsum
from symfx.tensor.expecting import Expect

__all__ = [
    "conv2d", "conv2d_grad_wrt_inputs", "conv2d_grad_wrt_weights", "conv3d",
    "conv3d_grad_wrt_inputs", "conv3d_grad_wrt_weights",
]  # fmt: skip

GEOMETRY_OPTIONS = ("border_mode", "subsample", "filter_flip", "filter_dilation", "num_groups")
"""The arguments of a convolution that `ops.geometry_of` takes, in its order."""


def patches(
    x: Variable,
    window: Sequence[Variable],
    borders: Sequence[tuple[Variable | int, Variable | int]],
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
) -> Variable:
    """Gather the windows `(B, C, Ho, Wo, kh, kw)` of images, after adding borders of zeros."""
    x = pad(x, [(0, 0), (0, 0), *borders])
    indices = []
    for length, size, step, gap in zip(ops.lengths(x)[2:], window, stride, dilation, strict=True):
        starts = ops.arange(0, length - (size - 1) * gap, step)
        indices.append(starts[:, None] + ops.arange(size) * gap)
    rows, columns = indices
    return x[:, :, rows[:, None, :, None], columns[:, None]]


def _borders(geometry: ops.Geometry, window: Sequence[Variable]) -> Sequence[Variable | int]:
    """The width of the border of zeros, for each axis."""
    dilated = [(size - 1) * gap + 1 for size, gap in zip(window, geometry.dilation, strict=True)]
    if not isinstance(geometry.border, str):
        return geometry.border
    if geometry.border == "full":
        return [size - 1 for size in dilated]
    return [size // 2 for size in dilated]


def _locally_connected(
    geometry: ops.Geometry, input: TensorLike, filters: TensorLike, **_: Any
) -> Variable:
    """Convolve with filters `(F, Ho, Wo, C, kh, kw)`, of which each output position has its own."""
    expect = Expect("conv2d(unshared=True)")
    groups = geometry.groups
    expect("filters", filters, f"{groups}F y x C kh kw")
    x = expect("input", input, f"B {groups}C H W")
    window = expect["kh kw"]
    borders = [(width, width) for width in _borders(geometry, window)]
    cells = patches(x, window, borders, geometry.stride, geometry.dilation)

    # The windows define the output's size, against which the filters can now be checked.
    expect("the windows", cells, f"B {groups}C Ho Wo kh kw")
    w = expect("filters", filters, f"{groups}F Ho Wo C kh kw")
    if geometry.flip:
        w = w[..., ::-1, ::-1]
    w = ops.reshape(w, [groups, *expect["F Ho Wo C kh kw"]])
    cells = ops.reshape(cells, [x.shape[0], groups, *expect["C Ho Wo kh kw"]])
    y = einsum("bgcyxij,gfyxcij->bgfyx", cells, w)
    return ops.reshape(y, [x.shape[0], groups * w.shape[1], *expect["Ho Wo"]])


def _adjoint(y: Variable, g: Variable, wrt: Variable) -> Variable:
    """The gradient with respect to `wrt`, given the gradient `g` of `y`."""
    known = {y: ops.specify_shape(g, y.shape)}
    return backward_graph(ops.Request(cost=None, wrt=[wrt], known=known, constants=[]))[0]


def _local_grad_wrt_inputs(
    geometry: ops.Geometry, output_grad: TensorLike, filters: TensorLike, input_shape: Any, **_: Any
) -> Variable:
    """The layer is linear in its input, so this differentiates it at an input of zeros."""
    g, w = ops.operands_of(output_grad, filters)
    shape = [g.shape[0], w.shape[3] * geometry.groups, input_shape[2], input_shape[3]]
    x = ops.zeros(shape, g.dtype)
    return _adjoint(_locally_connected(geometry, x, w), g, x)


def _local_grad_wrt_weights(
    geometry: ops.Geometry, input: TensorLike, output_grad: TensorLike, filter_shape: Any, **_: Any
) -> Variable:
    """The layer is linear in its filters, so this differentiates it at filters of zeros."""
    x, g = ops.operands_of(input, output_grad)
    shape = [*ops.lengths(g)[1:], x.shape[1] // geometry.groups, filter_shape[-2], filter_shape[-1]]
    w = ops.zeros(shape, g.dtype)
    return _adjoint(_locally_connected(geometry, x, w), g, w)


def _with_unshared(name: str, local: Callable[..., Variable]) -> Callable[..., Variable]:
    """Give the op's function a last argument, `unshared`, which chooses `local(geometry, **the others)`."""
    plain: Callable[..., Variable] = getattr(ops, name)
    signature = inspect.signature(plain)
    flag = inspect.Parameter("unshared", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=False)
    signature = signature.replace(parameters=[*signature.parameters.values(), flag])

    @functools.wraps(plain)
    def call(*args: Any, **options: Any) -> Variable:
        bound = signature.bind(*args, **options)
        bound.apply_defaults()
        arguments = bound.arguments
        if not arguments.pop("unshared"):
            return plain(**arguments)
        geometry = ops.geometry_of(*[arguments.pop(option) for option in GEOMETRY_OPTIONS])
        return local(geometry, **arguments)

    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__module__, call.__name__, call.__qualname__ = __name__, name, name  # for pickles
    # A `partial` has the docstring of its class, so the one of its function is taken.
    doc = inspect.getdoc(getattr(plain, "func", plain))
    call.__doc__ = (
        f"{doc}\n\nIf `unshared`, each output position has filters of its own, "
        "and they are `(F, Ho, Wo, C, kh, kw)`."
    )
    return call


conv2d = _with_unshared("conv2d", _locally_connected)
conv2d_grad_wrt_inputs = _with_unshared("conv2d_grad_wrt_inputs", _local_grad_wrt_inputs)
conv2d_grad_wrt_weights = _with_unshared("conv2d_grad_wrt_weights", _local_grad_wrt_weights)
