"""`theano.function`, and the classes that describe its inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import symfx as sx
from symfx.compat.flags import config
from symfx.graph import Variable
from symfx.precision.placement import NoMatchError

CALIBRATION_STEPS = 10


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
    return In(variable, name, default, **options)


def Out(variable: Variable, borrow: bool = False) -> Variable:
    return variable


class Function:
    """A compiled function with defaults. Whatever else it is asked for is that of `compiled`."""

    def __init__(self, compiled: sx.Function, inputs: list[In]) -> None:
        self.compiled, self.inputs = compiled, inputs
        moving = compiled.precision and isinstance(compiled.precision.compute, sx.DynamicFixed)
        self.uncalibrated = bool(moving and compiled.trains)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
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
        """A program knows nothing of ranges, so its first batch sets them. That is then undone."""
        assert self.compiled.precision is not None
        if not any(site.steps for site in self.compiled.precision.sites.values()):
            with self.compiled.precision.calibrating():
                for _ in range(CALIBRATION_STEPS):
                    self.compiled(*arguments)
        self.uncalibrated = False

    @property
    def maker(self) -> SimpleNamespace:
        return SimpleNamespace(fgraph=self.compiled.graph)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "compiled"), name)


def function(
    inputs: Any,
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
) -> Function:
    if not isinstance(inputs, (list, tuple)):
        raise TypeError(f"inputs must be a list of variables, not {inputs!r}")
    described = [x if isinstance(x, In) else In(x) for x in inputs]
    if any(x.update is not None for x in described):
        raise NotImplementedError("symfx does not support In(update=...); use a shared variable")
    graph = [x.variable for x in described], outputs, updates, givens
    options: dict[str, Any] = dict(
        device=config.target,
        name=name,
        no_default_updates=no_default_updates,
        on_unused_input=on_unused_input or config.on_unused_input,
        allow_input_downcast=allow_input_downcast or any(x.allow_downcast for x in described),
        check_finite=isinstance(mode, NanGuardMode),
        lazy=True,
    )
    try:
        return Function(sx.function(*graph, config.precision, **options), described)
    except NoMatchError:  # it has no weights, so there is nothing to round
        return Function(sx.function(*graph, **options), described)


def for_eval(output: Variable, inputs: Any) -> Function:
    return function(inputs, output, on_unused_input="ignore")


class Mode:
    """Theano's modes chose rewrites and linkers, which change no result here."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def including(self, *tags: str) -> Mode:
        return self

    excluding = requiring = including


class NanGuardMode(Mode):
    """Stands for `check_finite=True`."""
