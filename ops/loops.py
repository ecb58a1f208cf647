"""Symbolic loops. A body is no graph of its own: it is whatever depends on the loop's `Step`.

So passes see through loops, and a value that is the same in every step lies outside already.
`Variable.loops` holds the steps that a value depends on.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from symfx.graph import (
    Apply,
    TensorLike,
    TensorType,
    Variable,
    operands,
    producer,
    show_shape,
    toposort,
)
from symfx.graph.rewrite import rebuild, value_inputs
from symfx.ir.index import Index, Position, Reader
from symfx.ir.scalar import Scalar, clamp
from symfx.util.dtypes import Array

from .axes import AxisRule
from .base import Primitive
from .elemwise import Elemwise
from .indexing import Subtensor
from .shapes import integer_scalar, static_int
from .views import View

__all__ = [
    "Carries", "Carry", "Loop", "Outside", "Row", "Scan", "Step", "accumulate", "needs",
    "over_time", "reads", "recur", "scans", "stacked", "stacks_of", "step_count",
]  # fmt: skip

Follow = Callable[[Apply], Sequence[Variable]]
"""Gives the inputs of a node that a walk through a body goes on to. It is `needs` or `reads`."""

accumulate = Elemwise(
    "accumulate",
    np.add,
    operator.add,
    lambda g, y, a, b: (g, g),
    kind="any",
    arity=2,
    doc="Add one step's part of a gradient to a carry; unlike `add`, it promises no order.",
)


@dataclass(frozen=True)
class Step(Primitive):
    """Gives the number of a loop's current step. Its input is the number of steps.

    In `reverse` it counts down. `identity` keeps two loops of one length from being merged.
    """

    reverse: bool = False
    identity: object = field(default_factory=object, repr=False)

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (0,)

    def make_node(self, count: TensorLike) -> Apply:
        count = integer_scalar(count)
        n = static_int(count)
        if n is not None and n < 0:
            raise ValueError(f"a loop cannot have {n} steps")
        return self.node([count], "int64", [])

    def loops(self, node: Apply) -> frozenset[Variable]:
        return super().loops(node) | {node.outputs[0]}


def step_count(step: Variable) -> int | None:
    """The number of steps of the loop that `step` counts, if it is known yet."""
    return static_int(operands(step)[0])


@dataclass(frozen=True)
class Carry(Primitive):
    """Gives the state with which a step starts. From the initial value it takes only the type."""

    number: int

    def make_node(self, step: Variable, initial: Variable) -> Apply:
        return self.node([step, initial], initial.dtype, initial.type.shape)

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        return (0,)


@dataclass(frozen=True)
class Row(View):
    """Gives the current step's element of a sequence. A gradient within the step ends here."""

    def make_node(self, sequence: Variable, step: Variable) -> Apply:
        length = sequence.type.shape[0]
        count = step_count(step)
        if length is not None and count is not None and length < count:
            raise ValueError(f"a sequence has {length} steps, and the loop needs {count}")
        return self.node([sequence, step], sequence.dtype, sequence.type.shape[1:])

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return [AxisRule({0: axis + 1}, axis) for axis in range(node.outputs[0].ndim)]

    def element(self, node: Apply, at: Position, sequence: Reader, step: Reader) -> Scalar:
        n = node.inputs[0].static_shape[0]
        # A GPU's idle threads load too, perhaps after the kernel has advanced the step.
        return sequence([Index.of(clamp(step(()), 0, n - 1), n), *at])


@dataclass(frozen=True)
class Scan(Primitive):
    """Runs the `Loop` that its inputs spell out. It gives the last carries, then the stacks."""

    carries: int
    stops: bool
    truncate: int | None

    def make_node(self, *inputs: Variable) -> Apply:
        loop = self.loop(inputs)
        for carry, new in zip(loop.carries, loop.nexts, strict=True):
            if not carry.type.admits(new.type.shape):
                before, after = show_shape(carry.type.shape), show_shape(new.type.shape)
                raise ValueError(f"a state of shape {before} cannot become {after} in a step")
        count = None if self.stops else step_count(loop.step)
        stacks = [TensorType(x.dtype, [count, *x.type.shape])() for x in loop.collected]
        return Apply(self, inputs, [*(x.type() for x in loop.initial), *stacks])

    def loops(self, node: Apply) -> frozenset[Variable]:
        return super().loops(node) - {node.inputs[0]}

    def loop(self, inputs: Sequence[Variable]) -> Loop:
        """The loop that a node's inputs spell out, in the order of the fields of `Loop`."""
        step, *rest = inputs
        until = rest.pop() if self.stops else None
        n = self.carries
        return Loop(
            step,
            initial=rest[:n],
            carries=rest[n : 2 * n],
            nexts=rest[2 * n : 3 * n],
            collected=rest[3 * n :],
            until=until,
            truncate=self.truncate,
        )

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        raise TypeError("a loop has no perform method: its body runs once for each step")


class Loop(NamedTuple):
    """The parts of a loop, from which `run` makes a `Scan` node.

    The `carries` start as `initial`. Each step turns them into `nexts`, and adds a row to the stack
    of each of `collected`. The loop ends early after a step in which `until` is true. Gradients go
    back `truncate` steps at most.
    """

    step: Variable
    initial: Sequence[Variable] = ()
    carries: Sequence[Variable] = ()
    nexts: Sequence[Variable] = ()
    collected: Sequence[Variable] = ()
    until: Variable | None = None
    truncate: int | None = None

    @staticmethod
    def of(node: Apply) -> Loop:
        """The loop that a `Scan` node runs."""
        assert isinstance(node.op, Scan)
        return node.op.loop(node.inputs)

    @property
    def length(self) -> Variable:
        """The number of steps, unless `until` ends the loop early."""
        return operands(self.step)[0]

    @property
    def reverse(self) -> bool:
        """Whether the steps count down."""
        op = producer(self.step)
        return isinstance(op, Step) and op.reverse

    @property
    def results(self) -> list[Variable]:
        """All that a step computes: the next carries, the collected values and the condition."""
        results = [*self.nexts, *self.collected]
        if self.until is not None:
            results.append(self.until)
        return results

    def run(self) -> list[Variable]:
        """Make a `Scan` node, and return its outputs: the last carries, then the stacks."""
        op = Scan(len(self.carries), self.until is not None, self.truncate)
        return op.make_node(self.step, *self.initial, *self.carries, *self.results).outputs

    def stacks(self, *values: Variable) -> list[Variable]:
        """Stack some values of the body over all steps.

        This makes a sibling scan, on the same step, which the compiler later joins with the others.
        """
        return self._replace(collected=values).run()[len(self.carries) :]

    def body(self, follow: Follow, roots: Sequence[Variable] | None = None) -> list[Apply]:
        """The nodes that run in each step to compute `roots`, or by default all `results`."""
        return toposort(self.results if roots is None else roots, _Border(self), follow)

    def captured(self, follow: Follow) -> list[Variable]:
        """The variables that the body takes from outside the loop."""
        read = [*(x for node in self.body(follow) for x in follow(node)), *self.results]
        return [x for x in dict.fromkeys(read) if self.step not in x.loops]

    def live(self, follow: Follow, kept: set[int], ends: Sequence[Variable]) -> list[int]:
        """The positions of the carries in `kept`, and of all that they or `ends` depend on."""
        while True:
            roots = [*ends, *(self.nexts[i] for i in kept)]
            read = {*roots, *(x for node in self.body(follow, roots) for x in follow(node))}
            more = {i for i, carry in enumerate(self.carries) if carry in read}
            if more <= kept:
                return sorted(kept)
            kept = kept | more

    def rows(self) -> dict[Variable, Variable]:
        """Map each `Row` of this loop to the sequence that it reads."""
        found = {}
        for node in self.body(needs):
            if isinstance(node.op, Row):
                sequence, step = node.inputs
                if step is self.step:
                    found[node.outputs[0]] = sequence
        return found

    def substituted(self, changes: Mapping[Variable, Variable]) -> Loop:
        """The loop with some variables replaced in its body. What lies outside stays as it is."""
        new = {x: x for x in (*self.initial, self.length, *self.captured(needs))} | dict(changes)
        rebuild([self.step, *self.carries, *self.results], replaced=new)
        return self._replace(
            step=new[self.step],
            carries=[new[x] for x in self.carries],
            nexts=[new[x] for x in self.nexts],
            collected=[new[x] for x in self.collected],
            until=None if self.until is None else new[self.until],
        )


def stacks_of(node: Apply) -> list[tuple[Variable, Variable]]:
    """Pair each value that a `Scan` node collects with its stack."""
    loop = Loop.of(node)
    return list(zip(loop.collected, node.outputs[len(loop.carries) :], strict=True))


class Carries:
    """The carries of a loop that is being built. Calling it with an initial value adds one."""

    def __init__(self, step: Variable) -> None:
        self.step = step
        self.initial: list[Variable] = []
        self.variables: list[Variable] = []

    def __call__(self, value: Variable) -> Variable:
        self.initial.append(value)
        self.variables.append(Carry(len(self.variables))(self.step, value))
        return self.variables[-1]


def recur(
    fn: Callable[..., Sequence[Variable]],
    states: Sequence[Variable],
    sequences: Sequence[Variable],
    reverse: bool = False,
) -> list[Variable]:
    """Loop over the rows of some sequences, and return the last states, then the stacks.

    `fn(*states, *rows)` gives the next states, then the values to stack.
    """
    step = Step(reverse)(sequences[0].shape[0])
    carries = list(map(Carries(step), states))
    results = fn(*carries, *(Row()(x, step) for x in sequences))
    nexts, collected = results[: len(states)], results[len(states) :]
    return Loop(step, states, carries, nexts, collected).run()


class Outside:
    """The variables that do not change with a loop's step, at which a walk through its body can end."""

    def __init__(self, step: Variable) -> None:
        self.step = step

    def __contains__(self, x: Any) -> bool:
        return self.step not in x.loops


class _Border(Outside):
    """Those, and the variables that the loop itself binds."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop.step)
        self.bound = {loop.step, *loop.carries}

    def __contains__(self, x: Any) -> bool:
        return self.step not in x.loops or x in self.bound


def needs(node: Apply) -> Sequence[Variable]:
    """The inputs of a node. For a loop, they are what it takes from outside."""
    if not isinstance(node.op, Scan):
        return node.inputs
    loop = Loop.of(node)
    return [loop.length, *loop.initial, *loop.captured(needs)]


def reads(node: Apply) -> Sequence[Variable]:
    """The inputs that `needs` gives, without those of which only the shape matters."""
    if not isinstance(node.op, Scan):
        return value_inputs(node)
    loop = Loop.of(node)
    return [*loop.initial, *loop.captured(reads)]


def scans(roots: Sequence[Variable]) -> list[Apply]:
    """The `Scan` nodes that `roots` depend on, inner ones first."""
    return [node for node in toposort(roots) if isinstance(node.op, Scan)]


def stacked(x: Variable) -> Variable | None:
    """The value that a loop collected, if `x` is a row of its stack, as in a backward loop."""
    if not isinstance(producer(x), Row):
        return None
    stack = operands(x)[0]
    while isinstance(producer(stack), Subtensor) and operands(stack)[0].ndim == stack.ndim:
        stack = operands(stack)[0]
    if (outer := stacked(stack)) is not None:
        stack = outer
    if stack.owner is None or not isinstance(stack.owner.op, Scan):
        return None
    number = stack.index - stack.owner.op.carries
    return None if number < 0 else Loop.of(stack.owner).collected[number]


def over_time(roots: Sequence[Variable], values: Sequence[Variable]) -> dict[Variable, Variable]:
    """Map values that `roots` depend on to their stacks over all steps.

    Each gets a leading axis for each loop in which it changes.
    """
    found = {x: x for x in values}
    if not any(x.loops for x in values):
        return found
    # A value's place is itself, and then an output of the outermost loop around it so far.
    place = dict(found)
    for node in scans(roots):
        loop = Loop.of(node)
        inside = {y for member in toposort(loop.results, _Border(loop)) for y in member.outputs}
        inside.update(loop.carries)
        own = [x for x in found if place[x] in inside and loop.step in found[x].loops]
        found.update(zip(own, loop.stacks(*(found[x] for x in own)), strict=True))
        place.update(dict.fromkeys(own, node.outputs[0]))
    return found
