"""What the user has asked of the passes that need shapes."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from symfx.codegen import Stopwatch
from symfx.graph import Variable
from symfx.parallel import Ranks


class Options(NamedTuple):
    """How a graph is to be compiled."""

    device: str

    finite: Collection[Variable] | None = None
    """The shared variables whose updates are checked for NaN and infinity, along with the outputs.

    With None, nothing is checked.
    """

    exact: bool = False
    """Whether sums must give the same bits on every device, and on any number of ranks."""

    integer_matmul: bool = True
    """Whether fixed-point operands may be multiplied as integer codes."""

    fusion: bool = True

    lazy: Stopwatch | None = None
    """If small kernels are emulated until they repay compiling: the time spent on that so far."""

    ranks: Ranks | None = None
    """The processes among which the batch is divided."""

    outputs_on_device: bool = False
    """Whether a GPU keeps the outputs, instead of copying them to the host."""

    def for_inner_use(self) -> Options:
        """The options of a graph whose outputs symfx itself reads, and so does not check."""
        return self._replace(finite=None, outputs_on_device=False)
