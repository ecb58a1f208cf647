"""Checks of the updates and replacements that users give to `function`, `scan` and `clone`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from symfx.graph.basic import Constant, Variable
from symfx.graph.shared import SharedVariable
from symfx.util import dtypes
from symfx.util.dtypes import FLOATS


class MissingInputError(ValueError):
    """A function needs a variable that is not among its inputs."""


def checked_pairs(pairs: Any, what: str) -> list[tuple[Any, Any]]:
    """The items of a dict or of a list of pairs, whose keys must be distinct variables."""
    if pairs is None:
        return []
    items = list(pairs.items() if isinstance(pairs, Mapping) else pairs)
    for item in items:
        if not isinstance(item, (tuple, list)) or len(item) != 2:
            raise TypeError(f"{what} must be a dict or a list of pairs, but holds {item!r}")
    keys = [key for key, _ in items]
    for key in keys:
        if not isinstance(key, Variable):
            raise TypeError(f"the keys of {what} must be variables, not {key!r}")
    if len(set(keys)) < len(keys):
        twice = next(key for i, key in enumerate(keys) if key in keys[:i])
        raise ValueError(f"{twice} appears twice in {what}")
    return items


def replacement(old: Variable, new: Any, what: str, cast: bool) -> Variable:
    """Check that `new` may stand for `old`, and return it as a variable.

    With `cast`, a symbolic value is converted to a float, or from one integer dtype to another.
    """
    if not isinstance(new, Variable):
        x: Variable = Constant(dtypes.cast_value(new, old.dtype, f"{what} {old}"))
    elif cast and (old.dtype in FLOATS or (new.dtype not in FLOATS and old.dtype != "bool")):
        x = new.astype(old.dtype)
    else:
        x = new
    if x.dtype != old.dtype or not old.type.admits(x.type.shape):
        raise TypeError(f"{what} {old} must be {old.type}, not {x.type}")
    return x


def checked_updates(updates: Any) -> dict[SharedVariable, Variable]:
    """The new value of each shared variable, from a dict or a list of pairs."""
    new: dict[SharedVariable, Variable] = {}
    for target, value in checked_pairs(updates, "updates"):
        if not isinstance(target, SharedVariable):
            raise TypeError(f"only shared variables can be updated, and {target} is not one")
        new[target] = replacement(target, value, "the update of", cast=True)
    return new
