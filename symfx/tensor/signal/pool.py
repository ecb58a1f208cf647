"""Pooling, where Theano has it."""

from symfx.ops import pool_2d, pool_3d

__all__ = [
    "pool_2d", "pool_3d",
]  # fmt: skip
