"""The shape of the source."""

import ast

import networkx as nx

from tools.support import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    .removeprefix("symfx.")
    .removesuffix(".__init__"): path
    for folder in ("symfx", "ops", "codegen")
    for path in (ROOT / folder).rglob("*.py")
}


def imported(name, path):
    """With the imports inside functions, but without those that only type checkers make."""
    package = name.split(".")[: None if path.stem == "__init__" else -1]
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [x for x in tree.body if "TYPE_CHECKING" != ast.unparse(getattr(x, "test", x))]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.removeprefix("symfx.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("symfx")):
            parts = (node.module or "").split(".")
            parts = package[: len(package) + 1 - node.level] + parts if node.level else parts[1:]
            module = ".".join(filter(None, parts))
            own = (f"{module}.{alias.name}".lstrip(".") for alias in node.names)
            yield from (full if full in FILES else module for full in own)


def test_imports_run_one_way():
    modules = nx.DiGraph(
        (name, other)
        for name, path in FILES.items()
        for other in imported(name, path)
        if other in FILES
    )
    packages = nx.DiGraph([name.split(".")[0] for name in edge] for edge in modules.edges)
    packages.remove_edges_from(list(nx.selfloop_edges(packages)))
    for graph in (modules, packages):
        assert [part for part in nx.strongly_connected_components(graph) if len(part) > 1] == []
    for lower, upper in [("graph", "ops"), ("ops", "codegen"), ("codegen", "compile")]:
        assert nx.has_path(packages, upper, lower)


def test_no_file_is_long():
    assert [name for name, path in FILES.items() if path.read_bytes().count(b"\n") > 500] == []
