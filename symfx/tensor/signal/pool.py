"""Pooling, where Theano has it."""

from symfx.ops import pool_2d

__all__ = ["pool_2d"]
