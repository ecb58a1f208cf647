"""Theano's `function`, and the classes that describe its inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import symfx as sx
from symfx.compat.flags import config
from symfx.graph import Variable
from symfx.graph.rewrite import leaves
from symfx.precision.placement import NoMatchError
from symfx.util.dtypes import FLOATS

CALIBRATION_STEPS = 10
"""How many steps on the first batch set the ranges of dynamic fixed point."""


@dataclass
class In:
    """An input with a `name` or a default `value`. An `update` is refused."""

    variable: Variable
    name: str | None = None
    value: Any = None
    update: Any = None
    mutable: Any = None
    strict: bool = False
    allow_downcast: bool | None = None
    autoname: bool = True
    implicit: Any = None
    borrow: Any = None
    shared: bool = False


def Param(variable: Variable, default: Any = None, name: str | None = None, **options: Any) -> In:
    """The old form of `In`, which has the default before the name."""
    return In(variable, name, default, **options)


def Out(variable: Variable, borrow: bool = False) -> Variable:
    """Describe an output. `borrow` has no effect, so this is the variable itself."""
    return variable


def _argument(value: Any, variable: Variable) -> Any:
    """Theano takes a Python float for an integer if it is whole, as Python 3's `n / batch_size` is."""
    if variable.dtype in FLOATS or not isinstance(value, (float, list, tuple)):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    return [_argument(item, variable) for item in value]


class TheanoFunction:
    """A compiled function whose inputs may have defaults.

    It passes on to `compiled` any request for an attribute that it lacks.
    """

    def __init__(
        self,
        compiled: sx.Function,
        inputs: list[In],
        outputs: Any = None,
        mode: Any = None,
        downcast: bool = False,
    ) -> None:
        self.compiled = compiled
        self.inputs = inputs
        self.outputs = outputs
        self.mode = mode
        self.downcast = downcast
        precision = compiled.precision
        has_ranges = precision is not None and isinstance(precision.compute, sx.DynamicFixed)
        self.uncalibrated = bool(has_ranges and compiled.trains)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """Call the function. Inputs may be given by name, or left to their defaults."""
        given = list(args)
        for x in self.inputs[len(args) :]:
            name = x.name or x.variable.name
            if name not in named and x.value is None:
                raise TypeError(f"the argument {name or len(given)} is missing")
            given.append(named.pop(str(name), x.value))
        if named:
            raise TypeError(f"the arguments {list(named)} are unknown, or given twice")
        given[: len(self.inputs)] = [
            _argument(value, x.variable) for value, x in zip(given, self.inputs, strict=False)
        ]
        if self.uncalibrated:
            self._calibrate(given)
        return self.compiled(*given)

    def _calibrate(self, arguments: list[Any]) -> None:
        """Set the ranges by training on the first batch, since a program knows nothing of them.

        The training itself is then undone.
        """
        precision = self.compiled.precision
        assert precision is not None
        if not any(site.steps for site in precision.sites.values()):
            with precision.calibrating():
                for _ in range(CALIBRATION_STEPS):
                    self.compiled(*arguments)
        self.uncalibrated = False

    def get_shared(self) -> list[sx.SharedVariable]:
        """The shared variables that the function reads or updates."""
        graph = self.compiled.input_graph
        found = [*leaves(graph.roots), *graph.updates]
        return [x for x in dict.fromkeys(found) if isinstance(x, sx.SharedVariable)]

    def copy(
        self,
        share_memory: bool = False,
        swap: Any = None,
        delete_updates: bool = False,
        name: str | None = None,
        profile: Any = None,
    ) -> TheanoFunction:
        """The same function, with the shared variables in `swap` exchanged, or without its updates."""
        graph, swap = self.compiled.input_graph, swap or {}
        if unknown := swap.keys() - set(self.get_shared()):
            raise ValueError(f"the function does not use the shared variable {unknown.pop()}")
        results = sx.clone(sx.clone(graph.results, list(graph.givens)), swap)
        count = len(graph.outputs)
        targets = [swap.get(x, x) for x in graph.updates]
        updates = [] if delete_updates else list(zip(targets, results[count:], strict=True))
        outputs: Any = results[:count]
        if isinstance(self.outputs, dict):
            outputs = dict(zip(self.outputs, outputs, strict=True))
        elif isinstance(self.outputs, Variable):
            outputs = outputs[0]
        # The graph has its default updates already.
        return function(
            self.inputs,
            outputs,
            self.mode,
            updates,
            no_default_updates=True,
            name=name,
            allow_input_downcast=self.downcast,
            on_unused_input="ignore",
        )

    @property
    def maker(self) -> SimpleNamespace:
        """The object through which programs reach the graph, as `f.maker.fgraph`."""
        return SimpleNamespace(fgraph=self.compiled.graph, inputs=self.inputs)

    def __getattr__(self, name: str) -> Any:
        # While the function is being unpickled, `self.compiled` would recurse without end.
        return getattr(object.__getattribute__(self, "compiled"), name)


# Programs and their pickles know the class by this name.
TheanoFunction.__name__ = TheanoFunction.__qualname__ = "Function"
Function = TheanoFunction


def function(
    inputs: Sequence[Variable | In],
    outputs: Any = None,
    mode: Any = None,
    updates: Any = None,
    givens: Any = None,
    no_default_updates: Any = False,
    accept_inplace: bool = False,
    name: str | None = None,
    rebuild_strict: bool = True,
    allow_input_downcast: bool | None = None,
    profile: Any = None,
    on_unused_input: str | None = None,
) -> TheanoFunction:
    """Compile a function lazily, for the device and the precision in `theano.config`.

    Of the modes, only `NanGuardMode` has an effect. `accept_inplace`, `rebuild_strict` and
    `profile` have none.
    """
    if not isinstance(inputs, (list, tuple)):
        raise TypeError(f"inputs must be a list of variables, not {inputs!r}")
    described = [x if isinstance(x, In) else In(x) for x in inputs]
    if any(x.update is not None for x in described):
        raise NotImplementedError("symfx does not support In(update=...); use a shared variable")
    variables = [x.variable for x in described]
    mode = config.mode if mode is None else mode
    options: dict[str, Any] = dict(
        updates=updates,
        givens=givens,
        device=config.target,
        name=name,
        no_default_updates=no_default_updates,
        on_unused_input=on_unused_input or config.on_unused_input,
        allow_input_downcast=allow_input_downcast or any(x.allow_downcast for x in described),
        check_finite=isinstance(mode, NanGuardMode) or mode == "NanGuardMode",
        lazy=True,
    )
    try:
        compiled = sx.function(variables, outputs, precision=config.precision, **options)
    except NoMatchError:  # It has no weights, so there is nothing to round.
        compiled = sx.function(variables, outputs, **options)
    return TheanoFunction(compiled, described, outputs, mode, options["allow_input_downcast"])


def for_eval(output: Variable, inputs: Sequence[Variable]) -> TheanoFunction:
    """Compile the function that `output.eval` calls."""
    return function(inputs, output, on_unused_input="ignore")


class Mode:
    """A mode of compiling. Theano's chose rewrites and linkers, which change no result here."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def including(self, *tags: str) -> Mode:
        """Return this mode, whatever rewrites the tags name."""
        return self

    excluding = requiring = including


class NanGuardMode(Mode):
    """The mode that looks for NaN and infinities. It stands for `check_finite=True`."""
