"""The precision pass: finding a graph's sites, rounding them, and keeping their ranges."""

from symfx.precision.notices import PrecisionWarning
from symfx.precision.policy import Precision
from symfx.precision.products import ProductRecord
from symfx.precision.recipes import Product, Recipe, recipe
from symfx.precision.site import Site

__all__ = ["Precision", "PrecisionWarning", "Product", "ProductRecord", "Recipe", "Site", "recipe"]
