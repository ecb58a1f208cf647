"""The order of a search's trials: a coordinate descent over its widths.

The order follows from the trials' errors alone, so a search resumes by replaying them. A *key* is
one of `Widths`: a role, or a role in one layer.
"""

from __future__ import annotations

from collections.abc import Sequence

from symfx.search.record import MULTIPLIED, STORED, Search, Widths

LEAST_SHARE = 0.02
"""A layer gets a width of its own only if it has more than this share of the bit-operations."""

Verdicts = list[tuple[Widths, bool]]
"""Some widths, each with whether its error is within the tolerance."""


class _Untried(Exception):
    """The descent has come to widths that have no verdict yet."""

    def __init__(self, widths: Widths) -> None:
        super().__init__(widths)
        self.widths = widths


def upcoming(search: Search, narrowest: int, widest: int, count: int, depth: int) -> list[Widths]:
    """The widths of the next trial, and then others that are worth running ahead: `count` at most.

    The others have not run yet, and may come within `depth` trials. They are found breadth first,
    by guessing each verdict both ways. If the search is over, the list is empty.
    """
    if not search.workload:  # The descent needs the costs, which only the first trial gives.
        count = 1
    known = [(trial.widths, search.accepts(trial.error)) for trial in search.trials]
    found: list[Widths] = []
    queue: list[Verdicts] = [[]]
    while queue and len(found) < count:
        guesses = queue.pop(0)
        try:
            _Descent(search, known + guesses, narrowest).run(widest)
        except _Untried as untried:
            widths = untried.widths
            error = search.spare_error(widths)
            if not found or (error is None and widths not in found):
                found.append(widths)
            if len(guesses) + 1 < depth:
                outcomes = [True, False] if error is None else [search.accepts(error)]
                queue += [[*guesses, (widths, passes)] for passes in outcomes]
    return found


class _Descent:
    """Replays the descent with given verdicts, and raises `_Untried` at the first one it lacks."""

    def __init__(self, search: Search, verdicts: Verdicts, narrowest: int) -> None:
        self.search = search
        self.verdicts = verdicts
        self.narrowest = narrowest
        self.widths: Widths = {}
        """The narrowest widths that have passed."""

    def run(self, widest: int) -> None:
        """Narrow the multiplied roles together, then each, then each layer's, then what is stored."""
        if not self._passes(dict.fromkeys((*MULTIPLIED, *STORED), widest)):
            return
        self._bisect(MULTIPLIED)
        for key in self._by_share(MULTIPLIED, 0):
            self._step_down(key)
        for key in self._by_share(self.search.layer_knobs(), LEAST_SHARE):
            self._step_down(key)
        for role in STORED:
            if self.search.sites_of(role):
                self._bisect([role])

    def _passes(self, changes: Widths) -> bool:
        """Whether the widths pass with these changes. If they do, the changes are kept."""
        widths = self.widths | changes
        passes = next((verdict for tried, verdict in self.verdicts if tried == widths), None)
        if passes is None:
            raise _Untried(widths)
        if passes:
            self.widths = widths
        return passes

    def _bisect(self, keys: Sequence[str]) -> None:
        """Find the narrowest width that passes for these keys together."""
        low = self.narrowest
        high = self.widths[keys[0]]
        while low < high:
            middle = (low + high) // 2
            if self._passes(dict.fromkeys(keys, middle)):
                high = middle
            else:
                low = middle + 1

    def _step_down(self, key: str) -> None:
        """Narrow one key a bit at a time, for as long as it passes."""
        _, _, role = key.rpartition(":")
        width = self.widths.get(key, self.widths[role])
        while width > self.narrowest and self._passes({key: width - 1}):
            width -= 1

    def _by_share(self, keys: Sequence[str], least: float) -> list[str]:
        """The keys whose sites take part in more than `least` of the bit-operations, dearest first."""
        total, _ = self.search.costs(self.widths)
        shares = {}
        for key in keys:
            others, _ = self.search.costs(self.widths | {key: 0})
            shares[key] = 1 - others / (total or 1)
        dear = [key for key in keys if shares[key] > least]
        return sorted(dear, key=lambda key: -shares[key])
