"""Checks of arguments, whose errors name the argument."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any


def check_integer(name: str, value: Any, low: float, high: float) -> None:
    """Refuse anything but an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be between {low} and {high}, not {value}")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Refuse anything but one of `choices`."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def listed(items: Any) -> list[Any]:
    """Make a list of an argument that may be None, one item, or a list or tuple of them."""
    if items is None:
        return []
    return list(items) if isinstance(items, (list, tuple)) else [items]
