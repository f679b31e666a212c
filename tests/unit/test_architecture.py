"""The one-way flow that docs/architecture.md describes."""

import ast
import re

import pytest
from support import ROOT

pytestmark = pytest.mark.fast

PACKAGE = ROOT / "leakmagic"


def rows_by_part():
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("\n\n")[2].splitlines()[2:]
    return {part: row for row, line in enumerate(table) for part in re.findall(r"`(\w+)/?`", line.split("|")[1])}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("leakmagic."):
            yield node.module.split(".")[1]
        elif isinstance(node, ast.ImportFrom) and node.module == "leakmagic":
            yield from (name.name for name in node.names)


def test_each_part_imports_only_those_below_it():
    rows = rows_by_part()
    parts = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    del parts[PACKAGE / "__init__.py"]

    upward = [
        (path.name, other) for path, part in parts.items() for other in imported_parts(path) if rows[other] < rows[part]
    ]

    assert set(parts.values()) == set(rows)
    assert upward == []


def test_each_module_and_class_says_what_it_is():
    trees = {path: ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]

    silent = [
        (path.name, getattr(node, "name", ""))
        for path, node in nodes
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]

    assert silent == []
