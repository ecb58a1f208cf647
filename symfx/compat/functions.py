"""Theano's `function`, and the classes that describe its inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import symfx as sx
from symfx.compat.flags import config
from symfx.graph import Variable
from symfx.precision.placement import NoMatchError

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


def Param(variable: Variable, default: Any = None, name: str | None = None, **options: Any) -> In:
    """The old form of `In`, which has the default before the name."""
    return In(variable, name, default, **options)


def Out(variable: Variable, borrow: bool = False) -> Variable:
    """Describe an output. `borrow` has no effect, so this is the variable itself."""
    return variable


class TheanoFunction:
    """A compiled function whose inputs may have defaults.

    It passes on to `compiled` any request for an attribute that it lacks.
    """

    def __init__(self, compiled: sx.Function, inputs: list[In]) -> None:
        self.compiled = compiled
        self.inputs = inputs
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

    @property
    def maker(self) -> SimpleNamespace:
        """The object through which programs reach the graph, as `f.maker.fgraph`."""
        return SimpleNamespace(fgraph=self.compiled.graph)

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
    options: dict[str, Any] = dict(
        updates=updates,
        givens=givens,
        device=config.target,
        name=name,
        no_default_updates=no_default_updates,
        on_unused_input=on_unused_input or config.on_unused_input,
        allow_input_downcast=allow_input_downcast or any(x.allow_downcast for x in described),
        check_finite=isinstance(mode, NanGuardMode),
        lazy=True,
    )
    try:
        compiled = sx.function(variables, outputs, precision=config.precision, **options)
    except NoMatchError:  # It has no weights, so there is nothing to round.
        compiled = sx.function(variables, outputs, **options)
    return TheanoFunction(compiled, described)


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
