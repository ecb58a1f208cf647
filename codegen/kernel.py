"""The kernel IR, which both targets print: loops, and what each iteration stores and counts."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.ir.index import RECURRENCE, Fold, Index, Load, LoopIndex, Matmul, Quotient, trip_count
from symfx.ir.scalar import Scalar, find
from symfx.util.traced import current


class Store(NamedTuple):
    """A write of one element of a buffer. With `add`, the value is added to what is there."""

    buffer: Variable
    address: Scalar
    value: Scalar
    add: bool = False

    @property
    def is_redundant(self) -> bool:
        """Whether it stores what is there already."""
        value = self.value
        if self.add or not isinstance(value, Load):
            return False
        return value.buffer is self.buffer and value.address is self.address


class SideReduction(NamedTuple):
    """A reduction to one number, which a kernel does on the side since its order does not matter.

    It counts a boolean in an int64, or keeps the maximum of an int32 in a 32-bit buffer.
    """

    buffer: Variable
    value: Scalar

    @property
    def is_count(self) -> bool:
        """Whether it counts. Otherwise it takes a maximum."""
        return self.value.dtype == "bool"

    @property
    def total_dtype(self) -> str:
        """The dtype as which the buffer is updated, whatever its own may be."""
        return "int64" if self.is_count else "int32"


class ExternalCall(NamedTuple):
    """A call of a user's kernel. `tensors` are its inputs, then its outputs; they lie in `buffers`."""

    op: ops.External
    tensors: list[Variable]
    buffers: list[Variable]


@dataclass(eq=False)
class Kernel:
    """A loop nest, and what each of its iterations computes and writes.

    An iteration first computes the main reduction, if there is one. Its stores and side reductions
    follow, and are called the *epilogue*.
    """

    axes: list[Scalar]
    """The loops whose iterations are independent, outermost first."""
    stores: list[Store]
    side_reductions: list[SideReduction] = field(default_factory=list)
    main_reduction: Fold | Matmul | None = None
    """A long fold or a matrix product, which the target's template computes."""
    serial: list[Scalar] = field(default_factory=list)
    """The loops whose iterations must run in order, as those of a scatter may."""
    gate: Variable | None = None
    """A buffer that makes the kernel do nothing while it is not zero."""
    nodes: list[Apply] = field(default_factory=list)
    """The nodes that the kernel computes, apart from views."""
    ordered: bool = False
    """Whether a float sum must take its terms one by one."""
    no_epilogue: bool = False
    """Whether nothing was fused with it, so that a library may take its place."""
    repeats: int = 1
    """How often it runs in a call."""
    call: ExternalCall | None = None
    """A user's kernel, which runs in place of any loops."""

    @property
    def label(self) -> str:
        """The names of the kernel's ops, for listings and errors."""
        return ", ".join(dict.fromkeys(str(node.op) for node in self.nodes)) or "copy"

    @property
    def size(self) -> int:
        """The number of independent iterations."""
        return trip_count(self.axes)

    @property
    def inner_loops(self) -> list[Scalar]:
        """The loops within each independent iteration."""
        return self.serial if self.main_reduction is None else self.main_reduction.loops

    @property
    def is_matmul(self) -> bool:
        """Whether the main reduction is a matrix product."""
        return isinstance(self.main_reduction, Matmul)

    @property
    def instruction(self) -> str | None:
        """The type as which a matrix product multiplies its operands. Other kernels have None."""
        matmul = self.main_reduction
        return matmul.instruction if isinstance(matmul, Matmul) else None

    @property
    def is_empty(self) -> bool:
        """Whether the kernel does nothing, and so need not run."""
        return not (self.stores or self.side_reductions or self.call)

    @property
    def values(self) -> list[Scalar]:
        """Every expression that the epilogue needs, addresses included."""
        values = [part for store in self.stores for part in (store.value, store.address)]
        return values + [reduction.value for reduction in self.side_reductions]

    @property
    def loads(self) -> list[Load]:
        """Every load, those of the main reduction included."""
        return find(Load, self.values)

    @property
    def written(self) -> list[Variable]:
        """The buffers of the stores and of the side reductions."""
        stored = [store.buffer for store in self.stores]
        return stored + [reduction.buffer for reduction in self.side_reductions]

    @property
    def buffers(self) -> list[Variable]:
        """The buffers that the kernel writes or reads. One may be listed several times."""
        if self.call:
            return self.call.buffers
        return self.written + [load.buffer for load in self.loads]

    def replace_main_reduction(self, new: Fold | Matmul) -> None:
        """Make the epilogue take its value from another main reduction."""
        old = self.main_reduction
        assert old is not None
        memo: dict[Scalar, Scalar] = {}
        self.main_reduction = new
        self.stores = [x._replace(value=substitute(x.value, old, new, memo)) for x in self.stores]
        self.side_reductions = [
            x._replace(value=substitute(x.value, old, new, memo)) for x in self.side_reductions
        ]


def substitute(
    root: Scalar, old: Scalar, new: Scalar, memo: dict[Scalar, Scalar] | None = None
) -> Scalar:
    """Copy `root`, with one free variable in place of another. Calls with one `memo` share work."""
    done = {} if memo is None else memo
    done[old] = new

    def visit(value: Scalar) -> Scalar:
        if value not in done and old in value.free:
            changed = done[value] = copy.copy(value)
            changed.operands = tuple(map(visit, value.operands))
            changed.free = (value.free - {old}) | {new}
        return done.get(value, value)

    return visit(root)


def stride(address: Scalar, loop: Scalar) -> int:
    """The shortest step that an address takes with a loop, or a function of it, at the present sizes."""
    terms = Index.of(address).terms
    steps = [abs(current(factor)) for atom, factor in terms.items() if loop in atom.free]
    return min(steps, default=0)


def unit_strides(value: Scalar, loop: Scalar) -> int:
    """How many of the loads in `value` move to an adjacent element as `loop` advances."""
    factors = [Index.of(load.address).terms.get(loop, 0) for load in find(Load, [value])]
    return factors.count(1) + factors.count(-1)


def lies_along_terms(operand: Scalar, axis: Scalar, reduction_loop: Scalar) -> bool:
    """Whether an operand of a matmul is better read along its terms than along its own `axis`."""
    return unit_strides(operand, reduction_loop) >= max(1, unit_strides(operand, axis))


def runs_of(loop: Scalar, values: Sequence[Scalar]) -> tuple[int, list[Quotient]]:
    """Find the least number that `values` divide a loop by, which is the length of a *run*.

    Returns that length, and the quotients of the loop that stay the same throughout each run.
    """
    counter = Index(0, {loop: 1})
    main_reductions = [x for value in values for x in value.free if not isinstance(x, LoopIndex)]
    quotients = find(Quotient, values, skip=main_reductions)
    of_loop = [quotient for quotient in quotients if Index.of(quotient.dividend).same(counter)]
    length = min((quotient.divisor for quotient in of_loop), default=1)
    return length, [quotient for quotient in of_loop if quotient.divisor % length == 0]


def reads_across(kernel: Kernel) -> bool:
    """Whether the results of a kernel's fold should advance side by side, a term at a time.

    They should if adjacent terms in memory belong to adjacent results, as in a sum over rows. A
    recurrence has no other parallelism, since each result takes its terms in order.
    """
    fold = kernel.main_reduction
    assert isinstance(fold, Fold)
    if not kernel.axes:
        return False
    if fold.kind == RECURRENCE:
        return True

    def adjacency(loop: Scalar) -> tuple[int, int]:
        """Fewer loads that jump are better, and then more that move to an adjacent element."""
        adjacent = unit_strides(fold.term, loop)
        return adjacent - sum(loop in load.free for load in find(Load, [fold.term])), adjacent

    return adjacency(kernel.axes[-1]) > adjacency(fold.loops[-1])
