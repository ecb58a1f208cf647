"""The layers as the page's overview lists them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from symfx import ops
from symfx.formats import Format
from symfx.formats.names import NAMES
from symfx.graph import TensorType, Variable, show_shape
from symfx.precision.products import ProductRecord
from symfx.precision.report import operand_formats, product_cells
from symfx.viewer.nodes import Item
from symfx.viewer.places import NO_LAYER, PARTS, Place, Places


def _short_name(format: Format) -> str:
    """The name by which `number_format` knows a format, such as "fp8", if it has one."""
    return next((name for name, named in NAMES.items() if named == format), str(format))


def _product_item(record: ProductRecord) -> Item:
    operands = " × ".join(operand_formats(record, _short_name))
    extras = [record.rotation, record.multiplier, record.accumulator]
    return {
        "kind": record.name.removeprefix(f"{record.layer}."),
        "summary": ", ".join([operands, *(str(extra) for extra in extras if extra)]),
        "isFloat": not any([record.a, record.b, *extras]),
        "cells": product_cells(record),
    }


def _connections(nodes: Sequence[Item]) -> Mapping[str, set[str]]:
    """For each layer, the others whose results it reads in the forward pass."""
    read = defaultdict(set)
    for node in (node for node in nodes if node["part"] == "forward"):
        for source in (nodes[x] for x in node["reads"] if isinstance(x, int)):
            if source["layer"] != node["layer"] and "leaf" not in source:
                read[node["layer"]].add(source["layer"])
    return read


def layer_items(
    places: Places,
    types: Mapping[Variable, TensorType],
    nodes: Sequence[Item],
    records: Iterable[ProductRecord],
    seconds: Mapping[Place, float],
) -> list[Item]:
    """A row for each layer. `types` are those of the forward graph, and `nodes` of the finished one."""
    results = {
        layer: types.get(node.outputs[0], node.outputs[0].type)
        for node, layer in places.products.items()
    }
    multiplying = {x for node, x in places.products.items() if isinstance(node.op, ops.Contraction)}
    products = defaultdict(list)
    for record in records:
        products[places.by_name[record.layer]].append(_product_item(record))
    connections = _connections(nodes)

    items: list[Item] = []
    for name in dict.fromkeys([*results, NO_LAYER]):
        result = results.get(name)
        item = {
            "name": name,
            "shape": show_shape(result.shape) if result else "",
            "products": products[name],
            "otherwise": (result.dtype if name in multiplying else "a lookup") if result else "",
            "reads": sorted(connections[name]),
            "seconds": [seconds.get(Place(name, part), 0) for part in PARTS],
        }
        items.append(item)
    is_used = any(node["layer"] == NO_LAYER for node in nodes) or any(items[-1]["seconds"])
    return items if is_used or len(items) == 1 else items[:-1]
