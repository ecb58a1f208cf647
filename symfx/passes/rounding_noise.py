"""Giving each stochastic quantizer and accumulator its random bits.

Noise is a keyed hash of an element's index. The nodes that draw are numbered in the order of the
graph, and in each call Philox gives each its two keys, from one counter of calls for each seed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from symfx import ops
from symfx.graph import Apply, TensorType, Variable, operands, producer, toposort
from symfx.graph.rewrite import Graph, remake
from symfx.graph.shared import SharedVariable, Transient
from symfx.precision.table import SiteTable

STREAM = 2**31
"""Philox's counter word for rounding. Random variables count theirs up from 0."""

ODD = np.array([0x9E3779B9, 0x85EBCA6B], "uint32")


def seed_rounding(
    graph: Graph, seed: int, trains: bool, counters: dict[int, SharedVariable]
) -> Graph:
    """Add the noise or the keys as a last input of each node that rounds stochastically.

    `seed` serves the nodes that have none of their own. `counters` holds the counter of each seed,
    and gains those that it lacks.
    """
    seeds = {_draw_of(node): _seed_of(node, seed) for node in graph.toposort()}
    draws = Counter(seeds.values())
    updates: dict[SharedVariable, Variable] = {}
    keys: dict[int, Iterator[Variable]] = {}
    for own_seed, count in draws.items():
        if own_seed is None:
            continue
        if own_seed not in counters:
            counters[own_seed] = _new_counter(
                own_seed, trains, is_saved=trains or bool(graph.updates)
            )
        counter = counters[own_seed]
        updates[counter] = counter + np.array([0, 0, 1], "uint64")
        keys[own_seed] = iter(_draw_keys(counter, count))
    if not keys:
        return graph
    taken: dict[object, Variable] = {}

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if (own_seed := _seed_of(node, seed)) is None:
            return remake(node, inputs)
        if (draw := _draw_of(node)) not in taken:
            taken[draw] = next(keys[own_seed])
        key = taken[draw]
        for step in _steps_of(inputs):
            key = key * 0x2C1B3C6D + step.astype("uint32") * ODD
        if isinstance(node.op, ops.Quantize):
            return [node.op(*inputs, ops.Dither()(key, inputs[0].shape))]
        return node.op.make_node(*inputs, key).outputs

    graph = graph.rewritten(visit)
    return replace(graph, updates={**graph.updates, **updates})


def _seed_of(node: Apply, default: int) -> int | None:
    """The seed from which a node draws, or None if it does not draw."""
    op = node.op
    if isinstance(op, ops.Quantize) and op.format is not None and op.format.stochastic:
        return default if op.own is None or op.own.seed is None else op.own.seed
    return default if isinstance(op, ops.Accumulated) and op.stochastic else None


def _new_counter(seed: int, trains: bool, is_saved: bool) -> SharedVariable:
    """The state of `ops.RandomBits`. Training and inference draw from different streams."""
    start = np.array([seed, STREAM + trains, 0], "uint64")
    kind = SharedVariable if is_saved else Transient
    return kind(TensorType("uint64", [3]), start, "rounding", borrow=False)


def _draw_keys(counter: SharedVariable, count: int) -> list[Variable]:
    """A pair of uint32 keys for each of `count` nodes."""
    words = ops.RandomBits()(counter, ops.run_time(2 * count))
    pairs = ops.reshape(words, [count, 2])
    return [pairs[i] for i in range(count)]


def _draw_of(node: Apply) -> object:
    """What tells a node's noise from that of the others."""
    source = producer(node.inputs[0]) if isinstance(node.op, ops.Quantize) else None
    return (source, node.op) if isinstance(source, ops.StepDraw) else node


def _steps_of(inputs: list[Variable]) -> list[Variable]:
    """The step numbers to mix into a node's keys, so that each step of a loop draws anew."""
    if isinstance(producer(inputs[0]), ops.StepDraw):
        return operands(inputs[0])[1:]
    steps = frozenset[Variable]().union(*(x.loops for x in inputs))
    return (
        [node.outputs[0] for node in toposort(inputs) if node.outputs[0] in steps] if steps else []
    )


def tie_draws(graph: Graph, sites: SiteTable) -> Graph:
    """Give a `StepDraw` to what is rounded stochastically in the loops that a gradient computes again.

    That includes the operands that a recipe will round later.
    """
    loops = [ops.Loop.of(node) for node in ops.scans(graph.roots)]
    irregular = {loop.step for loop in loops if ops.is_irregular(loop)}
    if not irregular:
        return graph

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        op = node.op
        if isinstance(op, ops.Quantize):
            is_untied = _draw_of(node) is node and _seed_of(node, 0) is not None
            if is_untied and irregular & node.inputs[0].loops:
                inputs[0] = ops.StepDraw()(inputs[0], *_steps_of(inputs))
        elif isinstance(op, ops.NamedProduct) and (placed := sites.recipe_for(op)):
            for position, site in zip(op.positions, placed.sites, strict=True):
                x = inputs[position]
                if (
                    site.format
                    and site.format.stochastic
                    and irregular & node.inputs[position].loops
                ):
                    inputs[position] = ops.StepDraw()(x, *_steps_of([x]))
        return remake(node, inputs)

    return graph.rewritten(visit)
