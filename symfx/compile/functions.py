"""`function`: from a graph to something to call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from symfx import codegen, ops, viewer
from symfx.compile.signature import Binder, build_graph, check_complete
from symfx.formats import Accumulator
from symfx.graph import Variable
from symfx.graph.rewrite import Graph
from symfx.graph.shared import LOCK
from symfx.inspection.check import compare
from symfx.inspection.profile import Profile, launches, profile
from symfx.parallel import Ranks, divided, world
from symfx.passes.pipeline import run_passes
from symfx.precision import Precision
from symfx.precision.diagnostics import Sample, quantizers, rounded_from, sample
from symfx.precision.equipment import Equipment
from symfx.precision.placement import Placement
from symfx.precision.site import site_of
from symfx.runtime.data_parallel import DividedPlan
from symfx.runtime.plan import Options
from symfx.runtime.program import Program
from symfx.util.checks import check_choice
from symfx.util.dtypes import Array
from symfx.util.settings import config


class Function:
    """A compiled function. Kernels are generated at the first call, when shapes are known.

    `graph` is the graph before fusion, `passes` the graph after each pass, and `device` the one
    that was chosen.
    """

    def __init__(
        self,
        graph: Graph,
        layout: Any,
        precision: Precision | None,
        device: str,
        name: str | None,
        downcast: bool,
        check_finite: bool,
        lazy: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        self.name, self.device, self.precision, self._ranks = name, device, precision, ranks
        self._layout, self._bind = layout, Binder(graph.inputs, downcast)
        exact = precision is not None and precision.accumulator is not None
        finite = set(graph.updates) if check_finite else None
        spent = codegen.Stopwatch() if lazy else None
        analysis, fusion = bool(config.format_analysis), bool(config.fusion)
        self._options = Options(device, finite, exact, analysis, fusion, spent)
        finish = functools.partial(DividedPlan.of, ranks) if ranks else None
        self._divided = self._options._replace(finish=finish)
        self._placement = None if precision is None else Placement(precision)
        self._equipment = Equipment(self._placement)
        self._passes = run_passes(graph, self._placement, self._equipment)
        self.graph = self._passes["count"]
        check_complete(self.graph)
        self._program = self._latest = Program(self.graph, self._divided)
        self._calibrations: dict[str | None, Program] = {}
        self._observers: dict[tuple[Variable, ...], Program] = {}
        self._arguments: list[Array] | None = None  # of the latest call, for `sx.show`
        self._trains = self._placement is not None and self._placement.trains
        if self._placement is not None:
            self._placement.commit(self._passes["operands"], device)
            if self._trains:
                self._placement.precision._trainer = self._program

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        arguments = self._bind(args, named)
        with LOCK:
            self._latest, precision = self._current(), self.precision
            if precision and precision.diagnostics and self._trains and not precision._calibration:
                outputs = self._watched(precision, arguments)
            else:
                outputs = self._latest(arguments)
            self._arguments = arguments
        if isinstance(self._layout, list):
            return dict(zip(self._layout, outputs, strict=True))
        return outputs[0] if self._layout == "one" else outputs

    def _watched(self, precision: Precision, arguments: list[Array]) -> list[Array]:
        samples = {} if precision._steps % precision.diagnostics else self.diagnose(*arguments)
        outputs = self._program(arguments)
        precision._steps += 1
        for name, taken in samples.items():
            precision.sites[name].samples.append(taken)
        return outputs

    def _current(self) -> Program:
        """The ordinary program, or that of the calibration under way, which has no narrow sums."""
        if self.precision is None or (calibration := self.precision._calibration) is None:
            return self._program
        mode = calibration.enter(self.graph.updates, self._trains)
        if mode is None and self.precision._narrow_accumulator is None:
            return self._program
        if mode not in self._calibrations:
            assert self._placement is not None
            graph = self._equipment(self._passes["operands"], accumulates=False)
            exact = isinstance(self.precision.accumulator, Accumulator) and mode != "peak"
            options = self._divided._replace(exact=exact)
            self._calibrations[mode] = Program(self._placement.count(graph, mode), options)
        return self._calibrations[mode]

    @functools.cached_property
    def _alone(self) -> Program:
        """For looking into the function, which one rank may do without the others."""
        return Program(self.graph, self._options) if self._ranks else self._program

    @property
    def passes(self) -> dict[str, Graph]:
        """The graph after each pass. Those that need shapes are of the latest call."""
        stages = self._latest.latest[-1].stages if self._latest.latest else {}
        return self._passes | {name: graph.as_graph() for name, graph in stages.items()}

    def source(self, /, *args: Any, **named: Any) -> str:
        """The generated kernels: for these arguments, or else for those of the latest call."""
        with LOCK:
            if args or named or not self.graph.inputs:
                self._latest.prepare(self._bind(args, named))
            if not self._latest.latest:
                raise ValueError(
                    "kernels depend on shapes: call the function first, or give source() arguments"
                )
            return "\n".join(plan.source() for plan in self._latest.latest)

    def profile(self, /, *args: Any, **named: Any) -> Profile:
        """Each kernel's time, bytes and operations for these arguments, against the ceilings that
        this machine is measured to have. Nothing is updated."""
        if self.device == "numpy":
            raise ValueError("a function on the device 'numpy' has no kernels to profile")
        with LOCK:
            return profile(self._alone, self._bind(args, named), self.device)

    def check(self, /, *args: Any, **named: Any) -> None:
        """Compare the kernels with NumPy for these arguments, and raise MismatchError at the first
        node that differs. Nothing is updated."""
        with LOCK:
            compare(self._alone, self._options, self._bind(args, named))

    def trace(self, /, *args: Any, **named: Any) -> dict[str, Array]:
        """Every site's rounded values by name, in execution order. Nothing is updated."""
        nodes = quantizers(self.graph, last=True)
        values = self._observe([node.outputs[0] for node in nodes.values()], args, named)
        return dict(zip(nodes, values, strict=True))

    def diagnose(self, /, *args: Any, **named: Any) -> dict[str, Sample]:
        """What rounding would do at every site, in a call with these arguments. Nothing is updated."""
        nodes = quantizers(self.graph)
        wanted = {name: [*n.outputs, *rounded_from(n)] for name, n in nodes.items()}
        values = iter(self._observe([x for own in wanted.values() for x in own], args, named))
        samples = {}
        for name, own in wanted.items():
            site, (y, x, *grid) = site_of(nodes[name]), itertools.islice(values, len(own))
            assert site is not None and site.format is not None
            samples[name] = sample(site.steps, site.format, x, y, grid)
        return samples

    def _observe(self, variables: list[Variable], args: Any, named: Any) -> list[Array]:
        """The values of some variables of `graph`."""
        if (key := tuple(variables)) not in self._observers:
            whole = ops.over_time(self.graph.roots, variables)
            graph = Graph(self.graph.inputs, [whole[x] for x in variables])
            self._observers[key] = Program(graph, self._options._replace(finite=None))
        return self._observers[key](self._bind(args, named))

    def _page(self) -> str:
        with LOCK:
            arguments, sites = self._arguments, map(site_of, quantizers(self.graph).values())
            timed = [] if arguments is None else launches(self._alone, arguments)
            now = self.diagnose(*arguments) if arguments is not None and self.precision else {}
            self._latest = self._alone
            title = f"{self.name or 'function'}({', '.join(map(repr, self.graph.inputs))})"
            title += f" on {self.device}"
            return viewer.render(title, self.passes, timed, list(filter(None, sites)), now)

    def _repr_html_(self) -> str:
        return viewer.framed(self._page())

    def __reduce__(self) -> Any:
        """A copy has its own state, and compiles again."""
        options, checks = self._options, self._options.finite is not None
        head = self._passes["input"], self._layout, self.precision, self.device, self.name
        return Function, (*head, self._bind.downcast, checks, options.lazy is not None, self._ranks)

    def __repr__(self) -> str:
        inputs = ", ".join(map(repr, self.graph.inputs))
        return f"<symfx function {self.name or ''}({inputs}) on {self.device}>"


def function(
    inputs: Sequence[Variable],
    outputs: Any = None,
    updates: Any = None,
    givens: Any = None,
    precision: Precision | None = None,
    device: str = "auto",
    *,
    check_finite: bool = False,
    lazy: bool = False,
    parallel: Sequence[Variable] | Mapping[Variable, int] | None = None,
    comm: Any = None,
    name: str | None = None,
    no_default_updates: bool | Sequence[Variable] = False,
    on_unused_input: str | None = None,
    allow_input_downcast: bool | None = None,
    mode: Any = None,
    profile: Any = None,
    accept_inplace: bool = False,
    rebuild_strict: bool = True,
) -> Function:
    """Compile a function from `inputs` to one output, or a list or dict of them.

    `updates` pairs shared variables with new values. Outputs and updates all read the old state,
    and a call that fails changes none of it. `givens` replaces variables anywhere in the graph.
    `precision` rounds the graph's weights, activations, gradients and updates. `device` is "cpu",
    "cuda", "numpy", or "auto" for CUDA where it works and otherwise the CPU. With `check_finite`,
    a call whose outputs or updates hold NaN or infinity fails and names the op at fault. A small `lazy`
    function on the CPU is compiled only once it has run for a while, which changes no result.


    `parallel` lists the inputs, or keys of `givens`, whose first axis is the batch; a dict gives
    other axes. Under MPI, the ranks of `comm` (by default, all) then divide the batch among them.
    Each is called with all of it, and gets the whole results.

    Theano's `mode`, `profile`, `accept_inplace` and `rebuild_strict` are accepted and unused.

    >>> import symfx.tensor as T
    >>> x = T.vector("x")
    >>> function([x], (x * x).sum(), device="numpy")([3, 4])
    array(25., dtype=float32)
    """
    check_choice("device", device, ("auto", "cpu", "cuda", "numpy"))
    if precision is not None and not isinstance(precision, Precision):
        raise TypeError(f"precision must be an sx.Precision(...), not {precision!r}")
    layout: Any = "many"
    if isinstance(outputs, dict):
        layout, outputs = list(outputs), list(outputs.values())
    elif not isinstance(outputs, (list, tuple)):
        layout, outputs = ("many", []) if outputs is None else ("one", [outputs])
    unused = on_unused_input or "raise"
    graph = build_graph(inputs, outputs, updates, givens, no_default_updates, unused)
    device, downcast = codegen.choose_device(device), bool(allow_input_downcast)
    if parallel is None and comm is not None:
        raise TypeError("comm needs parallel, which says what the ranks divide")
    marked, ranks = (graph, None) if parallel is None else (divided(graph, parallel), world(comm))
    settings = precision, device, name, downcast, check_finite, bool(lazy)
    with LOCK:
        return Function(marked if ranks else graph, layout, *settings, ranks)
