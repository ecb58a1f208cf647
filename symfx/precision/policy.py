"""`Precision`, the user's policy: it says which format each tensor gets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any, TypeVar

from symfx.formats import Accumulator, AnyAccumulator, Float, Format, TensorCore
from symfx.formats.accumulator import can_overflow, check_accumulator, registers
from symfx.graph.shared import SharedVariable
from symfx.precision.calibration import Calibration
from symfx.precision.keys import Override
from symfx.precision.products import ProductRecord
from symfx.precision.recipes import Recipe
from symfx.precision.report import report
from symfx.precision.site import Site
from symfx.precision.state import PrecisionState
from symfx.util.checks import check_choice, check_integer
from symfx.util.renamed import current_fields

Choice = Format | str | None
"""A format, None for float, "compute" for the format of that name, or "default"."""

Key = str | SharedVariable
"""A key of `sites=` or of `layers=`: a glob over names, or a shared variable."""

Checked = TypeVar("Checked")


def matching(keys: Iterable[Key], aliases: Sequence[Key | None]) -> list[Key]:
    """The keys that match any of a thing's names, or are one of its variables."""
    names = [alias for alias in aliases if isinstance(alias, str)]

    def matches(key: Key) -> bool:
        if isinstance(key, str):
            return any(key == name or fnmatchcase(name, key) for name in names)
        return key in aliases

    return list(filter(matches, keys))


def _checked_overrides(
    keyword: str, given: Mapping[Any, Any] | None, check: Callable[[str, Any], Checked]
) -> dict[Key, Checked]:
    if not isinstance(given or {}, Mapping):
        raise TypeError(f"{keyword} must be a dict of formats, not {given!r}")
    for key in given or {}:
        if not isinstance(key, (str, SharedVariable)):
            raise TypeError(f"a key of {keyword} must be a glob or a shared variable, not {key!r}")
    return {key: check(f"{keyword}[{key!r}]", f) for key, f in (given or {}).items()}


def _checked_format(what: str, value: Any) -> Format | None:
    if value is not None and not isinstance(value, Format):
        raise TypeError(
            f"{what} must be a format, such as sx.DynamicFixed(10) or "
            f"sx.float_format('float16'), or None for float; not {value!r}"
        )
    return value


def _checked_for_layer(what: str, value: Any) -> Format | Recipe | None:
    return value if isinstance(value, Recipe) else _checked_format(what, value)


def _placement(
    chosen: str | None, formats: Sequence[Any], accumulator: AnyAccumulator | None
) -> str:
    """The placement that was chosen, if it is possible, or else the one that suits these formats."""
    needs_operands = [
        x for x in (*formats, *registers(accumulator)) if isinstance(x, Recipe | TensorCore)
    ]
    if chosen is None:
        is_scaled = any(isinstance(format, Format) and format.scales for format in formats)
        return "operands" if is_scaled or needs_operands else "values"
    check_choice("placement", chosen, ("values", "operands"))
    if chosen == "values" and needs_operands:
        kind = type(needs_operands[0]).__name__
        raise ValueError(
            f'a {kind} rounds the operands of products, so placement cannot be "values"'
        )
    return chosen


class Precision:
    """The formats of a model's tensors. Functions compiled with one Precision share its ranges.

    `compute` is the format of `weights` (and biases), `activations`, `gradients` and `momentum`
    unless they say otherwise. `storage` is that of stored parameters, and `inputs` that of raw
    data entering a product. None means float.

    `compute` may be a `Recipe` instead. That rounds the operands of each product that has a weight,
    raw inputs included, and nothing else unless `attention`, `storage` or `momentum` is given.

    `layers` gives whole layers another format or recipe: all the operands of their three products. A key is a
    glob over the names of weights and scopes, or a weight's variable. `attention` does the same for
    the other products that have no weight. A layer in float has no narrow accumulator either.

    `sites` overrides single sites. A key is a glob over site names, or a shared variable, which
    stands for the sites that round its value. In both dicts, the last match wins.

    `placement` is "values", which rounds every tensor of a role, or "operands", which rounds only
    what enters a product; there storage and momentum default to float. `MX` and `Scaled` choose that.

    `accumulator` is an `Accumulator`, a `Chunked` or a `TensorCore`, which sum the elements, or a
    `Float`, which sums the values. It serves the products that have none of their own. With
    `Accumulator(None)`, fixed-point training gives the same bits on every device.

    `seed` decides stochastic rounding. With `diagnostics=n`, every `n`th training step adds a
    sample to each site's `samples`.
    """

    # A pickle of release 0.1.0 has none of these.
    layers: Mapping[Key, Format | Recipe | None] = MappingProxyType({})
    recipe: Recipe | None = None
    _attention: Override | None = None
    _has_chosen_placement = True

    def __init__(
        self,
        compute: Format | Recipe | None,
        storage: Choice = "default",
        inputs: Choice = None,
        *,
        weights: Choice = "compute",
        activations: Choice = "compute",
        gradients: Choice = "compute",
        momentum: Choice = "default",
        placement: str | None = None,
        sites: Mapping[Any, Format | None] | None = None,
        accumulator: AnyAccumulator | None = None,
        seed: int = 0,
        diagnostics: int = 0,
        layers: Mapping[Any, Format | Recipe | None] | None = None,
        attention: Choice | Recipe = "default",
    ) -> None:
        self._has_chosen_placement = placement is not None
        check_accumulator("accumulator", accumulator)
        placement = _placement(placement, (compute, weights, activations, gradients), accumulator)
        if isinstance(compute, Recipe):
            roles = dict(
                weights=weights, activations=activations, gradients=gradients, inputs=inputs
            )
            for what in (what for what, value in roles.items() if isinstance(value, Format)):
                raise ValueError(f"a recipe gives each operand its format, so it takes no {what}=")
            if "compute" in (storage, momentum):
                raise ValueError(
                    'under a recipe, storage and momentum need a format, not "compute"'
                )
            self.recipe, compute = compute, None
            attention = {"default": None, "compute": self.recipe}.get(str(attention), attention)
        check_integer("the seed", seed, 0, 2**64 - 1)
        check_integer("diagnostics", int(diagnostics is True) or diagnostics or 0, 0, 2**62)
        self.placement = placement
        self.accumulator = accumulator
        self.seed = int(seed)
        self.diagnostics = int(diagnostics or 0)

        def chosen(what: str, value: Choice) -> Format | None:
            if value == "default":
                return compute if placement == "values" else None
            return _checked_format(what, compute if value == "compute" else value)

        self.compute = _checked_format("compute", compute)
        self.formats = {
            **dict.fromkeys(("weight", "bias"), chosen("weights", weights)),
            **dict.fromkeys(("preactivation", "activation"), chosen("activations", activations)),
            "gradient": chosen("gradients", gradients),
            "momentum": chosen("momentum", momentum),
            "storage": chosen("storage", storage),
            "input": chosen("inputs", inputs),
        }
        self.overrides = _checked_overrides("sites", sites, _checked_format)
        self.layers = _checked_overrides("layers", layers, _checked_for_layer)
        if attention not in ("default", "compute"):
            self._attention = Override(_checked_for_layer("attention", attention))

        self.state = PrecisionState()

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "state" not in fields:
            fields["state"] = PrecisionState.taken_from(fields)
        vars(self).update(current_fields("Precision", fields))

    def overrides_for(self, name: str, variable: SharedVariable | None) -> list[Any]:
        """The keys of `sites=` that match the site of this name, which rounds `variable` if any."""
        return matching(self.overrides, [name, variable])

    def override_for(self, aliases: Sequence[Key], has_weight: bool) -> Override | None:
        """What `layers=` or `attention=` says of a product with these names and variables."""
        if keys := matching(self.layers, aliases):
            return Override(self.layers[keys[-1]])
        if has_weight:
            return None if self.recipe is None else Override(self.recipe)
        return self._attention

    def placement_for(self, override: Override | None) -> str:
        """The placement of a layer. Unless one is chosen, a format with scales rounds only operands."""
        format = override and override.format
        if isinstance(format, Recipe):
            return "operands"
        has_scales = isinstance(format, Format) and format.scales
        return "operands" if has_scales and not self._has_chosen_placement else self.placement

    def format_for(
        self,
        name: str,
        role: str,
        variable: SharedVariable | None,
        override: Override | None = None,
    ) -> Format | None:
        """The format of a site: that which `sites=` gives it, or else its layer's, or else its role's."""
        if keys := self.overrides_for(name, variable):
            return self.overrides[keys[-1]]
        if override is None:
            return self.formats[role]
        return None if isinstance(override.format, Recipe) else override.format

    @property
    def is_exact(self) -> bool:
        """Whether all sums must have the same bits on every device.

        A narrow register asks for that too, unless some layers may have been left in float.
        """
        if self.recipe or self.layers or self._attention:
            return self.accumulator == Accumulator(None)
        return isinstance(self.accumulator, Accumulator | Float)

    @property
    def narrow_accumulator(self) -> AnyAccumulator | None:
        """The accumulator, unless there is none or its sums are exact."""
        return self.accumulator if can_overflow(self.accumulator) else None

    @property
    def sites(self) -> Mapping[str, Site]:
        """The sites of the functions compiled so far, by name."""
        return MappingProxyType(self.state.sites)

    @property
    def products(self) -> Mapping[str, ProductRecord]:
        """What was applied to each product, by names such as "W.forward" and "W.weight_grad"."""
        return MappingProxyType(self.state.products)

    @property
    def first_nonfinite(self) -> tuple[int, str] | None:
        """The first training step, counted from 0, and the first site in it, that held NaN or infinity."""
        found = []
        for site in self.sites.values():
            if (step := site.first_nonfinite) is not None:
                if site.role in ("momentum", "storage"):
                    step = max(0, step - 1)  # State is counted in the step after it was stored.
                found.append((step, site.name))
        return min(found, key=lambda pair: pair[0], default=None)

    def report(self) -> str:
        """Tables of the products and of the sites, what is left in float, and what looks wrong."""
        state = self.state
        products, sites = list(state.products.values()), list(state.sites.values())
        return report(products, sites, list(state.left_in_float), self.first_nonfinite)

    def update_ranges(self, k: int) -> None:
        """Apply the range rule to the rates summed over `k` steps, and clear them."""
        check_integer("k", k, 1, 2**62)
        self.state.update_ranges(k)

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
        if self.state.calibration is not None:
            raise RuntimeError("this precision is being calibrated already")
        self.state.calibration = calibration = Calibration(self.sites, rule, restore)
        try:
            yield
            calibration.finish()
            self.state.was_calibrated = True
        except BaseException:
            calibration.abandon()
            raise
        finally:
            self.state.calibration = None
