"""A model's integer codes and scales, with bit-exact test vectors."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from symfx import ops
from symfx.compile.functions import Function
from symfx.formats import Format
from symfx.graph.rewrite import leaves
from symfx.graph.shared import SharedVariable
from symfx.precision.site import site_of
from symfx.util.dtypes import Array
from symfx.util.files import unique_names, write_arrays

VERSION = 1


def _description(format: Any) -> Any:
    if not dataclasses.is_dataclass(format):
        return format.item() if isinstance(format, np.generic) else format
    fields = {f.name: _description(getattr(format, f.name)) for f in dataclasses.fields(format)}
    return {"type": type(format).__name__, **fields}


def export_codes(path: str | os.PathLike[str], function: Function, /, *args: Any) -> None:
    """Write an npz file of all that one call of `function` rounds. Nothing is updated.

    Each quantizer gives `NAME/codes` and `NAME/scale`. Beside them are `input/N`, `output/N`, the
    state before the call as `state/NAME`, and JSON that describes them in `@manifest`.
    """
    if not isinstance(function, Function):
        raise TypeError(f"export_codes needs a path and a compiled function, not {function!r}")
    graph = function.graph
    nodes = [node for node in graph.toposort() if isinstance(node.op, ops.Quantize)]
    if not nodes:
        raise ValueError("this function rounds nothing, so it has no codes: give it a precision")
    quantizers: list[Any] = [node.op for node in nodes]
    all_params = [op.runtime_params(node) for op, node in zip(quantizers, nodes, strict=True)]
    wanted = [
        x for node, params in zip(nodes, all_params, strict=True) for x in (*node.outputs, *params)
    ]
    values = iter(function.observe([*graph.outputs, *wanted], *args))

    arrays: dict[str, Array] = {f"input/{i}": x for i, x in enumerate(function.bind(*args))}
    arrays |= {f"output/{i}": next(values) for i in range(len(graph.outputs))}
    state = [x for x in leaves(graph.roots) if isinstance(x, SharedVariable)]
    state_names = unique_names([x.name or "unnamed" for x in state])
    arrays |= {f"state/{n}": x.get_value() for n, x in zip(state_names, state, strict=True)}
    described = []
    names = unique_names([op.site.name if op.site else "quantize" for op in quantizers])
    for name, node, op, params in zip(names, nodes, quantizers, all_params, strict=True):
        format: Format = op.format
        try:
            codes, scale = format.encode(next(values), *(next(values) for _ in params))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        arrays[f"{name}/codes"], arrays[f"{name}/scale"] = codes, np.asarray(scale, "float64")
        site = site_of(node)
        facts = {"role": site and site.role, "bits": site.bits if site else format.bits}
        described.append({"name": name, **facts, "format": _description(format)})
    accumulator = function.precision and _description(function.precision.accumulator)
    manifest = {"version": VERSION, "quantizers": described, "accumulator": accumulator}
    text = json.dumps(manifest, default=str).encode()
    write_arrays(Path(path), {"@manifest": np.frombuffer(text, "uint8"), **arrays})
