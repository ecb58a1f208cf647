"""Running the passes on a function's graph, and again when its `Precision` has learned more."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

from symfx import ops
from symfx.compile.signature import check_complete
from symfx.formats import Accumulator
from symfx.graph import Variable
from symfx.graph.rewrite import Graph
from symfx.passes.log import PassLog
from symfx.passes.options import Options
from symfx.passes.pipeline import add_rounding_state, run_graph_passes
from symfx.precision import Precision
from symfx.precision.notices import warn_of_uncalibrated, warn_once
from symfx.precision.placement import NO_MATCH, infer_sites
from symfx.precision.state import PrecisionState
from symfx.runtime.program import Program, compiler_for


class Compilation:
    """A graph after the passes that need no shapes, with the programs that run it."""

    def __init__(
        self, given: Graph, precision: Precision | None, options: Options, draft: PrecisionState
    ) -> None:
        self.given = given
        self.precision = precision
        self.options = options
        self.log = PassLog()
        self.differentiated, self.rounding = run_graph_passes(given, precision, draft, self.log)
        self.graph = add_rounding_state(self.differentiated, self.rounding, self.log)
        check_complete(self.graph)
        self.program = Program(self.graph, options)
        self.latest = self.program
        """The program that ran last, which may be a calibration's."""
        self._is_checked = precision is None
        self._calibrations: dict[str | None, Program] = {}
        self._observers: dict[tuple[Variable, ...], Program] = {}

    @property
    def trains(self) -> bool:
        """Whether the function has a precision, and differentiates or updates a parameter."""
        return self.rounding.sites.trains

    def program_to_call(self) -> Program:
        """The program for the next call: that of the calibration under way, or the ordinary one."""
        if self.precision is not None and self.precision.state.calibration is not None:
            self.latest = self._calibrating(self.precision)
        else:
            if not self._is_checked:
                self._check()
            self.latest = self.program
        return self.latest

    def _check(self) -> None:
        """Before the first call, warn of what the functions compiled so far have left undone."""
        assert self.precision is not None
        state, table = self.precision.state, self.rounding.sites
        if not (table.forward_sites or table.products):
            text = f"{NO_MATCH}. No function has shown {{}} to be a parameter"
            warn_once(state, text, map(str, self.given.updates))
        warn_of_uncalibrated(state, self.rounding.used_sites.values(), self.trains)
        self._is_checked = True

    def _calibrating(self, precision: Precision) -> Program:
        """The program for the calibration under way. It has no narrow accumulators."""
        assert precision.state.calibration is not None
        sites = self.rounding.used_sites.values()
        rule = precision.state.calibration.enter(sites, self.graph.updates, self.trains)
        if rule is None and not any(each.counter for each in self.rounding.products.values()):
            return self.program
        if rule not in self._calibrations:
            graph = add_rounding_state(
                self.differentiated, self.rounding, PassLog(), accumulates=False, rule=rule
            )
            exact = isinstance(precision.accumulator, Accumulator) and rule != "peak"
            self._calibrations[rule] = Program(graph, self.options._replace(exact=exact))
        return self._calibrations[rule]

    @functools.cached_property
    def alone(self) -> Program:
        """The program with which one rank looks into the function, without the others."""
        if self.options.ranks is None:
            return self.program
        return Program(self.graph, self.options._replace(ranks=None))

    def observer(self, variables: Sequence[Variable]) -> Program:
        """A program that returns some variables of `graph`, and updates nothing."""
        if (key := tuple(variables)) not in self._observers:
            stacks = ops.over_time(self.graph.roots, variables)
            graph = Graph(self.graph.inputs, [stacks[x] for x in variables])
            self._observers[key] = Program(graph, self.options.for_inner_use()._replace(ranks=None))
        return self._observers[key]


class Compiled(Protocol):
    """A function, as far as a revision knows it."""

    compilation: Compilation


class Revision:
    """A change to what a `Precision` knows, with the compilations that follow from it.

    A function that trains shows which variables are parameters. Those that were compiled before it
    had to guess, and each that would now round differently is compiled again. So the order of
    compiling does not change the placement. Nothing outside this object changes until `commit`.
    """

    def __init__(self, precision: Precision | None) -> None:
        self.precision = precision
        self.state = precision.state if precision else PrecisionState()
        self.draft = self.state.draft()
        self.compilations: dict[Compiled, Compilation] = {}

    def compile(self, function: Compiled, graph: Graph, options: Options) -> None:
        """Run the passes for one function."""
        self.compilations[function] = Compilation(graph, self.precision, options, self.draft)

    def revise_earlier_functions(self) -> None:
        """Compile each function again whose table of sites the draft changes."""
        state, draft = self.state, self.draft
        is_same = (draft.facts, draft.parameters) == (state.facts, state.parameters)
        if self.precision is None or is_same:
            return
        for function in list(state.functions):
            old = function.compilation
            if infer_sites(old.rounding.forward, self.precision, draft) != old.rounding.sites:
                self.compile(function, old.given, old.options)

    def warn(self) -> None:
        """Give the warnings. One that is turned into an error must come before anything changes."""
        for compilation in self.compilations.values():
            compilation.rounding.warn()

    def commit(self) -> None:
        """Give the functions their compilations, and share their sites with later functions."""
        self._withdraw_outdated()
        draft = self.draft
        for function, compilation in self.compilations.items():
            rounding = compilation.rounding
            draft.sites.update(rounding.used_sites)
            draft.products.update(rounding.products)
            draft.left_in_float.update(rounding.left_in_float)
            for site in rounding.used_sites.values():
                site.stats.counted |= compilation.trains
                site.stats.may_idle |= site in rounding.sites.branches
            if function not in self.state.functions:
                self.state.compile = compiler_for(compilation.options.device)
            if compilation.trains:
                self.state.trainer = compilation.program
            function.compilation = compilation
            self.state.functions[function] = None
        self.state.commit(draft)
        for compilation in self.compilations.values():
            compilation.rounding.draft = self.state

    def _withdraw_outdated(self) -> None:
        """Remove from the draft what only the compilations that are replaced had put there."""
        functions = list(self.state.functions)
        outdated = [f.compilation.rounding for f in functions if f in self.compilations]
        kept = [f.compilation for f in functions if f not in self.compilations]
        current = [each.rounding for each in (*kept, *self.compilations.values())]
        for old in outdated:
            for name in set(old.used_sites).difference(*(new.used_sites for new in current)):
                self.draft.sites.pop(name, None)
            for name in set(old.products).difference(*(new.products for new in current)):
                self.draft.products.pop(name, None)
            for line in set(old.left_in_float).difference(*(new.left_in_float for new in current)):
                self.draft.left_in_float.pop(line, None)
