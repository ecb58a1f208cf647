"""How much a kernel does."""

from __future__ import annotations

import math
from typing import NamedTuple

from symfx.dtypes import FLOATS
from symfx.index import extent

from .kernel import Kernel, find, walk
from .memory import nbytes

FREE = ("const", "argument", "affine", "loop", "bounded", "view", "load", "fold", "product")


class Work(NamedTuple):
    label: str
    shape: str
    bytes: int  # of the buffers read, plus those written
    operations: int  # a product's multiply-adds; otherwise, scalar operations in the innermost loop
    kind: str | None  # of a product's operands: "codes" or their dtype


def work_of(kernel: Kernel) -> Work:
    read = {load.attr for load in find("load", kernel.values)}
    moved = sum(map(nbytes, [*read, *set(kernel.written)]))
    terms, kind = math.prod(map(extent, kernel.over)), None
    if kernel.anchor is not None and kernel.is_product:
        dtype = kernel.anchor.args[0].dtype
        operations, kind = 1, dtype if dtype in FLOATS else "codes"
    else:
        inner = {*kernel.over} or {*kernel.axes[-1:]}
        operations = sum(v.op not in FREE and bool(v.free & inner) for v in walk(kernel.values))
        operations += len(kernel.tallies) if kernel.anchor is None else 1
    shape = "x".join(str(int(extent(axis))) for axis in kernel.axes) or "1"
    shape += f" of {int(terms)}" * (terms > 1)
    return Work(
        kernel.label, shape, int(moved), int(kernel.size * terms * max(1, operations)), kind
    )
