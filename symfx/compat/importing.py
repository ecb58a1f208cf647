"""Serving the packages `theano` and `pylearn2` from a table of names."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from symfx.compat.flags import config


class Finder(MetaPathFinder, Loader):
    """An import hook that makes Theano's modules. `modules` has their contents by full name."""

    def __init__(self, modules: Mapping[str, Mapping[str, Any]]) -> None:
        self.modules = modules
        for path, contents in modules.items():
            for name, thing in contents.items():
                # An adapter that a function has made takes its public name, by which it is pickled.
                if isinstance(thing, (FunctionType, type)) and "<locals>" in thing.__qualname__:
                    thing.__module__, thing.__name__, thing.__qualname__ = path, name, name

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.modules:
            return ModuleSpec(name, self, is_package=True)
        if name.partition(".")[0] in self.modules:
            raise ModuleNotFoundError(f"symfx does not support the module {name}", name=name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> Any:
            """Import a submodule when it is first used, or say that a name is not supported."""
            path = f"{module.__name__}.{name}"
            if path in self.modules:
                return importlib.import_module(path)
            raise AttributeError(f"symfx does not support {path}")

        if module.__name__ == "theano":  # Until now, a program may have set the flags itself.
            config.read(os.environ.get("THEANO_FLAGS", ""))
        elif module.__name__ == "pylearn2":
            importlib.import_module("theano")
        contents = self.modules[module.__name__]
        names = list(contents)
        for path in self.modules:
            parent, _, child = path.rpartition(".")
            if parent == module.__name__:
                names.append(child)
        public = [name for name in names if not name.startswith("_")]
        vars(module).update(contents, __getattr__=missing, __all__=public)
