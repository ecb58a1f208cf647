"""Plans: a graph made ready to run on one device, for one set of shapes."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import numpy as np

from symfx import codegen, ops
from symfx.graph import Variable, toposort
from symfx.graph.rewrite import leaves
from symfx.graph.shared import set_values
from symfx.passes.integer_matmul import in_float64
from symfx.passes.interpreter import Interpreter, raise_first_fault
from symfx.passes.log import PassLog
from symfx.passes.pipeline import generate_kernels
from symfx.passes.specialise import Specialised, is_mask
from symfx.util.dtypes import Array
from symfx.util.locking import DeferredHandlers, uninterrupted

Known = Mapping[Variable, Array]
"""The values of a function's inputs, and of what its earlier stages have computed."""


def make_plan(specialised: Specialised, known: Known, is_last: bool, log: PassLog) -> Plan:
    """A plan for one process, which is compiled if that is worth it. `known` is of its first call."""
    if specialised.options.device == "numpy" or (not is_last and _is_light(specialised.graph)):
        return NumpyPlan(specialised, log)
    return CompiledPlan(specialised, known, log)


def source_of(plans: Iterable[Plan], first: int = 0) -> str:
    """The code of several plans, whose launches are numbered through from `first`."""
    parts = []
    for plan in plans:
        parts.append(plan.source(first))
        first += len(plan.listing())
    return "\n".join(parts)


def _is_light(graph: codegen.StaticGraph) -> bool:
    """Whether a stage only passes arguments on to a user's op, or does arithmetic on indices."""
    nodes = toposort(graph.roots)
    has_tensors = bool(graph.state) or any(x.ndim for x in graph.arguments)
    has_loops = any(isinstance(node.op, ops.Scan) for node in nodes)
    return not nodes or not (has_tensors or has_loops)


class Plan(ABC):
    """Runs one stage of a function, for one set of shapes. A call that fails updates nothing."""

    def __init__(self, specialised: Specialised, log: PassLog) -> None:
        self.specialised = specialised
        self.graph = specialised.graph
        self.log = log
        self.sources = list(self.graph.arguments.values())
        """The variables whose values `run` takes."""
        self.resizes_state = bool(specialised.resized)

    @abstractmethod
    def run(self, arguments: list[Array]) -> list[Array]:
        """Update the state and return the outputs, given the values of `graph.arguments`."""

    @abstractmethod
    def source(self, first: int = 0) -> str:
        """The code that runs. Its launches are numbered from `first`."""

    def listing(self) -> list[tuple[list[codegen.Kernel], str]]:
        """The kernels and the source of each launch."""
        return []

    def records(self) -> list[codegen.KernelRecord]:
        """Describe the kernels that run."""
        return []

    def __call__(self, known: Known) -> list[Array]:
        """Run, and also update the shared variables whose shapes change."""
        arguments = self.arguments_from(known)
        if not (resized := self.specialised.resized):
            with DeferredHandlers():
                return self.run(arguments)
        with uninterrupted():
            outputs = self.run(arguments)
            set_values({target: outputs.pop() for target in reversed(resized)})
        return outputs

    def arguments_from(self, known: Known) -> list[Array]:
        """Pick the values that `run` takes."""
        return [known[source] for source in self.sources]

    def check_masks(self, arguments: list[Array]) -> None:
        """Refuse an argument that an integer accumulator took for a mask, and that is none now."""
        for x, array in zip(self.graph.arguments, arguments, strict=True):
            if x in self.specialised.masks and not is_mask(array):
                raise ValueError(
                    f"{x} scales an operand of an integer accumulator, so it must stay 0 or 1"
                )

    def leaf_values(self, arguments: list[Array]) -> dict[Variable, Array]:
        """The values of the state and of the arguments, on the host."""
        values = {x: source.on_host() for x, source in self.graph.state.items()}
        return values | dict(zip(self.graph.arguments, map(np.asarray, arguments), strict=True))

    def explain(self, arguments: list[Array]) -> None:
        """Repeat a failed call with NumPy, to raise an error that names the node at fault."""
        raise_first_fault(self.graph.roots, self.leaf_values(arguments), self.specialised.finite)


class NumpyPlan(Plan):
    """Runs each node's `perform`."""

    def __init__(self, specialised: Specialised, log: PassLog) -> None:
        super().__init__(specialised, log)
        graph = self.graph.rewritten(in_float64) if specialised.options.exact else self.graph
        self.interpreter = Interpreter(graph.roots)

    def run(self, arguments: list[Array]) -> list[Array]:
        self.check_masks(arguments)
        results = self.interpreter(self.leaf_values(arguments))
        for x, array in zip(self.graph.roots, results, strict=True):
            if x in self.specialised.finite and not np.isfinite(array).all():
                self.explain(arguments)
        results = [np.array(result, order="C") for result in results]
        count = len(self.graph.outputs)
        if targets := [self.graph.state[x] for x in self.graph.updates]:
            set_values(dict(zip(targets, results[count:], strict=True)))
        return results[:count]

    def source(self, first: int = 0) -> str:
        lines = [ascii(f"{node.outputs} = {node}")[1:-1] for node in self.interpreter.nodes]
        return "".join(f"# {line}\n" for line in lines)


class Variant:
    """The kernels of a plan, under one set of assumptions."""

    def __init__(self, specialised: Specialised, known: Known, codes: bool, log: PassLog) -> None:
        self.executable, self._host_guards = generate_kernels(specialised, known, codes, log)
        self._arguments = specialised.graph.arguments
        conditions = [guard.condition for guard in self._host_guards]
        self._tested = set(leaves(conditions))
        self._test_on_host = Interpreter(conditions)
        self.run = self._test_and_run if self._host_guards else self.executable.run

    def _test_and_run(self, arguments: list[Array]) -> list[Array]:
        pairs = zip(self._arguments, arguments, strict=True)
        faults = self._test_on_host(
            {x: np.asarray(array) for x, array in pairs if x in self._tested}
        )
        for guard, fault in zip(self._host_guards, faults, strict=True):
            if fault.any():
                raise codegen.GuardFailed(guard)
        return self.executable.run(arguments)


class CompiledPlan(Plan):
    """Runs as fused kernels.

    They may assume that an argument which was a mask in the first call stays one ("masks"), that
    codes hold every value ("codes"), and that float16 spans a rescaled tensor ("span"). A call that
    breaks one runs again without it.
    """

    def __init__(self, specialised: Specialised, known: Known, log: PassLog) -> None:
        super().__init__(specialised, log)
        self.variant = Variant(specialised, known, codes=True, log=log)

    @functools.cached_property
    def _without_codes(self) -> Variant:
        return Variant(self.specialised, {}, codes=False, log=PassLog())

    def run(self, arguments: list[Array]) -> list[Array]:
        if self.specialised.masks:
            self.check_masks(arguments)
        variant = self.variant
        while True:
            try:
                return variant.run(arguments)
            except codegen.GuardFailed as failure:
                guard = failure.guard
            if guard.assumption is None:
                self.explain(arguments)
                raise guard.error()
            if guard.assumption == "masks":  # It is given up for good, whereas a NaN may pass.
                variant = self.variant = Variant(self.specialised, {}, codes=True, log=self.log)
            elif guard.assumption == "span":  # So is this one.
                variant = self.variant = self._without_codes
            else:
                variant = self._without_codes

    def source(self, first: int = 0) -> str:
        return self.variant.executable.source(first)

    def listing(self) -> list[tuple[list[codegen.Kernel], str]]:
        return self.variant.executable.listing()

    def records(self) -> list[codegen.KernelRecord]:
        return self.variant.executable.records()
