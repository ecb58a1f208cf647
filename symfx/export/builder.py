"""Writing ONNX nodes."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.typing import ArrayLike
from onnx import FunctionProto, NodeProto, TensorProto, helper, numpy_helper

OPSET = 18
"""The version of ONNX's standard operators that is written."""

QONNX = "qonnx.custom_op.general"
"""The domain of QONNX's operators."""


def tensor_type(dtype: str) -> int:
    """ONNX's code for a dtype."""
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Builder:
    """Collects the nodes of an ONNX graph. A value is known by its name.

    Constants become initializers. A function's body can have none, so `inside` one they are nodes.
    """

    def __init__(self, inside: bool = False, prefix: str = "%") -> None:
        self.prefix = prefix
        self.inside = inside
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.functions: dict[object, FunctionProto] = {}
        """The functions that the nodes call, under keys of their callers' choosing."""
        self._numbers = itertools.count()

    def _new_name(self) -> str:
        return f"{self.prefix}{next(self._numbers)}"

    def __call__(self, op: str, *inputs: str, **attributes: object) -> str:
        """Add a node, and return the name of its output."""
        output = self._new_name()
        self.nodes.append(helper.make_node(op, inputs, [output], f"{op}{output}", **attributes))
        return output

    def constant(self, value: ArrayLike, dtype: str = "int64", name: str | None = None) -> str:
        """Add a constant, and return its name."""
        name = name or self._new_name()
        tensor = numpy_helper.from_array(np.array(value, dtype), name)
        if self.inside:
            return self("Constant", value=tensor)
        self.initializers.append(tensor)
        return name

    def cast(self, x: str, dtype: str) -> str:
        """Add a node that converts `x` to a dtype."""
        return self("Cast", x, to=tensor_type(dtype))

    def reshape(self, x: str, shape: ArrayLike) -> str:
        """Add a node that gives `x` a fixed shape, in which 0 means an empty axis."""
        return self("Reshape", x, self.constant(shape), allowzero=1)
