"""The measured part of a check: what is done between runs, from the census to the findings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from leakmagic.diff.assess import CYCLE_BYTES, assess
from leakmagic.diff.growth import Growth, Place
from leakmagic.diff.trend import Trend, slope
from leakmagic.explain.inquiry import Inquiry
from leakmagic.explain.outcome import Outcome
from leakmagic.heap.reader import reading
from leakmagic.measure import process
from leakmagic.measure.collector import Collector
from leakmagic.measure.recorder import Recorder


class Observer:
    """Keeps `outcome` up to date. It holds the roots and the census, so drop it when the check ends."""

    def __init__(self, outcome: Outcome, collector: Collector, is_distributed: bool) -> None:
        self._outcome, self.collector, self._is_distributed = outcome, collector, is_distributed
        process.native_bytes()  # its first call makes objects, which must not look new
        collector.start()
        self._recorder = Recorder(collector.census, outcome.subject.roots)
        self._record = outcome.record = self._recorder.record
        self.inquiry = Inquiry(outcome.subject, self._recorder)
        self._native_offset = 0

    def before_sampled_run(self) -> None:
        self.collector.collect()
        self.collector.hold_garbage()

    def after_sampled_run(self, run: int) -> None:
        self._recorder.count_resources(run)
        garbage = self.collector.take_garbage()
        if self._record.surveys:  # until we know the holders, we cannot tell what it shares with them
            with self._unweighed():
                self._weigh_garbage(garbage, run)
        del garbage
        self.collector.collect()
        with self._unweighed() as native:
            self._recorder.read_gauges(run)
            self._sample(run, native)

    def survey(self, run: int) -> None:
        with self._unweighed():
            self._recorder.survey(run)
            self._sample(run, self._record.native[-1])

    def release_old_garbage(self, run: int) -> bool:
        """Look again once what freezing kept is gone. False if there was none."""
        record, before = self._record, self._outcome.assessment
        held = process.native_bytes()
        if not self.collector.thaw() or record.runs[-1] != run:
            return False
        freed_objects = self.collector.collect()
        freed_bytes = held - process.native_bytes()
        if not freed_objects:
            return False
        self._native_offset += freed_bytes
        native = next(
            (one for one in before.having(Trend.GROWING) if one.place is Place.NATIVE and not one.gauge), None
        )
        # Old garbage can pass for native growth only if new objects kept taking its place.
        is_replacing = slope(list(zip(record.runs, record.retained, strict=True))) > 0
        if native and is_replacing and freed_bytes > (native.points[-1][1] - native.points[0][1]) / 2:
            record.native_since = run
        with self._unweighed():
            self._sample(run, record.native[-1])
        return True

    def explain(self, growths: Sequence[Growth]) -> None:
        """Call once the inquiry's runs are traced."""
        if any(growth.place is Place.ORPHANS for growth in growths):
            self._recorder.survey_late()
            self.collector.collect()
        self._outcome.explained, refuted = self.inquiry.findings(self._outcome.warmups)
        assessment = self._outcome.assessment
        standing = [growth for growth in assessment.growths if growth is not refuted]
        self._outcome.assessment = replace(assessment, growths=standing)

    @contextmanager
    def _unweighed(self) -> Iterator[int]:
        """Gives the cell's native bytes. What we add is not the cell's; what goes may be, freed by another thread."""
        before = process.native_bytes()
        yield before + self._native_offset
        self._native_offset -= max(0, process.native_bytes() - before)

    def _sample(self, run: int, native: int) -> None:
        with reading() as reader:
            self._recorder.sample(reader, run, native)
            is_exact = process.native_is_exact()
            self._outcome.assessment = assess(self._record, is_exact, self._is_distributed, self._outcome.ignore)

    def _weigh_garbage(self, garbage: list[object], run: int) -> None:
        with reading() as reader:
            scale, sample = self._recorder.weigh_garbage(reader, garbage, run, CYCLE_BYTES)
            self._record.garbage.append(sample)
            if sample.total >= CYCLE_BYTES:
                self.inquiry.examine_garbage(scale, sample.total)
