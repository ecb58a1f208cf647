"""The format analysis: which tensors hold only multiples of a power of two, within a bound."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from symfx import ops
from symfx.formats import Binary, FixedPoint
from symfx.graph import Apply, Constant, Variable, operands, producer
from symfx.util.dtypes import FLOATS

WIDEST = 2**32


@dataclass(frozen=True)
class Grid:
    """Each value is NaN, or `code * 2**-frac_bits` for a whole `code` within ±`bound`.

    `frac_bits` is `shift`, plus `bits - range` for each pair of run-time values in `moving`. All
    this holds only while the arguments in `masks` are zeros and ones.
    """

    bound: int
    shift: int = 0
    moving: tuple[tuple[Variable, Variable], ...] = ()
    masks: frozenset[Variable] = frozenset()

    def __mul__(self, other: Grid) -> Grid:
        return Grid(
            self.bound * other.bound,
            self.shift + other.shift,
            self.moving + other.moving,
            self.masks | other.masks,
        )

    @property
    def frac_bits(self) -> Variable:
        widths = (bits - range for bits, range in self.moving)
        return ops.add_all(Constant(np.int32(self.shift)), *widths)


def _common(grids: Sequence[Grid | None], bound: Callable[[list[int]], int]) -> Grid | None:
    """The finest of grids that differ by known powers of two. Zero lies on every grid."""
    if not grids or None in grids:
        return None
    known = [grid for grid in grids if grid and grid.bound] or [Grid(0)]
    if len({grid.moving for grid in known}) > 1:
        return None
    shift, masks = max(grid.shift for grid in known), (grid.masks for grid in known)
    bounds = [grid.bound << shift - grid.shift for grid in known]
    return Grid(bound(bounds), shift, known[0].moving, frozenset().union(*masks))


def _of_constant(x: Constant) -> Grid | None:
    if x.varying or x.data.size > 4096 or not np.isfinite(x.data).all():
        return None
    ratios = [abs(value).as_integer_ratio() for value in np.unique(x.data).tolist() if value]
    shift = max((d.bit_length() - (n & -n).bit_length() for n, d in ratios), default=0)
    return Grid(max((int(math.ldexp(n / d, shift)) for n, d in ratios), default=0), shift)


class Grids:
    """`widths` has the current values of run-time widths. `is_mask(x)` says whether `x` is an
    argument that may be taken for zeros and ones."""

    def __init__(
        self,
        widths: Mapping[Variable, int],
        is_mask: Callable[[Variable], bool],
        given: Mapping[Variable, Grid],
    ) -> None:
        self.widths, self.is_mask = widths, is_mask
        self.found: dict[Variable, Grid | None] = dict(given)

    def __getitem__(self, x: Variable) -> Grid | None:
        if isinstance(x, Constant):
            return _of_constant(x)
        if self.found.get(x) is None and x.dtype in ("bool", "int8", "uint8", "int16", "uint16"):
            return Grid(
                1 if x.dtype == "bool" else max(-np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
            )
        return self.found.get(x)

    def visit(self, node: Apply) -> None:
        """Take in a node, after those that it reads."""
        if isinstance(node.op, ops.Scan):
            self.found.update((stack, self[x]) for x, stack in ops.stacks_of(node))
            return
        y = node.outputs[0]
        grid = self._derive(node) if y.dtype in FLOATS else None
        if grid and grid.bound > 2**24:  # rounding keeps a value on its grid, but may raise it
            grid = replace(grid, bound=1 << (grid.bound - 1).bit_length())
        self.found[y] = grid if grid and grid.bound <= WIDEST else None

    def _derive(self, node: Apply) -> Grid | None:
        op, inputs = node.op, node.inputs
        assert isinstance(op, ops.Primitive)
        if isinstance(op, ops.Quantize):
            return self._of_format(op.format, *op.grid(node))
        if op == ops.mul:
            a, b = map(self.__getitem__, inputs)
            if a and (mask := self._mask(inputs[1])):
                return a * mask
            return b and (factor := self._mask(inputs[0]) or a) and factor * b
        if op == ops.sqr:
            return (grid := self[inputs[0]]) and grid * grid
        if op == ops.true_div:
            a, b = map(self.__getitem__, inputs)
            divisor = isinstance(inputs[1], Constant) and inputs[1].data.all()
            return a * Grid(1, -b.shift) if a and b and divisor and b.bound == 1 else None
        if op in (ops.add, ops.sub):
            return _common([self[x] for x in inputs], sum)
        return _common([self[inputs[i]] for i in op.picks_from(node)], max)

    def _of_format(self, format: object, *grid: Variable) -> Grid | None:
        if isinstance(format, Binary):
            return Grid(1, format.frac_bits)
        if not isinstance(format, FixedPoint):
            return None
        bits, range = grid
        width = int(bits.data) if isinstance(bits, Constant) else self.widths.get(bits)
        if width is None:
            return None
        bound = 2 ** (width - format.signed) - (format.symmetric or not format.signed)
        if isinstance(range, Constant):
            return Grid(bound, format.frac_bits_at(width, int(range.data)))
        return Grid(bound, -format.signed, ((bits, range),))

    def _mask(self, x: Variable) -> Grid | None:
        """Of an argument, or a view or a cast of one, if it is not boolean by its type."""
        while isinstance(op := producer(x), ops.Primitive) and (op.is_view or type(op) is ops.Cast):
            x = operands(x)[0]
        return Grid(1, masks=frozenset([x])) if x.dtype != "bool" and self.is_mask(x) else None
