"""Saving and loading the state of functions.

A checkpoint is an npz file without pickles. Each shared variable is an array under its name, and
the array "@manifest" holds JSON: the format's version, each array's shape and dtype, each site's
format, and the caller's extra data. Version 2 adds each site's anchors, and which arrays are buffers.
"""

from __future__ import annotations

import json
import math
import os
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from symfx.compile.compilation import Revision
from symfx.compile.functions import Function
from symfx.compile.model_state import Correspondence, ModelState, fits, site_in
from symfx.graph.shared import History, SharedVariable, set_values
from symfx.util import files, untrusted
from symfx.util.dtypes import Array
from symfx.util.locking import LOCK, DeferredHandlers

VERSION = 2
MANIFEST = "@manifest"

HEADER = 1 << 16
"""The most bytes that an array's header may take."""

MOST_HISTORY = 1 << 27
"""The most peaks that one delayed scale may remember."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another model."""


class CheckpointWarning(UserWarning):
    """A checkpoint was loaded in part. The message says what was left fresh, and what was unused."""


def _split(sources: Any) -> tuple[list[Function], list[SharedVariable]]:
    """The functions and the shared variables that a caller has given."""
    sources = list(sources) if isinstance(sources, (list, tuple)) else [sources]
    for source in sources:
        if not isinstance(source, (Function, SharedVariable)):
            raise TypeError(f"expected compiled functions or shared variables, not {source!r}")
    functions = [f for f in sources if isinstance(f, Function)]
    return functions, [x for x in sources if isinstance(x, SharedVariable)]


def _room(x: SharedVariable) -> int:
    """The most bytes that a value of `x` may take."""
    elements = MOST_HISTORY if isinstance(x, History) else math.prod(x.buffer.shape)
    return elements * np.dtype(x.dtype).itemsize


def save(
    path: str | os.PathLike[str],
    sources: Any,
    extra: Any = None,
    exclude: Iterable[SharedVariable] = (),
) -> None:
    """Write every shared variable that `sources` read or update, atomically.

    `sources` is a function, a shared variable or a list of them. That covers parameters, momenta,
    ranges, counters and random state. `exclude` leaves variables out, such as a data set. `extra`
    is anything that JSON can hold, and `load` returns it.
    """
    with LOCK, DeferredHandlers():
        functions, variables = _split(sources)
        state = ModelState([f.compilation for f in functions], variables, exclude)
        manifest = {
            "version": VERSION,
            "arrays": state.arrays(),
            "formats": state.formats,
            "anchors": state.anchors,
            "extra": extra,
        }
        arrays = {MANIFEST: np.frombuffer(files.to_json(manifest).encode(), "uint8")}
        arrays |= {key: x.get_value() for key, x in state.variables.items()}
    files.remove_drafts(Path(path))
    files.write_arrays(Path(path), arrays)


def load(
    path: str | os.PathLike[str],
    sources: Any,
    exclude: Iterable[SharedVariable] = (),
    strict: bool = True,
) -> Any:
    """Set the state of `sources` from a checkpoint, on any device, and return its extra data.

    Functions that update anything need exactly the file's variables, and those that only infer
    need all its trained parameters. Shared variables alone take just their own values. If the file
    does not fit, `CheckpointError` names the difference and nothing changes.

    Unless `strict`, whatever fits is loaded, and a `CheckpointWarning` names the rest. That starts
    a quantized run from a float one, or the reverse. A variable of another shape is still an error.
    """
    functions, variables = _split(sources)
    exclude = list(exclude)
    with LOCK:
        with _opened(path) as (archive, manifest):
            state = ModelState([f.compilation for f in functions], variables, exclude)
            revisions = _learning_from(manifest, state)
            revised = {f: new for each in revisions for f, new in each.compilations.items()}
            state = ModelState(
                [revised.get(f, f.compilation) for f in functions], variables, exclude
            )

            found = Correspondence(state, manifest)
            is_migrated = strict and manifest["version"] == 1 and _differs_in_sites(found, manifest)
            _check(path, found, strict and not is_migrated)
            values = {x: _read(archive, key, _room(x)) for x, key in found.keys.items()}
            for x, value in values.items():
                if not fits(x, value.dtype.name, value.shape):
                    raise ValueError(f"{x} is not as the manifest describes it")
            extra = manifest["extra"]

        if is_migrated:
            values |= _ranges_for_new_storage(state, values)
        _warn_of_rest(path, found.missing, found.needed() if strict else found.unused, is_migrated)
        for revision in revisions:
            revision.commit()
        set_values(values)
        for x in values.keys() & state.owners.keys():
            state.owners[x].stats.is_fitted = True
        return extra


def _learning_from(manifest: dict[str, Any], state: ModelState) -> list[Revision]:
    """Tell each precision that has seen no training which variables the saved run trained.

    A program that only predicts then rounds where that run did.
    """
    arrays = manifest["arrays"]
    entries = {x: arrays[key] for key, x in state.variables.items() if key in arrays}
    trained = [x for x, entry in entries.items() if entry["trained"]]
    buffers = [x for x, entry in entries.items() if entry.get("buffer", not entry["trained"])]
    revisions = []
    for precision in dict.fromkeys(each.precision for each in state.compilations):
        if trained and precision is not None and not precision.state.facts.trained:
            revision = Revision(precision)
            revision.draft.learn(revision.draft.facts.plus(trained, buffers))
            revision.revise_earlier_functions()
            revisions.append(revision)
    return revisions


def _differs_in_sites(found: Correspondence, manifest: dict[str, Any]) -> bool:
    """Whether a file and a model both have sites, and differ only in which ones they have."""
    rest = [*found.missing, *found.needed()]
    is_of_sites = all(site_in(key) or key == "rounding" for key in rest)
    both_round = bool(manifest["formats"] and found.state.formats)
    return both_round and bool(rest) and is_of_sites and not found.other_formats


def _check(path: str | os.PathLike[str], found: Correspondence, strict: bool) -> None:
    """Raise if the file does not fit. Mismatches come before what is missing."""
    differences = list(found.misfits())
    hint = ""
    if strict:
        if not differences:
            hint = (
                ". To load what fits, as from a float run into a quantized one, pass strict=False"
            )
        differences += found.other_formats.values()
        differences += [f"the file has no {key}" for key in found.missing]
        differences += [f"the model has no {key}" for key in found.needed()]
    elif found.missing and not found.keys:
        differences.append("it has none of this one's variables")
    if differences:
        listed = _listed(differences, "; ", most=3)
        raise CheckpointError(f"{path} belongs to another model: {listed}{hint}")


def _ranges_for_new_storage(
    state: ModelState, values: dict[SharedVariable, Array]
) -> dict[SharedVariable, Array]:
    """Cover each value that version 1 stored in float, lest its first update be ruined."""
    ranges = {}
    for compilation in state.compilations:
        for site, x in compilation.rounding.sites.stored.items():
            if site.stats.rule and site.stats.range not in values and x in values:
                if (covering := site.covering_range(abs(values[x]).max(initial=0))) is not None:
                    ranges[site.stats.range] = np.array(covering, "int32")
    return ranges


def _warn_of_rest(
    path: str | os.PathLike[str], fresh: list[str], unused: list[str], is_migrated: bool
) -> None:
    """Name what was not loaded. A site stands for all its variables."""

    def names(keys: list[str]) -> str:
        sites = [f"site {site}" for site in map(site_in, keys) if site]
        variables = [unquote(key) for key in keys if not site_in(key)]
        return _listed([*variables, *dict.fromkeys(sites)], ", ", most=40)

    if not fresh and not unused:
        return
    parts = [f"{path} was loaded in part."]
    if is_migrated:
        parts = [f"{path} is from symfx 0.1.0, which placed this model's sites differently."]
    if fresh:
        parts.append(f"Left fresh: {names(fresh)}.")
    if unused:
        parts.append(f"Unused: {names(unused)}.")
    warnings.warn(" ".join(parts), CheckpointWarning, stacklevel=3)


def _listed(items: Sequence[str], separator: str, most: int) -> str:
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *more])


def read_extra(path: str | os.PathLike[str]) -> Any:
    """Return the extra data of a checkpoint, without loading anything."""
    with _opened(path) as (_, manifest):
        return manifest["extra"]


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """Open the archive, and read its manifest.

    Damage can raise almost anything, so any error in the block is blamed on it.
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if f"{MANIFEST}.npy" not in archive.namelist():
                    raise CheckpointError(f"{path} is not a symfx checkpoint: it has no manifest")
                manifest = json.loads(_read(archive, MANIFEST, untrusted.MOST_JSON).tobytes())
                if manifest["version"] not in (1, VERSION):
                    raise CheckpointError(
                        f"{path} has checkpoint version {manifest['version']}, and this symfx "
                        f"reads versions up to {VERSION}"
                    )
                yield archive, manifest
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"{path} is damaged, or is not a checkpoint: {error}") from error


def _read(archive: zipfile.ZipFile, key: str, size: int) -> Array:
    """Read an array of at most `size` bytes."""
    if (array := untrusted.read_array(archive, f"{key}.npy", size + HEADER)) is None:
        raise ValueError(f"{key} holds Python objects")
    return array
