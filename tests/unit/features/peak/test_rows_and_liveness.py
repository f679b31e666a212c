"""The peak's rows, and which variables code reads again."""

import textwrap

import pytest

from leakmagic.features.peak.liveness import Liveness
from leakmagic.features.peak.rows import MOST_ROWS, Piece, pattern, rows
from leakmagic.heap.links import Step, Via
from leakmagic.heap.paths import Path


def path(text):
    root, *names = text.split(".")
    return Path(root, tuple(Step(Via.INDEX, int(one)) if one.isdigit() else Step(Via.ATTRIBUTE, one) for one in names))


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["m.fc.weight"], "m.fc.weight"),
        (["m.0.weight", "m.2.weight"], "m[*].weight"),
        (["m.a.weight", "m.b.0.c.weight"], "m.*.weight"),
        (["m.weight", "m.b.weight"], "m.*.weight"),
        (["m.layers.0.q", "m.layers.1.k"], "m.layers[*].*"),
        (["m", "m.a"], "m.*"),
    ],
)
def test_like_paths_make_one_pattern(paths, expected):
    assert pattern(list(map(path, paths))).spell() == expected


def test_rows_are_few_and_keep_each_roles_bytes():
    pieces = [Piece(role, "cpu", 100_000 + n, path(f"v{n}")) for n in range(40) for role in ("other", "gradients")]

    parts = rows(pieces)

    assert len(parts) == MOST_ROWS + 2
    assert [part.bytes for part in parts] == sorted((part.bytes for part in parts), reverse=True)
    assert sum(part.bytes for part in parts if part.role == "other") == sum(range(100_000, 100_040))


@pytest.mark.parametrize(
    ("source", "is_read"),
    [
        ("a = f(); g(a)\npeak()", False),
        ("a = f()\npeak(a)", True),
        ("a = f()\npeak()\ng(a)", True),
        ("a = f()\npeak()\na = f(); g(a)", False),
        ("a = f()\npeak()\nif c: a = f()\ng(a)", True),
        ("for n in c:\n  g(a)\n  peak()", True),
        ("for n in c:\n  a = f(); g(a)\n  peak()", False),
        ("for n in c:\n  a = peak()\n  g(a)", False),
        ("try:\n  peak()\n  a = 1\nexcept E:\n  g(a)", True),
        ("a = f()\ng(a,\n  peak())", True),
        ("a = f()\npeak()\n[a for _ in c]", True),
        ("a = f()\npeak()\ng(locals())", True),
        ("a = f()\npeak()\nshell.run_line_magic('time', 'g(a)')", True),
    ],
)
@pytest.mark.parametrize("in_function", [False, True])
def test_variable_is_read_again_only_if_some_way_leads_to_a_read(source, is_read, in_function):
    source = "def function(a):\n" + textwrap.indent(source, "  ") if in_function else source
    code = compile(source, "", "exec")
    code = next(one for one in code.co_consts if hasattr(one, "co_code")) if in_function else code

    assert Liveness(code).is_read("a", source[: source.index("peak")].count("\n") + 1) is is_read
