"""Lowering: from statements on the graph's tensors to kernels, by each op's scalar description."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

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
from symfx.util.dtypes import HALF
from symfx.util.traced import always, always_equal, always_less, is_multiple

from .inlining import footprint, primitive, size, viewed
from .kernel import ExternalCall, Kernel, SideReduction, Store
from .statements import Statement, StatementKind


@dataclass
class Storage:
    """Which variables have memory, and how they lie in it."""

    stored: Container[Variable]
    orders: dict[Variable, tuple[int, ...]] = field(default_factory=dict)
    """The order of each tensor's axes, outermost first. It is C's for a tensor that is not here."""
    homes: dict[Variable, Variable] = field(default_factory=dict)
    """The temporaries that use the memory of an output, a shared variable or a carry, and whose it is."""

    def buffer(self, x: Variable) -> Variable:
        """The variable whose memory holds `x`."""
        return self.homes.get(x, x)

    def address(self, x: Variable, at: Position) -> Index:
        """Where an element of `x` lies in its buffer."""
        order = self.orders.get(x, range(x.ndim))
        extents = footprint(x)
        return ravel([at[axis] for axis in order], [extents[axis] for axis in order])

    def position(self, x: Variable, flat: Index) -> Position:
        """The position of an element of `x`, from its number in the order of memory."""
        order = self.orders.get(x, range(x.ndim))
        digits = unravel(flat, [x.static_shape[axis] for axis in order])
        return [digits[order.index(axis)] for axis in range(x.ndim)]


class Lowering:
    """Builds one kernel over `shape`, from statements that all visit so many elements."""

    def __init__(self, storage: Storage, shape: Sequence[int]) -> None:
        self.storage = storage
        axes, position = loops(shape)
        self.kernel = Kernel(axes, [])
        self.flat = ravel(position, shape)
        """The number of the element that is being visited."""
        self.nodes: dict[Apply, None] = {}
        """The nodes that have been lowered, in order."""
        self._computed: dict[Variable, Scalar] = {}  # by earlier statements, at this iteration
        self._elements: dict[object, Scalar | Sequence[Scalar]] = {}

    def reuse(self, other: Lowering) -> None:
        """Take over what another lowering of scalars has found out about its nodes."""
        self.nodes.update(other.nodes)
        self._elements.update(other._elements)

    def read(self, x: Variable, at: Position) -> Scalar:
        """An element of any variable: a literal, a load, or the expression that computes it."""
        if x in self._computed:  # Fusion has made sure that `at` is the position being visited.
            return self._computed[x]
        dtype = HALF if x.dtype == "float16" else x.dtype  # Kernels hold a float16 as its bits.
        if isinstance(x, ops.TracedExtent):
            return const(x.extent, x.dtype)
        if isinstance(x, Constant) and x.data.size == 1:
            if not x.varying:
                return const(x.data.reshape(()).view(dtype), dtype)
            if x.dtype == "int64":
                return const(DynamicDim(x.data.item()), x.dtype)
        if x.owner is None or x in self.storage.stored:
            address = self.storage.address(x, at).scalar()
            return interned(Load, self.storage.buffer(x), address, dtype)
        return self.element(x, at)

    def element(self, x: Variable, at: Position) -> Scalar:
        """The expression that computes an element of `x`, even if `x` is stored."""
        node = x.owner
        assert node is not None
        key = (node, *(index.scalar() for index in at))
        if key not in self._elements:
            self._elements[key] = primitive(node).element(node, at, *self._readers(node))
        result = self._elements[key]
        return result if isinstance(result, Scalar) else result[x.index]

    def _readers(self, node: Apply) -> list[Reader]:
        """Note that the kernel computes a node, and return a reader for each of its inputs."""
        self.nodes[node] = None
        return [partial(self.read, x) for x in node.inputs]

    def add(self, statement: Statement) -> None:
        """Lower one more statement into the kernel."""
        match statement.kind:
            case StatementKind.COMPUTE:
                self._add_compute(statement.variable)
            case StatementKind.COPY:
                value = self.read(statement.variable, self._visited(statement.buffer))
                self.kernel.stores.append(Store(statement.buffer, self.flat.scalar(), value))
            case StatementKind.ROW:
                self._add_row(statement)
            case StatementKind.SCATTER:
                self._add_scatter(statement)
            case StatementKind.SIDE_REDUCTION:
                node = statement.node
                at = self._visited(statement.domain)
                terms = primitive(node).side_reduction(node, at, *self._readers(node))
                self.kernel.side_reductions += map(SideReduction, statement.written, terms)
            case StatementKind.GUARD:
                fires = self.read(statement.variable, self._visited(statement.variable))
                # The guard's number is loaded, so that equal layers have equal kernels.
                number = Constant(np.int32(statement.code), "guard", varying=True)
                code = select(fires, self.read(number, []), 0)
                self.kernel.side_reductions.append(SideReduction(statement.buffer, code))

    def _add_compute(self, x: Variable) -> None:
        value = self._computed[x] = self.element(x, self._visited(x))
        self.kernel.stores.append(Store(x, self._visited_address(x).scalar(), value))
        for variable in value.free:
            if isinstance(variable, (Fold, Matmul)):
                self.kernel.main_reduction = variable

    def _add_row(self, statement: Statement) -> None:
        assert statement.step is not None
        x = statement.variable
        stack = statement.buffer
        row = Index.of(self.read(statement.step, ()), stack.static_shape[0])
        value = self.read(x, unravel(self.flat, x.static_shape))
        self.kernel.stores.append(Store(stack, (row * size(x) + self.flat).scalar(), value))

    def _add_scatter(self, statement: Statement) -> None:
        """A scatter brings its own loops, which take the place of the kernel's."""
        node = statement.node
        output = partial(self.read, statement.variable)
        scatter: ops.Scatter = primitive(node).scatter(node, output, *self._readers(node))
        self.kernel.axes = scatter.parallel
        self.kernel.serial = scatter.serial
        address = ravel(scatter.target, statement.variable.static_shape).scalar()
        self.kernel.stores.append(Store(statement.buffer, address, scatter.value, scatter.add))

    def _visited(self, x: Variable) -> Position:
        """The position in `x` of the element that is being visited."""
        return self.storage.position(x, self.flat)

    def _visited_address(self, x: Variable) -> Index:
        """The address in `x` of the element that is being visited."""
        if footprint(x) == x.static_shape:
            return self.flat
        return self.storage.address(x, self._visited(x))

    def reads(self) -> dict[Variable, bool]:
        """The buffers that the kernel reads, and whether it reads each only where it is visiting."""
        kernel = self.kernel
        is_elementwise = kernel.main_reduction is None and not kernel.serial
        reads: dict[Variable, bool] = {}
        for load in kernel.loads:
            is_aligned = (
                is_elementwise
                and always_equal(size(load.buffer), kernel.size)
                and Index.of(load.address).same(self._visited_address(load.buffer))
            )
            reads[load.buffer] = reads.get(load.buffer, True) and is_aligned
        return reads


def lower(statements: Sequence[Statement], storage: Storage, needed: Container[Variable]) -> Kernel:
    """Build the kernel for fused statements. Of the values that it computes, it stores those `needed`."""
    if not statements:
        return Kernel([], [])
    if statements[0].kind is StatementKind.CALL:
        return _external_kernel(statements[0].node, storage)

    lowering = _lower_with_few_divisions(statements, storage)
    kernel = lowering.kernel
    computed = [each.buffer for each in statements if each.kind is StatementKind.COMPUTE]
    unused = {x for x in computed if x not in needed}
    kept = [store for store in kernel.stores if store.buffer not in unused]
    placed = [store._replace(buffer=storage.buffer(store.buffer)) for store in kept]
    kernel.stores = [store for store in placed if not store.is_redundant]
    kernel.nodes = [node for node in lowering.nodes if not primitive(node).is_view]
    return kernel


def copied_by(statement: Statement, storage: Storage) -> Variable | None:
    """The temporary that a copy only repeats, element for element and in the order of memory."""
    x = viewed(statement.variable)
    is_temporary = x.owner is not None and x in storage.stored
    if not is_temporary or not always_equal(size(x), size(statement.buffer)):
        return None
    trial = Lowering(storage, [size(x)])
    trial.add(statement)
    (store,) = trial.kernel.stores
    load = store.value
    is_same = (
        isinstance(load, Load) and load.buffer is x and Index.of(load.address).same(trial.flat)
    )
    return x if is_same else None


def _external_kernel(node: Apply, storage: Storage) -> Kernel:
    op = node.op
    assert isinstance(op, ops.External)
    tensors = [*node.inputs[: op.arity], *node.outputs]
    call = ExternalCall(op, tensors, [storage.buffer(x) for x in tensors])
    return Kernel([], [], nodes=[node], call=call)


def _lower_with_few_divisions(statements: Sequence[Statement], storage: Storage) -> Lowering:
    """Start with one flat loop, and split an axis wherever that saves a division.

    A product and a scatter have no choice of loops.
    """

    def lower_over(shape: Sequence[int]) -> Lowering:
        lowering = Lowering(storage, shape)
        for statement in statements:
            lowering.add(statement)
        return lowering

    first = statements[0]
    if first.kind is StatementKind.COMPUTE and isinstance(producer(first.domain), ops.Contraction):
        return lower_over(first.domain.static_shape)
    lowering = lower_over([size(first.domain)])
    if first.kind is not StatementKind.SCATTER:
        while finer := _finer_shape(lowering.kernel):
            lowering = lower_over(finer)
    return lowering


def _finer_shape(kernel: Kernel) -> list[int] | None:
    """The kernel's shape with one axis split in two, if that makes a quotient needless."""
    shape = [extent(axis) for axis in kernel.axes]
    for quotient in find(Quotient, kernel.values):
        terms = Index.of(quotient.dividend).terms
        for i, axis in enumerate(kernel.axes):
            factor = terms.get(axis, 0)
            if factor > 0 and always(is_multiple, quotient.divisor, factor):
                inner = quotient.divisor // factor
                is_shorter = always_less(1, inner) and always_less(inner, shape[i])
                if is_shorter and always(is_multiple, shape[i], inner):
                    return [*shape[:i], shape[i] // inner, inner, *shape[i + 1 :]]
    return None
