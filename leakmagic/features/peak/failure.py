"""Explains a failed allocation from the frames of its error, and keeps none of them."""

import mmap
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from traceback import walk_tb
from types import FrameType
from typing import Any

from leakmagic import libraries
from leakmagic.blame.lines import next_node_number
from leakmagic.blame.source import Site, Spot
from leakmagic.counters import headroom, malloc
from leakmagic.counters.limits import free_addresses
from leakmagic.engine.feature import Feature
from leakmagic.engine.session import Session
from leakmagic.features.peak.advice import explained
from leakmagic.features.peak.parts import TIERS, Alive, alive
from leakmagic.heap.kinds import FailedAllocation
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import returned_roots
from leakmagic.heap.snapshot import Heap
from leakmagic.heap.stillness import BusyError
from leakmagic.render.text import peak_lines
from leakmagic.report import Peak, Report
from leakmagic.runtime.classes import class_name, is_a, members
from leakmagic.runtime.faults import Tolerating, pinning_nothing
from leakmagic.runtime.frames import own_stack, running_offsets
from leakmagic.runtime.origin import is_our_code
from leakmagic.steps.target import Target

_RESERVE, _SHARE_RESERVED = 16 << 20, 10
_LONGEST_CHAIN = 20
_NUMPYS = "_Array"
"""Its private class shows itself as a MemoryError."""
_UNWOUND = "These are the variables of the error's frames. What the failing line had made besides is freed by now."
_NO_ROOM = "There was too little memory left for a snapshot, so what is alive there is not known."
Frames = list[tuple[FrameType, int]]
"""Each with its line, the outermost first."""


class Failure(Feature):
    """Gives the report the peak at which an allocation failed."""

    def start(self, session: Session) -> None:
        """Reserve room for the explanation: small objects can fill an address space to its last page.

        The reserved pages are never touched, so none is resident.
        """
        super().start(session)
        self._target, self._faults = session.target, session.faults
        self._first_node = next_node_number()
        self.peak: Peak | None = None
        malloc.quality()  # it is found out once, by a trial block, which would not fit afterwards
        with Tolerating(OSError, OverflowError):  # there may be no room at all
            size = min(_RESERVE, free_addresses() // _SHARE_RESERVED)
            self._reserve: mmap.mmap | None = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)

    def stop(self) -> None:
        self._reserve = None

    def on_error(self, error: BaseException, is_reported: bool) -> None:
        """Explain the error if it is a failed allocation. Nothing that goes wrong here replaces `error`."""
        self.stop()
        with self._faults.losing("the failed allocation"), Tolerating(MemoryError):
            pinning_nothing(lambda: self._explain(error))
        if self.peak and not is_reported:
            with Tolerating(MemoryError, OSError, ValueError):  # the code may have closed the stream
                print("leakmagic:", "\n".join(peak_lines(self.peak, self.session.unit)), file=sys.stderr, flush=True)

    def amend(self, report: Report) -> Report:
        return replace(report, peak=self.peak) if self.peak else report

    def _explain(self, ending: BaseException) -> None:
        target = self._target
        chain = [(error, frames, _failed_allocation(error)) for error, frames in _chain(ending, target)]
        # With no room for a traceback's entry, Python raises a new error that has fewer frames.
        chain.sort(key=lambda link: _site(link[1], target).top is None)
        for error, frames, failed in chain:
            if failed:
                self._explain_frames(frames, failed, class_name(type(error)).removeprefix(_NUMPYS))
                return

    def _explain_frames(self, frames: Frames, failed: FailedAllocation, error: str) -> None:
        site = _site(frames, self._target)

        def peak(found: Alive, *notes: str) -> Peak:
            return replace(explained(found, None, None, site, self._target, failed=failed), _error=error, _notes=notes)

        self.peak = peak(Alive())
        try:
            self.peak = peak(self._alive([frame for frame, _ in frames]), _UNWOUND)
        except (MemoryError, OverflowError):
            self.peak = replace(self.peak, _notes=(_NO_ROOM,))
        except BusyError as busy:
            self.peak = replace(self.peak, _notes=(f"What is alive there is not known, since {busy}.",))

    def _alive(self, frames: list[FrameType]) -> Alive:
        target, offsets = self._target, running_offsets()
        return Heap(Reader(libraries.loaded, self._faults)).look(
            lambda: [*target.roots(), *returned_roots(frames)],
            lambda snapshot: alive(Names(snapshot, target.cell_name), since=self._first_node, offsets=offsets),
            room=headroom.host_free(),
            tiers=TIERS,
            barriers=[*target.namespaces, *frames],
        )


def _field(error: BaseException, name: str) -> Any:
    """Read a field of an exception without running a property that a subclass may have put in its place."""
    return members(BaseException)[name].__get__(error)


def _chain(error: BaseException | None, target: Target) -> Iterator[tuple[BaseException, Frames]]:
    """Yield an error and its causes, each with its frames.

    A cause's traceback starts where it was caught, so the frames above that are the later error's.
    """
    callers = {id(frame) for frame in own_stack() if not target.is_top(frame)}
    frames: Frames = []
    for depth in range(_LONGEST_CHAIN):
        own = list(walk_tb(_field(error, "__traceback__"))) if error is not None else []
        # A check may itself be started in an `except` block, whose error is none of this run's.
        if error is None or (depth and own and id(own[0][0]) in callers):
            return
        frames = [*takewhile(lambda entry: not own or entry[0] is not own[0][0], frames), *own]  # noqa: B023
        yield error, frames
        cause = _field(error, "__cause__")
        error = _field(error, "__context__") if cause is None else cause


def _failed_allocation(error: BaseException) -> FailedAllocation | None:
    message = next((part for part in _field(error, "args")[:1] if type(part) is str), "")
    known = (adapter.failed_allocation(error, message) for adapter in libraries.loaded())
    return next(filter(None, known), FailedAllocation(None) if is_a(error, MemoryError) else None)


def _site(frames: Frames, target: Target) -> Site:
    top = next((index for index, (frame, _) in enumerate(frames) if target.is_top(frame)), -1)
    spots = [Spot(frame.f_code, line or frame.f_code.co_firstlineno) for frame, line in frames]
    return Site(
        spots[top] if top >= 0 else None, tuple(spot for spot in spots[top + 1 :] if not is_our_code(spot.code))
    )
