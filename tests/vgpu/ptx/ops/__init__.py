"""One PTX instruction -> C statements. An unknown opcode or modifier is an error."""

from . import arithmetic, control, convert, memory  # noqa: F401  (they register the handlers)
from .base import translate  # noqa: F401
