"""The pass that gives quantizers their scales and random bits, and products their accumulator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from symfx import ops
from symfx.formats import MX, Float, Scaled
from symfx.graph import Apply, TensorType, Variable, toposort
from symfx.graph.rewrite import Graph, remake
from symfx.graph.shared import History, SharedVariable, Transient
from symfx.precision.placement import Placement
from symfx.util.dtypes import FLOATS

STREAM = 2**31  # Philox's counter word for rounding; random variables count up from 0
ODD = np.array([0x9E3779B9, 0x85EBCA6B], "uint32")


def _for_each_step(keys: Variable, inputs: list[Variable]) -> Variable:
    """Within loops, the keys move on with each step."""
    inside = frozenset().union(*(x.loops for x in inputs))
    for step in (
        n.outputs[0] for n in toposort(inputs if inside else ()) if n.outputs[0] in inside
    ):
        keys = keys * 0x2C1B3C6D + step.astype("uint32") * ODD
    return keys


class Equipment:
    """Of one function.

    Quantizers are numbered in the order of the graph, and one counter of calls gives each its keys.
    Functions that train share their precision's counter. Others have their own, so that evaluating
    changes nothing in training.
    """

    def __init__(self, placement: Placement | None) -> None:
        self.placement = placement
        self.counters: dict[int, SharedVariable] = {}  # by seed

    def __call__(self, graph: Graph, accumulates: bool = True) -> Graph:
        precision = self.placement.precision if self.placement else None
        self.trains = bool(self.placement and self.placement.trains)
        self.seed = precision.seed if precision else 0
        self.accumulator = precision._narrow_accumulator if precision and accumulates else None
        self.stateful = bool(graph.updates)
        self.updates: dict[SharedVariable, Variable] = {}
        self.peaks: dict[SharedVariable, Variable] = {}  # for each history
        seeds = Counter(map(self._seed_of, graph.toposort()))
        self.keys = {
            seed: iter(self._keys(seed, n)) for seed, n in seeds.items() if seed is not None
        }
        graph = graph.rewritten(self._visit)
        whole = ops.over_time(graph.roots, list(self.peaks.values()))
        for history, peak in self.peaks.items():
            steps = tuple(range(whole[peak].ndim - peak.ndim))
            peak = ops.Peak(steps, finite=True)(whole[peak]) if steps else peak
            earlier = ops.Recall()(history, peak)
            self.updates[history] = ops.concatenate([ops.shape_padleft(peak), earlier[:-1]])
        return replace(graph, updates={**graph.updates, **self.updates})

    def _accumulates(self, node: Apply) -> bool:
        is_product = isinstance(node.op, ops.Contraction) and node.outputs[0].dtype in FLOATS
        return is_product and self.accumulator is not None

    def _seed_of(self, node: Apply) -> int | None:
        """If the node draws."""
        op = node.op
        if isinstance(op, ops.Quantize) and op.format is not None and op.format.stochastic:
            return self.seed if op.own is None or op.own.seed is None else op.own.seed
        draws = isinstance(self.accumulator, Float) and self.accumulator.stochastic
        return self.seed if draws and self._accumulates(node) else None

    def _keys(self, seed: int, count: int) -> list[Variable]:
        counters = self.placement.precision._counters if self.placement else {}
        counters = counters if self.trains else self.counters
        if seed not in counters:
            start = np.array([seed, STREAM + self.trains, 0], "uint64")
            kind = SharedVariable if self.stateful or self.trains else Transient
            counters[seed] = kind(TensorType("uint64", [3]), start, "rounding", borrow=False)
        state = counters[seed]
        self.updates[state] = state + np.array([0, 0, 1], "uint64")
        words = ops.reshape(ops.RandomBits()(state, ops.run_time(2 * count)), [count, 2])
        return [words[i] for i in range(count)]

    def _visit(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        op, seed = node.op, self._seed_of(node)
        keys = [] if seed is None else [_for_each_step(next(self.keys[seed]), inputs)]
        if self._accumulates(node):
            assert isinstance(op, ops.Contraction) and self.accumulator is not None
            return [ops.Accumulated(op, self.accumulator)(*inputs, *keys)]
        if not isinstance(op, ops.Quantize):
            return remake(node, inputs)
        x = inputs[0]
        if isinstance(op.format, MX):
            axes = op.edge.axes if op.edge else ops.normal_axes(op.format.axis, max(x.ndim, 1))
            inputs.append(ops.BlockScales(op.format, axes[0], op.edge.groups if op.edge else 1)(x))
        elif isinstance(op.format, Scaled):
            inputs.append(self._scale(op, op.format, x))
        inputs += [ops.Dither()(key, x.shape) for key in keys]
        return remake(node, inputs) if len(inputs) == len(node.inputs) else [op(*inputs)]

    def _scale(self, op: ops.Quantize, format: Scaled, x: Variable) -> Variable:
        axes = tuple(range(x.ndim))
        if format.per == "row":
            axes = tuple(sorted(op.edge.axes)) if op.edge else axes[-1:]
        peak = ops.Peak(axes, finite=True)(x)
        if format.history:
            owner = op.site or op.own
            assert owner is not None
            name = f"{owner.name}.history" + (f".{op.edge.use}" if op.edge else "")
            if (key := (name, peak.ndim, peak.dtype)) not in owner._histories:
                empty = np.zeros([format.history, *[0] * peak.ndim], peak.dtype)
                type = TensorType(peak.dtype, [format.history, *[None] * peak.ndim])
                owner._histories[key] = History(type, empty, name, borrow=False)
            history = owner._histories[key]
            earlier = ops.Recall()(history, peak)
            if self.trains or op.site is None:
                self.peaks[history] = peak
            highest = ops.Peak((0,), finite=False)(earlier)
            peak = ops.switch(highest > 0, highest, peak)
        return ops.restore_axes(ops.scale_of(format, peak), axes)
