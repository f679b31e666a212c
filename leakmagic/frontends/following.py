"""Following a job as it runs: `leakmagic.follow`, which `%%leakcheck --follow` and `leakmagic run` build on."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import CodeType, TracebackType

from leakmagic.counters.arena import in_own_arena
from leakmagic.detect.ignore import as_patterns
from leakmagic.engine.alone import alone
from leakmagic.engine.follow.follower import Follower
from leakmagic.engine.policies.follow import ANNOUNCED_STEPS
from leakmagic.frontends.features import standard_features
from leakmagic.heap.handle import Handle
from leakmagic.render.files import export as export_report
from leakmagic.render.files import with_process, writable_target
from leakmagic.render.text import report_text
from leakmagic.render.wording import is_minor
from leakmagic.report import Report, StrPath
from leakmagic.runtime.faults import Tolerating, pass_on_if_the_jobs
from leakmagic.steps.block import block_target
from leakmagic.steps.target import Target

StepName = str | Callable[..., object] | None
_SHOWN_SECONDS, _UNSHOWN_SECONDS = 2.0, 15.0
"""Between reports. One that is shown nowhere serves only to announce native growth."""
_ANNOUNCED_NATIVE_BYTES = 64_000_000
"""Caches by input shape fill for hundreds of steps, so native growth alone is announced only from this size."""
_running: list[Follower] = []


def _stop_in_child() -> None:
    while _running:
        _running.pop().stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)


def to_stderr(text: str) -> None:
    print(f"leakmagic: {text}", file=sys.stderr, flush=True)


class Following:
    """A job that is being followed."""

    def __init__(
        self,
        target: Target,
        step: StepName = None,
        ignore: Iterable[str] = (),
        export: Iterable[StrPath] | StrPath = (),
        on_report: Callable[[Report], None] | None = None,
        announce: Callable[[str], None] | None = None,
        *,
        peak: bool = False,
        reports_errors: bool = True,
    ) -> None:
        """`on_report` gets each live report, and `announce` what the user should hear of at once.

        `reports_errors` says that the report is shown after an error too.
        """
        self._reports_errors = reports_errors
        paths = [export] if isinstance(export, str | os.PathLike) else export
        self._exports = [writable_target(with_process(path)) for path in paths]
        interval = _SHOWN_SECONDS if self._exports or on_report else _UNSHOWN_SECONDS
        self._follower: Follower | None = Follower(
            target, step, as_patterns(ignore), self._publish, interval, standard_features(peak)
        )
        self._report = self._follower.report
        self._handles: list[Sequence[Handle]] = []
        self._on_report, self._announce = on_report, announce
        self._cleanup = ExitStack()
        self._pid: int | None = None
        self._unwritten: set[Path] = set()
        self._leaks: set[object] = set()

    @property
    def report(self) -> Report:
        """The evidence so far; after the `with` block, all of it."""
        return follower.report if (follower := self._follower) else self._report

    def tick(self) -> None:
        """Mark a step. From the first call on, nothing else counts as one."""
        if follower := self._follower:
            follower.tick()

    def _prepared(self, code: CodeType) -> CodeType:
        return self._follower.prepared(code) if self._follower else code

    def __enter__(self) -> "Following":
        if self._pid is not None or not self._follower:
            raise RuntimeError("this job has been followed already: call follow() again")
        with ExitStack() as cleanup:
            cleanup.enter_context(alone())
            self._pid = os.getpid()
            self._export(self._report)
            _running.append(self._follower)
            cleanup.callback(_running.remove, self._follower)
            cleanup.callback(self._follower.stop)
            self._follower.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, cls: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if os.getpid() == self._pid and (follower := self._follower):
            with self._cleanup:
                has_succeeded = isinstance(error, SystemExit) and error.code in (None, 0)
                try:
                    self._report = follower.finish(None if has_succeeded else error, self._reports_errors)
                except KeyboardInterrupt:  # or the last report would say that the job still runs
                    follower.finish(None if has_succeeded else error, self._reports_errors)
                    raise
            self._handles = [explanation.handles for explanation in follower.explanations.listed]
            self._follower = None  # its tables take tens of megabytes
            self._export(self._report)

    def _publish(self, report: Report) -> None:
        self._export(report)
        if self._on_report:
            self._on_report(report)
        if not report._is_live:
            self._say(report_text(report))
        elif report.verdict == "leak" and not is_minor(report):
            self._announce_leak(report)
        elif self._leaks and report.verdict in ("clean", "bounded"):
            self._leaks = set()
            self._say(f"that growth has not lasted. Now: {report_text(replace(report, _notes=()))}")

    def _announce_leak(self, report: Report) -> None:
        leaks = {
            (finding._holder or finding.kind, finding.cell_line or finding.source_line) for finding in report.findings
        }
        is_early = all(finding.kind == "native" for finding in report.findings) and (
            report.executions * (report.bytes_per_run or 0) < _ANNOUNCED_NATIVE_BYTES
        )
        if report.executions >= ANNOUNCED_STEPS and not is_early and leaks - self._leaks:
            self._leaks |= leaks
            self._say(f"so far: {report_text(replace(report, _notes=()))}")

    def _export(self, report: Report) -> None:
        for target in self._exports:
            try:
                in_own_arena(partial(export_report, report, target))
            except Exception as error:  # whatever it is, the job must go on
                pass_on_if_the_jobs(error)
                if target not in self._unwritten:
                    self._unwritten.add(target)
                    self._say(f"{target.name} was not written: {error}.")
            else:
                self._unwritten.discard(target)

    def _say(self, text: str) -> None:
        if self._announce:
            with Tolerating(OSError, ValueError):  # the job may have closed the stream
                self._announce(text)


def follow(
    step: StepName = None, *, ignore: Iterable[str] = (), export: Iterable[StrPath] | StrPath = (), peak: bool = False
) -> Following:
    """Follow the `with` block as it runs, once and to its end, and report what grows from step to step.

    A step is a call of the result's `tick()`; else `step`, which is a function, its name or "FILE:LINE"; else a
    training iteration; else a call of the outermost `nn.Module`; else a second. The result's `report` has the evidence
    so far, and each `export` file is rewritten as it comes. A leak is announced on stderr once it is sure.
    With `peak`, the report explains the highest point of one of the first steps.
    """
    target = block_target(sys._getframe(1))
    return Following(target, step, ignore, export, announce=to_stderr, peak=peak, reports_errors=False)
