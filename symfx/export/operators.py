"""Translating ops to ONNX, by one rule for each class of op.

A rule takes the op, the builder, the node and the names of its inputs. It adds ONNX nodes, and
returns the name of the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import singledispatch

import numpy as np

from symfx import ops
from symfx.export.builder import Builder
from symfx.export.quantizers import binade, power_of_two
from symfx.formats import FloatScale, PowerOfTwoScale
from symfx.graph import Apply, Constant, Op

ELEMENTWISE = {
    **{name: name.title() for name in "add sub mul pow neg abs sqrt exp log sin cos tan".split()},
    **{name: name.title() for name in "tanh sigmoid softplus relu floor ceil xor".split()},
    "true_div": "Div", "sgn": "Sign", "inv": "Reciprocal", "round_half_to_even": "Round",
    "maximum": "Max", "minimum": "Min", "switch": "Where", "isnan": "IsNaN", "isinf": "IsInf",
    "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal",
    "and_": "And", "or_": "Or", "invert": "Not",
}  # fmt: skip
"""The ONNX operator for each elementwise op that has one."""

BEFORE_THE_START = -(2**62)
"""The stop of a backward slice that runs through index 0. ONNX would count -1 from the end."""


def _unsupported(op: Op) -> NotImplementedError:
    return NotImplementedError(f"{op} cannot be exported to ONNX")


@singledispatch
def translate(op: Op, b: Builder, node: Apply, *inputs: str) -> str:
    """Add the ONNX nodes that compute a node. An op without a rule raises NotImplementedError."""
    raise _unsupported(op)


def _cast_inputs(
    b: Builder, node: Apply, inputs: Sequence[str], dtypes: Sequence[str]
) -> list[str]:
    """Convert the inputs of a node to these dtypes, where they have others."""
    triples = zip(inputs, node.inputs, dtypes, strict=False)
    return [name if x.dtype == dtype else b.cast(name, dtype) for name, x, dtype in triples]


def _promoted(b: Builder, node: Apply, inputs: Sequence[str]) -> list[str]:
    """Convert the inputs of a node to the dtype of its output."""
    return _cast_inputs(b, node, inputs, [node.outputs[0].dtype] * len(inputs))


@translate.register
def _(op: ops.Elemwise, b: Builder, node: Apply, *inputs: str) -> str:
    working = op.working(*(x.dtype for x in node.inputs))
    args = _cast_inputs(b, node, inputs, working)
    if op.kind == "bits" and working[0] != "bool":
        return b(f"Bitwise{ELEMENTWISE[op.name]}", *args)
    if op in (ops.add, ops.mul) and working[0] == "bool":
        return b("Or" if op == ops.add else "And", *args)
    if op.name in ELEMENTWISE:
        return b(ELEMENTWISE[op.name], *args)
    if op == ops.sqr:
        return b("Mul", args[0], args[0])
    if op == ops.neq:
        return b("Not", b("Equal", *args))
    if op == ops.clip:
        x, low, high = args
        return b("Min", b("Max", x, low), high)
    if op == ops.log1p:
        return b("Log", b("Add", args[0], b.constant(1, working[0])))
    raise _unsupported(op)


@translate.register
def _(op: ops.Cast, b: Builder, node: Apply, x: str) -> str:
    return b.cast(x, op.dtype)


@translate.register
def _(op: ops.Dot, b: Builder, node: Apply, *inputs: str) -> str:
    return b("MatMul", *_promoted(b, node, inputs))


@translate.register
def _(op: ops.Conv, b: Builder, node: Apply, *inputs: str) -> str:
    x, w = _promoted(b, node, inputs)
    geometry = op.geometry
    slides = geometry.slides(node.inputs[1].static_shape)
    if geometry.flip:  # ONNX's Conv is a cross-correlation.
        rank = len(slides)
        starts = b.constant([-1] * rank)
        stops = b.constant([BEFORE_THE_START] * rank)
        axes = b.constant(range(2, 2 + rank))
        steps = b.constant([-1] * rank)
        w = b("Slice", w, starts, stops, axes, steps)
    pads = [slide.pad for slide in slides]
    return b(
        "Conv",
        x,
        w,
        pads=pads + pads,
        strides=geometry.stride,
        dilations=geometry.dilation,
        group=geometry.groups,
    )


@translate.register
def _(op: ops.Pool, b: Builder, node: Apply, x: str, *keys: str) -> str:
    if keys or op.kind == "min":
        raise _unsupported(op)
    (source,) = node.inputs
    (y,) = node.outputs
    rank = len(op.slides)
    image = source.static_shape[-rank:]
    # The padding after an axis is as much as its last window needs.
    pads_after = []
    for slide, length, windows in zip(op.slides, image, y.static_shape[-rank:], strict=True):
        reach = (windows - 1) * slide.stride + slide.size
        pads_after.append(max(0, reach - length - slide.pad))
    window = [slide.size for slide in op.slides]
    options = dict(
        kernel_shape=window,
        strides=[slide.stride for slide in op.slides],
        pads=[slide.pad for slide in op.slides] + pads_after,
    )
    if op.kind == "max" and source.ndim == rank + 2:
        return b("MaxPool", x, **options)
    planes = b.reshape(x, [math.prod(source.static_shape[:-rank]), 1, *image])
    if op.kind == "max":
        return b.reshape(b("MaxPool", planes, **options), y.static_shape)
    # The sum over a window is a convolution with ones.
    ones = b.constant(np.ones([1, 1, *window]), y.dtype)
    return b.reshape(b("Conv", planes, ones, **options), y.static_shape)


@translate.register
def _(op: ops.Reduce, b: Builder, node: Apply, x: str) -> str:
    if op.dtype == "bool":
        kind = "Max" if op.kind in ("sum", "max") else "Min"
        numbers = b.cast(x, "int32")
        return b.cast(b(f"Reduce{kind}", numbers, b.constant(op.axes), keepdims=0), "bool")
    (wide,) = _cast_inputs(b, node, (x,), [op.accumulator])
    total = b(f"Reduce{op.kind.title()}", wide, b.constant(op.axes), keepdims=0)
    return total if op.accumulator == op.dtype else b.cast(total, op.dtype)


@translate.register
def _(op: ops.ArgExtreme, b: Builder, node: Apply, x: str) -> str:
    return b(f"Arg{op.kind.title()}", x, axis=-1, keepdims=0)


@translate.register
def _(op: ops.Softmax | ops.LogSoftmax, b: Builder, node: Apply, x: str) -> str:
    return b(type(op).__name__, x, axis=op.axis)


@translate.register
def _(op: ops.Reshape, b: Builder, node: Apply, x: str, shape: str) -> str:
    return b.reshape(x, node.outputs[0].static_shape)


@translate.register
def _(op: ops.DimShuffle, b: Builder, node: Apply, x: str) -> str:
    kept = [int(axis) for axis in op.order if axis != "x"]
    if kept != sorted(kept):
        dropped = [axis for axis in range(node.inputs[0].ndim) if axis not in kept]
        x = b("Transpose", x, perm=kept + dropped)
    same_rank = len(kept) == len(op.order) == node.inputs[0].ndim
    return x if same_rank else b.reshape(x, node.outputs[0].static_shape)


@translate.register
def _(op: ops.Broadcast, b: Builder, node: Apply, x: str, shape: str) -> str:
    return b("Expand", x, b.constant(node.outputs[0].static_shape))


@translate.register
def _(op: ops.Join, b: Builder, node: Apply, *inputs: str) -> str:
    return b("Concat", *_promoted(b, node, inputs), axis=op.axis)


@translate.register
def _(op: ops.Subtensor, b: Builder, node: Apply, x: str, layout: str, *parts: str) -> str:
    """Only slices with fixed bounds, and at most one index, can be exported."""
    key = op.key(node.inputs)
    if len(key.indices) > 1:
        raise _unsupported(op)
    slices = [entry for entry in key.entries if entry.kind == "slice"]
    for entry in slices:
        first = key.parts[entry.operand]
        if not isinstance(first, Constant):
            raise NotImplementedError("a slice that moves cannot be exported to ONNX")
        start = int(first.data)
        stop = start + entry.length * entry.step
        if stop < 0:
            stop = BEFORE_THE_START
        numbers = start, stop, entry.axis, entry.step
        x = b("Slice", x, *(b.constant([n]) for n in numbers))
    for entry in key.indices:
        x = b("Gather", x, b.cast(parts[entry.operand], "int64"), axis=entry.axis)
    return b.reshape(x, node.outputs[0].static_shape)


@translate.register
def _(op: ops.Pad, b: Builder, node: Apply, x: str) -> str:
    """This pads only at the end of each axis, which is how `BlockScales` uses the op."""
    grown = np.subtract(node.outputs[0].static_shape, node.inputs[0].static_shape)
    return b("Pad", x, b.constant([0] * len(grown) + list(grown)))


@translate.register
def _(op: ops.Peak, b: Builder, node: Apply, x: str) -> str:
    return b("ReduceMax", b("Abs", x), b.constant(op.axes), keepdims=0, noop_with_empty_axes=1)


@translate.register
def _(op: ops.ScaleOfPeak, b: Builder, node: Apply, peak: str) -> str:
    if type(op.scale) is FloatScale:
        return _float_scale(op.scale, b, node.outputs[0].dtype, op.dtype, peak)
    if type(op.scale) is PowerOfTwoScale:
        return _power_of_two_scale(op.scale, b, node.outputs[0].dtype, peak)
    raise NotImplementedError(f"the scale {op} cannot be exported to ONNX")


def _float_scale(rule: FloatScale, b: Builder, dtype: str, stored: str, peak: str) -> str:
    """The scale that a `FloatScale` gives a peak, kept within the normal range of `stored`."""
    limits = np.finfo(stored)
    scale = b("Div", peak, b.constant(rule.largest, dtype))
    scale = b("Mul", scale, b.constant(2.0**rule.margin, dtype))
    scale = b("Max", scale, b.constant(limits.tiny, dtype))
    return b("Min", scale, b.constant(limits.max, dtype))


def _power_of_two_scale(rule: PowerOfTwoScale, b: Builder, dtype: str, peak: str) -> str:
    """The scale that a `PowerOfTwoScale` gives a peak. A peak of zero gets 1."""
    emax, low, high = (b.constant(n, "float64") for n in (rule.emax, -127, 127))
    exponent = b("Clip", b("Sub", binade(b, b.cast(peak, "float64")), emax), low, high)
    scale = b.cast(power_of_two(b, exponent), dtype)
    return b("Where", b("Equal", peak, b.constant(0, dtype)), b.constant(1, dtype), scale)
