"""float16 in memory. Kernels have no such type: they load and store its bits, as uint16."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from symfx.graph import Apply
from symfx.ir.scalar import Scalar, select
from symfx.util.dtypes import Array

from .base import Pointwise

__all__ = ["Half"]

REBIAS = (127 - 15) << 23
INFINITY, LEAST_NORMAL = 0x7C00, 0x400  # as bits


@dataclass(frozen=True)
class Half(Pointwise):
    """From float16 to float32; or to float16, from a float32 that it holds exactly."""

    @property
    def cost(self) -> int:
        return 10

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return ["float32" if inputs[0] == "float16" else "float16"]

    def compute(self, node: Apply, *arrays: Array) -> Any:
        return arrays[0].astype(node.outputs[0].dtype)

    def formula(self, x: Scalar) -> Scalar:
        if x.is_float:
            bits = abs(x).view("int32")
            tiny = (select(abs(x) < 1, abs(x), 0) * 2.0**24).to("int32")
            size = select(abs(x) < 2.0**-14, tiny, (bits - REBIAS) >> 13)
            size = select(abs(x) < 2.0**16, size, INFINITY | x.ne(x).to("int32") << 9)
            return (size | x.view("int32") >> 16 & 0x8000).to("uint16")
        size = x.to("int32") & 0x7FFF
        bits = select(size < INFINITY, (size << 13) + REBIAS, size << 13 | 0xFF << 23)
        value = select(size < LEAST_NORMAL, size.to("float32") * 2.0**-24, bits.view("float32"))
        return select(x < 0x8000, value, -value)
