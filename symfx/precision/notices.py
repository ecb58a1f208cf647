"""The warnings that say where an experiment may not be the one that was asked for."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from symfx.graph.origin import current_origin
from symfx.precision.site import Site
from symfx.precision.state import PrecisionState

if TYPE_CHECKING:
    from symfx.precision.policy import Precision

MOST_NAMES = 12
"""The most names that one warning lists. `Precision.report` has them all."""


class PrecisionWarning(UserWarning):
    """Something stays float that was not asked to, or is rounded on a range that nothing has fitted."""


def warn_once(state: PrecisionState, text: str, names: Iterable[str]) -> None:
    """Warn at the user's line, of those names that no warning with this text has had.

    "{}" in the text stands for them.
    """
    new = [name for name in dict.fromkeys(names) if (text, name) not in state.warned]
    if not new:
        return
    listed = ", ".join(new[:MOST_NAMES])
    if len(new) > MOST_NAMES:
        listed += f" and {len(new) - MOST_NAMES} more"
    file, line = current_origin()
    warnings.warn_explicit(text.replace("{}", listed), PrecisionWarning, file, line)
    state.warned.update((text, name) for name in new)


def warn_of_unapplied(precision: Precision) -> None:
    """Name the roles that have a format, although another library's optimiser keeps their tensors."""
    roles = [role for role in ("storage", "momentum") if precision.formats[role] is not None]
    for key, format in precision.overrides.items():
        if format is not None and isinstance(key, str) and key.endswith(("storage", "momentum")):
            roles.append(key)
    text = (
        "these roles are not applied, since PyTorch's optimiser makes the updates: {}. Give each the "
        "format None, or compile the whole step with to_graph"
    )
    warn_once(precision.state, text, roles)
    lines = (f"the role {role}, which PyTorch's optimiser keeps" for role in roles)
    precision.state.left_in_float.update(dict.fromkeys(lines))


def warn_of_uncalibrated(state: PrecisionState, sites: Iterable[Site], trains: bool) -> None:
    """Warn of moving ranges that a function is about to use, and that nothing has set or moved.

    Training may start from the initial ranges, since it moves them. But after a calibration, the
    user expects every range to fit.
    """
    if trains and not state.was_calibrated:
        return
    text = (
        "these sites were never calibrated, and round on their initial ranges: {}. Call this "
        "function within precision.calibrating(), or set their ranges"
    )
    warn_once(state, text, [site.name for site in sites if site.is_uncalibrated])
