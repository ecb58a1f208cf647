"""Showing graphs: as a listing, a networkx graph, DOT or a page."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import networkx as nx

from symfx import viewer
from symfx.compile.functions import Function
from symfx.graph import Apply, Constant, Variable, toposort
from symfx.graph.rewrite import Graph, shown_inputs
from symfx.graph.shared import SharedVariable
from symfx.util import files


def _graph(thing: Any, after: str | None) -> Graph:
    """The graph of whatever the user asked to see."""
    if isinstance(thing, Function):
        if after is not None and after not in thing.passes:
            raise ValueError(
                f"there is no pass {after!r}: choose from {', '.join(thing.passes)} "
                "(those that need shapes appear after the first call)"
            )
        return thing.graph if after is None else thing.passes[after]
    if after is not None:
        raise TypeError("only a compiled function has passes")
    if isinstance(thing, Graph):
        return thing
    items = thing.outputs if isinstance(thing, Apply) else thing
    items = items if isinstance(items, (list, tuple)) else [items]
    if not all(isinstance(item, Variable) for item in items):
        raise TypeError(f"expected a variable, a list of them or a function, not {thing!r}")
    return Graph([], items)


def _kind(x: Variable) -> str:
    if x.owner is not None:
        return "value"
    if isinstance(x, SharedVariable):
        return "shared"
    return "constant" if isinstance(x, Constant) else "input"


def _one_line(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]


class Labels:
    """Gives each variable of a listing a label of its own: its name, or else a number."""

    def __init__(self) -> None:
        self._labels: dict[Variable, str] = {}
        self._taken: set[str] = set()
        self._named_leaves = 0

    def __call__(self, x: Variable) -> str:
        if isinstance(x, Constant):
            return repr(x)
        if x not in self._labels:
            if x.name and x.name not in self._taken:
                label = x.name
                if x.owner is None:
                    self._named_leaves += 1
            else:
                label = f"{x.name or ''}%{len(self._taken) - self._named_leaves}"
            self._labels[x] = label
            self._taken.add(label)
        return self._labels[x]


def dprint(thing: Any, after: str | None = None, file: IO[str] | str | None = None) -> str | None:
    """List a variable, several, or a function, one node to a line.

    `after` names one of `function.passes`. With `file="str"`, the listing is returned.

    >>> import symfx.tensor as T
    >>> dprint(T.tanh(T.vector("x") * 2))
    input x: float32(?,)
    %0: float32(?,) = mul(x, 2.0)
    %1: float32(?,) = tanh(%0)
    output %1
    """
    graph = _graph(thing, after)
    nodes = toposort(graph.roots, follow=shown_inputs)
    label = Labels()
    read = [x for node in nodes for x in shown_inputs(node)]
    lines = []
    for x in dict.fromkeys([*graph.inputs, *read, *graph.roots, *graph.updates]):
        if x.owner is None and not isinstance(x, Constant):
            lines.append(f"{_kind(x)} {label(x)}: {x.type}")
    for node in nodes:
        outputs = ", ".join(f"{label(y)}: {y.type}" for y in node.outputs)
        lines.append(f"{outputs} = {node.op}({', '.join(map(label, shown_inputs(node)))})")
    lines += [f"output {label(x)}" for x in graph.outputs]
    lines += [f"update {label(x)} <- {label(new)}" for x, new in graph.updates.items()]
    lines += [f"given {label(x)} <- {label(new)}" for x, new in graph.givens]
    text = "".join(f"{_one_line(line)}\n" for line in lines)
    if file == "str":
        return text
    if isinstance(file, str):
        raise TypeError(f"file must be an open file or 'str', not {file!r}")
    (file or sys.stdout).write(text)
    return None


def to_networkx(thing: Any, after: str | None = None) -> nx.DiGraph[Any]:
    """Return what `dprint` shows, as an acyclic graph whose nodes are the Variables and the Applies.

    Every node has a `kind` ("apply", "input", "shared", "constant" or "value") and a `label`. An
    apply has its `op`'s class name and its `origin`; a variable has `dtype`, `shape`, `output`, and
    the shared variables that it `updates`. An edge into an apply lists its `positions`.
    """
    graph = _graph(thing, after)
    result: nx.DiGraph[Any] = nx.DiGraph()
    result.add_nodes_from([*graph.inputs, *graph.roots])
    for node in toposort(graph.roots, follow=shown_inputs):
        kind = type(node.op).__name__
        result.add_node(node, kind="apply", label=str(node.op), op=kind, origin=str(node.origin))
        result.add_edges_from((node, y) for y in node.outputs)
        for position, x in enumerate(shown_inputs(node)):
            result.add_edge(x, node)
            result.edges[x, node].setdefault("positions", []).append(position)
    for x, data in result.nodes(data=True):
        if isinstance(x, Variable):
            label = repr(x) if x.owner is None else x.name or ""
            data.update(kind=_kind(x), label=label, dtype=x.dtype, shape=x.type.shape)
            data.update(output=x in graph.outputs, updates=[])
    for target, value in graph.updates.items():
        result.nodes[value]["updates"].append(target)
    return result


def to_dot(thing: Any, after: str | None = None) -> str:
    """Write the graph of `to_networkx` in Graphviz's language, with quantizers and counters coloured."""
    graph = to_networkx(thing, after)
    numbers = {item: number for number, item in enumerate(graph)}
    colours = {"Quantize": "#ffd98e", "Overflow": "#f6bcc0", "RangeUpdate": "#f6bcc0"}
    lines = ["digraph symfx {", '  node [style=filled, fontname="monospace"];']
    for item, data in graph.nodes(data=True):
        parts = [data["label"]]
        if isinstance(item, Variable):
            parts += [str(item.type), *(f"new {x}" for x in data["updates"])]
        escaped = (re.sub(r'["\\]', r"\\\g<0>", _one_line(part)) for part in parts if part)
        label = "\\n".join(escaped).replace("&", "&amp;")
        shape = "box" if isinstance(item, Apply) else "plaintext"
        colour = colours.get(data.get("op", ""), "white")
        style = f'shape={shape}, fillcolor="{colour}"'
        lines.append(f'  n{numbers[item]} [label="{label}", {style}];')
    lines += [f"  n{numbers[a]} -> n{numbers[b]};" for a, b in graph.edges]
    return "\n".join([*lines, "}\n"])


@dataclass(frozen=True, repr=False)
class Page:
    """The file that `show` wrote. A notebook displays it."""

    path: Path
    html: str

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __repr__ = __fspath__

    def _repr_html_(self) -> str:
        return viewer.framed(self.html)


def show(function: Function, path: str | os.PathLike[str] = "symfx.html") -> Page:
    """Write one self-contained page: the layers, and their nodes, sites and kernels.

    Shapes, kernels and times are for the arguments of the latest call. Nothing is updated.
    """
    if not isinstance(function, Function):
        raise TypeError(f"show needs a compiled function, not {function!r}")
    page = Page(Path(path), function.to_html())
    files.write_text(page.path, page.html)
    return page
