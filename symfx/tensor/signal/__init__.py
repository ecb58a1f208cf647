"""Theano's `signal` package."""

from symfx.tensor.signal import pool

__all__ = ["pool"]
