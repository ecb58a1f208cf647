"""The paper's schedules and orders of examples.

Each follows from the settings alone, so a run that resumes needs to know only how many steps it
has taken.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from symfx.util.dtypes import Array

FIRST_MOMENTUM = 0.5
LAST_MOMENTUM = 0.7

MOMENTUM_LIMIT = 0.85
"""A momentum that overshoots this far is replaced by the last."""


def schedule(rate: float, epochs: int, warming: int) -> Iterator[tuple[float, float]]:
    """Yield each epoch's learning rate and momentum, without end.

    The rate falls to a tenth in half of `epochs`, and the momentum rises for `epochs // warming`.
    Both follow the paper's recurrence, which may overshoot once.
    """
    momentum = FIRST_MOMENTUM
    last_rate = rate / 10
    fall = (last_rate - rate) / max(1, epochs // 2)
    rise = (LAST_MOMENTUM - momentum) / max(1, epochs // warming)
    while True:
        yield rate, momentum
        rate = rate + fall if rate > last_rate else last_rate
        momentum = momentum + rise if momentum < LAST_MOMENTUM else LAST_MOMENTUM
        # With few epochs, one step too far would stop learning or reverse it.
        if rate <= 0:
            rate = last_rate
        if momentum >= MOMENTUM_LIMIT:
            momentum = LAST_MOMENTUM


def whole_batches(rows: range | Array, batch: int) -> Array:
    """Arrange example numbers in order, with a batch in each row. A last, short batch is dropped."""
    count = len(rows) // batch * batch
    return np.asarray(rows, "int32")[:count].reshape(-1, batch)


def shuffled_batches(rows: range, batch: int, block: int | None, seed: int, epoch: int) -> Array:
    """The batches of one epoch, in random order.

    Without a `block`, the examples are shuffled. With one, batches stay as they are: blocks of that
    many are shuffled, and so are the batches in each. A short block comes last.
    """
    rng = np.random.RandomState([seed, epoch])
    if block is None:
        return whole_batches(rng.permutation(np.asarray(rows)), batch)
    batches = whole_batches(rows, batch)
    whole_blocks = len(batches) // block
    starts = [*(rng.permutation(whole_blocks) * block), whole_blocks * block]
    return np.concatenate([rng.permutation(batches[start : start + block]) for start in starts])
