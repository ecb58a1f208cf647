"""Loops: `scan`, its gradient, what moves out of a body, and bodies that the host steps through."""
