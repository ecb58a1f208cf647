"""What a target tells the scheduler about its costs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from symfx.graph import Apply


class FusionPolicy(NamedTuple):
    """How far a target trades arithmetic for memory. Costs are in the units of `Primitive.cost`."""

    operand_cost: int
    """What it will recompute while it loads an operand of a product."""

    trivial_cost: int = 4
    """What a tensor may cost and still be recomputed by each reader, from one that is stored anyway."""

    is_bound_by_memory: bool = False
    """Whether that also goes for a tensor that is computed from small ones alone. Arithmetic on
    scalars then counts for nothing."""

    recent_readers: int = 2
    """How many of a buffer's latest readers a new reader tries to join."""

    no_epilogue: Callable[[Apply], bool] = lambda _: False
    """Whether a product is to stay unfused, so that a library can take it."""
