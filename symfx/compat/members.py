"""The methods and attributes that Theano's variables, types and nodes have, and symfx's lack."""

from __future__ import annotations

from typing import Any

import numpy as np

import symfx as sx
from symfx.compat.graphs import get_scalar_constant_value
from symfx.graph import Apply, TensorType, Variable
from symfx.util.dtypes import Array


def _same(x: Variable, *target: str) -> Variable:
    """The variable itself, since no tensor is complex, and none belongs to a device."""
    return x


def _clone_variable(x: Variable) -> Variable:
    """A new input of the same type and name."""
    if isinstance(x, (sx.Constant, sx.SharedVariable)):
        raise NotImplementedError("symfx does not support clone of a constant or a shared variable")
    return x.type(x.name)


def _zero(x: sx.SharedVariable, borrow: bool = False) -> None:
    """Set every element to 0."""
    x.set_value(np.zeros_like(x.get_value()))


def _clone_type(kind: TensorType, dtype: Any = None, broadcastable: Any = None) -> TensorType:
    """The same type, with another dtype or broadcast pattern."""
    return TensorType(dtype or kind.dtype, kind.shape, broadcastable)


def _filter(
    kind: TensorType, data: Any, strict: bool = False, allow_downcast: bool | None = None
) -> Array:
    """Convert a value to an array of this type, as a function converts its argument."""
    x = kind()
    return sx.function([x], x, device="numpy", allow_input_downcast=allow_downcast).bind(data)[0]


MEMBERS: dict[type, dict[str, Any]] = {
    Apply: {
        "nin": property(lambda node: len(node.inputs)),
        "nout": property(lambda node: len(node.outputs)),
    },
    TensorType: {
        "clone": _clone_type,
        "filter": _filter,
        "make_variable": TensorType.__call__,
        "numpy_dtype": property(lambda kind: np.dtype(kind.dtype)),
    },
    Variable: {
        "clone": _clone_variable,
        "conj": _same,
        "get_scalar_constant_value": get_scalar_constant_value,
        "real": property(_same),
        "transfer": _same,
    },
    sx.SharedVariable: {"zero": _zero},
}


def add_members() -> None:
    """Give symfx's classes the `MEMBERS`, in this process."""
    for kind, members in MEMBERS.items():
        for name, member in members.items():
            setattr(kind, name, member)
