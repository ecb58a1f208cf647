"""The text of `Precision.report`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from symfx import ops
from symfx.formats import FixedPoint, Format
from symfx.graph import Apply, Variable, producer
from symfx.graph.rewrite import Graph
from symfx.precision.diagnostics import Sample
from symfx.precision.products import ProductRecord
from symfx.precision.site import Site
from symfx.util.dtypes import FLOATS

PRODUCT_COLUMNS = ("product", "a", "b", "rotation", "multiplier", "accumulator", "overflows")

SITE_COLUMNS = (
    "site",
    "role",
    "format",
    "bits",
    "range",
    "peak",
    "not finite",
    "overflow",
    "underflow",
    "SNR",
    "notes",
)

NUMBER_COLUMNS = (
    "bits",
    "range",
    "peak",
    "not finite",
    "overflow",
    "overflows",
    "underflow",
    "SNR",
)
"""These are aligned to the right, and the columns of text to the left."""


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


def report(
    products: Sequence[ProductRecord],
    sites: Sequence[Site],
    floats: Sequence[str],
    nonfinite: tuple[int, str] | None,
) -> str:
    """The products, the sites, the first value that was not finite, and what is left in float."""
    if not products and not sites:
        return "No function has been compiled with this precision."
    lines = []
    if products:
        rows = [product_cells(product) for product in products]
        heads = [head for head in PRODUCT_COLUMNS if any(head in row for row in rows)]
        lines += _table(heads, rows)
    if sites:
        lines += [""] if products else []
        lines += _table(*site_table(sites))
    if nonfinite:
        lines += ["", about_nonfinite(*nonfinite)]
    if floats:
        lines += ["", "Left in float:", *(f"  {line}" for line in floats)]
    return "\n".join(lines)


def about_nonfinite(step: int, name: str) -> str:
    """The sentence that says where values ceased to be finite."""
    return f"The first NaN or infinity was at step {step}, in {name}."


def site_table(
    sites: Sequence[Site], others: Mapping[str, Sample] = {}
) -> tuple[list[str], list[dict[str, str]]]:
    """The heads and the rows of the sites, each with its last sample, or else its one of `others`."""
    rows = [_cells(x, x.samples[-1] if x.samples else others.get(x.name)) for x in sites]
    return [head for head in SITE_COLUMNS if any(head in row for row in rows)], rows


def _table(heads: Sequence[str], body: Iterable[dict[str, str]]) -> list[str]:
    rows = [dict(zip(heads, heads, strict=True)), *body]
    columns = []
    for head in heads:
        cells = [row.get(head, "") for row in rows]
        width = max(map(len, cells))
        align = str.rjust if head in NUMBER_COLUMNS else str.ljust
        columns.append([align(cell, width) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def operand_formats(product: ProductRecord, name_of: Callable[[Format], str] = str) -> list[str]:
    """Name the format of each of a product's operands, with any width that its site was given since."""

    def described(format: Format | None, site: Site | None) -> str:
        if format is None:
            return "float"
        if site is None or site.bits == format.bits:
            return name_of(format)
        return f"{name_of(format)} at {site.bits} bits"

    return list(map(described, (product.a, product.b), product.sites))


def product_cells(product: ProductRecord) -> dict[str, str]:
    """A product's row of the report, by the heads of its columns."""
    a, b = operand_formats(product)
    cells = {
        "product": product.name,
        "a": a,
        "b": b,
        "rotation": product.rotation,
        "multiplier": product.multiplier,
        "accumulator": product.accumulator or "float",
        "overflows": product.counter and _share(product.overflows),
    }
    return {head: str(cell) for head, cell in cells.items() if cell is not None}


def _share(share: float) -> str:
    return "<0.01%" if 0 < share < 5e-5 else f"{share:.2%}"


def _cells(site: Site, last: Sample | None) -> dict[str, str]:
    cells = {
        "site": site.name,
        "role": site.role,
        "format": str(site.format),
        "bits": str(site.bits),
        "range": "" if site.range is None else str(site.range),
        "peak": f"{site.peak:.4g}",
        "notes": notes(site),
    }
    if last is not None and last.nonfinite:
        cells["not finite"] = _share(last.nonfinite)
    if last is not None and (last.nonfinite < 1 or last.overflow):
        cells["overflow"] = f"{last.overflow:.2%}"
    if last is not None and last.nonfinite < 1:  # Otherwise there is nothing to measure.
        cells["underflow"] = f"{last.underflow:.2%}"
        cells["SNR"] = f"{last.snr:.1f} dB"
    return cells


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
