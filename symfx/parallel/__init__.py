"""Data parallelism over MPI.

Every rank holds the whole state, and is called with the whole batch. The compiler gives each its
part of the work, so a function means the same on any number of ranks.
"""

from symfx.parallel.marking import divided
from symfx.parallel.ranks import RankError, Ranks, world

__all__ = ["RankError", "Ranks", "divided", "world"]
