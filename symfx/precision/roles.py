"""Finding the roles of a forward graph: weights, biases, pre-activations and activations.

Names come from parameters, never from the order of nodes, so that training and inference share
sites although dropout makes their graphs differ.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import value_inputs
from symfx.graph.shared import SharedVariable
from symfx.precision.flow import Flow, Provenance, Use, is_float_carry, is_view
from symfx.util.dtypes import FLOATS


class SiteKey(NamedTuple):
    """The name and the role of a site."""

    name: str
    role: str


@dataclass(eq=False)
class LinearLayer:
    """A product, or a sum of products, with its biases and max pooling."""

    end: Variable
    weights: list[str]
    products: list[Apply]
    name: str = ""
    is_last: bool = True
    unpooled: Variable | None = None


class RoleAnalysis:
    """Finds the layers of a forward graph, and the role of each tensor in them.

    `is_data` says whether a shared variable that may be either is data rather than a weight.
    """

    def __init__(
        self,
        flow: Flow,
        name_of: Callable[[SharedVariable], str],
        is_data: Callable[[Any], bool],
        differentiated: Collection[Variable],
        differentiates: bool,
    ) -> None:
        self.flow, self.name_of, self.is_data = flow, name_of, is_data
        self.parameters: dict[SharedVariable, str] = {}  # "weight" or "bias"
        self.data: set[Any] = set()
        self.uses: dict[Use, SharedVariable] = {}  # where a parameter is rounded
        self.inputs: dict[Use, SiteKey] = {}
        self.values: dict[Variable, SiteKey] = {}
        self.unrounded: dict[Variable, list[Apply]] = {}  # readers that skip a value's site
        self.pooled: set[Variable] = set()  # values that borrow the site from before pooling
        self.marked: set[Variable] = set()  # values that a mark names
        self._taken: Counter[str] = Counter()
        self._weights: set[Use] = set()

        self._layers = layers = self._find_layers()
        self._learned = {x for x in flow.parametric if x.owner is None} - self.data
        for node in flow.nodes:  # rows that are looked up in a data set are data too
            if self._learned.intersection(value_inputs(node)) or is_float_carry(node.outputs[0]):
                self._learned.update(node.outputs)
        self._name_layers(layers)
        for layer in layers:
            y = flow.nonlinearity(layer.end) if layer.name and layer.is_last else None
            if y is not None:
                # A rounded probability may be 0, so no logarithm reads one.
                logs = [node for node in flow.readers[y] if flow.leads_to_log(node)]
                if not (logs and y in differentiated):
                    self._add(y, layer.name, "activation")
                    self.unrounded[y] = logs
        self._apply_marks()
        for layer in layers if differentiates else ():
            if layer.name and layer.unpooled is not None:
                self.values[layer.unpooled] = self.values[layer.end]
                self.pooled.add(layer.end)

    def _parameter(self, source: Provenance, role: str) -> str:
        assert isinstance(source.variable, SharedVariable)
        self.parameters.setdefault(source.variable, role)
        if not source.marked:
            self.uses[source.edge] = source.variable
        return self.name_of(source.variable)

    def _bias(self, node: Apply, position: int) -> bool:
        """Whether an input of a sum is a parameter, which is then noted as a bias."""
        return bool([self._parameter(s, "bias") for s in self.flow.parameters((node, position))])

    def _weights_of(self, node: Apply) -> list[str]:
        sides = range(1 + isinstance(node.op, ops.Contraction))
        shared = {i: own for i in sides if (own := self.flow.parameters((node, i)))}
        if len(shared) == len(sides):
            data = [i for i, own in shared.items() if all(self.is_data(s.variable) for s in own)]
            if len(data) == 1:
                self.data.update(source.variable for source in shared.pop(data[0]))
        self._weights.update((node, i) for i in shared)
        return [self._parameter(source, "weight") for own in shared.values() for source in own]

    def _find_layers(self) -> list[LinearLayer]:
        layers: dict[LinearLayer, None] = {}
        linear: dict[Variable, LinearLayer] = {}  # a layer's end, and views of it
        ends: dict[Variable, Variable] = {}
        summed: set[Variable] = set()  # pooled in a way that leaves the layer's range
        for node in self.flow.nodes:
            y = node.outputs[0]
            if y in self.flow.backward or y.dtype not in FLOATS:
                continue
            is_lookup = isinstance(node.op, ops.Subtensor) and node.op.gathers
            if isinstance(node.op, ops.Contraction) or is_lookup:
                weights = self._weights_of(node)
                if weights or not is_lookup:
                    linear[y], ends[y] = LinearLayer(y, weights, [node]), y
                    layers[linear[y]] = None
            elif is_view(node) and node.inputs[0] in linear:
                if isinstance(node.op, ops.Subtensor) and self.flow.readers[node.inputs[0]][1:]:
                    continue  # one of several parts, such as a gate: the layer ends before it
                linear[y], ends[y] = linear[node.inputs[0]], ends[node.inputs[0]]
            elif isinstance(node.op, ops.Pool) and (layer := linear.get(x := node.inputs[0])):
                alone = all(len(self.flow.readers[z]) == 1 for z in (x, ends[x]))
                if node.op.kind == "max" and layer.end is ends[x] and alone:
                    layer.unpooled = layer.end if layer.unpooled is None else layer.unpooled
                    linear[y], ends[y], layer.end = layer, y, y
                else:
                    summed.add(y)
            elif summed.intersection(node.inputs):
                if is_view(node) or self.flow.scaled_input(node) is not None:
                    summed.add(y)
                elif node.op in (ops.add, ops.sub):
                    self._bias(node, int(node.inputs[0] in summed))
            elif node.op in (ops.add, ops.sub):
                parts = [linear.get(x) for x in node.inputs]
                found = [
                    p for p, x in zip(parts, node.inputs, strict=True) if p and p.end is ends[x]
                ]
                alone = all(len(self.flow.readers[x]) == 1 for x in node.inputs)
                if len(set(found)) == 2 and alone and all(p.unpooled is None for p in found):
                    found[0].weights += found[1].weights
                    found[0].products += found[1].products
                    del layers[found[1]]
                elif not (found and None in parts and self._bias(node, parts.index(None))):
                    continue
                linear[y], ends[y], found[0].end = found[0], y, y
        return list(layers)

    def _name_layers(self, layers: list[LinearLayer]) -> None:
        """Name each layer, and the values that its products read."""
        by_end = {layer.end: layer for layer in layers}
        nearest: dict[
            Variable, tuple[int, frozenset[LinearLayer]]
        ] = {}  # the deepest layers upstream

        def upstream(variables: list[Variable]) -> tuple[int, frozenset[LinearLayer]]:
            found = [nearest[x] for x in variables if x in nearest]
            depth = max((d for d, _ in found), default=0)
            return depth, frozenset().union(*(group for d, group in found if d == depth))

        def joined(group: frozenset[LinearLayer]) -> str:
            return "+".join(sorted(layer.name for layer in group))

        for node in self.flow.nodes:
            depth, before = upstream(value_inputs(node))
            layer = by_end.get(node.outputs[0])
            if layer is not None and (layer.weights or before):
                layer.name = self._unique(min(layer.weights) if layer.weights else joined(before))
                self._add(layer.end, layer.name, "preactivation")
                depth, before = depth + 1, frozenset([layer])
            if before:
                nearest.update(dict.fromkeys(node.outputs, (depth, before)))

        for layer in layers:
            for node in layer.products if layer.name else ():
                for i in range(2 if isinstance(node.op, ops.Contraction) else 0):
                    x, _, marked = self.flow.source((node, i))
                    for maker in upstream([x])[1]:
                        maker.is_last = False
                    if marked or (node, i) in self._weights or x.dtype not in FLOATS:
                        continue
                    if is_float_carry(x):
                        self._add(x, f"{layer.name}.state", "activation")
                    elif x in nearest:
                        self._add(x, joined(nearest[x][1]), "activation")
                    elif x not in self._learned:
                        self.inputs[node, i] = SiteKey(self._unique(f"{layer.name}.input"), "input")

    def _unique(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name}#{self._taken[name]}"

    def _add(self, x: Variable, layer: str, role: str) -> None:
        if x not in self.values:
            self.values[x] = SiteKey(self._unique(f"{layer}.{role}"), role)

    def _apply_marks(self) -> None:
        """A mark renames the site that its input is, or else makes one."""
        for node in self.flow.nodes:
            if isinstance(node.op, ops.Mark):
                x = node.inputs[0] if node.inputs[0] in self.values else node.outputs[0]
                self.values[x] = SiteKey(node.op.name, node.op.role)
                self.marked.add(x)

    def operands(self) -> Iterator[tuple[Apply, str, dict[int, SiteKey | SharedVariable]]]:
        """Each product, the name of its result, and what its float operands are."""
        for layer in self._layers:
            products = [node for node in layer.products if isinstance(node.op, ops.Contraction)]
            name = layer.name or self._unique("product")
            result = self.values[layer.end].name if layer.name else f"{name}.preactivation"
            for node in products:
                floats = [i for i, x in enumerate(node.inputs[:2]) if x.dtype in FLOATS]
                yield node, result, {i: self._operand((node, i), name) for i in floats}

    def _operand(self, edge: Use, layer: str) -> SiteKey | SharedVariable:
        x, _, mark = self.flow.source(edge)
        if mark:
            return SiteKey(mark.name, mark.role)
        if edge in self._weights:  # joined weights share blocks, and so a site
            return x if isinstance(x, SharedVariable) else SiteKey(f"{layer}.joined", "weight")
        role = "activation" if x in self._learned else "input"
        known = self.inputs.get(edge) or self.values.get(x)
        return known or SiteKey(self._unique(f"{layer}.input"), role)
