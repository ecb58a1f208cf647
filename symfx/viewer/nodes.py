"""The nodes of the graph after each pass, as the page lists them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from symfx import ops
from symfx.graph import Apply, Constant, TensorType, Variable, toposort
from symfx.graph.origin import Lineage
from symfx.graph.rewrite import Graph, shown_inputs, value_inputs
from symfx.precision.site import site_of
from symfx.viewer.places import COUNTERS, NO_LAYER, Place, ancestry

Item = dict[str, Any]
"""Something that the page shows, as JSON: a node, a layer, a kernel or a site."""

PRODUCTS = (ops.Contraction, ops.Accumulated, ops.OrderedProduct)


def kind_of(node: Apply) -> str:
    """The class by which the page colours a node."""
    if isinstance(node.op, ops.Quantize):
        return "quantize"
    if isinstance(node.op, COUNTERS):
        return "overflow"
    return "product" if isinstance(node.op, PRODUCTS) else "op"


def _is_kept(node: Apply, earlier: Collection[Lineage]) -> bool:
    """Whether a node is one of the earlier ones, or a copy of one on other inputs."""
    for lineage in ancestry(node):
        if lineage in earlier:
            return True
        if lineage.relation != "copy":
            break
    return False


def _computing(graph: Graph) -> list[Apply]:
    """The nodes whose values matter, and not only their shapes."""
    valued = set(graph.roots)
    nodes = toposort(graph.roots, follow=shown_inputs)
    for node in reversed(nodes):
        if valued.intersection(node.outputs):
            valued.update(value_inputs(node))
    return [node for node in nodes if valued.intersection(node.outputs)]


class NodeList:
    """The rows of one graph, each after those that it reads.

    A row `reads` the numbers of other rows. Constants and scalars of the state have no rows, and
    are named there instead. Arithmetic on shapes is left out.

    `earlier` has the nodes before this pass, and `names` the names that products had in earlier ones.
    """

    def __init__(
        self,
        graph: Graph,
        places: Mapping[Apply, Place],
        types: Mapping[Variable, TensorType],
        earlier: Collection[Lineage] | None,
        kernels: Mapping[Lineage, Collection[int]],
        names: Mapping[Lineage, str],
    ) -> None:
        self.items: list[Item] = []
        self._types = types
        self._inputs = {*graph.inputs, *(key for key, _ in graph.givens)}
        self._numbers: dict[Variable, int] = {}
        self._loops: dict[Variable, int] = {}
        for node in _computing(graph):
            if (item := self._add_node(node, places[node])) is None:
                continue
            if earlier is not None and not _is_kept(node, earlier):
                item["added"] = True
            if item["kind"] == "product" and not isinstance(node.op, ops.NamedProduct):
                item["product"] = next((names[x] for x in ancestry(node) if x in names), "")
            if node.lineage in kernels:
                item["kernels"] = sorted(kernels[node.lineage])
        for position, y in enumerate(graph.outputs):
            place = places[y.owner] if y.owner else Place(None, "forward")
            self._add_result(f"output {position}", "input", y, place)
        for target, y in graph.updates.items():
            layer, part = places[y.owner] if y.owner else (None, "update")
            if target.ndim or part != "counters":
                self._add_result(f"new {target}", "state", y, Place(layer, "update"))

    def _add(self, label: str, kind: str, place: Place, values: Sequence[Variable]) -> Item:
        item = {
            "label": label,
            "kind": kind,
            "layer": place.layer or NO_LAYER,
            "part": place.part,
            "type": ", ".join(str(self._types.get(y, y.type)) for y in values),
            "reads": [],
        }
        self.items.append(item)
        return item

    def _read(self, variables: Sequence[Variable], place: Place) -> list[int | str]:
        """The number or the name of each variable. An input or a tensor of the state gets a row."""
        reads: list[int | str] = []
        for x in variables:
            is_state = x not in self._inputs
            if x.owner is None and x not in self._numbers:
                if isinstance(x, Constant) or (is_state and not x.ndim):
                    reads.append(repr(x))
                    continue
                self._numbers[x] = len(self.items)
                self._add(str(x), "state" if is_state else "input", place, [x])["leaf"] = True
            if x in self._numbers:
                reads.append(self._numbers[x])
        return reads

    def _add_node(self, node: Apply, place: Place) -> Item | None:
        valued = set(value_inputs(node))
        read = [x for x in shown_inputs(node) if x in valued]
        is_fixed = all(
            isinstance(x, Constant) or (x.owner and x not in self._numbers) for x in read
        )
        if is_fixed and node.outputs[0].dtype == "int64":
            return None
        reads = self._read(read, place)
        self._numbers.update(dict.fromkeys(node.outputs, len(self.items)))
        names = "".join(f" → {y.name}" for y in node.outputs if y.name)
        item = self._add(f"{node.op}{names}", kind_of(node), place, node.outputs)
        item.update(reads=reads, origin=str(node.origin))
        if site := site_of(node):
            item["site"] = site.name
        if steps := node.outputs[0].loops:
            numbers = [self._loops.setdefault(step, len(self._loops) + 1) for step in steps]
            item["loop"] = max(numbers)
        return item

    def _add_result(self, label: str, kind: str, y: Variable, place: Place) -> None:
        reads = self._read([y], place)
        self._add(label, kind, place, [y])["reads"] = reads
