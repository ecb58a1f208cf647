"""`Precision`: which format each role gets, and the sites of the functions compiled with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any

import numpy as np

from symfx.formats import Accumulator, DynamicFixed, Float, Format, SharedScale
from symfx.graph import TensorType, Variable
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable
from symfx.precision.calibration import Calibration
from symfx.precision.report import report
from symfx.precision.site import Site
from symfx.runtime.plan import Options
from symfx.runtime.program import Program
from symfx.util.checks import check_choice, check_integer

Choice = Format | str | None


def _format(what: str, value: Any) -> Format | None:
    if value is not None and not isinstance(value, Format):
        raise TypeError(
            f"{what} must be a format, such as sx.DynamicFixed(10) or "
            f"sx.float_format('float16'), or None for float; not {value!r}"
        )
    return value


class Precision:
    """The formats of a model's tensors. Functions compiled with one Precision share its ranges.

    `compute` is the format of `weights` (and biases), `activations`, `gradients` and `momentum`
    unless they say otherwise. `storage` is that of stored parameters, and `inputs` that of raw
    data entering a product. None means float.

    `sites` overrides single sites. A key is a glob over site names, or a shared variable, which
    stands for the sites that round its value. The last match wins.

    `placement` is "values", which rounds every tensor of a role, or "operands", which rounds only
    what enters a product; there storage and momentum default to float. `MX` and `Scaled` choose that.

    `accumulator` is an `Accumulator` or a `Float`. With `Accumulator(None)`, fixed-point training
    gives the same bits on every device. `seed` decides stochastic rounding. With `diagnostics=n`,
    every `n`th training step adds a sample to each site's `samples`.
    """

    def __init__(
        self,
        compute: Format | None,
        storage: Choice = "default",
        inputs: Choice = None,
        *,
        weights: Choice = "compute",
        activations: Choice = "compute",
        gradients: Choice = "compute",
        momentum: Choice = "default",
        placement: str | None = None,
        sites: Mapping[Any, Format | None] | None = None,
        accumulator: Accumulator | Float | None = None,
        seed: int = 0,
        diagnostics: int = 0,
    ) -> None:
        if placement is None:
            scaled = (
                isinstance(f, SharedScale) for f in (compute, weights, activations, gradients)
            )
            placement = "operands" if any(scaled) else "values"
        check_choice("placement", placement, ("values", "operands"))
        if accumulator is not None and not isinstance(accumulator, (Accumulator, Float)):
            raise TypeError(
                f"accumulator must be an sx.Accumulator or an sx.Float, not {accumulator!r}"
            )
        if isinstance(accumulator, Float):
            check_integer("an accumulator's frac_bits", accumulator.frac_bits, 0, 50)
        check_integer("the seed", seed, 0, 2**64 - 1)
        check_integer("diagnostics", int(diagnostics is True) or diagnostics or 0, 0, 2**62)
        self.placement, self.accumulator = placement, accumulator
        self.seed, self.diagnostics = int(seed), int(diagnostics or 0)

        def chosen(what: str, value: Choice) -> Format | None:
            if value == "default":
                return compute if placement == "values" else None
            return _format(what, compute if value == "compute" else value)

        self.compute = _format("compute", compute)
        self._formats = {
            **dict.fromkeys(("weight", "bias"), chosen("weights", weights)),
            **dict.fromkeys(("preactivation", "activation"), chosen("activations", activations)),
            "gradient": chosen("gradients", gradients),
            "momentum": chosen("momentum", momentum),
            "storage": chosen("storage", storage),
            "input": chosen("inputs", inputs),
        }
        self._overrides = {key: _format(f"sites[{key!r}]", f) for key, f in (sites or {}).items()}
        for key in self._overrides:
            if not isinstance(key, (str, SharedVariable)):
                raise TypeError(f"a key of sites must be a glob or a shared variable, not {key!r}")

        # The rest belongs to the pass.
        self._names: dict[SharedVariable, str] = {}
        self._parameters: dict[SharedVariable, str] = {}  # "weight" or "bias"
        self._data: set[SharedVariable] = set()  # known not to be parameters
        self._made: dict[str, Site] = {}  # with those left in float, and those not yet used
        self._sites: dict[str, Site] = {}
        self._matched: set[Any] = set()
        self._floats: dict[str, None] = {}  # what the report lists as left in float
        self._device = "numpy"
        self._range_program: tuple[object, Program] | None = None
        self._calibration: Calibration | None = None
        self._counters: dict[int, SharedVariable] = {}  # of stochastic rounding, by seed
        self._steps = 0  # of training, which diagnostics go by
        self._trainer: Program | None = None  # the latest, whose cost a search measures

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_range_program", "_calibration", "_trainer"])

    @property
    def _narrow_accumulator(self) -> Accumulator | Float | None:
        return self.accumulator if self.accumulator and self.accumulator.bits else None

    @property
    def first_nonfinite(self) -> tuple[int, str] | None:
        """The first training step, counted from 0, and the first site in it, that held NaN or infinity."""
        found = [  # state is counted in the step after the one that stored it
            (max(0, step - (site.role in ("momentum", "storage"))), site.name)
            for site in self._sites.values()
            if (step := site.first_nonfinite) is not None
        ]
        return min(found, key=lambda pair: pair[0], default=None)

    @property
    def sites(self) -> Mapping[str, Site]:
        """The sites of the functions compiled so far, by name."""
        return MappingProxyType(self._sites)

    def report(self) -> str:
        """A table of the sites, what is left in float, and what looks wrong."""
        return report(list(self._sites.values()), list(self._floats), self.first_nonfinite)

    def update_ranges(self, k: int) -> None:
        """Apply the range rule to the rates summed over `k` steps, and clear them."""
        check_integer("k", k, 1, 2**62)
        meters = [site._meter for site in self._sites.values()]
        meters = [meter for meter in dict.fromkeys(meters) if meter.rule and meter.counted]
        if self._range_program is None or self._range_program[0] != (meters, self._device):
            steps = TensorType("int64")("k")
            updates: dict[SharedVariable, Variable] = {}
            for meter in meters:
                updates |= meter.range_update(None, meter.over, meter.over_half, steps)
            program = Program(Graph([steps], [], updates), Options(self._device))
            self._range_program = (meters, self._device), program
        self._range_program[1]([np.array(k, "int64")])

    @contextmanager
    def calibrating(
        self, rule: str = "peak", restore: Iterable[SharedVariable] | None = None
    ) -> Iterator[None]:
        """Find ranges from the calls made in the block, then put the other state back.

        With "peak", functions run unrounded, and each moving range becomes the least that covers
        its site's peak. With "paper", they run at 32 saturating bits under the ordinary range
        rule; once one has trained, those that only infer stop counting.

        `restore` lists the shared variables to put back. By default that is every one that was
        updated, and the counters. If the block fails, everything is put back, ranges too.
        """
        check_choice("rule", rule, ("peak", "paper"))
        if self._calibration is not None:
            raise RuntimeError("this precision is being calibrated already")
        self._calibration = calibration = Calibration(self._sites, rule, restore)
        try:
            yield
            calibration.finish()
        except BaseException:
            calibration.abandon()
            raise
        finally:
            self._calibration = None

    def _name_of(self, variable: SharedVariable) -> str:
        if variable not in self._names:
            base, taken = variable.name or "param", set(self._names.values())
            names = (f"{base}_{n}" if n > 1 else base for n in range(1, len(taken) + 2))
            self._names[variable] = next(name for name in names if name not in taken)
        return self._names[variable]

    def _keys_for(self, name: str, variable: SharedVariable | None) -> list[Any]:
        return [
            key
            for key in self._overrides
            if key is variable or (isinstance(key, str) and (key == name or fnmatchcase(name, key)))
        ]

    def _site(
        self, name: str, role: str, variable: SharedVariable | None = None, twin: Site | None = None
    ) -> Site:
        """The site of this name. It rounds the value of `variable`, and may share `twin`'s range."""
        if name not in self._made:
            keys = self._keys_for(name, variable)
            format = self._overrides[keys[-1]] if keys else self._formats[role]
            moving = twin and isinstance(format, DynamicFixed) and twin._meter.rule
            self._made[name] = Site(name, role, format, twin._meter if twin and moving else None)
        return self._made[name]
