"""A training function whose forward and backward passes are called one after the other."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from symfx import ops
from symfx.autodiff.backprop import disconnected
from symfx.autodiff.scan import active_after
from symfx.compile.functions import StepInHalves, function
from symfx.gradient import Lop
from symfx.graph import Variable, toposort
from symfx.graph.rewrite import leaves
from symfx.graph.shared import SharedVariable, restoring
from symfx.passes.halves import Halves, halve, without_seeds
from symfx.passes.options import Options
from symfx.precision import Precision
from symfx.runtime.program import Program
from symfx.util.dtypes import FLOATS, Array
from symfx.util.locking import LOCK
from symfx.viewer import Calls


class HalfPrograms:
    """Runs the halves of one graph. The backward one has a version for each set of seeds."""

    def __init__(self, halves: Halves, seeds: Sequence[Variable], options: Options) -> None:
        self.forward = Program(halves.forward, options)
        self._graph = halves.backward
        self._seeds = seeds
        self._backward: dict[tuple[bool, ...], tuple[Program, list[int]]] = {}

    def backward(self, are_given: tuple[bool, ...]) -> tuple[Program, list[int]]:
        """The program that takes just some of the seeds, and the positions of its gradients."""
        if are_given not in self._backward:
            present = {x for x, is_given in zip(self._seeds, are_given, strict=True) if is_given}
            graph, positions = without_seeds(self._graph, set(self._seeds) - present, present)
            self._backward[are_given] = Program(graph, self.forward.options), positions
        return self._backward[are_given]


class Tape(NamedTuple):
    """What a forward call leaves for its backward one, beside the residuals."""

    whole: Program
    halves: HalfPrograms
    arguments: list[Array]
    shapes: list[tuple[int, ...]]
    """Those of the outputs that have seeds."""


class SplitFunction:
    """Computes `outputs` now, and later the gradients for `wrt`, given those of the outputs.

    It is compiled as one function, `whole`, which also takes the outputs' gradients. So a precision
    places its sites as in any training step. On a GPU, all results stay there if `on_device`.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        wrt: Sequence[Variable],
        updates: Mapping[SharedVariable, Variable],
        precision: Precision | None,
        device: str,
        on_device: bool,
    ) -> None:
        active = active_after(toposort(outputs, follow=ops.reads), set(wrt))
        self.seeded = [i for i, y in enumerate(outputs) if y in active and y.dtype in FLOATS]
        """The positions of the outputs that can have a gradient."""
        ends = [outputs[i] for i in self.seeded]
        unused = disconnected(ops.Request(None, wrt, {y: y for y in ends}, []))
        # With the last layer's gradients first, each temporary is soon done with.
        order = {x: i for i, x in enumerate(leaves(ends))}
        self.wrt = sorted((x for x in wrt if x not in unused), key=order.__getitem__, reverse=True)
        self._seeds = [
            y.type(f"gradient of output {i}") for i, y in zip(self.seeded, ends, strict=True)
        ]
        gradients = Lop(ends, self.wrt, self._seeds) if ends else []
        self.whole = function(
            [*inputs, *self._seeds],
            [*outputs, *gradients],
            updates,
            precision=precision,
            device=device,
            outputs_on_device=on_device,
            on_unused_input="ignore",
        )
        self._inputs = inputs
        self._count = len(outputs)
        self._halves: WeakKeyDictionary[Program, HalfPrograms] = WeakKeyDictionary()

    def forward(self, arguments: list[Array]) -> tuple[list[Array], list[Array], Tape | None]:
        """Return the outputs, the residuals and any tape. The arguments must have the inputs' types."""
        if not self._seeds:
            return self.whole(*arguments), [], None
        with LOCK:
            whole = self.whole.compilation.program_to_call()
            if whole not in self._halves:
                shapes = {x: array.shape for x, array in zip(self._inputs, arguments, strict=True)}
                halves = halve(whole.graph, shapes, self._count, self.whole.input_graph.updates)
                self._halves[whole] = HalfPrograms(halves, self._seeds, whole.options)
            results = self._halves[whole].forward(arguments)
        seeded = [results[i].shape for i in self.seeded]
        tape = Tape(whole, self._halves[whole], arguments, seeded)
        return results[: self._count], results[self._count :], tape

    def backward(
        self, tape: Tape, residuals: Sequence[Array], seeds: Sequence[Array | None]
    ) -> dict[Variable, Array]:
        """The gradient of each variable that the seeds reach. An output without one has None."""
        with LOCK:
            are_given = tuple(x is not None for x in seeds)
            program, positions = tape.halves.backward(are_given)
            given = [x for x in seeds if x is not None]
            updated = tape.halves.forward.graph.updates
            with self.whole.sampling(
                lambda: [*tape.arguments, *self._with_zeros(tape, seeds)], updated
            ):
                gradients = program([*tape.arguments, *residuals, *given])
            tape.whole.halves = [tape.halves.forward, program]
            self.whole.latest_halves = functools.partial(self._step_of, tape, program, are_given)
        return {self.wrt[i]: x for i, x in zip(positions, gradients, strict=True)}

    def _step_of(self, tape: Tape, backward: Program, are_given: Sequence[bool]) -> StepInHalves:
        """Describe a step so that the viewer can repeat it. Zeros stand for its seeds."""
        forward, arguments = tape.halves.forward, tape.arguments
        zeros = self._with_zeros(tape, [None] * len(are_given))

        def calls() -> Calls:
            with restoring(forward.graph.updates):
                residuals = forward(arguments)[self._count :]
            seeds = itertools.compress(zeros, are_given)
            return [(forward, arguments), (backward, [*arguments, *residuals, *seeds])]

        return StepInHalves([forward, backward], [*arguments, *zeros], calls)

    def _with_zeros(self, tape: Tape, seeds: Sequence[Array | None]) -> list[Array]:
        return [
            np.zeros(shape, x.dtype) if seed is None else seed
            for x, seed, shape in zip(self._seeds, seeds, tape.shapes, strict=True)
        ]
