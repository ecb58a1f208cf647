"""Running a program's own files as Python 2, by translating each as it is imported.

fissix rewrites the text, in memory. Its syntax tree then gets the lines of the original, and Python
2's meaning of `/`, `round` and `pickle`.
"""

from __future__ import annotations

import ast
import builtins
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from symfx.compat import arithmetic2

ONLY_IN_PYTHON2 = (
    "ConfigParser", "Queue", "StringIO", "basestring", "cStringIO", "execfile", "long", "raw_input",
    "reduce", "unichr", "unicode", "urllib2",
)  # fmt: skip
"""Common modules and built-in names that Python 3 lacks."""


@functools.cache
def _translator(is_in_package: bool) -> Any:
    from fissix import refactor

    fixers = set(refactor.get_fixers_from_package("fissix.fixes"))
    fixers -= {"fissix.fixes.fix_sorted"}  # It is a matter of style.
    if not is_in_package:  # Its neighbours are found on the path, as they were.
        fixers.remove("fissix.fixes.fix_import")
    return refactor.RefactoringTool(sorted(fixers))


def translated(source: str, path: str, is_in_package: bool) -> CodeType:
    """Compile the text of a Python 2 file. The code has the lines of that text."""
    from fissix.pgen2.parse import ParseError

    try:
        tree = _translator(is_in_package).refactor_string(f"{source}\n", path)
    except ParseError as error:
        _, (line, column) = error.context
        text = "".join(source.splitlines()[line - 1 : line])
        raise SyntaxError("this is not Python 2", (path, line, column + 1, text)) from None
    text = str(tree)
    try:
        module = ast.parse(text, path)
    except TabError:  # Python 2 took a tab for up to eight spaces.
        text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(8), text)
        module = ast.parse(text, path)
    module = OldMeanings(divides="division" not in tree.future_features).visit(module)
    _renumber(ast.fix_missing_locations(module), _original_lines(tree), text, source)
    return compile(module, path, "exec", dont_inherit=True)


def _original_lines(tree: Any) -> dict[int, int]:
    """For each line of the new text that has a token of the old one, the line that this had."""
    found: dict[int, int] = {}
    line = 1
    for leaf in tree.leaves():
        line += leaf.prefix.count("\n")
        if leaf.lineno and leaf.value.strip():
            found.setdefault(line, leaf.lineno)
        line += leaf.value.count("\n")
    return found


def _renumber(module: ast.AST, lines: dict[int, int], text: str, source: str) -> None:
    """Give each node its old line. It loses its columns if the line has changed."""
    new_lines, old_lines = text.split("\n"), source.split("\n")
    old = [1]
    for line in range(1, len(new_lines) + 1):
        old.append(lines.get(line, old[-1]))
    for node in ast.walk(module):
        place = vars(node)
        if "lineno" in place:
            first, last = place["lineno"], place["end_lineno"]
            place.update(lineno=old[first], end_lineno=max(old[first], old[last]))
            if first != last or new_lines[first - 1] != old_lines[old[first] - 1]:
                place.update(col_offset=-1, end_col_offset=-1)


class OldMeanings(ast.NodeTransformer):
    """Gives Python 2's meaning to what Python 3 would run without complaint, and with another."""

    def __init__(self, divides: bool) -> None:
        self.divides = divides

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if self.divides and isinstance(node.op, ast.Div):
            return ast.copy_location(_call("divide", node.left, node.right), node)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if not (self.divides and isinstance(node.op, ast.Div)):
            return node
        target = node.target
        new: ast.stmt
        if isinstance(target, ast.Name):
            new = ast.Assign(
                [target], _call("divide_in_place", ast.Name(target.id, ast.Load()), node.value)
            )
        elif isinstance(target, ast.Attribute):
            new = ast.Expr(
                _call("divide_attribute", target.value, ast.Constant(target.attr), node.value)
            )
        else:
            new = ast.Expr(_call("divide_item", target.value, target.slice, node.value))
        return ast.copy_location(new, node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id == "round":
            node.func = _call("rounding", node.func)  # The name may be the program's own.
        return node

    def visit_alias(self, node: ast.alias) -> ast.AST:
        if node.name == "pickle":
            node.name, node.asname = "cPickle", node.asname or "pickle"
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module == "pickle" and not node.level:
            node.module = "cPickle"
        return node


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    module = ast.Name("__python2__", ast.Load())
    return ast.Call(ast.Attribute(module, function, ast.Load()), list(arguments), [])


class Python2Loader(SourceFileLoader):
    """Loads a file as Python 2. It neither reads nor writes a cached translation."""

    def get_code(self, fullname: str) -> CodeType:
        source = importlib.util.decode_source(self.get_data(self.path))
        return translated(source, self.path, "." in self.name or self.is_package(self.name))


class Python2Finder(MetaPathFinder):
    """An import hook for the program's own files: those that do not lie in one of the `libraries`."""

    def __init__(self, libraries: Sequence[str]) -> None:
        self.libraries = set(map(os.path.realpath, libraries))
        self.own: set[str] = set()
        """The names of the program's modules and packages at the top level."""

    def find_spec(
        self, name: str, path: Any = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        is_built_in = name in sys.builtin_module_names
        if is_built_in or (name != top and top not in self.own):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        if name == top:
            place = next(iter(spec.submodule_search_locations or [spec.origin or ""]))
            if os.path.realpath(os.path.dirname(place)) in self.libraries:
                return None
            self.own.add(top)
        if type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = Python2Loader(name, spec.loader.path)
        return spec


def is_sign_of_python2(error: SyntaxError | NameError | ModuleNotFoundError) -> bool:
    """Whether this is how a program in Python 2 would fail in Python 3."""
    return isinstance(error, SyntaxError) or error.name in ONLY_IN_PYTHON2


def use_python2(folder: str) -> None:
    """From now on, take the files in `folder` for Python 2, and in any that the program adds to its path."""
    if importlib.util.find_spec("fissix") is None:
        raise ImportError("--python2 needs an extra: pip install 'symfx[python2]'")
    _translator(True)  # What it imports is no part of the program.
    libraries = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
    builtins.__python2__ = arithmetic2  # type: ignore[attr-defined]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), Python2Finder(libraries))


def run_script(path: str) -> None:
    """Run a Python 2 file as the module `__main__`."""
    main = ModuleType("__main__")
    main.__file__ = path
    code = Python2Loader("__main__", path).get_code("__main__")
    sys.modules["__main__"] = main
    exec(code, vars(main))
