"""`function`: from a graph to something to call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from symfx import codegen, viewer
from symfx.compile.compilation import Compilation, Revision
from symfx.compile.signature import Binder, build_graph
from symfx.graph import Variable
from symfx.graph.rewrite import Graph
from symfx.inspection.check import compare
from symfx.inspection.profile import Profile, profile
from symfx.parallel import Ranks, divided, world
from symfx.passes.log import with_released_names
from symfx.passes.options import Options
from symfx.precision import Precision
from symfx.precision.diagnostics import Sample, quantizers, rounded_from, sample
from symfx.precision.site import site_of
from symfx.runtime.plan import Plan, source_of
from symfx.runtime.program import Program
from symfx.util.checks import check_choice
from symfx.util.dtypes import Array
from symfx.util.locking import LOCK
from symfx.util.settings import config

OutputLayout = str | list[Any]
"""How outputs are returned: "one" alone, "many" in a list, or in a dict with these keys."""


class StepInHalves(NamedTuple):
    """A step that ran as a forward and a backward program, as a wrapped PyTorch module's does."""

    programs: list[Program]

    arguments: list[Array]
    """Those that the whole function would have had."""

    calls: Callable[[], viewer.Calls]
    """Gives each program with its arguments. It runs the first, for the residuals."""


class Function:
    """A compiled function, as `function` returns it.

    Kernels are generated at the first call, when shapes are known. `input_graph` is the graph as it
    was given, and `device` the device that was chosen.
    """

    def __init__(
        self,
        graph: Graph,
        layout: OutputLayout,
        precision: Precision | None,
        device: str,
        name: str | None,
        downcast: bool,
        check_finite: bool,
        lazy: bool = False,
        ranks: Ranks | None = None,
        outputs_on_device: bool = False,
    ) -> None:
        self.name = name
        self.device = device
        self.precision = precision
        self.input_graph = graph
        self._layout = layout
        self._binder = Binder(graph.inputs, downcast, on_gpu=device == "cuda")
        options = Options(
            device,
            finite=set(graph.updates) if check_finite else None,
            exact=precision is not None and precision.is_exact,
            integer_matmul=bool(config.format_analysis),
            fusion=bool(config.fusion),
            lazy=codegen.Stopwatch() if lazy else None,
            ranks=ranks,
            outputs_on_device=outputs_on_device,
        )

        self._arguments: list[Array] | None = None
        """The arguments of the latest call, for `sx.show`."""

        self.latest_halves: Callable[[], StepInHalves] | None = None
        """Describes the latest step for `sx.show`, if that ran in two halves instead of as a call."""

        self.compilation: Compilation
        revision = Revision(precision)
        revision.compile(self, graph, options)
        revision.revise_earlier_functions()
        revision.warn()
        revision.commit()  # Nothing has changed so far, so a failure above has left no trace.

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        arguments = self._binder(args, named)
        with LOCK:
            precision = self.precision
            program = self.compilation.program_to_call()
            if precision is not None and precision.diagnostics:
                with self.sampling(lambda: arguments):
                    outputs = program(arguments)
            else:
                outputs = program(arguments)
            self._arguments = arguments
        if isinstance(self._layout, list):
            return dict(zip(self._layout, outputs, strict=True))
        return outputs[0] if self._layout == "one" else outputs

    @contextmanager
    def sampling(
        self, arguments: Callable[[], list[Array]], updated: Container[Variable] = ()
    ) -> Iterator[None]:
        """Count the block as a training step. If diagnostics are due, each site gains a sample.

        `updated` is the state that an earlier half of this step has moved already.
        """
        precision = self.precision
        is_watched = precision is not None and precision.diagnostics and self.trains
        if precision is None or not is_watched or precision.state.calibration is not None:
            yield
            return
        is_due = precision.state.steps % precision.diagnostics == 0
        samples = self.diagnose(*arguments()) if is_due else {}
        yield
        precision.state.steps += 1
        for name, taken in samples.items():
            site = precision.sites[name]
            is_counted = site.stats.steps in updated
            site.samples.append(taken._replace(step=taken.step - is_counted))

    @property
    def graph(self) -> Graph:
        """The graph before fusion."""
        return self.compilation.graph

    @property
    def _program(self) -> Program:
        return self.compilation.program

    @property
    def _latest(self) -> Program:
        return self.compilation.latest

    @property
    def trains(self) -> bool:
        """Whether the function has a precision, and differentiates or updates a parameter."""
        return self.compilation.trains

    @property
    def passes(self) -> dict[str, Graph]:
        """The graph after each pass, by name. The passes that need shapes are of the latest call.

        A pass that release 0.1.0 called otherwise appears under that name too.
        """
        graphs = self.compilation.log.graphs() | self._latest.log.graphs()
        if self._latest.latest:
            graphs |= self._latest.latest[-1].log.graphs()
        return with_released_names(graphs)

    def bind(self, /, *args: Any, **named: Any) -> list[Array]:
        """The arguments of a call, checked and converted to arrays of the inputs' types."""
        return self._binder(args, named)

    def source(self, /, *args: Any, **named: Any) -> str:
        """The generated kernels: for these arguments, or else for those of the latest call."""
        with LOCK:
            return source_of(self._plans("source", args, named))

    def kernels(self, /, *args: Any, **named: Any) -> list[codegen.KernelRecord]:
        """List the kernels that a call with these arguments would run, or that the latest call ran.

        Each record has a `label`, `bytes`, `operations`, an `instruction` and, on CUDA, `blocks`.
        Nothing is updated, and nothing runs unless shapes depend on its result.
        """
        if self.device == "numpy":
            raise ValueError("a function on the device 'numpy' has no kernels")
        with LOCK:
            plans = self._plans("kernels", args, named)
            return [record for plan in plans for record in plan.records()]

    def _plans(self, method: str, args: Sequence[Any], named: Mapping[str, Any]) -> list[Plan]:
        """The plans for some arguments, or if there are none, those of the latest call."""
        if args or named or not self.graph.inputs:
            self._latest.prepare(self.bind(*args, **named))
        if not self._latest.latest:
            raise ValueError(
                f"kernels depend on shapes: call the function first, or give {method}() arguments"
            )
        return list(self._latest.every_plan())

    def profile(self, /, *args: Any, **named: Any) -> Profile:
        """Measure each kernel's time, bytes and operations for these arguments.

        They are set against the ceilings that this machine is measured to have. Nothing is updated.
        """
        if self.device == "numpy":
            raise ValueError("a function on the device 'numpy' has no kernels to profile")
        with LOCK:
            return profile(self.compilation.alone, self.bind(*args, **named), self.device)

    def check(self, /, *args: Any, **named: Any) -> None:
        """Compare the kernels with NumPy for these arguments. Nothing is updated.

        It raises MismatchError at the first node that differs.
        """
        with LOCK:
            compare(
                self.compilation.alone,
                self.compilation.options._replace(ranks=None),
                [np.asarray(array) for array in self.bind(*args, **named)],
            )

    def observe(self, variables: Sequence[Variable], /, *args: Any, **named: Any) -> list[Array]:
        """The values of some variables of `graph`, in a call with these arguments.

        A value within a loop gets a leading axis for the steps. Nothing is updated.
        """
        return self.compilation.observer(variables)(self.bind(*args, **named))

    def trace(self, /, *args: Any, **named: Any) -> dict[str, Array]:
        """Every site's rounded values by name, in execution order. Nothing is updated."""
        nodes = quantizers(self.graph, last=True)
        values = self.observe([node.outputs[0] for node in nodes.values()], *args, **named)
        return dict(zip(nodes, values, strict=True))

    def diagnose(self, /, *args: Any, **named: Any) -> dict[str, Sample]:
        """What rounding would do at every site, in a call with these arguments. Nothing is updated."""
        nodes = quantizers(self.graph)
        wanted = {name: [*node.outputs, *rounded_from(node)] for name, node in nodes.items()}
        values = iter(self.observe([x for own in wanted.values() for x in own], *args, **named))
        samples = {}
        for name, own in wanted.items():
            rounded, unrounded, *params = itertools.islice(values, len(own))
            site = site_of(nodes[name])
            assert site is not None and site.format is not None
            samples[name] = sample(site.steps, site.format, unrounded, rounded, params)
        return samples

    def to_html(self) -> str:
        """The page that `sx.show` writes. Its shapes and times are of the latest call."""
        with LOCK:
            compilation = self.compilation
            halves = self.latest_halves() if self.latest_halves else None
            arguments = halves.arguments if halves else self._arguments
            subject = viewer.Subject(
                f"{self.name or 'function'}({self._input_names()}) on {self.device}",
                compilation.rounding,
                compilation.log.graphs(),
                dict(zip(self.graph.inputs, arguments or (), strict=False)),
            )
            return viewer.render(subject, self._measure(halves))

    def _measure(self, halves: StepInHalves | None) -> viewer.Measured:
        """Repeat the latest call. It gives the sites a sample, unless diagnostics have."""
        if halves:
            return viewer.measure(halves.programs, halves.calls, diagnose=lambda: {})
        program, arguments = self.compilation.alone, self._arguments
        if arguments is None:
            return viewer.untimed([self._latest], "no call has succeeded yet.")
        sites = self.compilation.rounding.used_sites.values()
        is_sampled = not sites or any(site.samples for site in sites)
        self.compilation.latest = program
        return viewer.measure(
            [program],
            lambda: [(program, arguments)],
            lambda: {} if is_sampled else self.diagnose(*arguments),
        )

    def _repr_html_(self) -> str:
        return viewer.framed(self.to_html())

    def _input_names(self) -> str:
        return ", ".join(map(repr, self.graph.inputs))

    def __repr__(self) -> str:
        return f"<symfx function {self.name or ''}({self._input_names()}) on {self.device}>"

    def __reduce__(self) -> Any:
        """A copy has its own state, and compiles again."""
        arguments = (
            self.input_graph,
            self._layout,
            self.precision,
            self.device,
            self.name,
            self._binder.downcast,
            self.compilation.options.finite is not None,
            self.compilation.options.lazy is not None,
            self.compilation.options.ranks,
            self.compilation.options.outputs_on_device,
        )
        return Function, arguments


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
    outputs_on_device: bool = False,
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

    On CUDA, an argument may be another library's tensor on the GPU, and with `outputs_on_device` the
    outputs stay there. Both pass by DLPack.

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
    layout, outputs = _layout_of(outputs)
    unused = on_unused_input or "raise"
    graph = build_graph(inputs, outputs, updates, givens, no_default_updates, unused)
    device = codegen.choose_device(device)
    ranks = None
    if parallel is not None:
        marked = divided(graph, parallel)  # A process that works alone checks the keyword too.
        if ranks := world(comm):
            graph = marked
    elif comm is not None:
        raise TypeError("comm needs parallel, which says what the ranks divide")
    downcast = bool(allow_input_downcast)
    with LOCK:
        options = check_finite, bool(lazy), ranks, bool(outputs_on_device)
        return Function(graph, layout, precision, device, name, downcast, *options)


def _layout_of(outputs: Any) -> tuple[OutputLayout, Sequence[Any]]:
    """How the outputs were given, and the outputs as a sequence."""
    if isinstance(outputs, dict):
        return list(outputs), list(outputs.values())
    if outputs is None:
        return "many", []
    return ("many", outputs) if isinstance(outputs, (list, tuple)) else ("one", [outputs])
