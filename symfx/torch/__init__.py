"""PyTorch's modules as symfx graphs. This package needs the extra `symfx[torch]`."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ImportError("symfx.torch needs PyTorch, which is an extra: pip install 'symfx[torch]'")

from symfx.torch.errors import UnsupportedError
from symfx.torch.graphs import ModuleGraph, to_graph
from symfx.torch.wrapping import WrappedModule, wrap

__all__ = ["ModuleGraph", "UnsupportedError", "WrappedModule", "to_graph", "wrap"]
