"""Translating ops to ONNX, by one rule for each class of op.

A rule takes the op, the builder, the node and the names of its inputs. It adds ONNX nodes, and
returns the name of the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import singledispatch

import numpy as np

from symfx import ops
from symfx.export.builder import Builder
from symfx.export.elementwise import computing_dtype, elementwise
from symfx.export.quantizers import binade, power_of_two
from symfx.formats import FloatScale, PowerOfTwoScale
from symfx.graph import Apply, Constant, Op, operands, producer
from symfx.ops import Entry, Key
from symfx.util.dtypes import FLOATS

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


def _converted(b: Builder, x: str, old: str, new: str) -> str:
    return x if old == new else b.cast(x, new)


def _widened(b: Builder, node: Apply, inputs: Sequence[str], dtypes: Sequence[str]) -> list[str]:
    """Convert the inputs of a node to these dtypes, and then to those that compute for them."""
    pairs = zip(_cast_inputs(b, node, inputs, dtypes), dtypes, strict=True)
    return [_converted(b, x, dtype, computing_dtype(dtype)) for x, dtype in pairs]


def _narrowed(b: Builder, node: Apply, y: str) -> str:
    """Convert a result to the dtype of the node's output, from the one that computed it."""
    dtype = node.outputs[0].dtype
    return _converted(b, y, computing_dtype(dtype), dtype)


@translate.register
def _(op: ops.Elemwise, b: Builder, node: Apply, *inputs: str) -> str:
    working = op.working(*(x.dtype for x in node.inputs))
    dtype = working[-1]
    if op.kind == "bits" or (op.kind == "test" and dtype == "uint64"):
        y = elementwise(b, op, dtype, *_cast_inputs(b, node, inputs, working))
    else:
        wide = _widened(b, node, inputs, working)
        if op.kind == "choice":
            wide[0] = _converted(b, inputs[0], node.inputs[0].dtype, "bool")
        y = elementwise(b, op, computing_dtype(dtype), *wide)
    if y is None:
        raise _unsupported(op)
    return y if op.kind in ("bits", "test") else _narrowed(b, node, y)


@translate.register
def _(op: ops.Cast | ops.Half, b: Builder, node: Apply, x: str) -> str:
    return b.cast(x, node.outputs[0].dtype)


@translate.register
def _(op: ops.Require, b: Builder, node: Apply, x: str, holds: str) -> str:
    """ONNX has no way to raise an error, so the file assumes that the condition holds."""
    return x


@translate.register
def _(op: ops.RandomBits, b: Builder, node: Apply, *inputs: str) -> str:
    raise NotImplementedError("stochastic rounding cannot be exported to ONNX; see sx.export_codes")


@translate.register
def _(op: ops.SumTo, b: Builder, node: Apply, x: str, shape: str) -> str:
    (source, _), (y,) = node.inputs, node.outputs
    padded = [1] * (source.ndim - y.ndim) + list(y.static_shape)
    axes = tuple(axis for axis, n in enumerate(source.static_shape) if n != padded[axis])
    total = ops.Reduce("sum", axes, y.dtype).make_node(source)
    return b.reshape(translate(total.op, b, total, x) if axes else x, y.static_shape)


@translate.register
def _(op: ops.Iota, b: Builder, node: Apply, n: str) -> str:
    return _positions(b, node.outputs[0].static_shape)


def _positions(b: Builder, shape: Sequence[int]) -> str:
    """Number the elements of a shape, in C order."""
    limits = (b.constant(n) for n in (0, math.prod(shape), 1))
    return b.reshape(b("Range", *limits), shape)


@translate.register
def _(op: ops.Dot, b: Builder, node: Apply, *inputs: str) -> str:
    matrices = _widened(b, node, inputs, [node.outputs[0].dtype] * 2)
    return _narrowed(b, node, b("MatMul", *matrices))


@translate.register
def _(op: ops.Conv | ops.ConvInputGrad, b: Builder, node: Apply, *inputs: str) -> str:
    if node.outputs[0].dtype not in FLOATS:
        raise NotImplementedError("a convolution of integers cannot be exported to ONNX")
    x, w = _promoted(b, node, inputs[:2])
    geometry = op.geometry
    slides = geometry.slides(node.inputs[1].static_shape)
    if geometry.flip:  # ONNX's Conv is a cross-correlation.
        rank = len(slides)
        starts = b.constant([-1] * rank)
        stops = b.constant([BEFORE_THE_START] * rank)
        axes = b.constant(range(2, 2 + rank))
        steps = b.constant([-1] * rank)
        w = b("Slice", w, starts, stops, axes, steps)
    options = dict(
        pads=[slide.pad for slide in slides] * 2,
        strides=geometry.stride,
        dilations=geometry.dilation,
        group=geometry.groups,
    )
    if isinstance(op, ops.Conv):
        return b("Conv", x, w, **options)
    image = zip(slides, node.outputs[0].static_shape[2:], strict=True)
    unreached = [int(n + 2 * slide.pad - slide.reach) % slide.stride for slide, n in image]
    return b("ConvTranspose", x, w, output_padding=unreached, **options)


def with_padding_terms(b: Builder, node: Apply, y: str, w: str) -> str:
    """Put NaN where a convolution's padding meets a weight that is not finite. Runtimes skip that."""
    op = node.op
    assert isinstance(op, (ops.Conv, ops.ConvInputGrad))
    x, filters = node.inputs[:2]
    dtype = node.outputs[0].dtype
    is_finite = b("Less", b("Abs", b.cast(w, dtype)), b.constant(math.inf, dtype))
    bad = b.cast(b("Not", is_finite), filters.dtype)
    ones = b("Expand", b.constant(1, x.dtype), b.constant(x.static_shape))
    met = translate(op, b, node, ones, bad)
    count, depth, *window = filters.static_shape
    if isinstance(op, ops.Conv):
        terms, axes = b.reshape(bad, [count, depth * math.prod(window)]), [1]
    else:
        groups = op.geometry.groups
        terms, axes = b.reshape(bad, [groups, count // groups, depth, math.prod(window)]), [1, 3]
    totals = b("ReduceSum", b.cast(terms, dtype), b.constant(axes))
    totals = b.reshape(totals, [node.outputs[0].static_shape[1], *[1] * len(window)])
    return b("Where", b("Less", met, totals), b.constant(math.nan, dtype), y)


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
        reach = (windows - 1) * slide.stride + slide.reach
        pads_after.append(max(0, reach - length - slide.pad))
    window = [slide.size for slide in op.slides]
    options = dict(
        kernel_shape=window,
        strides=[slide.stride for slide in op.slides],
        dilations=[slide.dilation for slide in op.slides],
        pads=[slide.pad for slide in op.slides] + pads_after,
    )
    dtype = y.dtype if y.dtype in FLOATS else "float64"
    planes = b.reshape(x, [math.prod(source.static_shape[:-rank]), 1, *image])
    planes = _converted(b, planes, y.dtype, dtype)
    if op.kind == "max":

        def largest(values: str) -> str:
            return b("MaxPool", values, **options)

        pooled = _with_specials(b, planes, dtype, largest, -math.inf)
    else:  # The sum over a window is a convolution with ones.
        pooled = b("Conv", planes, b.constant(np.ones([1, 1, *window]), dtype), **options)
    return b.reshape(_converted(b, pooled, dtype, y.dtype), y.static_shape)


def _with_specials(
    b: Builder, x: str, dtype: str, largest: Callable[[str], str], worst: float
) -> str:
    """Take maxima, or minima if `worst` is positive, that keep NaN and that infinity.

    Runtimes drop NaN, and some start from the most negative finite number. So a second maximum
    finds the best kind of value among each result's terms.
    """
    is_nan, is_worst = b("IsNaN", x), b("Equal", x, b.constant(worst, dtype))
    as_worst, as_usual, as_nan = (b.constant(kind, "float32") for kind in range(3))
    kind = largest(b("Where", is_nan, as_nan, b("Where", is_worst, as_worst, as_usual)))
    best = largest(x) if worst < 0 else b("Neg", largest(b("Neg", x)))
    best = b("Where", b("Equal", kind, as_worst), b.constant(worst, dtype), best)
    return b("Where", b("Equal", kind, as_nan), b.constant(math.nan, dtype), best)


def _extreme(b: Builder, kind: str, x: str, dtype: str, axes: Sequence[int]) -> str:
    """The "max" or the "min" of floats over some axes."""

    def largest(values: str) -> str:
        return b("ReduceMax", values, b.constant(axes), keepdims=0, noop_with_empty_axes=1)

    return _with_specials(b, x, dtype, largest, -math.inf if kind == "max" else math.inf)


@translate.register
def _(op: ops.Reduce, b: Builder, node: Apply, x: str) -> str:
    kind = op.kind
    if op.dtype == "bool":
        kind = "max" if kind in ("sum", "max") else "min"
    (terms,) = _widened(b, node, [x], [op.accumulator])
    if op.dtype in FLOATS and kind in ("max", "min"):
        return _extreme(b, kind, terms, op.dtype, op.axes)
    total = b(f"Reduce{kind.title()}", terms, b.constant(op.axes), keepdims=0)
    return _converted(b, total, computing_dtype(op.accumulator), op.dtype)


@translate.register
def _(op: ops.Cumulative, b: Builder, node: Apply, x: str) -> str:
    if op.kind != "sum":
        raise _unsupported(op)
    (terms,) = _widened(b, node, [x], [node.inputs[0].dtype])
    return _narrowed(b, node, b("CumSum", terms, b.constant(op.axis)))


@translate.register
def _(op: ops.ArgExtreme, b: Builder, node: Apply, x: str) -> str:
    dtype = node.inputs[0].dtype
    (values,) = _widened(b, node, [x], [dtype])
    position = b(f"Arg{op.kind.title()}", values, axis=-1, keepdims=0)
    if dtype not in FLOATS:
        return position
    nans = b.cast(b("IsNaN", x), "int32")
    has_nan = b.cast(b("ReduceMax", nans, b.constant([-1]), keepdims=0), "bool")
    return b("Where", has_nan, b("ArgMax", nans, axis=-1, keepdims=0), position)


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
    return _selected(b, op.key(node.inputs), x, parts)


def _selected(b: Builder, key: Key, x: str, parts: Sequence[str]) -> str:
    """Select from `x` by a key whose slices have fixed bounds."""
    for entry in [entry for entry in key.entries if entry.kind == "slice"]:
        start = _start_of(key, entry)
        stop = start + entry.length * entry.step
        if stop < 0:
            stop = BEFORE_THE_START
        numbers = (start, stop, entry.axis, entry.step) if entry.length else (0, 0, entry.axis, 1)
        x = b("Slice", x, *(b.constant([n]) for n in numbers))
    indices = [b.cast(parts[entry.operand], "int64") for entry in key.indices]
    if len(indices) == 1:
        x = b("Gather", x, *indices, axis=key.indices[0].axis)
    elif indices:
        # GatherND indexes the first axes, and leaves the block of the indices in front.
        kept = [entry for entry in key.entries if entry.kind in ("all", "slice")]
        x = b("Transpose", x, perm=[entry.axis for entry in (*key.indices, *kept)])
        block = b.constant(np.array(key.block_shape, "int64"))
        columns = [b("Unsqueeze", b("Expand", index, block), b.constant([-1])) for index in indices]
        x = b("GatherND", x, b("Concat", *columns, axis=-1))
        places = [*key.block, *(entry.place for entry in kept)]
        if places != sorted(places):
            x = b("Transpose", x, perm=np.argsort(places).tolist())
    return b.reshape(x, key.shape)


def _start_of(key: Key, entry: Entry) -> int:
    first = key.parts[entry.operand]
    if not isinstance(first, Constant):
        raise NotImplementedError("a slice that moves cannot be exported to ONNX")
    return int(first.data)


@translate.register
def _(op: ops.IncSubtensor, b: Builder, node: Apply, x: str, y: str, _: str, *parts: str) -> str:
    """The key selects from the elements' numbers, and the values are scattered to those."""
    key = op.key(node.inputs)
    shape = node.outputs[0].static_shape
    x, y = _widened(b, node, [x, y], [node.outputs[0].dtype] * 2)
    values = b("Expand", y, b.constant(key.shape))
    frame = node.inputs[0]
    filling = operands(frame)[0] if isinstance(producer(frame), ops.Broadcast) else None
    is_box = all(entry.kind in ("all", "slice") and entry.step == 1 for entry in key.entries)
    if is_box and isinstance(filling, Constant) and not filling.ndim and not op.add:  # It pads.
        before = [_start_of(key, entry) if entry.kind == "slice" else 0 for entry in key.entries]
        after = np.subtract(shape, key.shape) - before
        value = b.constant(filling.data, computing_dtype(frame.dtype))
        return _narrowed(b, node, b("Pad", values, b.constant([*before, *after]), value))
    places = _selected(b, key, _positions(b, shape), parts)
    flat = [b.reshape(x, [math.prod(shape)])]
    flat += [b.reshape(each, [math.prod(key.shape)]) for each in (places, values)]
    result = b("ScatterElements", *flat, reduction="add" if op.add else "none")
    return _narrowed(b, node, b.reshape(result, shape))


@translate.register
def _(op: ops.Pad, b: Builder, node: Apply, x: str) -> str:
    """This pads only at the end of each axis, which is how `BlockScales` uses the op."""
    grown = np.subtract(node.outputs[0].static_shape, node.inputs[0].static_shape)
    return b("Pad", x, b.constant([0] * len(grown) + list(grown)))


@translate.register
def _(op: ops.Peak, b: Builder, node: Apply, x: str) -> str:
    dtype = node.inputs[0].dtype
    sizes = b("Abs", x)
    if op.finite:
        is_finite = b("Less", sizes, b.constant(math.inf, dtype))
        sizes = b("Where", is_finite, sizes, b.constant(0, dtype))
    return _extreme(b, "max", sizes, dtype, op.axes)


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
