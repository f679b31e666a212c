"""How high memory stands in each interval of a run, on the host and on each device."""

import sys
import tracemalloc
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from statistics import median
from typing import NamedTuple

from leakmagic import libraries
from leakmagic.blame.allocations import is_profiled
from leakmagic.counters import malloc
from leakmagic.counters.limits import has_room_for_memray
from leakmagic.features.peak.levels import Heights
from leakmagic.features.peak.marks import LARGEST_OBJECT, HigherMark, Mark, MemrayMark, SampledMark, Seen
from leakmagic.features.peak.small_objects import USUAL_BYTES, SmallObjects, object_count
from leakmagic.features.peak.thresholds import NOISE
from leakmagic.heap.kinds import DeviceMark
from leakmagic.runtime.faults import pass_on_if_the_jobs
from leakmagic.runtime.tracing import can_hook_threads
from leakmagic.units import spell_bytes

_TELLING_OBJECTS = 100
"""An interval that makes fewer than this says nothing of their size: some of them are ours."""


class _Method(IntEnum):
    """How the host is measured. A run goes on to the next method when its capture is full."""

    EVERY_OBJECT = 0
    MALLOC_ONLY = 1
    SAMPLES = 2


class _Reading(NamedTuple):
    """The counters at one end of an interval."""

    devices: dict[str, DeviceMark]
    malloc_bytes: int
    objects: int
    object_bytes: int
    """How many small objects Python has, and their bytes."""


class _Span(NamedTuple):
    """The readings around one interval."""

    start: _Reading
    end: _Reading
    follows_snapshot: bool


class _Move(NamedTuple):
    """What the memory of one device did in one interval, in bytes."""

    before: int
    """The change since the end of the last interval."""
    change: int
    rise: int


class HeightMeter:
    """Measures runs, one at a time. What we ourselves take between an `end` and the next `begin` does not count."""

    def __init__(self) -> None:
        self.is_complete = False
        """The host's mark saw each interval of the last run."""
        # A device on which nothing is allocated from now on keeps its peak statistics.
        self._idle = {device: mark.taken for device, mark in _device_marks().items() if mark.taken}
        self._lost_peaks: dict[str, int] = {}
        self._first_method = self._method = _Method.EVERY_OBJECT
        self._why_sampled = ""
        self._small_objects, self._object_bytes = SmallObjects(), USUAL_BYTES
        self._marks: list[Mark] = []
        self._spans: list[_Span] = []
        self._start, self._follows_snapshot = _Reading({}, 0, 0, 0), False

    def open(self) -> None:
        """Prepare for a run. Whatever happens, call `close` afterwards."""
        self._marks, self._spans = [], []
        self._add_mark(self._first_method)
        _Reading(_device_marks(), *self._read_host())  # the first reading makes objects

    def stop(self) -> None:
        """Stop watching the host, from any thread. What was seen so far is kept."""
        for mark in self._marks:
            mark.stop()

    def close(self) -> None:
        for mark in self._marks:
            mark.close()

    def _add_mark(self, method: _Method) -> None:
        # tracemalloc hooks the same allocator, and with PYTHONMALLOC=malloc there is none.
        if method is _Method.EVERY_OBJECT and (tracemalloc.is_tracing() or not sys.getallocatedblocks()):
            method = _Method.MALLOC_ONLY
        self._method = method
        if method is _Method.SAMPLES:
            self._why_sampled = "the code allocates too often for memray to record it all"
        elif not has_room_for_memray():
            self._why_sampled = "memray would take too much of the room under this process's `ulimit`"
        elif not can_hook_threads():
            self._why_sampled = "memray is not safe beside an audit hook before Python 3.12"
        elif is_profiled():
            self._why_sampled = "a profiler is running, and memray would stop it"
        else:
            try:
                if method is _Method.EVERY_OBJECT:
                    self._marks.append(MemrayMark(sees_objects=True))
                else:
                    self._marks.append(HigherMark(MemrayMark(sees_objects=False), SampledMark()))
                return
            except ImportError:
                self._why_sampled = "memray is not installed (on Linux and macOS: `pip install memray`)"
            except (RuntimeError, OSError) as error:
                pass_on_if_the_jobs(error)
                self._why_sampled = "memray is in use already, or cannot write its file"
        self._method = _Method.SAMPLES
        self._marks.append(SampledMark())

    def begin(self, follows_snapshot: bool = False) -> None:
        """Start an interval. What other threads did since the last one counts, unless a snapshot hides it."""
        # To end a capture would stop a profiler that the run has started.
        if self._marks[-1].is_full and sys.getprofile() is None:
            self._marks[-1].stop()
            self._add_mark(_Method(self._method + 1))
            follows_snapshot = True  # it leaves as much of ours behind
        devices = _device_marks()
        for device, mark in devices.items():
            if mark.reset and mark.peak > mark.used and mark.taken != self._idle.get(device):
                self._lost_peaks.setdefault(device, mark.peak)
                mark.reset()
                devices[device] = mark._replace(peak=mark.used)
        self._follows_snapshot, self._start = follows_snapshot, _Reading(devices, *self._read_host())
        self._marks[-1].begin()

    def end(self) -> None:
        self._marks[-1].end()
        host = self._read_host()  # first, since reading a device makes objects
        end = _Reading(_device_marks(), *host)
        self._spans.append(_Span(self._start, end, self._follows_snapshot))

    def _read_host(self) -> tuple[int, int, int]:
        """Return the last fields of a `_Reading`. A capture of every object would show our reading of their bytes."""
        malloc_bytes, objects = malloc.rough_bytes(), object_count()
        if self._method is _Method.EVERY_OBJECT:
            return malloc_bytes, objects, self._object_bytes * objects
        return malloc_bytes, objects, self._small_objects.bytes_of(objects)

    def rest(self) -> None:
        """Prepare for a snapshot."""
        self._marks[-1].rest()

    def heights(self) -> list[Heights]:
        """Return the heights of each interval. Call this after the run's last `end`."""
        self.stop()
        seen = [interval for mark in self._marks for interval in mark.read(self._object_bytes)]
        self.is_complete = None not in seen
        if not self.is_complete:
            self._first_method = _Method(min(self._first_method + 1, _Method.SAMPLES))
        self._learn_object_size(seen)
        earlier = [None, *self._spans]
        moves = [self._moves(*arguments) for arguments in zip(earlier, self._spans, seen, strict=False)]
        return _accumulated(moves, self._spans)

    def _learn_object_size(self, seen: Sequence[Seen | None]) -> None:
        """Note the mean size of the small objects that the run made, for the older ones that a capture sees freed."""
        count = size = 0
        for span, interval in zip(self._spans, seen, strict=True):
            made = span.end.objects - span.start.objects
            if interval and interval.objects is not None and made >= _TELLING_OBJECTS:
                count += made
                size += interval.objects
        if size > 0:
            self._object_bytes = min(size // count, LARGEST_OBJECT)

    def _moves(self, last: _Span | None, span: _Span, seen: Seen | None) -> dict[str, _Move]:
        start, end, seen = span.start, span.end, seen or Seen(0)
        before = last.end if last else start
        gap = self._host_change(before, start, seen.objects_before) if last else 0
        moves = {"cpu": _Move(gap, self._host_change(start, end, seen.objects), seen.rise)}
        for device, mark in end.devices.items():
            first = start.devices.get(device, DeviceMark())
            # A mark that stood higher already tells nothing, unless it was passed.
            is_telling = first.peak <= first.used or mark.peak > first.peak
            gap = first.used - before.devices.get(device, first).used
            moves[device] = _Move(gap, mark.used - first.used, mark.peak - first.used if is_telling else 0)
        return moves

    def _host_change(self, start: _Reading, end: _Reading, objects: int | None) -> int:
        """Return the change by malloc's count, which unlike a capture knows the size of an old block that is freed."""
        if objects is None:
            objects = end.object_bytes - start.object_bytes
        return end.malloc_bytes - start.malloc_bytes + objects

    def notes(self, devices: Sequence[str]) -> Iterator[str]:
        """Say how the last run was measured on the host and on these devices, and what was not left as it was."""
        if self._method is _Method.SAMPLES:
            yield (
                f"The peak on the host is approximate, since {self._why_sampled}. Memory was sampled, so what a line "
                "takes only briefly may be missed."
            )
        elif not self.is_complete:
            yield (
                "The peak on the host is approximate, since memray's recording was cut short. What a line takes only "
                "briefly may be missed."
            )
        else:
            yield (
                "The peak on the host was measured by memray. It can miss the memory of a library that has its own "
                "allocator, such as polars."
            )
        marks = self._start.devices
        for device in devices:
            if marks.get(device, DeviceMark()).reset:
                yield f"The height on {device} is by its allocator's high-water mark."
            else:
                yield f"{device} keeps no high-water mark, so what lives there only inside one line was missed."
        for device, peak in self._lost_peaks.items():
            yield (
                f"The peak statistics of {device} had to be reset and cannot be put back: "
                f"max_memory_allocated was {spell_bytes(peak)}."
            )


def _device_marks() -> dict[str, DeviceMark]:
    return {device: mark for adapter in libraries.loaded() for device, mark in adapter.device_marks().items()}


def _accumulated(moves: Sequence[dict[str, _Move]], spans: Sequence[_Span]) -> list[Heights]:
    """Add the intervals' moves up to heights above the run's start."""
    gaps = [move["cpu"].before for move in moves[1:]]
    usual_gap = int(median(gaps)) if gaps else 0
    heights, level = [], Counter[str]()
    for by_device, span, next_gap in zip(moves, spans, [*gaps, usual_gap], strict=True):
        before = {device: move.before for device, move in by_device.items()}
        if span.follows_snapshot or abs(before["cpu"]) <= NOISE:  # it is our doing, and not another thread's
            before["cpu"] = 0
        level.update(before)
        start = dict(level)
        high = {device: level[device] + max(0, move.change, move.rise) for device, move in by_device.items()}
        gain = {device: move.change for device, move in by_device.items()}
        level.update(gain)
        # A line may reuse an object that we have just freed. We then allocate one more than usual after it.
        gain["cpu"] += next_gap - usual_gap
        heights.append(Heights(start, high, dict(level), gain))
    return heights
