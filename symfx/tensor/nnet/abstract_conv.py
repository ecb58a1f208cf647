"""Convolution and its adjoints, where Theano has them. Here they may also be locally connected."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from symfx import ops
from symfx.autodiff.backprop import backward_graph
from symfx.graph import Variable
from symfx.ops import conv3d, conv3d_grad_wrt_inputs, conv3d_grad_wrt_weights
from symfx.tensor.arranging import pad
from symfx.tensor.contractions import einsum
from symfx.tensor.expecting import Expect

__all__ = [
    "conv2d", "conv2d_grad_wrt_inputs", "conv2d_grad_wrt_weights", "conv3d",
    "conv3d_grad_wrt_inputs", "conv3d_grad_wrt_weights",
]  # fmt: skip


def patches(
    x: Variable,
    window: Sequence[Any],
    borders: Sequence[tuple[Any, Any]],
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
) -> Variable:
    """`(B, C, Ho, Wo, kh, kw)`, of images with borders of zeros."""
    x = pad(x, [(0, 0), (0, 0), *borders])
    rows, columns = (
        ops.arange(0, n - (k - 1) * gap, step)[:, None] + ops.arange(k) * gap
        for n, k, step, gap in zip(ops.lengths(x)[2:], window, stride, dilation, strict=True)
    )
    return x[:, :, rows[:, None, :, None], columns[:, None]]


def _local(input: Any, filters: Any, geometry: ops.Geometry) -> Variable:
    expect, groups = Expect("conv2d(unshared=True)"), geometry.groups
    expect("filters", filters, f"{groups}F y x C kh kw")
    x, window = expect("input", input, f"B {groups}C H W"), expect["kh kw"]
    reaches = [(k - 1) * gap + 1 for k, gap in zip(window, geometry.dilation, strict=True)]
    borders: Any = geometry.border
    if isinstance(borders, str):
        borders = [reach - 1 if borders == "full" else reach // 2 for reach in reaches]
    cells = patches(x, window, [(n, n) for n in borders], geometry.stride, geometry.dilation)
    expect("the windows", cells, f"B {groups}C Ho Wo kh kw")
    w = expect("filters", filters, f"{groups}F Ho Wo C kh kw")
    w = ops.reshape(
        w[..., ::-1, ::-1] if geometry.flip else w, [groups, *expect["F Ho Wo C kh kw"]]
    )
    cells = ops.reshape(cells, [x.shape[0], groups, *expect["C Ho Wo kh kw"]])
    y = einsum("bgcyxij,gfyxcij->bgfyx", cells, w)
    return ops.reshape(y, [x.shape[0], groups * w.shape[1], *expect["Ho Wo"]])


def _with_unshared(plain: Any, local: Callable[..., Variable]) -> Callable[..., Variable]:
    """`plain`, with one more argument, which calls for `local(geometry, **the others)`."""
    own = inspect.signature(plain)
    flag = inspect.Parameter("unshared", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=False)
    signature = own.replace(parameters=[*own.parameters.values(), flag])

    @functools.wraps(plain)
    def call(*args: Any, **options: Any) -> Variable:
        (bound := signature.bind(*args, **options)).apply_defaults()
        if not (given := bound.arguments).pop("unshared"):
            return plain(**given)
        names = "border_mode", "subsample", "filter_flip", "filter_dilation", "num_groups"
        return local(ops.geometry_of(*map(given.pop, names)), **given)

    call.__signature__ = signature  # type: ignore[attr-defined]
    doc = inspect.getdoc(getattr(plain, "func", plain))  # not that of `partial` itself
    call.__doc__ = f"{doc}\n\nIf `unshared`, filters are `(F, Ho, Wo, C, kh, kw)`."
    return call


def _adjoint(y: Variable, g: Any, wrt: Variable) -> Variable:
    return backward_graph(ops.Request(None, [wrt], {y: ops.specify_shape(g, y.shape)}, []))[0]


def _forward(geometry: ops.Geometry, input: Any, filters: Any, **shapes: Any) -> Variable:
    return _local(input, filters, geometry)


def _to_inputs(
    geometry: ops.Geometry, output_grad: Any, filters: Any, input_shape: Any, **_: Any
) -> Variable:
    g, w = ops.operands_of(output_grad, filters)
    x = ops.zeros(
        [g.shape[0], w.shape[3] * geometry.groups, input_shape[2], input_shape[3]], g.dtype
    )
    return _adjoint(_local(x, w, geometry), g, x)


def _to_weights(
    geometry: ops.Geometry, input: Any, output_grad: Any, filter_shape: Any, **_: Any
) -> Variable:
    x, g = ops.operands_of(input, output_grad)
    shape = [*ops.lengths(g)[1:], x.shape[1] // geometry.groups, filter_shape[-2], filter_shape[-1]]
    w = ops.zeros(shape, g.dtype)
    return _adjoint(_local(x, w, geometry), g, w)


conv2d = _with_unshared(ops.conv2d, _forward)
conv2d_grad_wrt_inputs = _with_unshared(ops.conv2d_grad_wrt_inputs, _to_inputs)
conv2d_grad_wrt_weights = _with_unshared(ops.conv2d_grad_wrt_weights, _to_weights)
