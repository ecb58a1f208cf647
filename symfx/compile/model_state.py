"""The shared variables behind some functions, and how they correspond to a checkpoint's arrays."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

from symfx import ops
from symfx.compile.compilation import Compilation
from symfx.graph import Variable
from symfx.graph.rewrite import leaves
from symfx.graph.shared import History, SharedVariable, Transient
from symfx.precision.keys import Anchor
from symfx.precision.site import Site
from symfx.util import files

TUNING = ("initial_range", "max_overflow", "interval")
"""The fields of a format that may change between the runs that share a checkpoint."""

SITE_STATE = re.compile(
    r"(.+?)\.(range|bits|over|over_half|pending|steps|peak|first_overflow|first_nonfinite"
    r"|history(\.\w+)?)(#\d+of\d+)?"
)
"""The names of a site's variables, which start with its own."""


class ModelState:
    """The shared variables behind some compiled functions and variables, by key, and their sites."""

    def __init__(
        self,
        compilations: Sequence[Compilation],
        variables: Sequence[SharedVariable],
        exclude: Iterable[SharedVariable],
    ) -> None:
        self.compilations = compilations
        graphs = [each.graph for each in compilations]
        self.has_updates = any(not isinstance(x, Transient) for g in graphs for x in g.updates)
        read = [x for graph in graphs for x in leaves([*graph.roots, *graph.updates])]
        found = {x for x in (*variables, *read) if isinstance(x, SharedVariable)}
        saved = [x for x in found.difference(exclude) if not isinstance(x, Transient)]

        # Variables with one name are told apart by the order in which they were made.
        ordered = sorted(saved, key=lambda x: x.serial)
        keys = files.unique_names([x.name or "unnamed" for x in ordered])
        self.variables = dict(zip(keys, ordered, strict=True))
        self._keys: dict[Variable, str] = dict(zip(ordered, keys, strict=True))

        used = [site for each in compilations for site in each.rounding.used_sites.values()]
        self.formats = {site.name: _description(site.format) for site in used}
        self.owners: dict[SharedVariable, Site] = {}
        """The site that each range, width, counter and history is named after."""
        self.anchors: dict[str, list[str]] = {}
        for each in compilations:
            self._note_sites(each)

    def _note_sites(self, compilation: Compilation) -> None:
        draft = compilation.rounding.draft
        for site in draft.known_sites.values():
            new = [x for (owner, _), x in draft.new_histories.items() if owner is site]
            stats = [site.stats.range, *site.stats.statistics]
            for x in (*site.runtime_params, *stats, *site.histories.values(), *new):
                if x in self._keys and (x.name or "").startswith(f"{site.name}."):
                    self.owners[x] = site
                    anchors = map(self._spelled, draft.anchors.get(site.name, ()))
                    known = self.anchors.get(site.name, [])
                    self.anchors[site.name] = sorted({*known, *filter(None, anchors)})

    def _spelled(self, anchor: Anchor) -> str | None:
        """An anchor as a file holds it, if the file has its variables."""
        if not all(x in self._keys for x in anchor.variables):
            return None
        return f"{' '.join(sorted(self._keys[x] for x in anchor.variables))}: {anchor.what}"

    def arrays(self) -> dict[str, dict[str, Any]]:
        """What a manifest says of each variable.

        "trained" says that gradients are taken for it, and "buffer" that a precision knows that
        they are not.
        """
        all_facts = [each.rounding.draft.facts for each in self.compilations if each.precision]
        nodes = [node for each in self.compilations for node in each.given.toposort()]
        trained = {x for request in ops.requests_in(nodes) for x in request.wrt}
        trained.update(x for facts in all_facts for x in facts.trained)
        described = {}
        for key, x in self.variables.items():
            described[key] = {
                "dtype": x.dtype,
                "shape": list(x.buffer.shape),
                "trained": x in trained,
            }
            if all_facts:
                described[key]["buffer"] = any(facts.is_untrained(x) for facts in all_facts)
        return described


def _description(format: Any) -> dict[str, Any]:
    """What a checkpoint holds of a format, as it reads when it has been through JSON."""
    fields = dataclasses.asdict(format) if dataclasses.is_dataclass(type(format)) else {}
    kept = {name: value for name, value in fields.items() if name not in TUNING}
    return {"format": type(format).__name__, **json.loads(files.to_json(kept))}


def fits(x: SharedVariable, dtype: str, shape: Any, **_: Any) -> bool:
    """Whether an array of this dtype and shape may be loaded into `x`.

    Version 1 holds the optimiser's state and the scales' histories of float16 tensors in float16.
    """
    if (dtype, x.dtype) == ("float16", "float32"):
        dtype = x.dtype
    is_free = isinstance(x, History) and x.type.admits(tuple(shape))
    return dtype == x.dtype and (is_free or tuple(shape) == x.buffer.shape)


class Correspondence:
    """Finds the array of a checkpoint for each variable of a model, and what is left on both sides."""

    def __init__(self, state: ModelState, manifest: Mapping[str, Any]) -> None:
        self.state = state
        self.arrays = arrays = manifest["arrays"]
        self.names = _matched_sites(state.anchors, manifest.get("anchors"))
        """For each site of the model, its name in the file."""
        self.other_formats = dict(self._other_formats(manifest["formats"]))
        """The sites that have another format in the file, each with the first difference."""

        self.keys: dict[SharedVariable, str] = {}
        self.missing: list[str] = []
        for key, x in state.variables.items():
            if (in_file := self._key_in_file(key, x)) in arrays:
                self.keys[x] = in_file
            else:
                self.missing.append(key)
        taken = set(self.keys.values())
        self.unused = [key for key in arrays if key not in taken]

    def _other_formats(self, formats: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name, own in self.state.formats.items():
            for field, value in formats.get(self.names.get(name, ""), {}).items():
                if (here := own.get(field)) != value:
                    yield name, f"site {name} has {field} {value!r} in the file, but {here!r} here"
                    break

    def _key_in_file(self, key: str, x: SharedVariable) -> str:
        """The key of a variable's array. It is empty if there can be none."""
        if (site := self.state.owners.get(x)) is None:
            return key
        if site.name not in self.names or site.name in self.other_formats:
            return ""
        here, there = (quote(name, safe="") for name in (site.name, self.names[site.name]))
        return there + key.removeprefix(here)

    def misfits(self) -> Iterator[str]:
        """Describe each array whose dtype or shape is not its variable's."""
        for x, key in self.keys.items():
            if not fits(x, **(entry := self.arrays[key])):
                there = f"{entry['dtype']}{tuple(entry['shape'])}"
                yield f"{key} is {there} in the file, but {x.dtype}{x.buffer.shape} here"

    def needed(self) -> list[str]:
        """The unused arrays that the model should have: all if it updates, else the trained ones."""
        state = self.state
        if state.has_updates:
            return self.unused
        return [key for key in self.unused if state.compilations and self.arrays[key]["trained"]]


def site_in(key: str) -> str | None:
    """The site whose range, width, counter or history has this key, if it is one of those."""
    match = SITE_STATE.fullmatch(unquote(key))
    return match[1] if match else None


def _matched_sites(
    here: Mapping[str, Sequence[str]], there: Mapping[str, Sequence[str]] | None
) -> dict[str, str]:
    """Pair the sites that have the most anchors in common. Those without any go by their names."""
    if there is None:  # Version 1 has no anchors.
        return {name: name for name in here}
    holders: dict[str, list[str]] = {}
    for name, anchors in there.items():
        for anchor in anchors:
            holders.setdefault(anchor, []).append(name)
    pairs = [(name, other) for name in here for a in here[name] for other in holders.get(a, ())]
    pairs += [(name, name) for name in here if name in there and not (here[name] and there[name])]

    def likeness(pair: tuple[str, str]) -> tuple[int, bool]:
        name, other = pair
        return len({*here[name]} & {*there[other]}), name == other

    found: dict[str, str] = {}
    taken = set()
    for name, other in sorted(pairs, key=likeness, reverse=True):
        if name not in found and other not in taken:
            found[name] = other
            taken.add(other)
    return found
