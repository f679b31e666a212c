"""The one-way flow that docs/architecture.md describes."""

import ast
import re

from support import ROOT

PACKAGE = ROOT / "leakmagic"


def rows_by_part():
    table = (
        (ROOT / "docs" / "architecture.md")
        .read_text("utf-8")
        .partition("| Part |")[2]
        .split("\n\n")[0]
        .splitlines()[2:]
    )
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


def modules_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_only_the_frontends_import_a_feature():
    """So the core works without any, and no feature depends on another."""
    found = [
        (str(path.relative_to(PACKAGE)), module)
        for path in PACKAGE.rglob("*.py")
        for module in modules_imported_by(path)
        if module.startswith("leakmagic.features.")
        if path.relative_to(PACKAGE).parts[0] != "frontends"
        if path.relative_to(PACKAGE).parts[:2] != ("features", module.split(".")[2])
    ]

    assert found == []


def test_detection_reads_nothing_of_the_process():
    """So a recording gives the same verdict anywhere."""
    imported = {module for path in PACKAGE.glob("detect/*.py") for module in modules_imported_by(path)}
    own = {module.split(".")[1] for module in imported if module.startswith("leakmagic.")}

    assert own == {"detect", "report"}
    assert {module.split(".")[0] for module in imported}.isdisjoint({"gc", "os", "psutil", "sys", "time"})


def test_no_two_classes_share_a_name():
    classes = [
        node.name
        for path in PACKAGE.rglob("*.py")
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]

    assert sorted(name for name in set(classes) if classes.count(name) > 1) == []
