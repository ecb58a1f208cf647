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
from symfx.formats import Float
from symfx.graph import Apply, TensorType, Variable, toposort
from symfx.graph.rewrite import Graph, remake
from symfx.graph.shared import SharedVariable, Transient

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
    draws = Counter(_seed_of(node, seed) for node in graph.toposort())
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

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if (own_seed := _seed_of(node, seed)) is None:
            return remake(node, inputs)
        key = _for_each_step(next(keys[own_seed]), inputs)
        if isinstance(node.op, ops.Quantize):
            return [node.op(*inputs, ops.Dither()(key, inputs[0].shape))]
        return [node.op(*inputs, key)]

    graph = graph.rewritten(visit)
    return replace(graph, updates={**graph.updates, **updates})


def _seed_of(node: Apply, default: int) -> int | None:
    """The seed from which a node draws, or None if it does not draw."""
    op = node.op
    if isinstance(op, ops.Quantize) and op.format is not None and op.format.stochastic:
        return default if op.own is None or op.own.seed is None else op.own.seed
    if isinstance(op, ops.Accumulated) and isinstance(op.accumulator, Float):
        return default if op.accumulator.stochastic else None
    return None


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


def _for_each_step(keys: Variable, inputs: list[Variable]) -> Variable:
    """Mix the steps of the loops around a node into its keys, so that each step draws anew."""
    steps = frozenset[Variable]().union(*(x.loops for x in inputs))
    for node in toposort(inputs) if steps else ():
        if (step := node.outputs[0]) in steps:
            keys = keys * 0x2C1B3C6D + step.astype("uint32") * ODD
    return keys
