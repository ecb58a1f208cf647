"""Pooling, under the module path that Theano gives it."""

from symfx.ops import pool_2d, pool_3d

__all__ = ["pool_2d", "pool_3d"]
