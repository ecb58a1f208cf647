"""Serving the `theano` package from a table of names."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Finder(MetaPathFinder, Loader):
    """`modules` has the contents of each module by its full name."""

    def __init__(self, modules: Mapping[str, Mapping[str, Any]]) -> None:
        self.modules = modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.modules:
            return ModuleSpec(name, self, is_package=True)
        if name.startswith("theano."):
            raise ModuleNotFoundError(f"symfx does not support the module {name}", name=name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> Any:
            if (path := f"{module.__name__}.{name}") in self.modules:
                return importlib.import_module(path)
            raise AttributeError(f"symfx does not support {path}")

        vars(module).update(self.modules[module.__name__], __getattr__=missing)
        children = (path.rpartition(".") for path in self.modules)
        below = [name for parent, _, name in children if parent == module.__name__]
        vars(module)["__all__"] = [
            x for x in (*self.modules[module.__name__], *below) if x[0] != "_"
        ]
