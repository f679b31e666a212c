"""What the Python API refuses or answers before any check."""

import pytest

import leakmagic


def plain_step():
    pass


async def coroutine_step():
    pass


@pytest.mark.parametrize(
    ("step", "arguments", "error", "cause"),
    [
        (None, {}, TypeError, "not step()"),
        (coroutine_step, {}, TypeError, "async"),
        (plain_step, {"runs": 2}, ValueError, "at least 3"),
        (plain_step, {"runs": 5.0}, TypeError, "whole"),
        (plain_step, {"warmup": -1}, ValueError, "negative"),
    ],
)
def test_bad_arguments(step, arguments, error, cause):
    with pytest.raises(error, match=cause):
        leakmagic.check(step, **arguments)


def test_lazy_package_lists_and_gives_each_public_name():
    assert set(leakmagic.__all__) <= set(dir(leakmagic))
    assert [getattr(leakmagic, name).__name__ for name in leakmagic.__all__] == leakmagic.__all__
    assert not hasattr(leakmagic, "absent")
