"""The text of `Precision.report`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from symfx import ops
from symfx.formats import FixedPoint
from symfx.graph import Apply, Variable, producer
from symfx.graph.rewrite import Graph
from symfx.precision.flow import rounded_by
from symfx.precision.site import Site
from symfx.util.dtypes import FLOATS

TEXT_COLUMNS = ("site", "role", "format", "notes")
"""These are aligned to the left, and the columns of numbers to the right."""


def notes(site: Site) -> str:
    """What looks wrong at a site, in a few words."""
    found = []
    if not site.steps and not site.peak:
        found.append("never counted")
    elif site.peak == 0:
        found.append("rounds wholly to zero")
    if site.first_nonfinite is not None:
        found.append(f"NaN or infinity at step {site.first_nonfinite}")
    elif site.first_overflow is not None:
        found.append(f"first overflow at step {site.first_overflow}")
    if isinstance(site.format, FixedPoint) and site.bits - site.format.signed > 24:
        found.append("wider than float32 holds exactly")
    return "; ".join(found)


def report(sites: Sequence[Site], floats: Sequence[str], nonfinite: tuple[int, str] | None) -> str:
    """A table of the sites, then the first value that was not finite, then what is left in float."""
    if not sites:
        return "No function has been compiled with this precision."
    lines = _table(sites)
    if nonfinite:
        step, name = nonfinite
        lines += ["", f"The first NaN or infinity was at step {step}, in {name}."]
    if floats:
        lines += ["", "Left in float:", *(f"  {line}" for line in floats)]
    return "\n".join(lines)


def _table(sites: Sequence[Site]) -> list[str]:
    heads = ["site", "role", "format", "bits", "range", "peak"]
    if any(site.samples for site in sites):
        heads += ["overflow", "underflow", "SNR"]
    heads.append("notes")
    rows = [dict(zip(heads, heads, strict=True)), *map(_cells, sites)]
    columns = []
    for head in heads:
        cells = [row.get(head, "") for row in rows]
        width = max(map(len, cells))
        align = str.ljust if head in TEXT_COLUMNS else str.rjust
        columns.append([align(cell, width) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def _cells(site: Site) -> dict[str, str]:
    cells = {
        "site": site.name,
        "role": site.role,
        "format": str(site.format),
        "bits": str(site.bits),
        "range": "" if site.range is None else str(site.range),
        "peak": f"{site.peak:.4g}",
        "notes": notes(site),
    }
    if site.samples:
        last = site.samples[-1]
        cells["overflow"] = f"{last.overflow:.2%}"
        cells["underflow"] = f"{last.underflow:.2%}"
        cells["SNR"] = f"{last.snr:.1f} dB"
    return cells


def float_products(graph: Graph) -> Iterator[str]:
    """Describe each product of which an operand is not rounded."""
    for node in graph.toposort():
        if isinstance(node.op, ops.Contraction):
            quantizers = [rounded_by(x) for x in node.inputs[:2]]
            if None in quantizers:
                operands = ", ".join(map(_operand, quantizers))
                yield f"{node.op}({operands}), created at {node.origin}"


def _operand(quantizer: ops.Quantize | None) -> str:
    if quantizer is None:
        return "float"
    return quantizer.site.name if quantizer.site else str(quantizer.format)


def float_carries(scans: Sequence[Apply]) -> Iterator[str]:
    """Describe each state that one of these loops passes from step to step without rounding it."""
    for node in scans:
        loop = ops.Loop.of(node)
        for carry, new in zip(loop.carries, loop.nexts, strict=True):
            if _is_unrounded(new):
                yield f"the carry {carry.type} of the scan created at {node.origin}"


def float_state(graph: Graph, with_sites: Collection[Variable]) -> Iterator[str]:
    """Describe each shared variable that is updated without rounding, and has no site."""
    for x, new in graph.updates.items():
        if _is_unrounded(new) and x not in with_sites:
            yield f"the state {x}"


def _is_unrounded(x: Variable) -> bool:
    return x.dtype in FLOATS and not isinstance(producer(x), ops.Quantize)
