"""A free batch axis for an ONNX model.

symfx plans for known shapes. So the model is written for three batch sizes, and each number that
differs between them becomes `slope * batch + offset`. Two sizes give that, and the third checks it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from symfx.export.builder import Builder

SIZES = (1009, 1012, 4099)
"""These are unlikely to equal another extent, and leave different remainders."""

NAME = "batch"


def with_free_batch(models: Sequence[ModelProto], source: str, axis: int) -> ModelProto:
    """Merge the models for `SIZES` into the first. The batch size is that axis of input `source`."""
    model = models[0]
    graph = model.graph
    if any(other.graph.node != graph.node for other in models[1:]):
        raise _not_uniform("its operations")

    b = Builder(prefix="%batch")
    batch = b("Gather", b("Shape", source), b.constant(axis))
    fixed = []
    for tensors in zip(*(each.graph.initializer for each in models), strict=True):
        if all(tensor == tensors[0] for tensor in tensors):
            fixed.append(tensors[0])
        else:
            value = _affine(b, batch, tensors)
            b.nodes.append(helper.make_node("Identity", [value], [tensors[0].name]))

    ends = [[*each.graph.input, *each.graph.output] for each in models]
    for values in zip(*ends, strict=True):
        _free_extents(values)
    nodes, initializers = [*b.nodes, *graph.node], [*fixed, *b.initializers]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))
    return model


def _not_uniform(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"this function cannot be exported with a free batch axis: {what} depend on the batch size "
        "in a way that is not linear, as with blocks of a scale along that axis"
    )


def _affine(b: Builder, batch: str, tensors: Sequence[TensorProto]) -> str:
    """Add the nodes that compute a constant from the batch size."""
    arrays = [numpy_helper.to_array(tensor) for tensor in tensors]
    if len({array.shape for array in arrays}) > 1 or not np.isfinite(arrays).all():
        raise _not_uniform("its constants")
    first, second, _ = (array.astype("int64") for array in arrays)
    slope = (second - first) // (SIZES[1] - SIZES[0])
    offset = first - slope * SIZES[0]
    if any((slope * n + offset != array).any() for n, array in zip(SIZES, arrays, strict=True)):
        raise _not_uniform("its shapes or constants")
    value = b("Add", b("Mul", b.constant(slope), batch), b.constant(offset))
    return b.cast(value, arrays[0].dtype.name)


def _free_extents(values: Sequence[ValueInfoProto]) -> None:
    """In the first of some types, name the extents that are the batch size, and clear the others."""
    for dims in zip(*(value.type.tensor_type.shape.dim for value in values), strict=True):
        extents = tuple(dim.dim_value for dim in dims)
        if extents == SIZES:
            dims[0].dim_param = NAME
        elif len(set(extents)) > 1:
            dims[0].Clear()
