"""Inference graphs as QONNX, or as plain ONNX when nothing is quantized."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from symfx import ops
from symfx.codegen import StaticGraph
from symfx.compile.functions import Function
from symfx.graph import Apply, Constant, Variable, describe, toposort
from symfx.graph.origin import locate
from symfx.graph.shared import Transient
from symfx.passes.interpreter import perform
from symfx.passes.options import Options
from symfx.runtime.program import Program
from symfx.util.dtypes import Array
from symfx.util.files import atomic, unique_names
from symfx.util.locking import LOCK

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

VERSION = 1
"""The version of what symfx writes. It goes into the model's metadata."""


def export_onnx(path: str | os.PathLike[str], function: Function, /, *args: Any) -> None:
    """Write `function` as ONNX, for arguments of these shapes, with its present weights and ranges."""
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
    with LOCK:
        arguments = function.bind(*args)
        program.prepare(arguments)
        shapes = {x: a.shape for x, a in zip(function.graph.inputs, arguments, strict=True)}
        model = _model(function, program.latest[0].graph, shapes)
    with atomic(Path(path)) as file:
        file.write(model.SerializeToString())


def _model(
    function: Function, graph: StaticGraph, shapes: Mapping[Variable, Sequence[int]]
) -> ModelProto:
    """Translate the static graph of a function, whose inputs have these shapes."""
    # ONNX is an extra, so it is imported only when it is needed.
    import onnx
    from onnx import helper

    from symfx.export.builder import OPSET, QONNX, Builder, tensor_type
    from symfx.export.operators import translate
    from symfx.export.quantizers import quantizer

    def info(name: str, dtype: str, shape: Sequence[int]) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, tensor_type(dtype), list(map(int, shape)))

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

    def emit(node: Apply) -> str:
        op = node.op
        if not isinstance(op, ops.Quantize):
            return translate(op, b, node, *map(name_of, node.inputs))
        assert op.format is not None
        # A width or a range is fixed in the file, whereas a scale may be computed from the input.
        params = [
            value_of(x) if x.dtype == "int32" else name_of(x) for x in op.runtime_params(node)
        ]
        source = node.inputs[0]
        return quantizer(b, name_of(source), source.dtype, op.format, params)

    for node in toposort(graph.outputs):
        is_known = all(isinstance(x, Constant) or x in values for x in node.inputs)
        if is_known and not isinstance(node.op, ops.Quantize):  # Weights keep their quantizers.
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
    # QONNX's executor needs the shape of every value.
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    onnx.checker.check_model(model)
    return model
