"""A model's integer codes and scales, with bit-exact test vectors."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from symfx import ops
from symfx.compile.functions import Function
from symfx.graph.rewrite import leaves
from symfx.graph.shared import SharedVariable
from symfx.precision.site import site_of
from symfx.util.dtypes import Array
from symfx.util.files import unique_names, write_arrays

VERSION = 1
"""The version of the layout of the file."""


def _description(value: object) -> object:
    """Describe a format or an accumulator for JSON: a dataclass becomes its type and its fields."""
    if isinstance(value, np.generic):
        return value.item()
    if not dataclasses.is_dataclass(value):
        return value
    description: dict[str, object] = {"type": type(value).__name__}
    for field in dataclasses.fields(value):
        description[field.name] = _description(getattr(value, field.name))
    return description


def export_codes(path: str | os.PathLike[str], function: Function, /, *args: Any) -> None:
    """Write an npz file of all that one call of `function` rounds. Nothing is updated.

    Each quantizer gives `NAME/codes` and `NAME/scale`. Beside them are `input/N`, `output/N`, the
    state before the call as `state/NAME`, and JSON that describes them in `@manifest`.
    """
    if not isinstance(function, Function):
        raise TypeError(f"export_codes needs a path and a compiled function, not {function!r}")
    graph = function.graph
    quantizers = {node: node.op for node in graph.toposort() if isinstance(node.op, ops.Quantize)}
    if not quantizers:
        raise ValueError("this function rounds nothing, so it has no codes: give it a precision")
    # Each quantizer needs its result and its format's run-time parameters.
    needed = {node: [*node.outputs, *op.runtime_params(node)] for node, op in quantizers.items()}
    observed = [*graph.outputs, *itertools.chain.from_iterable(needed.values())]
    values = dict(zip(observed, function.observe(observed, *args), strict=True))

    arrays: dict[str, Array] = {f"input/{i}": x for i, x in enumerate(function.bind(*args))}
    arrays |= {f"output/{i}": values[y] for i, y in enumerate(graph.outputs)}
    state = [x for x in leaves(graph.roots) if isinstance(x, SharedVariable)]
    state_names = unique_names([x.name or "unnamed" for x in state])
    arrays |= {f"state/{name}": x.get_value() for name, x in zip(state_names, state, strict=True)}

    described = []
    names = unique_names([op.site.name if op.site else "quantize" for op in quantizers.values()])
    for name, (node, op) in zip(names, quantizers.items(), strict=True):
        format = op.format
        assert format is not None
        try:
            codes, scale = format.encode(*(values[x] for x in needed[node]))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        arrays[f"{name}/codes"] = codes
        arrays[f"{name}/scale"] = np.asarray(scale, "float64")
        site = site_of(node)
        description = _description(format)
        if op.edge is not None and isinstance(description, dict) and "axis" in description:
            description["axis"] = op.edge.axes[0]  # Blocks follow the product's sum.
        described.append(
            {
                "name": name,
                "role": site.role if site else None,
                "bits": site.bits if site else format.bits,
                "format": description,
            }
        )
    accumulator = _description(function.precision.accumulator) if function.precision else None
    manifest = {"version": VERSION, "quantizers": described, "accumulator": accumulator}
    text = json.dumps(manifest, default=str).encode()
    write_arrays(Path(path), {"@manifest": np.frombuffer(text, "uint8"), **arrays})
