"""Reverse-mode differentiation of graphs, loops included."""
