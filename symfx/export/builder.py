"""Writing ONNX nodes."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

OPSET = 18
QONNX = "qonnx.custom_op.general"


def tensor_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Builder:
    """Nodes of a graph, whose constants are initializers; or, `inside` a function, of its body."""

    def __init__(self, inside: bool = False) -> None:
        self.inside, self.numbers = inside, itertools.count()
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.functions: dict[object, Any] = {}

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        output = f"%{next(self.numbers)}"
        self.nodes.append(helper.make_node(op, inputs, [output], f"{op}{output}", **attributes))
        return output

    def constant(self, value: Any, dtype: str = "int64", name: str | None = None) -> str:
        tensor = numpy_helper.from_array(np.array(value, dtype), name or f"%{next(self.numbers)}")
        if self.inside:
            return self("Constant", value=tensor)
        self.initializers.append(tensor)
        return tensor.name

    def cast(self, x: str, dtype: str) -> str:
        return self("Cast", x, to=tensor_type(dtype))

    def reshape(self, x: str, shape: Any) -> str:
        return self("Reshape", x, self.constant(shape), allowzero=1)
