"""Finding the narrowest widths that a model can train with."""

from .descent import search_widths
from .record import Search, Trial

__all__ = ["Search", "Trial", "search_widths"]
