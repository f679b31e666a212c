"""The one-way flow that docs/architecture.md describes."""

import ast
import re

from support import ROOT

PACKAGE = ROOT / "leakmagic"


def rows_by_part():
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("\n\n")[2].splitlines()[2:]
    return {part: row for row, line in enumerate(table) for part in re.findall(r"`(\w+)/?`", line.split("|")[1])}


def imported_parts(path):
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("leakmagic."):
            yield node.module.split(".")[1]


def test_each_part_imports_only_those_below_it():
    rows = rows_by_part()
    parts = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    del parts[PACKAGE / "__init__.py"]

    upward = [
        (path.name, other) for path, part in parts.items() for other in imported_parts(path) if rows[other] < rows[part]
    ]

    assert set(parts.values()) == set(rows)
    assert upward == []
