"""The precision pass of one function: insert quantizers, then add the counters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from symfx import ops
from symfx.graph import Apply, Variable, producer
from symfx.graph.rewrite import Graph, Substitution, rebuild, remake
from symfx.graph.shared import SharedVariable
from symfx.precision.flow import Edge, Flow, is_float_state, rounded_by
from symfx.precision.operands import move_to_edges
from symfx.precision.optimiser import Optimiser
from symfx.precision.policy import Precision
from symfx.precision.roles import Layers, Spot
from symfx.precision.site import Meter, Site, site_of
from symfx.util.dtypes import FLOATS


class NoMatchError(ValueError):
    """A function has nothing for a precision to round."""


class Placement:
    """The precision learns of this function only in `commit`, once it has compiled."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.parameters = dict(precision._parameters)
        self.data = set(precision._data)
        self.stored: dict[Site, SharedVariable] = {}  # sites that round an update
        self.matched = set(precision._matched)
        self.found: dict[Site, None] = {}
        self.operands: set[Site] = set()  # sites that round only for products
        self.results: dict[Variable, Site] = {}  # products whose gradient is such an operand
        self.loops: list[Apply] = []  # of the forward graph, once it is rounded
        self.trains = False

    def _site(
        self, name: str, role: str, variable: SharedVariable | None = None, twin: Site | None = None
    ) -> Site:
        self.matched.update(self.precision._keys_for(name, variable))
        return self.precision._site(name, role, variable, twin)

    def _of(self, parameter: SharedVariable, part: str) -> Site:
        """A parameter's site for "use", "gradient" or "storage"."""
        name, role = self.precision._name_of(parameter), self.parameters[parameter]
        if part == "use":
            return self._site(f"{name}.{role}", role, parameter)
        if part == "gradient":
            return self._site(f"{name}.{role}.grad", "gradient")
        return self._site(f"{name}.storage", "storage", parameter, self._of(parameter, "use"))

    def _with_gradient(self, name: str, role: str) -> Site:
        site = self._site(name, role)
        if role != "gradient":
            site._gradient = self._site(f"{name}.grad", "gradient")
        return site

    def insert(self, graph: Graph) -> Graph:
        """Round the forward graph and the updates. Gradients follow when they are replayed."""
        requests = [
            n.op.request(n.inputs) for n in graph.toposort() if isinstance(n.op, ops.Gradient)
        ]
        trained = {x for r in requests for x in r.wrt if is_float_state(x)}
        trained.update(x for x in graph.updates if is_float_state(x) and x.ndim)
        flow = Flow(graph, trained)

        def is_data(x: SharedVariable) -> bool:
            return x not in self.parameters and (x not in trained if requests else x in self.data)

        named = {x for r in requests if r.cost is not None for x in (*r.wrt, *r.known)}
        layers = Layers(flow, self.precision._name_of, is_data, named, bool(requests))
        self.parameters = layers.parameters | self.parameters
        self.data |= layers.data
        self.trains = bool(requests) or any(x in self.parameters for x in graph.updates)

        find = self._find_values if self.precision.placement == "values" else self._find_operands
        edges, rounded = find(layers)
        values = defaultdict(list, {x: [site] for x, site in rounded.items()})
        self._find_stored(graph, Optimiser(flow, graph.updates), values)
        self._check_overrides(layers, graph)
        self.found = dict.fromkeys(
            [*edges.values(), *(s for sites in values.values() for s in sites), *self.stored]
        )
        products = any(isinstance(node.op, ops.Contraction) for node in flow.nodes)
        if not self.found and not (products and self.precision.accumulator):
            raise NoMatchError(
                "the precision matches nothing in this function: no product reads a float shared "
                "variable, and no value is declared with sx.mark"
            )
        graph = self._rounded(graph, edges, values, layers)
        self.loops = ops.scans(graph.roots)
        return graph

    def _find_values(self, layers: Layers) -> tuple[dict[Edge, Site], dict[Variable, Site]]:
        edges = {edge: self._of(x, "use") for edge, x in layers.uses.items()}
        edges.update((edge, self._site(*spot)) for edge, spot in layers.inputs.items())
        return edges, {x: self._with_gradient(*spot) for x, spot in layers.values.items()}

    def _find_operands(self, layers: Layers) -> tuple[dict[Edge, Site], dict[Variable, Site]]:
        edges: dict[Edge, Site] = {}
        for node, result, operands in layers.operands():
            for i, x in operands.items():
                edges[node, i] = self._site(*x) if isinstance(x, Spot) else self._of(x, "use")
            # This site rounds nothing on the way forward.
            self.results[node.outputs[0]] = site = Site(result, "preactivation", None)
            site._gradient = self._site(f"{result}.grad", "gradient")
            self.operands.add(site._gradient)
        self.operands.update(edges.values())
        marks = {x: spot for x, spot in layers.values.items() if x in layers.marked}
        names = {site.name for site in edges.values()}
        return edges, {x: self._with_gradient(*s) for x, s in marks.items() if s.name not in names}

    def _find_stored(
        self, graph: Graph, optimiser: Optimiser, values: dict[Variable, list[Site]]
    ) -> None:
        sites: dict[SharedVariable, Site] = {}
        for parameter in (x for x in graph.updates if x in self.parameters):
            sites[parameter] = self._of(parameter, "storage")
            for x in optimiser.reduced_sums(parameter):
                values[x].append(sites[parameter])
            momenta = [x for x in optimiser.momenta(parameter) if x not in self.parameters]
            for n, x in enumerate(momenta, 1):
                name = f"{self.precision._name_of(parameter)}.momentum" + f"#{n}" * (n > 1)
                sites.setdefault(x, self._site(name, "momentum", x))
        for x in graph.updates:
            if x not in sites and x in self.precision._overrides:
                sites[x] = self._site(f"{self.precision._name_of(x)}.storage", "storage", x)
        self.stored = {site: x for x, site in sites.items()}
        for x, site in sites.items():
            if graph.updates[x].owner is not None:
                values[graph.updates[x]].append(site)

    def _check_overrides(self, layers: Layers, graph: Graph) -> None:
        names = [self.precision._name_of(x) for x in layers.parameters]
        for parameter, name in zip(
            layers.parameters, names, strict=True
        ):  # as they are in training
            if self.precision.placement == "values":
                self._of(parameter, "gradient")
            self._of(parameter, "storage")
            self.matched.update(self.precision._keys_for(f"{name}.momentum", None))
        for key in self.precision._overrides:
            if key not in self.matched and (isinstance(key, str) or self.trains):
                known = ", ".join(self.precision._made) or "none"
                raise ValueError(f"sites[{key!r}] matches no site; the sites are: {known}")

    def _rounded(
        self,
        graph: Graph,
        edges: dict[Edge, Site],
        values: dict[Variable, list[Site]],
        layers: Layers,
    ) -> Graph:
        plain: Substitution = {}

        def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
            for i, x in enumerate(node.inputs):
                if (node, i) in edges:
                    inputs[i] = edges[node, i].forward(inputs[i])
                elif node in layers.unrounded.get(x, ()):
                    inputs[i] = plain[x]
            if isinstance(node.op, ops.Scan):  # it binds the carries themselves
                n = node.op.carries
                inputs[1 + n : 1 + 2 * n] = [plain[x] for x in ops.Loop.of(node).carries]
            outputs = list(remake(node, inputs))
            plain.update(zip(node.outputs, outputs, strict=True))
            for i, y in enumerate(node.outputs):
                if y in self.results:
                    outputs[i] = self.results[y].forward(outputs[i])
                for site in values.get(y, ()):
                    outputs[i] = site.forward(
                        outputs[i], y not in layers.pooled or bool(self.results)
                    )
            return outputs

        result = graph.mapped(rebuild(graph.roots, visit))
        updates = dict(result.updates)
        updates.update(
            (x, site.forward(updates[x]))
            for site, x in self.stored.items()
            if graph.updates[x].owner is None
        )
        # A given replaces the value that goes into a quantizer.
        givens = [
            (plain.get(key, key), value)
            for (key, _), (_, value) in zip(graph.givens, result.givens, strict=True)
        ]
        return replace(result, updates=updates, givens=givens)

    def round_gradient(self, x: Variable, g: Variable) -> Variable:
        """A result of `grad`. That of a parameter is rounded here, once for all its uses."""
        if self.precision.placement == "operands":
            return g
        if isinstance(x, SharedVariable) and x in self.parameters:
            return self._of(x, "gradient").forward(g)
        op = producer(x)
        return op.site.backward(g, op.counts) if isinstance(op, ops.Quantize) and op.site else g

    def move_to_edges(self, graph: Graph) -> Graph:
        return move_to_edges(graph, self.operands)

    def count(self, graph: Graph, rule: str | None = None) -> Graph:
        """Add the counters and the range rule. `rule` gives the graph of a calibration."""
        if not self.trains and rule is None:
            return graph
        seen: dict[Site, dict[Variable, None]] = defaultdict(dict)

        def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
            site = site_of(node)
            outputs = inputs[:1] if site and rule == "peak" else remake(node, inputs)
            if site in self.stored:  # the paper counts state as it was before the step
                seen[site][self.stored[site]] = None
            counts = isinstance(node.op, ops.Quantize) and node.op.counts
            if site and ((counts and site not in self.stored) or rule == "peak"):
                seen[site][outputs[0]] = None
            return outputs

        graph = graph.rewritten(visit)
        counted: dict[Meter, Site] = {site._meter: site for site in seen}
        counted.update((site._meter, site) for site in seen if site in self.stored)
        updates = dict(graph.updates)
        whole = ops.over_time(graph.roots, [x for own in seen.values() for x in own])
        for meter, site in counted.items():
            new = ops.Record()(*meter.statistics, *_overflow(site, [whole[x] for x in seen[site]]))
            updates.update(zip(meter.statistics, new, strict=True))
            if meter.rule and meter.rule.interval and rule != "peak":
                updates.update(meter.range_update(meter.rule.interval, *new[:3]))
        return replace(graph, updates=updates)

    def commit(self, graph: Graph, device: str) -> None:
        """Tell the precision about the finished graph, before its counters."""
        precision, nodes = self.precision, graph.toposort()
        for site in filter(None, map(site_of, nodes)):
            precision._sites.setdefault(site.name, site)
            site._meter.counted |= self.trains
        floats = [f"site {site.name}" for site in self.found if site.format is None]
        for node in nodes:
            if isinstance(node.op, ops.Contraction):
                sides = [rounded_by(x) for x in node.inputs[:2]]
                if None in sides:
                    names = [
                        "float" if q is None else q.site.name if q.site else str(q.format)
                        for q in sides
                    ]
                    floats.append(f"{node.op}({', '.join(names)}), created at {node.origin}")
        for node in self.loops:
            loop = ops.Loop.of(node)
            floats += [
                f"the carry {x.type} of the scan created at {node.origin}"
                for x, new in zip(loop.carries, loop.nexts, strict=True)
                if x.dtype in FLOATS and not isinstance(producer(new), ops.Quantize)
            ]
        floats += [
            f"the state {x}"
            for x, new in graph.updates.items()
            if x.dtype in FLOATS
            and not isinstance(producer(new), ops.Quantize)
            and x not in self.stored.values()
        ]
        precision._floats.update(dict.fromkeys(floats))
        precision._parameters, precision._data = self.parameters, self.data
        precision._matched, precision._device = self.matched, device


def _overflow(site: Site, tensors: list[Variable]) -> list[Variable]:
    """The last inputs of `ops.Record`. Several tensors, as from two costs, count as one."""
    assert site.format is not None
    counts = [ops.Overflow(site.format, site.name)(x, *site._grid) for x in tensors]
    over, half, peak = counts[0]
    for more in counts[1:]:
        over, half, peak = over + more[0], half + more[1], ops.maximum(peak, more[2])
    extents = (
        ops.lengths(tensors[0]) if len(tensors) == 1 else [ops.add_all(*map(ops.size, tensors))]
    )
    return [
        over,
        half,
        peak,
        *(ops.run_time(ops.product_of(part)) for part in (extents[:1], extents[1:])),
    ]
