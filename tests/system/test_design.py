"""The shape of the source."""

import ast
import shutil
from collections import Counter

from tools.support import ROOT, python

FILES = [path for folder in ("symfx", "ops", "codegen") for path in (ROOT / folder).rglob("*.py")]


def linted(folder, planted=""):
    """What import-linter says of the source, laid out as it is when it is installed."""
    package = shutil.copytree(ROOT / "symfx", folder / "symfx")
    for name in ("ops", "codegen"):
        shutil.copytree(ROOT / name, package / name)
    (package / "ops" / "planted.py").write_text(planted)
    program = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    return python("-c", program, ROOT / "pyproject.toml", "--no-cache", cwd=folder)


def test_imports_run_one_way(tmp_path):
    result = linted(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_import_in_the_wrong_direction_is_named(tmp_path):
    result = linted(tmp_path, planted="import symfx.passes.stabilise")
    assert result.returncode and "symfx.ops.planted -> symfx.passes.stabilise" in result.stdout


def test_few_modules_are_loose():
    assert len(list((ROOT / "symfx").glob("*.py"))) <= 6


def test_no_file_is_long():
    assert [path for path in FILES if path.read_bytes().count(b"\n") > 500] == []


def test_no_class_name_means_two_things():
    nodes = (node for path in FILES for node in ast.walk(ast.parse(path.read_bytes())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert names["Apply"] == 1
    assert [name for name, count in names.items() if count > 1] == []
