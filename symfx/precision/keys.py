"""What identifies a site, before it has a format or any state."""

from __future__ import annotations

from typing import NamedTuple

from symfx.formats import Format
from symfx.graph import Variable
from symfx.precision.recipes import Recipe


class Override(NamedTuple):
    """The format that `layers=` or `attention=` gives to all of a layer's tensors, or its recipe."""

    format: Format | Recipe | None


class Anchor(NamedTuple):
    """Says what a site is to some parameters, such as the first operand of their first product.

    A name may depend on the order of compiling. An anchor does not, so checkpoints go by anchors.
    """

    what: str
    variables: frozenset[Variable]

    def part(self, what: str) -> Anchor:
        """The anchor of something that belongs to this one's."""
        return self._replace(what=f"{self.what} {what}")


class SiteKey(NamedTuple):
    """A site that the analysis asks for."""

    name: str
    role: str
    anchors: tuple[Anchor, ...] = ()
    override: Override | None = None

    @property
    def gradient(self) -> SiteKey:
        """The site of the same tensor's gradient."""
        anchors = tuple(anchor.part("grad") for anchor in self.anchors)
        return SiteKey(f"{self.name}.grad", "gradient", anchors, self.override)


def numbered(name: str, number: int) -> str:
    """The name of one of several things that would have the same. The first gets no number."""
    return name if number == 1 else f"{name}#{number}"
