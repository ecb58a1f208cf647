"""The order in memory of a temporary's axes.

A tensor is laid out like the largest one that it is computed from. So whatever follows a
convolution keeps the channels last, and fuses with it, although its shape says otherwise.
"""

from __future__ import annotations

from collections.abc import Iterable

from symfx import ops
from symfx.graph import Variable
from symfx.ir.index import Load, loops
from symfx.ir.scalar import find

from .inlining import primitive, size
from .kernel import stride
from .lowering import Lowering, Storage
from .statements import Statement, StatementKind


def choose_orders(statements: Iterable[Statement], storage: Storage) -> None:
    """Matrices stay as they are, since products read either order."""
    for statement in statements:
        x = statement.domain
        if (
            statement.kind
            in (StatementKind.COPY, StatementKind.ROW, StatementKind.LOOP, StatementKind.CALL)
            or x.ndim < 3
            or not size(x)
            or x in storage.orders
        ):
            continue
        if x.owner is None or (statement.kind is not StatementKind.COMPUTE and x in storage.stored):
            continue
        if isinstance(x.owner.op, (ops.Contraction, ops.Contiguous)):
            continue
        if not primitive(x.owner).scatters(x.owner) and (order := _order_of_reads(x, storage)):
            storage.orders[x] = order


def _order_of_reads(x: Variable, storage: Storage) -> tuple[int, ...] | None:
    """The axes by falling stride in the largest buffers read, if those agree."""
    _, at = loops(x.static_shape)
    loads = find(Load, [Lowering(storage, []).element(x, at)])
    largest = max((size(load.buffer) for load in loads), default=0)
    moving = [axis for axis, index in enumerate(at) if index.terms]
    orders = set()
    for load in (load for load in loads if size(load.buffer) == largest):
        strides = {axis: stride(load.address, *at[axis].terms) for axis in moving}
        if all(strides.values()):
            ranked = iter(sorted(moving, key=lambda axis: -strides[axis]))
            orders.add(tuple(next(ranked) if axis in moving else axis for axis in range(x.ndim)))
    return orders.pop() if len(orders) == 1 else None
