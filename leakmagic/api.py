"""Checks of a function, for scripts and tests."""

from collections.abc import Callable, Iterable

from leakmagic.analysis.thresholds import DEFAULT_WARMUP
from leakmagic.engine.check import Checker
from leakmagic.engine.schedule import Plan
from leakmagic.report import Report
from leakmagic.targets.function import function_target, named_watches, run_function


class LeakError(AssertionError):
    """The verdict was `leak` or `inconclusive`. The message is the text report."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: our own frames would tell the user nothing."""
        return [f"LeakError: {self}"]


def check(
    step: Callable[[], object],
    *,
    runs: int | None = None,
    warmup: int = DEFAULT_WARMUP,
    watch: Iterable[Callable[[], object]] = (),
    ignore: Iterable[str] = (),
) -> Report:
    """Call `step` repeatedly, and report what grows. Its side effects repeat, and its exceptions pass through.

    With `runs` (3 or more), it is called exactly `warmup + runs` times. Otherwise it is called 7 times,
    or up to 60 if something grows. Each of `watch` gives a number or a container, to show by run and by line.
    Growth at a path in `ignore`, or below one, leaves the verdict; `*` stands for any text.
    """
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("ignore takes paths as text, such as 'history'")
    with Checker(function_target(step), Plan(runs, warmup, named_watches(watch), patterns)) as checker:
        for _ in checker.runs:
            run_function(step)
    return checker.report()


def assert_no_leaks(
    step: Callable[[], object],
    *,
    runs: int | None = None,
    warmup: int = DEFAULT_WARMUP,
    watch: Iterable[Callable[[], object]] = (),
    ignore: Iterable[str] = (),
) -> None:
    """Like `check`, but raises `LeakError` if the verdict is `leak` or `inconclusive`."""
    __tracebackhide__ = True
    raise_if_failed(check(step, runs=runs, warmup=warmup, watch=watch, ignore=ignore))


def raise_if_failed(report: Report) -> None:
    __tracebackhide__ = True
    if report.verdict in ("leak", "inconclusive"):
        raise LeakError(repr(report))
