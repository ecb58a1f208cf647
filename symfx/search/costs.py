"""What a training step would cost in hardware, at any widths."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.graph import Variable, toposort
from symfx.precision import Precision
from symfx.precision.flow import rounded_by
from symfx.util.dtypes import FLOATS

Width = str | int
"""The name of a site, or the bits of a tensor that no site rounds."""


class Workload(NamedTuple):
    """What one training step multiplies and stores, with the widths of its sites left open."""

    products: list[tuple[Width, Width, int]]
    """For each product: the widths of its two operands, and its number of multiplications."""

    stored: list[tuple[Width, int]]
    """For each float tensor that a step updates: its width, and its number of elements."""

    roles: dict[str, str]
    """The role of each site."""

    def bit_operations(self, bits: Mapping[str, int]) -> int:
        """The cost of the products, given each site's bits. `a` by `b` bits cost `a * b`."""
        return sum(_bits(a, bits) * _bits(b, bits) * count for a, b, count in self.products)

    def bits_stored(self, bits: Mapping[str, int]) -> int:
        """The size of what is kept between steps, given each site's bits."""
        return sum(_bits(width, bits) * count for width, count in self.stored)


def _bits(width: Width, site_bits: Mapping[str, int]) -> int:
    return width if isinstance(width, int) else site_bits[width]


def _width(x: Variable) -> Width:
    """The site that rounds a tensor; or else the bits of its format, or of its dtype."""
    quantizer = rounded_by(x)
    if quantizer is None or quantizer.format is None:
        return 8 * np.dtype(x.dtype).itemsize
    return quantizer.site.name if quantizer.site else quantizer.format.bits


def _multiplications(product: ops.Contraction, a: Variable, b: Variable, y: Variable) -> int:
    """The number of multiplications in `y = product(a, b)`.

    A convolution's adjoints count as many as it does, with those of its padding.
    """
    if isinstance(product, ops.ConvInputGrad):
        return math.prod(a.static_shape) * math.prod(b.static_shape[1:])
    terms = math.prod(b.static_shape[axis] for axis in product.summed(1, b.ndim))
    return math.prod(y.static_shape) * terms


def workload_of(precision: Precision) -> Workload:
    """The workload of the latest call of the latest function that trains with this precision."""
    trainer = precision.state.trainer
    parts = [] if trainer is None else trainer.halves or [trainer]
    called = [part.latest[-1].specialised for part in parts if part.latest]
    if not called:
        raise ValueError("no training function has been called with this precision")
    graphs = [specialised.unlowered or specialised.graph for specialised in called]
    products = []
    for node in toposort(x for graph in graphs for x in graph.roots):
        op = node.op.product if isinstance(node.op, ops.Accumulated) else node.op
        if isinstance(op, ops.Contraction):
            a, b = node.inputs[:2]
            steps = math.prod(ops.step_count(step) or 0 for step in node.outputs[0].loops)
            count = int(steps * _multiplications(op, a, b, node.outputs[0]))
            products.append((_width(a), _width(b), count))
    stored = [
        (_width(new), int(math.prod(new.static_shape)))
        for graph in graphs
        for new in graph.updates.values()
        if new.ndim and new.dtype in FLOATS
    ]
    return Workload(products, stored, {name: site.role for name, site in precision.sites.items()})
