"""The shape of the source."""

import shutil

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
