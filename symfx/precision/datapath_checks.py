"""Refusing a product whose formats, rotation, multiplier and accumulator do not fit together."""

from __future__ import annotations

from collections.abc import Sequence

from symfx import ops
from symfx.formats import (
    Accumulator,
    AnyAccumulator,
    Binary,
    Chunked,
    FixedPoint,
    Format,
    SharedScale,
    TensorCore,
)
from symfx.formats.accumulator import registers


class AccumulatorError(ValueError):
    """A product cannot be computed in the way that was asked for."""


def refusal(name: str, origin: object, cause: str) -> AccumulatorError:
    """The error for a product, which goes by its name or else by the line that made it."""
    return AccumulatorError(f"{name or f'the product created at {origin}'}: {cause}")


def block_of(format: Format | None) -> int:
    """How many terms share a scale in a block format. In any other it is 0, which all numbers divide."""
    return next((rule.block for rule in format.scales if rule.per == "block"), 0) if format else 0


def misfit(
    formats: Sequence[Format | None],
    accumulator: AnyAccumulator | None,
    rotation: ops.Hadamard | None = None,
    multiplier: ops.Multiplier | None = None,
) -> str | None:
    """Say why a product cannot sum the elements of these formats in this way, if it cannot."""
    for format in formats if rotation else ():
        if (
            (block := block_of(format))
            and rotation
            and block % rotation.size
            and rotation.size % block
        ):
            return (
                f"the rotation {rotation} would mix the terms of different blocks of {format}; "
                "one of the two lengths must divide the other"
            )
    if accumulator is None and multiplier is None:
        return None
    return _misfit_of_scales(formats, accumulator) or _misfit_of_elements(
        [ops.element_format(format) for format in formats], accumulator, multiplier
    )


def _misfit_of_scales(
    formats: Sequence[Format | None], accumulator: AnyAccumulator | None
) -> str | None:
    for format in filter(None, formats):
        blocks = [rule for rule in format.scales if rule.per == "block"]
        if (format.scales and not isinstance(format, SharedScale)) or blocks[1:]:
            return (
                f"{format} is no SharedScale with one kind of block, so it has no elements to sum"
            )
        if blocks and isinstance(accumulator, Chunked):
            if block_of(format) % accumulator.terms:
                return (
                    f"{format} has a new scale every {block_of(format)} terms, so the runs of "
                    f"{accumulator} must divide that"
                )
            if isinstance(accumulator.outer, Accumulator):
                return f"{format} scales each run, so the outer {accumulator.outer} cannot add them"
    return None


def _misfit_of_elements(
    elements: Sequence[Format | None],
    accumulator: AnyAccumulator | None,
    multiplier: ops.Multiplier | None,
) -> str | None:
    first = registers(accumulator)[0]
    if isinstance(first, TensorCore):
        try:
            first.rule(*elements)
        except ValueError as error:
            return str(error)
    for element in elements:
        if multiplier and not isinstance(element, FixedPoint):
            return f"a multiplier takes integer codes, and {element or 'float'} is not fixed point"
        # An operand without a format may yet turn out to be integers or a mask.
        if isinstance(first, Accumulator) and not isinstance(element, FixedPoint | Binary | None):
            return (
                f"an integer accumulator adds codes, and {element} is not fixed point; "
                "it needs a Float accumulator"
            )
    if multiplier and multiplier.table is not None:
        rows, columns = (2**element.bits for element in elements if element)
        if multiplier.table.shape not in ((rows, columns), (rows * columns,)):
            a, b = elements
            return f"the multiplier is {multiplier}, but {a} by {b} needs {rows} by {columns}"
    return None
