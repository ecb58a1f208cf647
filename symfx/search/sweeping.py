"""One trial for each of some values, with the results kept as they come."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from symfx.search.versioned import read_versioned
from symfx.search.workers import Where, Workers
from symfx.util import files

VERSION = 1
"""The version of the layout of a sweep's file."""


def sweep(
    trial: Callable[[Any], Any],
    values: Iterable[Any],
    executor: Where = None,
    path: str | os.PathLike[str] | None = None,
) -> list[Any]:
    """Compute `[trial(value) for value in values]`, with the trials running side by side.

    `executor` is any of `concurrent.futures`, the address of a Dask scheduler, or a number of local
    processes (by default, one for each GPU, or else for each core; 1 is this process). With a `path`,
    each result is saved there as JSON, under the `repr` of its value, and is not computed again.
    """
    values = list(values)
    keys = [repr(value) if path else str(i) for i, value in enumerate(values)]
    if len(set(keys)) < len(keys):
        raise ValueError("with a path, the values of a sweep must differ in their repr")
    results = _saved(Path(path)) if path else {}

    def save() -> None:
        if path:
            files.write_text(Path(path), files.to_json({"version": VERSION, "sweep": results}))

    save()  # A bad path fails now, before any work is done.
    missing = [i for i, key in enumerate(keys) if key not in results]
    with Workers(executor) as workers:
        for i, result in workers.run(trial, [values[i] for i in missing]):
            if path:  # A result must be the same whether it is new or was read back.
                result = json.loads(files.to_json(result))
            results[keys[missing[i]]] = result
            save()
    return [results[key] for key in keys]


def _saved(path: Path) -> dict[str, Any]:
    """The results in a sweep's file, or none if there is no file yet."""
    try:
        return read_versioned(path, "sweep", VERSION, lambda saved: dict(saved["sweep"]))
    except FileNotFoundError:
        return {}
