"""From the graph's ops to kernels, by way of each op's scalar description."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from symfx import ops
from symfx.graph import Apply, Constant, Variable, producer
from symfx.ir.extent import DynamicDim
from symfx.ir.index import (
    Fold,
    Index,
    Load,
    Matmul,
    Position,
    Quotient,
    Reader,
    extent,
    loops,
    ravel,
    unravel,
)
from symfx.ir.scalar import Scalar, const, find, interned, select

from .inlining import footprint, primitive, size
from .kernel import ExternalCall, Kernel, SideReduction, Store
from .statements import Statement, StatementKind


@dataclass
class Storage:
    """The variables that have memory, and how."""

    stored: Container[Variable]
    orders: dict[Variable, tuple[int, ...]] = field(default_factory=dict)
    """The order of axes, outermost first, where it is not C's."""
    homes: dict[Variable, Variable] = field(default_factory=dict)
    """Temporaries that use the memory of a shared variable."""

    def address(self, x: Variable, at: Position) -> Index:
        order = self.orders.get(x, range(x.ndim))
        return ravel([at[axis] for axis in order], [footprint(x)[axis] for axis in order])

    def position(self, x: Variable, address: Index) -> Position:
        order = self.orders.get(x, range(x.ndim))
        digits = unravel(address, [x.static_shape[axis] for axis in order])
        return [digits[order.index(axis)] for axis in range(x.ndim)]


class Lowering:
    """Builds one kernel over `shape`. Its statements all visit the same number of elements."""

    def __init__(self, storage: Storage, shape: Sequence[int]) -> None:
        self.storage = storage
        axes, position = loops(shape)
        self.flat = ravel(position, shape)
        self.kernel = Kernel(axes, [])
        self.computed: dict[Variable, Scalar] = {}  # by earlier statements, at this iteration
        self.nodes: dict[Apply, None] = {}
        self._memo: dict[object, Any] = {}

    def read(self, x: Variable, at: Position) -> Scalar:
        if x in self.computed:
            return self.computed[x]
        if isinstance(x, Constant) and x.data.size == 1:
            if not x.varying:
                return const(x.data.reshape(()), x.dtype)
            if x.dtype == "int64":
                return const(DynamicDim(x.data.item()), x.dtype)
        if x.owner is None or x in self.storage.stored:
            address = self.storage.address(x, at).scalar()
            dtype = x.dtype.replace("float16", "uint16")
            return interned(Load, self.storage.homes.get(x, x), address, dtype)
        return self.element(x, at)

    def readers(self, apply: Apply) -> list[Reader]:
        self.nodes[apply] = None
        return [partial(self.read, x) for x in apply.inputs]

    def element(self, x: Variable, at: Position) -> Scalar:
        assert x.owner is not None
        key = (x.owner, *(index.scalar() for index in at))
        if key not in self._memo:
            self._memo[key] = primitive(x.owner).element(x.owner, at, *self.readers(x.owner))
        result = self._memo[key]
        return result if isinstance(result, Scalar) else result[x.index]

    def add(self, statement: Statement) -> None:
        kernel, x = self.kernel, statement.variable
        at = self.storage.position(
            statement.buffer if statement.kind is StatementKind.COPY else statement.domain,
            self.flat,
        )
        if statement.step is not None:
            row = Index.of(self.read(statement.step, ()), statement.buffer.static_shape[0])
            value = self.read(x, unravel(self.flat, x.static_shape))
            kernel.stores.append(
                Store(statement.buffer, (row * size(x) + self.flat).scalar(), value)
            )
        elif statement.kind is StatementKind.SCATTER:
            apply = statement.node
            readers: list[Reader] = [partial(self.read, x), *self.readers(apply)]
            scatter: ops.Scatter = primitive(apply).scatter(apply, *readers)
            kernel.axes, kernel.serial = scatter.parallel, scatter.serial
            address = ravel(scatter.target, x.static_shape).scalar()
            kernel.stores.append(Store(statement.buffer, address, scatter.value, scatter.add))
        elif statement.kind is StatementKind.SIDE_REDUCTION:
            terms = primitive(statement.node).side_reduction(
                statement.node, at, *self.readers(statement.node)
            )
            kernel.side_reductions += map(SideReduction, statement.written, terms)
        elif statement.kind is StatementKind.GUARD:
            code = select(self.read(x, at), const(statement.code, "int32"), 0)
            kernel.side_reductions.append(SideReduction(statement.buffer, code))
        elif statement.kind is StatementKind.COPY:
            kernel.stores.append(Store(statement.buffer, self.flat.scalar(), self.read(x, at)))
        else:
            value = self.computed[x] = self.element(x, at)
            kernel.stores.append(Store(x, self._own_address(x).scalar(), value))
            kernel.main_reduction = next(
                (v for v in value.free if isinstance(v, (Fold, Matmul))), kernel.main_reduction
            )

    def _own_address(self, x: Variable) -> Index:
        """Of the element being visited."""
        if footprint(x) == x.static_shape:
            return self.flat
        return self.storage.address(x, self.storage.position(x, self.flat))

    def reads(self) -> dict[Variable, bool]:
        """The buffers read, and whether each is read only at the position being visited."""
        kernel = self.kernel
        found: dict[Variable, bool] = {}
        for load in find(Load, kernel.values):
            aligned = size(load.buffer) == kernel.size and Index.of(load.address).same(
                self._own_address(load.buffer)
            )
            simple = kernel.main_reduction is None and not kernel.serial
            found[load.buffer] = found.get(load.buffer, True) and aligned and simple
        return found


def lower(statements: Sequence[Statement], storage: Storage, needed: Container[Variable]) -> Kernel:
    """The kernel for fused statements. Of the values that it computes, it stores those `needed`.

    It starts as one flat loop, and an axis is split wherever that saves a division.
    """
    if not statements:
        return Kernel([], [])
    first = statements[0]
    if (
        isinstance(op := producer(first.variable), ops.External)
        and first.kind is StatementKind.CALL
    ):
        tensors = [*first.node.inputs[: op.arity], *first.node.outputs]
        call = ExternalCall(op, tensors, [storage.homes.get(x, x) for x in tensors])
        return Kernel([], [], nodes=[first.node], call=call)
    is_matmul = first.kind is StatementKind.COMPUTE and isinstance(
        producer(first.variable), ops.Contraction
    )
    shape = list(first.domain.static_shape) if is_matmul else [size(first.domain)]
    while True:
        lowering = Lowering(storage, shape)
        for statement in statements:
            lowering.add(statement)
        kernel = lowering.kernel
        finer = None if is_matmul or first.kind is StatementKind.SCATTER else _split(kernel)
        if finer is None:
            break
        shape = finer
    unused = {
        e.buffer for e in statements if e.kind is StatementKind.COMPUTE and e.buffer not in needed
    }
    stores = [
        s._replace(buffer=storage.homes.get(s.buffer, s.buffer))
        for s in kernel.stores
        if s.buffer not in unused
    ]
    kernel.stores = [store for store in stores if not store.is_idle]
    kernel.nodes = [apply for apply in lowering.nodes if not primitive(apply).is_view]
    return kernel


def _split(kernel: Kernel) -> list[int] | None:
    shape = [extent(axis) for axis in kernel.axes]
    for quotient in find(Quotient, kernel.values):
        divisor, terms = quotient.divisor, Index.of(quotient.dividend).terms
        for i, axis in enumerate(kernel.axes):
            if terms.get(axis, 0) > 0 and divisor % terms[axis] == 0:
                inner = divisor // terms[axis]
                if 1 < inner < shape[i] and shape[i] % inner == 0:
                    return [*shape[:i], shape[i] // inner, inner, *shape[i + 1 :]]
    return None
