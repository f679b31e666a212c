"""The tracer's listeners that find a storing line: one reads probes after each line, and one lists the lines."""

from collections.abc import Sequence
from types import FrameType
from typing import Any, Protocol

from leakmagic.blame import bytecode
from leakmagic.blame.source import Site, Visit
from leakmagic.blame.trace import EVERY_FRAME, Listener, Tracer
from leakmagic.runtime.faults import pass_on_if_the_jobs


class Probe(Protocol):
    """Reads a value after each line, and is told where it changed."""

    def read(self) -> Any: ...

    def note(self, site: Site, before: Any, after: Any) -> None: ...


class ProbeListener(Listener):
    """Reads probes after each line, and tells a probe on which line its value changed."""

    def __init__(self, probes: Sequence[Probe], users_probes: Sequence[Probe] = ()) -> None:
        """`users_probes` are too slow to read inside libraries."""
        self.only_stores = False
        """Count a change only on a line that can store. Set this if other threads change the values too."""
        self._library_probes, self._probes = list(probes), [*probes, *users_probes]
        self._values: list[Any] = []

    def on_begin(self, tracer: Tracer) -> None:
        self._values = [_read(probe) for probe in self._probes]

    def on_line_end(self, tracer: Tracer, frame: FrameType, line: int, level: int) -> None:
        values = self._values
        for index, probe in enumerate(self._library_probes if level == EVERY_FRAME else self._probes):
            value = _read(probe)
            if value != values[index]:
                before, values[index] = values[index], value
                if before is not None and value is not None:
                    site = tracer.site(frame, line)
                    if not self.only_stores or can_store(site):
                        probe.note(site, before, value)

    def on_stop(self, tracer: Tracer) -> None:
        self._library_probes, self._probes = [], []

    def on_leave(self) -> None:
        self._values = []


def _read(probe: Probe) -> Any:
    try:
        return probe.read()
    except Exception as error:  # an object can be half built at any line, and our error would land in the cell
        pass_on_if_the_jobs(error)
        return None


def can_store(site: Site | None) -> bool:
    """Return whether the innermost line of a call stack can store into a container or an attribute."""
    spot = site and (site.calls[-1] if site.calls else site.top)
    return bool(spot and bytecode.can_store(spot))


class VisitListener(Listener):
    """Lists the lines that run, for growth that no probe can watch."""

    def __init__(self, *, in_libraries: bool = True) -> None:
        self._in_libraries = in_libraries
        self._visits: dict[tuple[int, int, int], Visit] = {}  # by code address, line, and line of the top frame
        self._lines_run = 0

    @property
    def visits(self) -> list[Visit]:
        return list(self._visits.values())

    def on_event(self, tracer: Tracer, frame: FrameType, event: str, argument: object, level: int) -> None:
        if event != "line" or (level == EVERY_FRAME and not self._in_libraries):
            return
        line = frame.f_lineno or 0
        key = (id(frame.f_code), line, tracer.top.line if tracer.top else 0)
        visit = self._visits.get(key)
        if visit is None:
            visit = self._visits[key] = Visit(tracer.site(frame, line))
        self._lines_run += 1
        visit.count += 1
        visit.last = self._lines_run
