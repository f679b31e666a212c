"""`@pytest.mark.no_leaks`. pytest loads this in every session, so the engine is imported only for a marked test."""

import functools
import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from leakmagic.units import parse_bytes

if TYPE_CHECKING:
    from leakmagic.engine.repeat.plan import Plan

_SIGNATURE = "no_leaks(runs=None, warmup=2, ignore=(), max_bytes=0)"


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line(
        "markers", f"{_SIGNATURE}: repeat the test's body, with its fixtures set up once, and fail if memory grows"
    )


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Imports the engine before any fixture can patch what that needs."""
    if marker := item.get_closest_marker("no_leaks"):
        _settings(marker)


# The older kind of wrapper, since the newer would stop an old pytest from starting at all.
@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    if not (marker := item.get_closest_marker("no_leaks")):
        yield
        return
    if not isinstance(item, pytest.Function):
        pytest.fail("no_leaks can repeat only a test function or method", pytrace=False)
    test = _RepeatedTest(item, *_settings(marker))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(item, "obj", test.repeating())
        if test.instance is not None:  # unittest looks the method up by its name
            patch.setitem(vars(test.instance), item.originalname, item.obj)
        outcome = yield
    if outcome.excinfo is None and not test.has_started:
        problem = "no_leaks checked nothing: whatever ran this test did not call its function, or did not await it"
        outcome.force_exception(pytest.fail.Exception(problem, pytrace=False))


def _settings(marker: "pytest.Mark") -> "tuple[Plan, int]":
    from leakmagic import render  # noqa: F401
    from leakmagic.detect.ignore import as_patterns
    from leakmagic.engine.repeat.plan import Plan
    from leakmagic.frontends import api  # noqa: F401

    def no_leaks(runs: Any = None, warmup: Any = Plan.warmup, ignore: Any = (), max_bytes: Any = 0) -> tuple[Plan, int]:
        return Plan(runs, warmup, ignore=as_patterns(ignore)), parse_bytes(max_bytes)

    try:
        inspect.signature(no_leaks).bind(*marker.args, **marker.kwargs)  # its error names no function of ours
        return no_leaks(*marker.args, **marker.kwargs)
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(f"bad argument to {_SIGNATURE}: {error}", pytrace=False) from None


class _RepeatedTest:
    """Stands in for a test's function, so that pytest, unittest or an async plugin calls it as usual."""

    def __init__(self, item: pytest.Function, plan: "Plan", max_bytes: int) -> None:
        self._item, self._body, self._plan, self._max_bytes = item, item.obj, plan, max_bytes
        self.instance = item.instance  # an older pytest takes it from the function that we replace
        self.has_started = False

    def repeating(self) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = None
            with self._checking() as runs:
                for _ in runs:
                    result = self._body(*args, **kwargs)
            return result

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = None
            with self._checking() as runs:
                for _ in runs:
                    result = await self._body(*args, **kwargs)
            return result

        return functools.wraps(self._body)(call_async if inspect.iscoroutinefunction(self._body) else call)

    @contextmanager
    def _checking(self) -> Iterator[Iterator[None]]:
        from leakmagic.engine.repeat.check import Checker
        from leakmagic.frontends.api import fails
        from leakmagic.frontends.features import standard_features
        from leakmagic.steps.function import body_target

        __tracebackhide__ = True
        self.has_started = True
        checker = Checker(body_target(self._body, self._names), replace(self._plan, features=standard_features()))
        try:
            with checker:
                yield checker.runs
        except BaseException:
            if (run := checker.session.executions) > 1:
                note = f"This came in run {run}: no_leaks repeats the test's body, with its fixtures set up once."
                self._item.add_report_section("call", "no_leaks", note)
            raise
        report = checker.report()
        if fails(report, self._max_bytes):
            pytest.fail(repr(report), pytrace=False)
        self._item.add_report_section("call", "no_leaks", repr(report))

    def _names(self) -> dict[str, object]:
        """Return the test's arguments, `self` and its other fixtures, by name.

        A fixture that only pytest held would pass for pytest's own memory.
        """
        request = self._item._request
        fixtures = {name: request.getfixturevalue(name) for name in request.fixturenames}
        arguments = {name: fixtures[name] for name in self._item._fixtureinfo.argnames}
        return {**arguments, "self": self.instance, **fixtures}
