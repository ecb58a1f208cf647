"""`function`: from a graph to something to call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from symfx import codegen, ops
from symfx.dtypes import Array
from symfx.formats import check_choice
from symfx.graph import Variable
from symfx.passes import run_passes
from symfx.plan import Options
from symfx.precision import Precision
from symfx.precision.placement import Placement
from symfx.profiling import Profile, profile
from symfx.program import Program
from symfx.rewrite import Graph
from symfx.settings import config
from symfx.signature import Binder, build_graph, check_complete
from symfx.state import LOCK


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
    ) -> None:
        self.name, self.device, self.precision = name, device, precision
        self._layout, self._bind = layout, Binder(graph.inputs, downcast)
        exact = precision is not None and precision.accumulator is not None
        finite = set(graph.updates) if check_finite else None
        self._options = Options(device, finite, exact, bool(config.format_analysis))
        self._placement = None if precision is None else Placement(precision)
        self._passes = run_passes(graph, self._placement)
        self.graph = self._passes["count"]
        check_complete(self.graph)
        self._program = self._latest = Program(self.graph, self._options)
        self._calibrations: dict[str, Program] = {}
        if self._placement is not None:
            self._placement.commit(self._passes["merge"], device)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        arguments = self._bind(args, named)
        with LOCK:
            self._latest = self._current()
            outputs = self._latest(arguments)
        if isinstance(self._layout, list):
            return dict(zip(self._layout, outputs, strict=True))
        return outputs[0] if self._layout == "one" else outputs

    def _current(self) -> Program:
        """The ordinary program, or that of the calibration under way."""
        calibration = self.precision._calibration if self.precision else None
        if calibration is None or self._placement is None:
            return self._program
        mode = calibration.enter(self.graph.updates, self._placement.trains)
        if mode is None:
            return self._program
        if mode not in self._calibrations:
            graph = self._placement.count(self._passes["merge"], mode)
            options = self._options._replace(exact=self._options.exact and mode != "peak")
            self._calibrations[mode] = Program(graph, options)
        return self._calibrations[mode]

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
            return profile(self._program, self._bind(args, named), self.device)

    def trace(self, /, *args: Any, **named: Any) -> dict[str, Array]:
        """Every site's rounded values by name, in execution order. Nothing is updated."""
        names, program = self._tracer
        values = program(self._bind(args, named))
        return dict(zip(names, values, strict=True))

    @cached_property
    def _tracer(self) -> tuple[list[str], Program]:
        values: dict[str, Variable] = {}
        for node in self.graph.toposort():
            if isinstance(node.op, ops.Quantize) and node.op.site is not None and node.op.counts:
                values.pop(node.op.site.name, None)  # a site that rounds twice shows the last
                values[node.op.site.name] = node.outputs[0]
        graph = Graph(self.graph.inputs, list(values.values()))
        return list(values), Program(graph, self._options._replace(finite=None))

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
    a call whose outputs or updates hold NaN or infinity fails and names the op at fault.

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
    with LOCK:
        return Function(graph, layout, precision, device, name, downcast, check_finite)
