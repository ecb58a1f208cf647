"""One self-contained HTML page about a function. All that it shows reaches it as JSON."""

from __future__ import annotations

import base64
import gzip
import html
import json
import math
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

from symfx.graph import Variable
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable
from symfx.passes.rounding import Rounding
from symfx.precision.facts import Facts
from symfx.precision.report import PRODUCT_COLUMNS, about_nonfinite
from symfx.util.dtypes import Array
from symfx.viewer.kernels import kernel_items, kernels_by_lineage, seconds_by_place
from symfx.viewer.layers import layer_items
from symfx.viewer.measuring import Calls, Measured, measure, untimed
from symfx.viewer.passes import later_graphs, node_lists, pass_item
from symfx.viewer.places import NO_LAYER, PARTS, Places
from symfx.viewer.shapes import CallShapes
from symfx.viewer.sites import site_data

__all__ = ["Calls", "Measured", "Subject", "framed", "measure", "render", "untimed"]

SCRIPTS = ("elements", "rails", "layers", "nodes", "plots", "sites", "kernels", "main")
"""The files of the page's program, in the order in which they are joined."""


class Subject(NamedTuple):
    """The function that a page is about."""

    title: str
    rounding: Rounding

    passes: Mapping[str, Graph]
    """The graph after each pass that needs no shapes. The last is the finished graph."""

    arguments: Mapping[Variable, Array]
    """Those of the latest call, if there was one."""


def _as_json(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _packed(name: str, data: Any) -> str:
    """An element with data that the page unpacks only once it is needed."""
    compressed = gzip.compress(_as_json(data).encode(), compresslevel=3, mtime=0)
    return f'<script id="{name}" type="text/plain">{base64.b64encode(compressed).decode()}</script>'


def _notices(rounding: Rounding, measured: Measured) -> list[str]:
    nonfinite = rounding.precision.first_nonfinite if rounding.precision else None
    notices = [about_nonfinite(*nonfinite)] if nonfinite else []
    if measured.failure:
        notices.append(f"There are no times, since {measured.failure}")
    return notices


def _count_parameters(forward: Graph) -> int:
    trained = Facts().with_training_of(forward).trained
    return sum(math.prod(x.buffer.shape) for x in trained if isinstance(x, SharedVariable))


def _read(name: str) -> str:
    return (resources.files(__name__) / "page" / name).read_text("utf-8")


def render(subject: Subject, measured: Measured) -> str:
    """The page. It opens on the layers, and leads to the nodes, sites, kernels and passes."""
    rounding, launches = subject.rounding, measured.launches
    places = Places(rounding)
    shapes = CallShapes(subject.arguments)
    graphs = {**subject.passes, **later_graphs(measured.programs)}
    opening = len(subject.passes) - 1

    passes, packed, finished = [], [], []
    lists = node_lists(graphs, places, shapes, kernels_by_lineage(launches))
    for number, (name, nodes) in enumerate(lists):
        passes.append(pass_item(name, nodes))
        packed.append(_packed(f"pass{number}", nodes))
        if number == opening:
            finished = nodes

    sites = list(rounding.used_sites.values())
    layers = dict.fromkeys(rounding.used_sites, NO_LAYER)
    layers.update((node["site"], node["layer"]) for node in reversed(finished) if "site" in node)
    about_sites, curves = site_data(sites, measured.samples, layers)
    packed.append(_packed("curves", curves))
    packed.append(_packed("sources", [launch.source for launch in launches]))

    seconds = {} if measured.failure else seconds_by_place(launches, places)
    types = shapes.types_in(rounding.forward)
    data = {
        "title": subject.title,
        "notices": _notices(rounding, measured),
        "parts": PARTS,
        "parameters": _count_parameters(rounding.forward),
        "layers": layer_items(places, types, finished, rounding.products.values(), seconds),
        "productHeads": PRODUCT_COLUMNS,
        "passes": passes,
        "opening": opening,
        "kernels": kernel_items(launches, places),
        "hostSeconds": measured.host_seconds,
        **about_sites,
    }
    return _read("page.html").format(
        data=_as_json(data),
        packed="\n".join(packed),
        css=_read("page.css"),
        js="\n".join(_read(f"{name}.js") for name in SCRIPTS),
    )


def framed(page: str) -> str:
    """Put a page in a frame, for a notebook, whose own page its scripts must not touch."""
    style = "width:100%;height:640px;border:1px solid #888"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
