"""Inference graphs as QONNX, or as plain ONNX when nothing is quantized."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from symfx import ops
from symfx.compile.functions import Function
from symfx.graph import Apply, Constant, Variable, describe, toposort
from symfx.graph.origin import locate
from symfx.graph.rewrite import leaves
from symfx.graph.shared import Transient
from symfx.ir.extent import which_dynamic
from symfx.passes.interpreter import evaluate, perform
from symfx.passes.options import Options
from symfx.runtime.program import Program
from symfx.util.dtypes import FLOATS, Array
from symfx.util.files import atomic, unique_names
from symfx.util.locking import LOCK

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

VERSION = 1
"""The version of what symfx writes. It goes into the model's metadata."""


def export_onnx(
    path: str | os.PathLike[str],
    function: Function,
    /,
    *args: Any,
    batch: bool | Mapping[Variable, int] = False,
) -> None:
    """Write `function` as ONNX, for arguments of these shapes, with its present weights and ranges.

    `batch` leaves the batch size free: True for axis 0 of every input that has one, or a mapping
    from inputs to their batch axes.
    """
    if not isinstance(function, Function):
        raise TypeError(f"export_onnx needs a path and a compiled function, not {function!r}")
    if importlib.util.find_spec("onnx") is None:
        raise ImportError("exporting to ONNX needs an extra: pip install 'symfx[onnx]'")
    if updated := [x for x in function.graph.updates if not isinstance(x, Transient)]:
        raise ValueError(f"only inference can be exported, and this function updates {updated[0]}")
    if function.precision is not None and function.precision.narrow_accumulator is not None:
        raise NotImplementedError("ONNX has no narrow accumulators; sx.export_codes takes them")
    if ops.scans(function.graph.roots):
        raise NotImplementedError("scan cannot be exported to ONNX")
    program = Program(function.graph, Options("numpy"))
    if len(program.planners) > 1:
        raise NotImplementedError(
            "a user's op, or a shape that depends on a value, cannot be exported to ONNX"
        )
    import onnx  # ONNX is an extra, so it is imported only when it is needed.

    with LOCK:
        arguments = dict(zip(function.graph.inputs, function.bind(*args), strict=True))
        if batch is False:
            model = _model(function, program, arguments)
        else:
            model = _free_model(function, program, arguments, _batch_axes(batch, arguments))
    # QONNX's executor needs the shape of every value.
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    onnx.checker.check_model(model)
    with atomic(Path(path)) as file:
        file.write(model.SerializeToString())


def _batch_axes(
    batch: bool | Mapping[Variable, int], arguments: Mapping[Variable, Array]
) -> dict[Variable, int]:
    """Check the `batch` option, and return the batch axis of each input that has one."""
    if batch is True:
        batch = {x: 0 for x in arguments if x.ndim}
    if not isinstance(batch, Mapping) or not batch or not all(x in arguments for x in batch):
        raise ValueError(
            f"batch must name axes of the function's inputs {list(arguments)}, not {batch!r}"
        )
    axes = {x: ops.normal_axes([axis], x.ndim)[0] for x, axis in batch.items()}
    sizes = {x: arguments[x].shape[axis] for x, axis in axes.items()}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"the batch axes have different lengths, {sizes}; pass batch={{x: axis}}")
    return axes


def _free_model(
    function: Function,
    program: Program,
    arguments: Mapping[Variable, Array],
    axes: Mapping[Variable, int],
) -> ModelProto:
    """Translate a function for any length of these axes."""
    from symfx.export.free_batch import SIZES, with_free_batch

    def resized(size: int) -> dict[Variable, Array]:
        stand_ins = dict(arguments)
        for x, axis in axes.items():
            shape = list(arguments[x].shape)
            shape[axis] = size
            stand_ins[x] = np.broadcast_to(np.zeros((), x.dtype), shape)
        return stand_ins

    try:
        program.prepare(list(resized(SIZES[0] - 1).values()))  # Later extents count as dynamic.
        models = [_model(function, program, resized(size)) for size in SIZES]
    except (ValueError, IndexError) as error:
        error.add_note("A free batch axis needs a function that takes any batch size.")
        raise
    x, axis = next(iter(axes.items()))
    return with_free_batch(models, models[0].graph.input[list(arguments).index(x)].name, axis)


def _model(function: Function, program: Program, arguments: Mapping[Variable, Array]) -> ModelProto:
    """Translate a function's program, for the shapes of these arguments."""
    from onnx import helper

    from symfx.export.builder import OPSET, QONNX, Builder, tensor_type
    from symfx.export.operators import translate, with_padding_terms
    from symfx.export.quantizers import quantizer

    def info(name: str, dtype: str, shape: Sequence[int]) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, tensor_type(dtype), list(map(int, shape)))

    program.prepare(list(arguments.values()))
    graph = program.latest[0].graph
    shapes = {x: argument.shape for x, argument in arguments.items()}
    by_kind = {"input": list(shapes), "output": graph.outputs, "state": list(graph.state)}
    wanted = [x.name or kind for kind, variables in by_kind.items() for x in variables]
    labels = iter(unique_names(wanted))
    inputs = {x: next(labels) for x in shapes}
    outputs = [(next(labels), y) for y in graph.outputs]
    state = {x: next(labels) for x in graph.state}

    b = Builder()
    names = {x: inputs[source] for x, source in graph.arguments.items()}
    # What depends on no input is computed now, and is written as a constant.
    values = {x: source.get_value() for x, source in graph.state.items()}

    def value_of(x: Variable) -> Array:
        return x.data if isinstance(x, Constant) else values[x]

    def name_of(x: Variable) -> str:
        if x not in names:
            names[x] = b.constant(value_of(x), x.dtype, state.get(x))
        return names[x]

    def is_finite(x: Variable) -> bool:
        """Whether `x` is known to be finite, whatever the arguments."""
        if not graph.arguments.keys().isdisjoint(leaves([x])):
            return x.dtype not in FLOATS
        return bool(np.isfinite(evaluate([x], values)[0]).all())

    def emit(node: Apply) -> str:
        op = node.op
        if not isinstance(op, ops.Quantize):
            y = translate(op, b, node, *map(name_of, node.inputs))
            if isinstance(op, (ops.Conv, ops.ConvInputGrad)) and not is_finite(node.inputs[1]):
                return with_padding_terms(b, node, y, name_of(node.inputs[1]))
            return y
        assert op.format is not None
        # A width or a range is fixed in the file, whereas a scale may be computed from the input.
        params = [
            value_of(x) if x.dtype == "int32" else name_of(x) for x in op.runtime_params(node)
        ]
        source = node.inputs[0]
        return quantizer(b, name_of(source), source.dtype, op.format, params)

    for node in toposort(graph.outputs):
        # Runtimes handle empty tensors badly, and their values are known.
        for x in (*node.inputs, *node.outputs):
            if 0 in x.static_shape:
                values[x] = np.zeros(x.static_shape, x.dtype)
        if node.outputs[0] in values:
            continue
        is_known = all(isinstance(x, Constant) or x in values for x in node.inputs)
        has_fixed_shape = not any(which_dynamic(node.outputs[0].static_shape))
        # Weights keep their quantizers.
        if is_known and has_fixed_shape and not isinstance(node.op, ops.Quantize):
            results = perform(node, [value_of(x) for x in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
            continue
        try:
            names[node.outputs[0]] = emit(node)
        except NotImplementedError as error:
            locate(error, describe(node.op, node.inputs), node.origin)
            raise
    for label, y in outputs:
        b.nodes.append(helper.make_node("Identity", [name_of(y)], [label], label))

    read = {name for node in b.nodes for name in node.input}
    body = helper.make_graph(
        b.nodes,
        function.name or "symfx",
        [info(inputs[x], x.dtype, shape) for x, shape in shapes.items()],
        [info(label, y.dtype, y.static_shape) for label, y in outputs],
        [tensor for tensor in b.initializers if tensor.name in read],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    if b.functions:
        opsets.append(helper.make_opsetid(QONNX, 1))
    model = helper.make_model(
        body,
        ir_version=10,
        producer_name="symfx",
        opset_imports=opsets,
        functions=list(b.functions.values()),
    )
    helper.set_model_props(model, {"symfx_version": str(VERSION)})
    return model
