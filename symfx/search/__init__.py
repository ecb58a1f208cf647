"""Many trials of one model: sweeps, and the search for the narrowest widths that it trains with."""

from symfx.search.record import Search, Trial
from symfx.search.sweeping import sweep
from symfx.search.widths import search_widths

__all__ = ["Search", "Trial", "search_widths", "sweep"]
