"""Giving each quantizer the scales that its format asks for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.formats import ScaleRule
from symfx.graph import Apply, TensorType, Variable
from symfx.graph.rewrite import Graph, remake
from symfx.graph.shared import History, SharedVariable


class HistoryKey(NamedTuple):
    """Tells the histories of one quantizer's delayed scales apart."""

    name: str
    ndim: int
    dtype: str


NewHistories = dict[tuple[ops.HistoryOwner, HistoryKey], SharedVariable]
"""The histories that a function needs, and that their owners do not hold yet."""


def attach_scales(graph: Graph, trains: bool, new_histories: NewHistories) -> Graph:
    """Add the scales to the inputs of each quantizer, and update the histories of delayed ones.

    Only a function that `trains` adds to the history of a site.
    """
    if not any(map(_rules_of, graph.toposort())):
        return graph
    recorded: dict[SharedVariable, Variable] = {}  # This call's peak, for each history.

    def scale_for(op: ops.Quantize, rule: ScaleRule, x: Variable, *earlier: Variable) -> Variable:
        if rule.per == "block":
            return block_scales(op.edge, rule, x.ndim)(x, *earlier)
        axes = _shared_axes(op.edge, rule, x)
        peak = ops.Peak(axes, rule.finite)(x)
        if rule.history:
            history = _history(op, rule.history, peak, new_histories)
            if trains or op.site is None:
                recorded[history] = peak
            highest = ops.Peak((0,), finite=False)(ops.Recall()(history, peak))
            peak = ops.switch(highest > 0, highest, peak)
        return ops.restore_axes(
            ops.scale_of(rule, peak, *(ops.reshape(y, []) for y in earlier)), axes
        )

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not (rules := _rules_of(node)):
            return remake(node, inputs)
        op = node.op
        assert isinstance(op, ops.Quantize)
        x = ops.widened(inputs[0])  # The scale of a float16 tensor may lie beyond float16.
        scales: list[Variable] = []
        for rule in rules:
            scales.append(scale_for(op, rule, x, *(scales[-1:] if rule.is_relative else ())))
        end = 1 + len(op.runtime_params(node))  # Any noise stays last.
        return [op(x, *inputs[1:end], *scales, *inputs[end:]).astype(inputs[0].dtype)]

    graph = graph.rewritten(visit)
    return replace(graph, updates={**graph.updates, **_history_updates(graph, recorded)})


def _rules_of(node: Apply) -> Sequence[ScaleRule]:
    if isinstance(node.op, ops.Quantize) and node.op.format is not None:
        return node.op.format.scales
    return ()


def block_scales(edge: ops.Edge | None, rule: ScaleRule, ndim: int) -> ops.BlockScales:
    """A tile spans the last two axes of a matrix, and the first two of a convolution's operand."""
    (axis, *space), groups = edge[:2] if edge else (ops.normal_axes(rule.axis, max(ndim, 1)), 1)
    if rule.rows == 1 or ndim < 2:
        across = None
    elif space:
        across = 1 - axis
    else:
        across = axis - 1 if axis == ndim - 1 else axis + 1
    return ops.BlockScales(rule, axis, groups, across)


def _shared_axes(edge: ops.Edge | None, rule: ScaleRule, x: Variable) -> tuple[int, ...]:
    """The axes along which the elements of a tensor or of a row share a scale."""
    every = tuple(range(x.ndim))
    if rule.per == "tensor":
        return every
    return every[-1:] if edge is None else tuple(sorted(edge.axes))


def _history(op: ops.Quantize, length: int, peak: Variable, new: NewHistories) -> SharedVariable:
    """The variable that holds a quantizer's recent peaks, newest first."""
    owner = op.site or op.own
    assert owner is not None
    name = f"{owner.name}.history" if op.edge is None else f"{owner.name}.history.{op.edge.use}"
    key = HistoryKey(name, peak.ndim, peak.dtype)
    if key in owner.histories:
        return owner.histories[key]
    if (owner, key) not in new:
        empty = np.zeros([length, *[0] * peak.ndim], peak.dtype)
        type = TensorType(peak.dtype, [length, *[None] * peak.ndim])
        new[owner, key] = History(type, empty, name, borrow=False)
    return new[owner, key]


def _history_updates(
    graph: Graph, recorded: dict[SharedVariable, Variable]
) -> dict[SharedVariable, Variable]:
    """Push each peak onto its history. Within a loop, that is the peak of all the steps."""
    stacks = ops.over_time(graph.roots, list(recorded.values()))
    updates = {}
    for history, peak in recorded.items():
        if step_axes := tuple(range(stacks[peak].ndim - peak.ndim)):
            peak = ops.Peak(step_axes, finite=True)(stacks[peak])
        earlier = ops.Recall()(history, peak)
        updates[history] = ops.concatenate([ops.shape_padleft(peak), earlier[:-1]])
    return updates
