"""Loops. A body is no graph of its own: it is whatever depends on the loop's `Step`.

So passes see through loops, and a value that is the same in every step lies outside already.
`Variable.loops` holds the steps that a value depends on.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from symfx.graph import Apply, TensorType, Variable, operands, producer, show_shape, toposort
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
    "Carries", "Carry", "Loop", "Row", "Scan", "Step", "accumulate", "needs", "over_time", "reads",
    "recur", "scans", "stacked", "stacks_of", "step_count",
]  # fmt: skip

Follow = Callable[[Apply], Sequence[Variable]]

accumulate = Elemwise("accumulate", np.add, operator.add, lambda g, y, a, b: (g, g), "any", 2)
"""Adds one step's part of a gradient to a carry. Unlike `add`, it promises no order."""


@dataclass(frozen=True)
class Step(Primitive):
    """The number of the current step, of as many as the input says. In `reverse` it counts down."""

    reverse: bool = False
    identity: object = field(default_factory=object, repr=False)

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (0,)

    def make_node(self, count: Any) -> Apply:
        count = integer_scalar(count)
        if (n := static_int(count)) is not None and n < 0:
            raise ValueError(f"a loop cannot have {n} steps")
        return self.node([count], "int64", [])

    def loops(self, node: Apply) -> frozenset[Variable]:
        return super().loops(node) | {node.outputs[0]}


def step_count(step: Variable) -> int | None:
    return static_int(operands(step)[0])


@dataclass(frozen=True)
class Carry(Primitive):
    """The value with which a step starts. Of the initial value, it takes only the type."""

    number: int

    def make_node(self, step: Any, initial: Any) -> Apply:
        return self.node([step, initial], initial.dtype, initial.type.shape)

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        return (0,)


@dataclass(frozen=True)
class Row(View):
    """The current step's element of a sequence. A gradient taken within the step ends here."""

    def make_node(self, sequence: Any, step: Any) -> Apply:
        length, count = sequence.type.shape[0], step_count(step)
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

    def make_node(self, *inputs: Any) -> Apply:
        loop = self.loop(inputs)
        for carry, new in zip(loop.carries, loop.nexts, strict=True):
            if not carry.type.admits(new.type.shape):
                shapes = show_shape(carry.type.shape), show_shape(new.type.shape)
                raise ValueError("a state of shape {} cannot become {} in a step".format(*shapes))
        count = None if self.stops else step_count(loop.step)
        stacks = [TensorType(x.dtype, [count, *x.type.shape])() for x in loop.collected]
        return Apply(self, inputs, [*(x.type() for x in loop.initial), *stacks])

    def loops(self, node: Apply) -> frozenset[Variable]:
        return super().loops(node) - {node.inputs[0]}

    def loop(self, inputs: Sequence[Variable]) -> Loop:
        step, *rest = inputs
        until, n = rest.pop() if self.stops else None, self.carries
        parts = rest[:n], rest[n : 2 * n], rest[2 * n : 3 * n], rest[3 * n :]
        return Loop(step, *parts, until, self.truncate)

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        raise TypeError("a loop has no perform method: its body runs once for each step")


class Loop(NamedTuple):
    """Each step turns `carries` into `nexts`, and adds a row to the stack of each of `collected`.

    It ends early after a step in which `until` is true. Gradients go back `truncate` steps at most.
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
        assert isinstance(node.op, Scan)
        return node.op.loop(node.inputs)

    @property
    def length(self) -> Variable:
        return operands(self.step)[0]

    @property
    def reverse(self) -> bool:
        return isinstance(op := producer(self.step), Step) and op.reverse

    @property
    def results(self) -> list[Variable]:
        return [*self.nexts, *self.collected, *([] if self.until is None else [self.until])]

    def run(self) -> list[Variable]:
        """The outputs of a new node."""
        op = Scan(len(self.carries), self.until is not None, self.truncate)
        return op.make_node(self.step, *self.initial, *self.carries, *self.results).outputs

    def stacks(self, *values: Variable) -> list[Variable]:
        """Values of the body, over all steps. The compiler joins this loop with its twins."""
        return self._replace(collected=values).run()[len(self.carries) :]

    def body(self, follow: Follow, roots: Sequence[Variable] | None = None) -> list[Apply]:
        """The nodes that run in each step. `follow` is `needs` or `reads`."""
        return toposort(self.results if roots is None else roots, _Border(self), follow)

    def captured(self, follow: Follow) -> list[Variable]:
        """What the body takes from outside."""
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
        """The sequence of each `Row` of this loop."""
        nodes = (node for node in self.body(needs) if isinstance(node.op, Row))
        return {n.outputs[0]: n.inputs[0] for n in nodes if n.inputs[1] is self.step}

    def substituted(self, changes: Mapping[Variable, Variable]) -> Loop:
        """With changes made in the body alone."""
        new = {x: x for x in (*self.initial, self.length, *self.captured(needs))} | dict(changes)
        rebuild([self.step, *self.carries, *self.results], replaced=new)
        parts = ([new[x] for x in part] for part in (self.carries, self.nexts, self.collected))
        until = None if self.until is None else new[self.until]
        return Loop(new[self.step], self.initial, *parts, until, self.truncate)  # type: ignore[arg-type, call-arg]


def stacks_of(node: Apply) -> list[tuple[Variable, Variable]]:
    """Each value that a `Scan` collects, and its stack."""
    loop = Loop.of(node)
    return list(zip(loop.collected, node.outputs[len(loop.carries) :], strict=True))


class Carries:
    """Those of a loop that is being built. Calling it adds one, from its initial value."""

    def __init__(self, step: Variable) -> None:
        self.step, self.initial, self.variables = step, list[Variable](), list[Variable]()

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
    """A plain loop. `fn(*states, *rows)` gives the next states, then values to stack."""
    step, n = Step(reverse)(sequences[0].shape[0]), len(states)
    carries = list(map(Carries(step), states))
    results = fn(*carries, *(Row()(x, step) for x in sequences))
    return Loop(step, states, carries, results[:n], results[n:]).run()


class _Border:
    """The variables at which a walk through a body ends."""

    def __init__(self, loop: Loop) -> None:
        self.step, self.bound = loop.step, {loop.step, *loop.carries}

    def __contains__(self, x: Any) -> bool:
        return self.step not in x.loops or x in self.bound


def needs(node: Apply) -> Sequence[Variable]:
    """A node's inputs. Those of a loop are what it takes from outside."""
    if not isinstance(node.op, Scan):
        return node.inputs
    loop = Loop.of(node)
    return [loop.length, *loop.initial, *loop.captured(needs)]


def reads(node: Apply) -> Sequence[Variable]:
    """As `needs`, without the inputs of which only the shape matters."""
    if not isinstance(node.op, Scan):
        return value_inputs(node)
    loop = Loop.of(node)
    return [*loop.initial, *loop.captured(reads)]


def scans(roots: Sequence[Variable]) -> list[Apply]:
    """The loops behind `roots`, inner ones first."""
    return [node for node in toposort(roots) if isinstance(node.op, Scan)]


def stacked(x: Variable) -> Variable | None:
    """If `x` is the row of a stack, as in a backward loop: the value that was collected there."""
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
    """Each value behind `roots`, with a leading axis for each loop that it changes in."""
    found = {x: x for x in values}
    place = dict(found)  # the value, or an output of the outermost loop around it so far
    for node in scans(roots) if any(x.loops for x in values) else ():
        loop = Loop.of(node)
        inside = {y for member in toposort(loop.results, _Border(loop)) for y in member.outputs}
        inside.update(loop.carries)
        own = [x for x in found if place[x] in inside and loop.step in found[x].loops]
        found.update(zip(own, loop.stacks(*(found[x] for x in own)), strict=True))
        place.update(dict.fromkeys(own, node.outputs[0]))
    return found
