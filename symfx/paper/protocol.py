"""The paper's schedules and orders of examples. Each follows from the settings alone, so a run
that resumes needs to know only how many steps it has taken."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from symfx.util.dtypes import Array

MOMENTUM = 0.5, 0.7


def schedule(rate: float, epochs: int, warming: int) -> Iterator[tuple[float, float]]:
    """Each epoch's rate and momentum, without end. The rate falls to a tenth in half of `epochs`,
    and the momentum rises in one in `warming`; by the paper's recurrence, which may overshoot once."""
    (momentum, last_momentum), last_rate = MOMENTUM, rate / 10
    fall = (last_rate - rate) / max(1, epochs // 2)
    rise = (last_momentum - momentum) / max(1, epochs // warming)
    while True:
        yield rate, momentum
        rate = rate + fall if rate > last_rate else last_rate
        momentum = momentum + rise if momentum < last_momentum else last_momentum
        # With few epochs, one step too far would stop learning or reverse it.
        rate = rate if rate > 0 else last_rate
        momentum = momentum if momentum < 0.85 else last_momentum


def whole_batches(rows: range | Array, batch: int) -> Array:
    return np.asarray(rows, "int32")[: len(rows) // batch * batch].reshape(-1, batch)


def shuffled_batches(rows: range, batch: int, block: int | None, seed: int, epoch: int) -> Array:
    """Shuffled examples; or shuffled blocks of shuffled batches, with a short block last."""
    rng = np.random.RandomState([seed, epoch])
    if block is None:
        return whole_batches(rng.permutation(np.asarray(rows)), batch)
    batches = whole_batches(rows, batch)
    whole = len(batches) // block
    starts = [*rng.permutation(whole) * block, whole * block]
    return np.concatenate([rng.permutation(batches[start : start + block]) for start in starts])
