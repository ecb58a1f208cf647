"""The order of trials. It follows from their errors alone, so a search resumes by replaying them."""

from __future__ import annotations

from collections.abc import Sequence

from symfx.search.record import MULTIPLIED, STORED, Search, Widths

WORTH = 0.02  # of the bit-operations: the least share for which a layer gets a width of its own

Verdicts = list[tuple[Widths, bool]]


class _Untried(Exception):
    """The descent has come to widths that have no verdict yet."""


def upcoming(search: Search, narrowest: int, widest: int, count: int, depth: int) -> list[Widths]:
    """The next trial; then, up to `count`, those that have not run and may come within `depth`."""
    known = [(trial.widths, search.accepts(trial.error)) for trial in search.trials]
    found: list[Widths] = []
    paths: list[Verdicts] = [[]]
    while paths and len(found) < (count if search.workload else 1):
        guesses = paths.pop(0)
        try:
            _Descent(search, known + guesses, narrowest).run(widest)
        except _Untried as untried:
            (widths,), error = untried.args, search.spare_error(*untried.args)
            found += [widths] * (not found or (error is None and widths not in found))
            outcomes = [True, False] if error is None else [search.accepts(error)]
            paths += [[*guesses, (widths, x)] for x in outcomes if len(guesses) + 1 < depth]
    return found


class _Descent:
    def __init__(self, search: Search, verdicts: Verdicts, narrowest: int) -> None:
        self.search, self.verdicts, self.narrowest = search, verdicts, narrowest
        self.widths: Widths = {}  # the narrowest that have passed

    def run(self, widest: int) -> None:
        """All multiplied roles together, then each, then each layer's, and last what is stored."""
        if not self._passes(dict.fromkeys((*MULTIPLIED, *STORED), widest)):
            return
        self._bisect(MULTIPLIED)
        for knob in self._by_share(MULTIPLIED, 0):
            self._step_down(knob)
        for knob in self._by_share(self.search.layer_knobs(), WORTH):
            self._step_down(knob)
        for role in STORED:
            if self.search.sites_of(role):
                self._bisect([role])

    def _passes(self, changes: Widths) -> bool:
        widths = self.widths | changes
        passes = next((verdict for own, verdict in self.verdicts if own == widths), None)
        if passes is None:
            raise _Untried(widths)
        if passes:
            self.widths = widths
        return passes

    def _bisect(self, knobs: Sequence[str]) -> None:
        low, high = self.narrowest, self.widths[knobs[0]]
        while low < high:
            middle = (low + high) // 2
            passes = self._passes(dict.fromkeys(knobs, middle))
            low, high = (low, middle) if passes else (middle + 1, high)

    def _width(self, knob: str) -> int:
        return self.widths.get(knob) or self.widths[knob.rpartition(":")[2]]

    def _step_down(self, knob: str) -> None:
        while self._width(knob) > self.narrowest and self._passes({knob: self._width(knob) - 1}):
            pass

    def _by_share(self, knobs: Sequence[str], least: float) -> list[str]:
        """Those whose sites take part in more than `least` of the bit-operations, dearest first."""
        total = self.search.costs(self.widths)[0] or 1
        shares = {k: 1 - self.search.costs(self.widths | {k: 0})[0] / total for k in knobs}
        return sorted((k for k in knobs if shares[k] > least), key=lambda k: -shares[k])
