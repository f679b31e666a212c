"""The reasons and the notes in the report of a check that repeats."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from leakmagic.counters import malloc
from leakmagic.detect import thresholds as limits
from leakmagic.detect.ledger import BLOCKS, MALLOC, RESIDENT
from leakmagic.detect.verdict import Decision, Doubt
from leakmagic.engine.explanations import Explanations
from leakmagic.engine.observer import Observer
from leakmagic.engine.policies.repeat import MOST_EXECUTIONS
from leakmagic.engine.repeat.runner import Runner
from leakmagic.engine.reporting import ignoring_note
from leakmagic.engine.session import DEFAULT_WARMUP
from leakmagic.report import Report
from leakmagic.units import plural, spell_bytes

_LONG_CHECK = MOST_EXECUTIONS - DEFAULT_WARMUP


@dataclass
class CheckNotes:
    """Collects what happened during a check besides the measurements, and words it."""

    _runner: Runner
    _observer: Observer
    _explanations: Explanations
    cut_short: str = ""
    """Why the check did not finish, if it did not."""
    preface: str = ""
    """What the frontend has to say first."""
    hint: str = ""
    """What to try if the verdict is quiet."""
    untraced: str = ""
    """What kept us from tracing allocations."""
    stopped_early: bool = False
    """The check took fewer runs than growth usually gets, since the growth is minor."""
    ran_out_of_runs: bool = False
    """Tracing wanted more runs than there were."""
    could_have_run_on: bool = False
    """The check stopped only because there was no sign of growth."""

    @property
    def following(self) -> str:
        """How the user would follow this code instead."""
        return "%%leakcheck --follow" if self._runner.session.target.noun == "cell" else "leakmagic.follow()"

    def reason(self, doubt: Doubt) -> str:
        if doubt is Doubt.CUT_SHORT:
            return self.cut_short
        if doubt is Doubt.OUT_OF_MEMORY:
            return "memory ran short before there were enough runs; try a smaller batch, or free some memory first"
        if doubt is Doubt.VANISHED:
            seen = (
                "memory grew while it was measured, and went away while the lines were traced, "
                "which may have caused that"
            )
        elif doubt is Doubt.COARSE:
            seen = "the process grew, but too little to tell a leak from its allocator"
        else:
            seen = "memory rose, but seldom, unevenly or ever more slowly, as a cache may"
        return f"{seen}; try more runs, with {self._option(4 * self._runner.session.run)}"

    def notes(self, decision: Decision) -> Iterator[str]:
        listed = self._explanations.listed
        lacks_lines = not all(explanation.is_traced for explanation in listed)
        if preface := " ".join(filter(None, [self.preface, *self._early_stop(decision)])):
            yield preface
        if self.hint and decision.verdict in ("clean", "bounded"):
            yield self.hint
        if shortage := self._runner.shortage:
            where = "memory" if shortage.device == "cpu" else f"memory on {shortage.device}"
            yield (
                f"Stopped early, to save the process from running out of {where}: "
                f"going on could take {spell_bytes(shortage.needed)}, and {spell_bytes(shortage.free)} is free."
            )
        if decision.verdict == "leak":
            runs = self._runner.session.run
            yield f"Still growing after {plural(runs, 'run')}. A cache with a higher limit would look the same."
            if self.ran_out_of_runs and lacks_lines:
                yield f"Too few runs were left to trace every finding: try {self._option(2 * runs)}."
            findings = (explanation.finding for explanation in listed)
            if self.untraced and not all(finding._holder or finding._verb for finding in findings):
                yield self.untraced
            yield from ignoring_note(listed, self._runner.session.target)
        if self.cut_short and lacks_lines:
            yield "This is what had grown by then. Lines are traced last, so they may be missing."
        if decision.verdict in ("clean", "bounded", "cycle"):
            yield self._sensitivity()

    def complete(self, report: Report, decision: Decision) -> Report:
        watches = tuple(watch.result(self._runner.session.target) for watch in self._runner.watches)
        return replace(report, _watches=watches, _is_finished=not (self.cut_short or self._runner.shortage))

    def _option(self, runs: int) -> str:
        return f"-n {runs}" if self._runner.session.target.noun == "cell" else f"runs={runs}"

    def _early_stop(self, decision: Decision) -> Iterator[str]:
        if self.stopped_early and decision.verdict == "leak":
            yield (
                "It stopped early, since the growth is minor; to see whether the growth ends, as a cache's would, "
                f"use {self._option(_LONG_CHECK)}."
            )

    def _sensitivity(self) -> str:
        """Return what a quiet check could not have seen."""
        evidence = self._observer.evidence
        remainders = evidence.observations.balance.remainders if evidence.observations else {}
        runs = _LONG_CHECK if self.could_have_run_on else 0
        least = {source: remainder.least_shown(runs) for source, remainder in remainders.items()}
        for feature in self._observer.features:
            least |= feature.least_shown()
        period = max(2 if self.could_have_run_on else 1, evidence.measured_runs // limits.SURE_RISES)
        parts = [
            f"one Python object or tensor kept {f'every {period} runs, or more often' if period > 1 else 'per run'}"
        ]
        if MALLOC in least:
            parts.append(f"native growth from {spell_bytes(least[MALLOC])} per run")
        if BLOCKS in least:
            parts.append(f"{plural(least[BLOCKS], 'lost number')} per run")
        for source, size in least.items():
            if source not in (MALLOC, BLOCKS):
                parts.append(f"{spell_bytes(size)} per run in {source.name}")
        unmeasured = ""
        if MALLOC not in least:
            unmeasured = ", but native growth was not measured"
        elif RESIDENT not in least and malloc.is_exact():
            unmeasured = ", but memory outside malloc was not measured"
        return f"This check would have seen {'; '.join(parts)}{unmeasured}. It could miss less, or what is rarer."
