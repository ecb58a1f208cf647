"""A model's integer codes and scales, with bit-exact test vectors."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from symfx import ops
from symfx.compile.functions import Function
from symfx.formats import Block
from symfx.graph import Apply
from symfx.graph.rewrite import Graph, leaves
from symfx.graph.shared import SharedVariable
from symfx.passes.scales import block_scales
from symfx.precision.flow import behind_views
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


def _products(function: Function) -> list[tuple[ops.NamedProduct | None, Apply]]:
    """Each product of `function.graph`, with the op that it had while it still knew its layer."""

    def nodes(graph: Graph) -> list[Apply]:
        kinds = (ops.Contraction, ops.Accumulated, ops.UnroundedDot)
        return [node for node in graph.toposort() if isinstance(node.op, kinds)]

    # The passes in between neither add products nor reorder them.
    pairs = zip(nodes(function.compilation.differentiated), nodes(function.graph), strict=True)
    return [(old.op if isinstance(old.op, ops.NamedProduct) else None, new) for old, new in pairs]


def _compact_scales(node: Apply, format: Block, scales: Sequence[Array]) -> dict[str, Array]:
    """One scale for each tile, and the tensor's if there is one. `scales` has one for each element."""
    assert isinstance(node.op, ops.Quantize)
    ndim = max(node.inputs[0].ndim, 1)  # Loops add axes before these.
    layout = block_scales(node.op.edge, format.scales[-1], ndim)
    compact = np.atleast_1d(scales[-1])
    places = np.arange(compact.shape[layout.axis - ndim]).reshape(layout.groups, -1)
    compact = compact.take(places[:, :: format.block].ravel(), layout.axis - ndim)
    if layout.across is not None:
        rows = range(0, compact.shape[layout.across - ndim], format.rows)
        compact = compact.take(rows, layout.across - ndim)
    found = {"block_scales": format.scale_codes(compact)}
    if format.tensor_scale:
        found["tensor_scale"] = np.asarray(format.factors(*scales)[-1]).squeeze()
    return found


def export_codes(path: str | os.PathLike[str], function: Function, /, *args: Any) -> None:
    """Write an npz file of all that one call of `function` rounds. Nothing is updated.

    Each quantizer gives `NAME/codes` and `NAME/scale`, and in a block format also `NAME/block_scales`,
    with one for each block. Each product gives `NAME/sums`. Beside them are `input/N`, `output/N`,
    the state before the call as `state/NAME`, and JSON that describes them in `@manifest`.
    """
    if not isinstance(function, Function):
        raise TypeError(f"export_codes needs a path and a compiled function, not {function!r}")
    graph = function.graph
    quantizers = {node: node.op for node in graph.toposort() if isinstance(node.op, ops.Quantize)}
    if not quantizers:
        raise ValueError("this function rounds nothing, so it has no codes: give it a precision")
    # Each quantizer needs its result and its format's run-time parameters.
    needed = {node: [*node.outputs, *op.runtime_params(node)] for node, op in quantizers.items()}
    products = _products(function)
    observed = [*graph.outputs, *itertools.chain.from_iterable(needed.values())]
    observed += [node.outputs[0] for _, node in products]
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
            rounded, *params = (values[x] for x in needed[node])
            codes, scale = format.encode(rounded, *params)
            if isinstance(format, Block):
                compact = _compact_scales(node, format, params)
                arrays |= {f"{name}/{key}": x for key, x in compact.items()}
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

    listed = []
    name_of = {node.outputs[0]: name for node, name in zip(quantizers, names, strict=True)}
    records = function.precision.products if function.precision else {}
    keys = unique_names([op.name if op else "product" for op, _ in products])
    for key, (named, node) in zip(keys, products, strict=True):
        arrays[f"{key}/sums"] = values[node.outputs[0]]
        a, b = (node.inputs[i] for i in (named.positions if named else (0, 1)))
        record = records.get(named.name) if named else None
        datapath = node.op if isinstance(node.op, ops.Accumulated) else record
        listed.append(
            {
                "name": key,
                "op": str(named.product if named else getattr(node.op, "product", node.op)),
                "a": name_of.get(behind_views(a)),
                "b": name_of.get(behind_views(b)),
                "accumulator": _description(datapath and datapath.accumulator),
                "multiplier": datapath and datapath.multiplier,
                "rotation": _description(record and record.rotation),
            }
        )
    manifest["products"] = listed
    text = json.dumps(manifest, default=str).encode()
    write_arrays(Path(path), {"@manifest": np.frombuffer(text, "uint8"), **arrays})
