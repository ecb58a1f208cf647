"""Adding the overflow counters and the range rule to a function that trains or calibrates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import Graph, remake
from symfx.graph.shared import SharedVariable
from symfx.precision.branches import Branches
from symfx.precision.products import ProductRecord
from symfx.precision.site import RangeStats, Site, site_of
from symfx.precision.table import SiteTable

Updates = dict[SharedVariable, Variable]


def instrument(
    graph: Graph,
    sites: SiteTable,
    products: Mapping[str, ProductRecord],
    calibration: str | None = None,
) -> Graph:
    """Count the overflows of each accumulator and each site, and move each range in its time.

    What lies in a branch of `ifelse` is left as it is in the steps that take the other. A function
    that only infers counts at no site.

    `calibration` is the rule of the calibration that the graph is for. Under "peak", the sites stop
    rounding, every tensor of a site is counted, and no range moves.
    """
    if sites.trains or calibration is not None:
        graph = _count_at_sites(graph, sites, calibration)
    return replace(_count_sums(graph, sites, products), conditions=())


def _in_branches(updates: Updates, branches: Branches, graph: Graph, sites: SiteTable) -> Updates:
    """Make some updates only in the steps that take these branches."""
    for original, condition in zip(sites.conditions, graph.conditions, strict=True):
        if (original, True) in branches:
            updates = {x: ops.IfElse()(condition, value, x) for x, value in updates.items()}
        elif (original, False) in branches:
            updates = {x: ops.IfElse()(condition, x, value) for x, value in updates.items()}
    return updates


def _count_sums(graph: Graph, sites: SiteTable, products: Mapping[str, ProductRecord]) -> Graph:
    """Add to each product's counter how many sums overflowed, and how many there were."""
    counts: dict[str, list[Variable]] = defaultdict(list)
    for node in graph.toposort():
        if isinstance(node.op, ops.Accumulated) and node.op.name:
            counts[node.op.name].append(node.outputs[1])
    stacks = ops.over_time(graph.roots, [x for own in counts.values() for x in own])
    updates = dict(graph.updates)
    for name, own in counts.items():
        if (counter := products[name].counter) is not None:
            totals = [stacks[x].sum(tuple(range(stacks[x].ndim - 1))) for x in own]
            branches = sites.layer_branches.get(products[name].layer, frozenset())
            new = {counter: ops.add_all(counter, *totals)}
            updates |= _in_branches(new, branches, graph, sites)
    return replace(graph, updates=updates)


def _count_at_sites(graph: Graph, sites: SiteTable, calibration: str | None) -> Graph:
    only_peaks = calibration == "peak"
    tensors: dict[Site, dict[Variable, None]] = defaultdict(dict)

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if (site := site_of(node)) is None:
            return remake(node, inputs)
        assert isinstance(node.op, ops.Quantize)
        outputs = inputs[:1] if only_peaks else remake(node, inputs)
        if site in sites.stored:  # The paper counts state as it was before the step.
            tensors[site][sites.stored[site]] = None
        if only_peaks or (node.op.counts and site not in sites.stored):
            tensors[site][outputs[0]] = None
        return outputs

    graph = graph.rewritten(visit)

    # Where a parameter's use and its storage share a range, the storage is what counts.
    counting: dict[RangeStats, Site] = {site.stats: site for site in tensors}
    counting.update((site.stats, site) for site in tensors if site in sites.stored)

    stacks = ops.over_time(graph.roots, [x for own in tensors.values() for x in own])
    updates = dict(graph.updates)
    for site in counting.values():
        new = _counter_updates(site, [stacks[x] for x in tensors[site]], not only_peaks)
        updates |= _in_branches(new, sites.branches.get(site, frozenset()), graph, sites)
    return replace(graph, updates=updates)


def _counter_updates(
    site: Site, tensors: list[Variable], moves: bool
) -> dict[SharedVariable, Variable]:
    """The new statistics of a site, and its new range if that `moves`."""
    stats = site.stats
    inputs = [*stats.statistics, *_overflows(site, tensors), *_rows_and_columns(tensors)]
    new = dict(zip(stats.statistics, ops.Record()(*inputs, return_list=True), strict=True))
    if moves and stats.rule and stats.rule.interval:
        sums = new[stats.over], new[stats.over_half], new[stats.pending]
        new |= stats.range_update(stats.rule.interval, *sums)
    return new


def _overflows(site: Site, tensors: list[Variable]) -> list[Variable]:
    """The outputs of `ops.Overflow`. Several tensors, as from two costs, count as one."""
    assert site.format is not None
    op = ops.Overflow(site.format, site.name)
    (over, half, peak), *others = [op(x, *site.runtime_params, return_list=True) for x in tensors]
    for more_over, more_half, other_peak in others:
        over += more_over
        half += more_half
        peak = ops.maximum(peak, other_peak)
    return [over, half, peak]


def _rows_and_columns(tensors: list[Variable]) -> list[Variable]:
    """The two numbers by which `ops.Record` divides a count, to make it a share."""
    if len(tensors) == 1:
        extents = ops.lengths(tensors[0])
    else:
        extents = [ops.add_all(*map(ops.size, tensors))]
    return [ops.run_time(ops.product_of(extents[:1])), ops.run_time(ops.product_of(extents[1:]))]
