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
from .kernel import Call, Kernel, Store, Tally


@dataclass(eq=False)
class Effect:
    """One thing for a kernel to do.

    "compute" stores a variable that has memory of its own, and "copy" stores any variable in
    another buffer. "tally" and "scatter" do the node that owns the variable. "guard" raises the
    buffer to `code` where the variable is true. "row" is a copy to row `step` of the buffer.
    "loop" stands for all the kernels of the loop that owns the variable, and "call" for a user's.
    """

    kind: str
    variable: Variable
    buffer: Variable
    code: int = 0
    step: Variable | None = None

    @property
    def node(self) -> Apply:
        assert self.variable.owner is not None
        return self.variable.owner

    @property
    def domain(self) -> Variable:
        """The tensor whose elements are visited."""
        return self.node.inputs[0] if self.kind == "tally" else self.variable

    @property
    def written(self) -> list[Variable]:
        return self.node.outputs if self.kind == "tally" else [self.buffer]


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
    """Builds one kernel over `shape`. Its effects all visit the same number of elements."""

    def __init__(self, storage: Storage, shape: Sequence[int]) -> None:
        self.storage = storage
        axes, position = loops(shape)
        self.flat = ravel(position, shape)
        self.kernel = Kernel(axes, [])
        self.computed: dict[Variable, Scalar] = {}  # by earlier effects, at this iteration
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

    def add(self, effect: Effect) -> None:
        kernel, x = self.kernel, effect.variable
        at = self.storage.position(
            effect.buffer if effect.kind == "copy" else effect.domain, self.flat
        )
        if effect.step is not None:
            row = Index.of(self.read(effect.step, ()), effect.buffer.static_shape[0])
            value = self.read(x, unravel(self.flat, x.static_shape))
            kernel.stores.append(Store(effect.buffer, (row * size(x) + self.flat).scalar(), value))
        elif effect.kind == "scatter":
            apply = effect.node
            readers: list[Reader] = [partial(self.read, x), *self.readers(apply)]
            scatter: ops.Scatter = primitive(apply).scatter(apply, *readers)
            kernel.axes, kernel.serial = scatter.parallel, scatter.serial
            address = ravel(scatter.target, x.static_shape).scalar()
            kernel.stores.append(Store(effect.buffer, address, scatter.value, scatter.add))
        elif effect.kind == "tally":
            terms = primitive(effect.node).side_reduction(
                effect.node, at, *self.readers(effect.node)
            )
            kernel.tallies += map(Tally, effect.written, terms)
        elif effect.kind == "guard":
            code = select(self.read(x, at), const(effect.code, "int32"), 0)
            kernel.tallies.append(Tally(effect.buffer, code))
        elif effect.kind == "copy":
            kernel.stores.append(Store(effect.buffer, self.flat.scalar(), self.read(x, at)))
        else:
            value = self.computed[x] = self.element(x, at)
            kernel.stores.append(Store(x, self._own_address(x).scalar(), value))
            kernel.anchor = next(
                (v for v in value.free if isinstance(v, (Fold, Matmul))), kernel.anchor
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
            simple = kernel.anchor is None and not kernel.serial
            found[load.buffer] = found.get(load.buffer, True) and aligned and simple
        return found


def lower(effects: Sequence[Effect], storage: Storage, needed: Container[Variable]) -> Kernel:
    """The kernel for fused effects. Of the values that it computes, it stores those `needed`.

    It starts as one flat loop, and an axis is split wherever that saves a division.
    """
    if not effects:
        return Kernel([], [])
    first = effects[0]
    if isinstance(op := producer(first.variable), ops.External) and first.kind == "call":
        tensors = [*first.node.inputs[: op.arity], *first.node.outputs]
        call = Call(op, tensors, [storage.homes.get(x, x) for x in tensors])
        return Kernel([], [], nodes=[first.node], call=call)
    is_product = first.kind == "compute" and isinstance(producer(first.variable), ops.Contraction)
    shape = list(first.domain.static_shape) if is_product else [size(first.domain)]
    while True:
        lowering = Lowering(storage, shape)
        for effect in effects:
            lowering.add(effect)
        kernel = lowering.kernel
        finer = None if is_product or first.kind == "scatter" else _split(kernel)
        if finer is None:
            break
        shape = finer
    unused = {e.buffer for e in effects if e.kind == "compute" and e.buffer not in needed}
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
