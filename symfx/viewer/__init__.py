"""One self-contained HTML page about a function. All that it shows reaches it as JSON."""

from __future__ import annotations

import html
import json
import math
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

from symfx import ops
from symfx.graph import Apply, Constant, Variable, toposort
from symfx.graph.rewrite import Graph, shown_inputs, value_inputs
from symfx.graph.shared import SharedVariable
from symfx.inspection.profile import TimedLaunch
from symfx.precision.diagnostics import Sample
from symfx.precision.report import about_nonfinite, site_table
from symfx.precision.site import Site

Item = dict[str, Any]
"""Something that the page draws, as JSON: a node, a kernel or a site."""

MOST_INTERVALS = 100
"""Into how many intervals a long history is divided. A curve keeps the extremes of each."""


class Measured(NamedTuple):
    """What repeating a function's latest call showed."""

    launches: Sequence[TimedLaunch]
    host_seconds: float = 0.0

    samples: Mapping[str, Sample] = {}
    """Those of the sites, if diagnostics have taken none."""

    failure: str | None = None
    """Why the launches have no times."""


def _kind(node: Apply) -> str:
    """The class by which the page colours a node."""
    if isinstance(node.op, ops.Quantize):
        return "quantize"
    if isinstance(node.op, (ops.Overflow, ops.Record, ops.RangeUpdate)):
        return "overflow"
    products = (ops.Contraction, ops.Accumulated, ops.OrderedProduct)
    return "product" if isinstance(node.op, products) else "op"


def _graph_items(graph: Graph) -> list[Item]:
    """The boxes of a graph, each after those that it reads.

    Constants, scalars of the state and arithmetic on shapes are only named where they are read.
    """
    items: list[Item] = []
    numbers: dict[Variable, int] = {}

    def add(label: str, kind: str, reads: Sequence[Variable], text: list[str]) -> int:
        sources = sorted({numbers[x] for x in reads if x in numbers})
        items.append({"label": label, "kind": kind, "reads": sources, "text": text})
        return len(items) - 1

    def leaves(variables: Sequence[Variable]) -> None:
        for x in variables:
            is_state = isinstance(x, SharedVariable)
            if x.owner is None and x not in numbers and not isinstance(x, Constant):
                if x.ndim or not is_state:
                    numbers[x] = add(str(x), "state" if is_state else "input", [], [str(x.type)])

    valued = set(graph.roots)  # The values of these variables matter, and not only their shapes.
    nodes = toposort(graph.roots, follow=shown_inputs)
    for node in reversed(nodes):
        if valued.intersection(node.outputs):
            valued.update(value_inputs(node))
    for node in nodes:
        inputs = shown_inputs(node)
        leaves(inputs)
        read = [x for x in inputs if x in value_inputs(node)]
        fixed = not any(x in numbers or isinstance(x, SharedVariable) for x in read)
        if not valued.intersection(node.outputs) or (fixed and node.outputs[0].dtype == "int64"):
            continue
        text = [f"gives {y.name or ''} {y.type}" for y in node.outputs]
        text += [f"reads {x} {x.type}" for x in inputs] + [f"created at {node.origin}"]
        names = "".join(f" → {y.name}" for y in node.outputs if y.name)
        number = add(f"{node.op}{names}", _kind(node), read, text)
        numbers.update(dict.fromkeys(node.outputs, number))
    leaves(graph.results)
    for position, y in enumerate(graph.outputs):
        add(f"output {position}", "input", [y], [str(y.type)])
    for target, y in graph.updates.items():
        if target.ndim or y not in numbers or items[numbers[y]]["kind"] != "overflow":
            add(f"new {target}", "state", [y], [str(y.type)])
    return items


def _kernel_items(measured: Measured) -> list[Item]:
    """A box for each launch, which lists its nodes and reads the launches that wrote its inputs."""
    launches = measured.launches
    items: list[Item] = []
    writers: dict[Variable, int] = {}
    every = (node.outputs[0] for launch in launches for k in launch.kernels for node in k.nodes)
    order = {node: place for place, node in enumerate(toposort(every))}
    total = sum(launch.seconds for launch in launches) + measured.host_seconds or 1

    def timed(name: str, seconds: float) -> str:
        return (
            name if measured.failure else f"{name}: {seconds * 1e6:.1f} µs, {seconds / total:.0%}"
        )

    for number, (kernels, source, seconds, runs) in enumerate(launches):
        nodes = sorted({node for kernel in kernels for node in kernel.nodes}, key=order.__getitem__)
        used = (x for kernel in kernels for x in kernel.buffers if x not in kernel.written)
        item = {
            "label": timed(f"kernel {number}" + f", {runs} times" * (runs > 1), seconds),
            "kind": "kernel",
            "reads": sorted({writers[x] for x in used if x in writers}),
            "members": [[str(node.op), _kind(node)] for node in nodes],
            "text": [],
            "source": source,
        }
        items.append(item)
        writers.update((x, number) for kernel in kernels for x in kernel.written)
    if measured.host_seconds:
        text = ["This is the time of users' ops, and of driving loops that have until."]
        label = timed("on the host", measured.host_seconds)
        items.append({"label": label, "kind": "input", "reads": [], "text": text})
    return items


def _curve(samples: Sequence[Sample], field: str) -> list[tuple[int, float | str]]:
    """The steps and the values of one figure. JSON has only text for a value that is not finite."""
    values = [getattr(sample, field) for sample in samples]
    length = max(1, math.ceil(len(values) / MOST_INTERVALS))
    kept = {0, len(values) - 1} if values else set()
    kept.update([place for place, value in enumerate(values) if value][:1])  # where it began
    for start in range(0, len(values), length):
        interval = range(start, min(start + length, len(values)))
        kept.update(extreme(interval, key=values.__getitem__) for extreme in (min, max))
    points = ((samples[place].step, values[place]) for place in sorted(kept))
    return [(step, value if math.isfinite(value) else str(value)) for step, value in points]


def _site_item(site: Site, cells: dict[str, str], other: Sample | None) -> Item:
    """A site's row, as the report has it, and its curves."""
    samples = site.samples or ([other] if other else [])
    fields = ("nonfinite", "limit", "peak", "overflow", "underflow", "snr")
    return {
        "name": site.name,
        "cells": cells,
        "exponents": sorted(samples[-1].exponents.items()) if samples else [],
        "series": {field: _curve(samples, field) for field in fields},
    }


def _about_steps(sites: Sequence[Site], others: Mapping[str, Sample]) -> str:
    """Say of which steps the figures of the sites are."""
    peaks = "The peak is the largest since calibration."
    if taken := [site.samples[-1].step for site in sites if site.samples]:
        return f"{peaks} Shares and SNR are of step {max(taken)}, the last that was sampled."
    if others:
        step = max(sample.step for sample in others.values())
        return f"{peaks} Shares and SNR are of step {step}, if it had the latest arguments again."
    return peaks


def render(
    title: str,
    passes: Mapping[str, Graph],
    opening: Graph,
    sites: Sequence[Site],
    nonfinite: tuple[int, str] | None,
    measured: Measured,
) -> str:
    """The page, with a view of the graph after each pass. It opens on the graph `opening`.

    A pass that changed nothing has no items of its own.
    """
    views: list[Item] = []
    before: list[Item] = []
    for name, graph in passes.items():
        items = _graph_items(graph)
        views.append({"name": name, "items": None if views and items == before else items})
        before = items
    if measured.launches:
        views.append({"name": "kernels", "items": _kernel_items(measured)})
    notices = [about_nonfinite(*nonfinite)] if nonfinite else []
    if measured.failure:
        notices.append(f"There are no times, since {measured.failure}")
    others = measured.samples
    heads, rows = site_table(sites, others)
    data = {
        "title": title,
        "views": views,
        "opening": max(n for n, graph in enumerate(passes.values()) if graph is opening),
        "notices": notices,
        "heads": heads,
        "steps": _about_steps(sites, others),
        "sites": [
            _site_item(x, row, others.get(x.name)) for x, row in zip(sites, rows, strict=True)
        ],
    }
    parts = {
        name: resources.files(__name__).joinpath(f"page.{name}").read_text("utf-8")
        for name in ("html", "css", "js")
    }
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return parts["html"].format(data=text, css=parts["css"], js=parts["js"])


def framed(page: str) -> str:
    """Put a page in a frame, for a notebook, whose own page its scripts must not touch."""
    style = "width:100%;height:640px;border:1px solid #ccc"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
