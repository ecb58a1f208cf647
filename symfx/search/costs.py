"""What a training step would cost in hardware, at any widths."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from symfx import ops
from symfx.graph import Variable, toposort
from symfx.precision import Precision
from symfx.precision.flow import rounded_by
from symfx.util.dtypes import FLOATS

Width = str | int
"""The name of a site, or the bits of a tensor that no site rounds."""


class Workload(NamedTuple):
    products: list[tuple[Width, Width, int]]  # the operands, and the multiplications
    stored: list[tuple[Width, int]]  # the float state that a step updates, and its elements
    roles: dict[str, str]  # of each site

    def bit_operations(self, bits: Mapping[Any, int]) -> int:
        """A multiplier of `a` by `b` bits costs `a * b`."""
        return sum(bits.get(a, a) * bits.get(b, b) * n for a, b, n in self.products)  # type: ignore[operator, misc]

    def bits_stored(self, bits: Mapping[Any, int]) -> int:
        return sum(bits.get(width, width) * n for width, n in self.stored)  # type: ignore[misc]


def _width(x: Variable) -> Width:
    quantizer = rounded_by(x)
    if quantizer is None or quantizer.format is None:
        return 8 * np.dtype(x.dtype).itemsize
    return quantizer.site.name if quantizer.site else quantizer.format.bits


def _multiplications(product: ops.Contraction, a: Variable, b: Variable, y: Variable) -> int:
    """A convolution's adjoints count as it does, with its padding."""
    if isinstance(product, ops.ConvInputGrad):
        return math.prod(a.static_shape) * math.prod(b.static_shape[1:])
    return math.prod(y.static_shape) * math.prod(
        b.static_shape[axis] for axis in product.summed(1, b.ndim)
    )


def workload_of(precision: Precision) -> Workload:
    """Of the latest call of the latest function that trains with this precision."""
    trainer = precision.state.trainer
    if trainer is None or not trainer.latest:
        raise ValueError("no training function has been called with this precision")
    specialised = trainer.latest[-1].specialised
    graph = specialised.unlowered or specialised.graph
    products = []
    for node in toposort(graph.roots):
        op = node.op.product if isinstance(node.op, ops.Accumulated) else node.op
        if isinstance(op, ops.Contraction):
            a, b = node.inputs[:2]
            steps = math.prod(ops.step_count(step) or 0 for step in node.outputs[0].loops)
            count = int(steps * _multiplications(op, a, b, node.outputs[0]))
            products.append((_width(a), _width(b), count))
    stored = [
        (_width(new), int(math.prod(new.static_shape)))
        for new in graph.updates.values()
        if new.ndim and new.dtype in FLOATS
    ]
    return Workload(products, stored, {name: site.role for name, site in precision.sites.items()})
