"""Data parallelism over MPI.

Every rank holds the whole state, and is called with the whole batch. The compiler gives each its
part of the work, so a function means the same on any number of ranks.
"""

from .marking import divided
from .plan import DividedPlan
from .ranks import RankError, Ranks, world

__all__ = ["DividedPlan", "RankError", "Ranks", "divided", "world"]
