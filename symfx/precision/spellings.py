"""Accumulators and recipes as the command line spells them."""

from __future__ import annotations

from symfx.formats import Accumulator, AnyAccumulator, Chunked, TensorCore, float_format
from symfx.formats.floats import NAMED
from symfx.formats.tensor_cores import CARDS
from symfx.precision.recipes import Recipe, recipe


def accumulator_named(text: str) -> AnyAccumulator:
    """The accumulator that a text names: bits, as in "20" or "20,wrap"; a float format; or a card.

    With a length, as in "H100/128", runs of so many terms are summed in it and added in float32.
    """
    inner, slash, terms = text.partition("/")
    if slash:
        if not terms.isdecimal():
            raise ValueError(f"expected the length of a run after the /, not {terms!r}")
        return Chunked(accumulator_named(inner), int(terms))
    bits, _, overflow = text.partition(",")
    if bits.isdecimal():
        return Accumulator(int(bits), overflow or "saturate")
    for card in CARDS:
        if text.lower() == card.lower():
            return TensorCore(card)
    if text not in NAMED:
        raise ValueError(f"{text!r} is none of {', '.join([*CARDS, *NAMED])}")
    return float_format(text)


def recipe_named(text: str) -> Recipe:
    """The recipe that a text names. Changes may follow its name, each after a "+".

    They are "nearest" for no stochastic rounding, "unrotated", and an accumulator.

    >>> print(recipe_named("fp8+H100/128").forward.accumulator)
    Chunked(TensorCore('H100'), 128)
    """
    name, *changes = text.split("+")
    accumulators = [change for change in changes if change not in ("nearest", "unrotated")]
    if accumulators[1:]:
        raise ValueError(f"{text!r} has more than one accumulator")
    try:
        accumulator = accumulator_named(*accumulators) if accumulators else None
    except ValueError as error:
        raise ValueError(f"after a + comes nearest, unrotated or an accumulator: {error}") from None
    found = recipe(name.lower(), "nearest" not in changes, accumulator)
    return found.changed(rotation=None) if "unrotated" in changes else found
