"""The table from ATen's operators to symfx's ops, with a file for each family.

PyTorch itself breaks every other operator up, as far as it can.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from symfx.torch import gradients  # noqa: F401  # It defines the operators of the namespace symfx.
from symfx.torch.operators import (
    elementwise,
    indexing,
    layers,
    markers,
    products,
    random,
    recurrent,
    reductions,
    shapes,
)
from symfx.torch.operators.markers import Assertion
from symfx.torch.operators.table import Rule

__all__ = ["Assertion", "Rule", "decompositions", "rule_for"]

FAMILIES = elementwise, indexing, layers, markers, products, random, recurrent, reductions, shapes

RULES = {key: rule for family in FAMILIES for key, rule in family.table.rules.items()}

ALSO_BROKEN_UP = (
    "addmv", "alpha_dropout", "dist", "grid_sampler_2d", "narrow_copy", "permute_copy", "unbind_copy",
    "upsample_bicubic2d", "upsample_bilinear2d", "upsample_nearest2d", "upsample_trilinear3d",
    "view_copy",
)  # fmt: skip
"""The operators that export would keep, although PyTorch has a formula for them."""


def rule_for(target: Any) -> Rule | None:
    """The rule for what a node of an exported graph calls, if there is one."""
    return RULES.get(target)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's formulas for the operators that have no rule."""
    return dict(_decompositions())


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    further = get_decompositions([getattr(torch.ops.aten, name) for name in ALSO_BROKEN_UP])
    formulas = dict(further) | torch.export.default_decompositions().materialize()
    return {operator: formula for operator, formula in formulas.items() if operator not in RULES}
