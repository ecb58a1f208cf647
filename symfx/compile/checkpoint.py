"""Saving and loading the state of functions.

A checkpoint is an npz file without pickles. Each shared variable is an array under its name, and
the array "@manifest" holds JSON: the format's version, each array's shape and dtype, each site's
format, and the caller's extra data.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from symfx import ops
from symfx.compile.functions import Function
from symfx.graph.rewrite import leaves
from symfx.graph.shared import History, SharedVariable, Transient, set_values
from symfx.precision.site import site_of
from symfx.util import files, untrusted
from symfx.util.dtypes import Array
from symfx.util.files import unique_names
from symfx.util.locking import LOCK

VERSION = 1
MANIFEST = "@manifest"

HEADER = 1 << 16
"""The most bytes that an array's header may take."""

MOST_HISTORY = 1 << 27
"""The most peaks that one delayed scale may remember."""

TUNING = ("initial_range", "max_overflow", "interval")
"""The fields of a format that may change between the runs that share a checkpoint."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another model."""


class ModelState:
    """The shared variables behind some functions, by key, and what describes them."""

    def __init__(self, sources: Any, exclude: Iterable[SharedVariable]) -> None:
        sources = list(sources) if isinstance(sources, (list, tuple)) else [sources]
        for source in sources:
            if not isinstance(source, (Function, SharedVariable)):
                raise TypeError(f"expected compiled functions or shared variables, not {source!r}")
        functions = [f for f in sources if isinstance(f, Function)]
        self.has_function = bool(functions)
        self.has_updates = any(
            not isinstance(x, Transient) for f in functions for x in f.graph.updates
        )
        found = list(sources)
        trained: set[object] = set()
        self.formats: dict[str, dict[str, Any]] = {}
        for f in functions:
            found += leaves([*f.graph.roots, *f.graph.updates])
            for request in ops.requests_in(f.input_graph.toposort()):
                trained.update(request.wrt)
            for site in filter(None, map(site_of, f.graph.toposort())):
                fields = _fields(site.format)
                self.formats[site.name] = {"format": type(site.format).__name__, **fields}

        # Variables with one name are told apart by the order in which they were made.
        variables = {x for x in found if isinstance(x, SharedVariable)}.difference(exclude)
        saved = [x for x in variables if not isinstance(x, Transient)]
        ordered = sorted(saved, key=lambda x: x.serial)
        keys = unique_names([x.name or "unnamed" for x in ordered])
        self.variables = dict(zip(keys, ordered, strict=True))
        self.arrays = {
            key: {"dtype": x.dtype, "shape": list(x.buffer.shape), "trained": x in trained}
            for key, x in self.variables.items()
        }

    def differences(self, manifest: dict[str, Any]) -> Iterator[str]:
        """Describe each way in which a checkpoint does not fit. Mismatches come before what is missing."""
        arrays, formats = manifest["arrays"], manifest["formats"]
        for key, own in self.arrays.items():
            if key in arrays and not _fits(self.variables[key], **arrays[key]):
                yield f"{key} is {_describe(arrays[key])} in the file, but {_describe(own)} here"
        for name in self.formats.keys() & formats.keys():
            for field, value in formats[name].items():
                if (here := self.formats[name].get(field)) != value:
                    yield f"site {name} has {field} {value!r} in the file, but {here!r} here"
                    break
        yield from (f"the file has no {key}" for key in self.arrays if key not in arrays)
        for key, entry in arrays.items():
            is_needed = self.has_updates or (self.has_function and entry["trained"])
            if key not in self.arrays and is_needed:
                yield f"the model has no {key}"


def _fields(format: Any) -> dict[str, Any]:
    """What a checkpoint holds of a format, as it reads when it has been through JSON."""
    fields = dataclasses.asdict(format) if dataclasses.is_dataclass(type(format)) else {}
    kept = {name: value for name, value in fields.items() if name not in TUNING}
    return dict(json.loads(files.to_json(kept)))


def _fits(x: SharedVariable, dtype: str, shape: Any, **_: Any) -> bool:
    """Whether an array of this dtype and shape may be loaded into `x`."""
    is_free = isinstance(x, History) and x.type.admits(tuple(shape))
    return dtype == x.dtype and (is_free or tuple(shape) == x.buffer.shape)


def _room(x: SharedVariable) -> int:
    """The most bytes that a value of `x` may take."""
    elements = MOST_HISTORY if isinstance(x, History) else math.prod(x.buffer.shape)
    return elements * np.dtype(x.dtype).itemsize


def _describe(entry: dict[str, Any]) -> str:
    return f"{entry['dtype']}{tuple(entry['shape'])}"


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
    with LOCK:
        state = ModelState(sources, exclude)
        manifest = dict(version=VERSION, arrays=state.arrays, formats=state.formats, extra=extra)
        arrays = {MANIFEST: np.frombuffer(files.to_json(manifest).encode(), "uint8")}
        arrays |= {key: x.get_value() for key, x in state.variables.items()}
    files.remove_drafts(Path(path))
    files.write_arrays(Path(path), arrays)


def load(path: str | os.PathLike[str], sources: Any, exclude: Iterable[SharedVariable] = ()) -> Any:
    """Set the state of `sources` from a checkpoint, on any device, and return its extra data.

    Functions that update anything need exactly the file's variables, and those that only infer
    need all its trained parameters. Shared variables alone take just their own values. If the file
    does not fit, `CheckpointError` names the difference and nothing changes.
    """
    with LOCK, _opened(path) as (archive, manifest):
        state = ModelState(sources, exclude)
        if differences := list(state.differences(manifest)):
            more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
            listed = "; ".join(differences[:3])
            raise CheckpointError(f"{path} belongs to another model: {listed}{more}")
        values = {x: _read(archive, key, _room(x)) for key, x in state.variables.items()}
        for x, value in values.items():
            if not _fits(x, value.dtype.name, value.shape):
                raise ValueError(f"{x} is not as the manifest describes it")
        extra = manifest["extra"]
        set_values(values)
        return extra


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
                if manifest["version"] != VERSION:
                    raise CheckpointError(
                        f"{path} has checkpoint version {manifest['version']}, and this symfx "
                        f"reads version {VERSION}"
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
