"""Checks of a function, for scripts and tests."""

from collections.abc import Callable, Iterable

from leakmagic.detect.ignore import as_patterns
from leakmagic.engine.repeat.check import Checker
from leakmagic.engine.repeat.plan import Plan
from leakmagic.engine.session import DEFAULT_WARMUP
from leakmagic.frontends.features import standard_features
from leakmagic.report import Report
from leakmagic.steps.function import function_target, named_watches, run_function
from leakmagic.units import parse_bytes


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
    peak: bool = False,
) -> Report:
    """Call `step` repeatedly, and report what grows. Its side effects repeat, and its exceptions pass through.

    With `runs` (3 or more), it is called exactly `warmup + runs` times. Otherwise it is called 7 times,
    or up to 60 if something grows. Without `runs`, each call starts from the same torch model, which ends up
    trained once; that may take one more call. With `runs`, the model trains on.
    Each of `watch` gives a number or a container, to show by run and by line.
    Growth at a path in `ignore`, or below one, leaves the verdict; `*` stands for any text.
    With `peak`, the report explains the highest point of one call. That takes 2 to 4 more calls, or 2 of `runs`.
    """
    target = function_target(step)
    with Checker(
        target, Plan(runs, warmup, named_watches(watch), as_patterns(ignore), features=standard_features(peak))
    ) as checker:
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
    max_bytes: float | str = 0,
) -> None:
    """Like `check`, but raises `LeakError` if the verdict is `leak` or `inconclusive`.

    Growth of up to `max_bytes` per run, a number or text such as "2kB", does not fail.
    """
    __tracebackhide__ = True
    budget = parse_bytes(max_bytes)
    raise_if_failed(check(step, runs=runs, warmup=warmup, watch=watch, ignore=ignore), budget)


def fails(report: Report, max_bytes: int) -> bool:
    """A budget of bytes excuses neither descriptors and threads, nor a check that did not finish."""
    is_measured = report._is_finished and not any(finding._resources for finding in report.findings)
    is_within = max_bytes > 0 and is_measured and report.bytes_per_run is not None and report.bytes_per_run <= max_bytes
    return report.verdict in ("leak", "inconclusive") and not is_within


def raise_if_failed(report: Report, max_bytes: int) -> None:
    __tracebackhide__ = True
    if fails(report, max_bytes):
        raise LeakError(repr(report))
