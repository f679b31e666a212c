"""The patterns of --ignore."""

import pytest

from leakmagic.detect.ignore import matches


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("history", "history[-1].grad_fn", True),
        ("history", "history.rows", True),
        ("history", "history → list", True),
        ("history", "history2[-1]", False),
        ("history", "run.history", False),
        ("*.history", "run.history[-1]", True),
        ("log['a']", "log['a'][-1]", True),
        ("log['a']", "log['b'][-1]", False),
        ("log[*]", "log['b'][-1]", True),
        ("h?story", "history", False),
        ("a*b*c", "a.c.b", False),
        ("*", "", False),
        ("“history”", "history[-1]", True),
        ("log[\u2018a\u2019]", "log['a'][-1]", True),
        ('log["a"]', "log['a'][-1]", True),
        ('log["it\u2019s"]', "log['it\u2019s'][-1]", True),
        ("log['a\xa0b']", "log['a b'][-1]", True),
    ],
)
def test_only_the_star_is_special(pattern, path, expected):
    assert matches([pattern], path) is expected
