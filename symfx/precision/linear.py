"""Growing each product into a layer: its sum with other products, its biases and its max pooling."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.graph.shared import SharedVariable
from symfx.precision.activations import is_mask
from symfx.precision.flow import Flow, Provenance, is_lookup, is_view
from symfx.precision.keys import Anchor, Override
from symfx.precision.weights import Weight
from symfx.util.dtypes import FLOATS


@dataclass(eq=False)
class LayerProduct:
    """One forward product, or one lookup in a table of weights."""

    node: Apply
    weights: dict[int, list[Weight]]
    """The operands that are weights, by position."""

    name: str = ""
    aliases: list[str | SharedVariable] = field(default_factory=list)
    """The names and the variables by which `layers=` can address it."""

    override: Override | None = None
    """What `layers=` or `attention=` gives it, if either does."""

    identity: Anchor = Anchor("", frozenset())
    """Tells it from the model's other products, whatever their names are."""

    @property
    def all_weights(self) -> list[Weight]:
        """The weights at both positions."""
        return [weight for own in self.weights.values() for weight in own]

    @property
    def positions(self) -> list[int]:
        """The positions of the operands that can be rounded."""
        operands = self.node.inputs[: 1 if is_lookup(self.node) else 2]
        return [i for i, x in enumerate(operands) if x.dtype in FLOATS]


@dataclass(eq=False)
class LinearLayer:
    """A product, or a sum of products, with its biases and max pooling."""

    end: Variable
    """The pre-activation."""

    products: list[LayerProduct]
    biases: list[Provenance] = field(default_factory=list)

    unpooled: Variable | None = None
    """The value before max pooling, if there is any."""

    name: str = ""
    """It stays empty if the layer depends on no parameter, and nothing else names it."""

    @property
    def parameters(self) -> list[SharedVariable]:
        """The variables that the layer's weights are named after."""
        return [weight.variables[0] for own in self.products for weight in own.all_weights]

    @property
    def override(self) -> Override | None:
        """That of its products, which all have the same."""
        return self.products[0].override


IsBias = Callable[[Provenance, LinearLayer], bool]
"""Says whether a shared variable that is added to a layer's products is a bias."""


class LayerFinder:
    """Follows each product forward, for as long as what happens to it belongs to its layer."""

    def __init__(self, flow: Flow, products: Mapping[Apply, LayerProduct], is_bias: IsBias) -> None:
        self.flow = flow
        self.products = products
        self.is_bias = is_bias
        self.layers: dict[LinearLayer, None] = {}
        self._views: dict[Variable, tuple[LinearLayer, Variable]] = {}
        """For each value that has been the end of a layer, and for its views: the layer, and that end."""
        self._beyond: dict[Variable, LinearLayer] = {}
        """The values that have left their layer's range, but may still get its bias."""

    def visit(self, node: Apply) -> None:
        """Start a layer with a node, or let one grow by it. Nodes must come in the graph's order."""
        y = node.outputs[0]
        if node in self.products:
            layer = LinearLayer(y, [self.products[node]])
            self.layers[layer] = None
            self._extend(layer, y)
        elif y.dtype in FLOATS and y not in self.flow.backward:
            self._follow(node)

    def _extend(self, layer: LinearLayer, end: Variable) -> None:
        layer.end = end
        self._views[end] = layer, end

    def _ending_in(self, x: Variable) -> LinearLayer | None:
        """The layer whose end `x` is, or is a view of."""
        layer, end = self._views.get(x, (None, None))
        return layer if layer is not None and layer.end is end else None

    def _has_one_reader(self, x: Variable) -> bool:
        _, end = self._views[x]
        return len(self.flow.readers[x]) == len(self.flow.readers[end]) == 1

    def _follow(self, node: Apply) -> None:
        y = node.outputs[0]
        first = node.inputs[0] if node.inputs else y
        beyond = [i for i, x in enumerate(node.inputs) if x in self._beyond]
        if is_view(node) and first in self._views:
            # Where the result is cut into parts, such as gates, the layer ends before that.
            if not (isinstance(node.op, ops.Subtensor) and self.flow.readers[first][1:]):
                self._views[y] = self._views[first]
        elif isinstance(node.op, ops.Pool) and first in self._views:
            self._pool(node.op.kind, first, y)
        elif beyond:
            layer = self._beyond[node.inputs[beyond[0]]]
            if is_view(node) or self.flow.scaled_input(node) is not None:
                self._beyond[y] = layer
            elif node.op in (ops.add, ops.sub):
                self._add_bias(layer, node, 1 - beyond[0])
        elif node.op in (ops.add, ops.sub):
            self._add(node)
        elif (position := self.flow.scaled_input(node)) is not None:
            self._average(node, position)

    def _pool(self, kind: str, x: Variable, y: Variable) -> None:
        layer, _ = self._views[x]
        if kind == "max" and self._ending_in(x) and self._has_one_reader(x):
            layer.unpooled = layer.unpooled or layer.end
            self._extend(layer, y)
        else:
            self._beyond[y] = layer

    def _add(self, node: Apply) -> None:
        y = node.outputs[0]
        left, right = map(self._ending_in, node.inputs)
        if left is not None and right is not None:
            is_alone = all(len(self.flow.readers[x]) == 1 for x in node.inputs)
            if left is right or not is_alone or left.unpooled or right.unpooled:
                return
            if left.override != right.override:
                self._beyond[y] = left
                return
            left.products += right.products
            left.biases += right.biases
            del self.layers[right]
            self._extend(left, y)
        elif (layer := left or right) and self._add_bias(layer, node, int(layer is left)):
            self._extend(layer, y)

    def _add_bias(self, layer: LinearLayer, node: Apply, position: int) -> bool:
        """Give a layer one input of a sum as its bias, and say whether it is one."""
        parts = self.flow.parameters((node, position))
        if not parts or not all([self.is_bias(part, layer) for part in parts]):
            return False
        layer.biases += parts
        return True

    def _average(self, node: Apply, position: int) -> None:
        """A product with ones or with a mask is a sum, and a mean of it ends after the division."""
        x = node.inputs[position]
        layer = self._ending_in(x)
        if layer is None or layer.parameters or is_mask((node, position)):
            return
        operands = [x for product in layer.products for x in product.node.inputs[:2]]
        if self._has_one_reader(x) and not self.flow.parametric.issuperset(operands):
            self._extend(layer, node.outputs[0])
