"""The graph: variables, the Apply nodes that compute them, and the means to rebuild it."""

from symfx.graph.basic import (
    Apply,
    Constant,
    Op,
    Shape,
    TensorLike,
    TensorType,
    Variable,
    as_variable,
    describe,
    operands,
    producer,
    show_shape,
    toposort,
)

__all__ = [
    "Apply", "Constant", "Op", "Shape", "TensorLike", "TensorType", "Variable", "as_variable", "describe",
    "operands", "producer", "show_shape", "toposort",
]  # fmt: skip
