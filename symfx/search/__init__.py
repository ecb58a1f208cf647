"""Many trials of one model: sweeps, and the search for the narrowest widths that it trains with."""

from .record import Search, Trial
from .sweeping import sweep
from .widths import search_widths

__all__ = ["Search", "Trial", "search_widths", "sweep"]
