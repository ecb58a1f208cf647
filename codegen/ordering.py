"""Choosing the order in memory of each temporary's axes.

A tensor is laid out like the largest one that it is computed from. So whatever follows a
convolution keeps the channels last, and fuses with it, although its shape says otherwise.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from symfx import ops
from symfx.graph import Variable
from symfx.ir.index import Load, loops
from symfx.ir.scalar import find
from symfx.util.traced import always_less

from .inlining import primitive, size
from .kernel import stride
from .lowering import Lowering, Storage
from .statements import Statement, StatementKind

_ORDER_IS_GIVEN = (StatementKind.COPY, StatementKind.ROW, StatementKind.LOOP, StatementKind.CALL)


def choose_orders(statements: Iterable[Statement], storage: Storage) -> None:
    """Enter in `storage.orders` the order in which each statement is to visit its domain."""
    for statement in statements:
        if _may_choose(statement, storage):
            order = _order_of_reads(statement.domain, storage)
            if order is not None:
                storage.orders[statement.domain] = order


def _may_choose(statement: Statement, storage: Storage) -> bool:
    """Whether the order of a statement's domain is still open, and matters."""
    x = statement.domain
    if statement.kind in _ORDER_IS_GIVEN or x in storage.orders:
        return False
    if x.ndim < 3 or not size(x):  # Matrices stay as they are, since products read either order.
        return False
    is_only_read = statement.kind is not StatementKind.COMPUTE and x in storage.stored
    if x.owner is None or is_only_read:
        return False
    op = primitive(x.owner)
    return not isinstance(op, (ops.Contraction, ops.Contiguous)) and not op.scatters(x.owner)


def _order_of_reads(x: Variable, storage: Storage) -> tuple[int, ...] | None:
    """Rank the axes of `x` by falling stride in the largest buffers that it reads.

    If those disagree, most decide.
    """
    _, at = loops(x.static_shape)
    loop_of = {axis: loop for axis, index in enumerate(at) for loop in index.terms}
    loads = find(Load, [Lowering(storage, []).element(x, at)])
    sizes = [size(load.buffer) for load in loads]
    orders: Counter[tuple[int, ...]] = Counter()
    for load in loads:
        if any(always_less(size(load.buffer), other) for other in sizes):
            continue
        strides = {axis: stride(load.address, loop) for axis, loop in loop_of.items()}
        if all(strides.values()):
            # An axis of extent 1 has no loop, and keeps its place.
            ranked = iter(sorted(strides, key=lambda axis: -strides[axis]))
            orders[tuple(next(ranked) if axis in strides else axis for axis in range(x.ndim))] += 1
    return max(orders, key=orders.__getitem__, default=None)
