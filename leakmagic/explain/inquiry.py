"""From what grows to findings: traces the lines, and describes each cause."""

from collections.abc import Iterator, Sequence
from itertools import chain

from leakmagic.diff.growth import Growth, Place
from leakmagic.diff.trend import Trend
from leakmagic.explain import clues
from leakmagic.explain.exhibit import Exhibit
from leakmagic.explain.findings import Cause, Explained, finding_of
from leakmagic.explain.holders import exhibit_holder, locate
from leakmagic.explain.operators import CounterTracer, OperatorTracer
from leakmagic.explain.probes import CounterProbe, NodeProbe, holder_probe, native_probe
from leakmagic.explain.source import Site, deeper_spot
from leakmagic.explain.suspects import Suspect, join
from leakmagic.explain.trace import Tracer, Visit
from leakmagic.explain.unnamed import exhibit_unnamed
from leakmagic.heap import pytorch
from leakmagic.heap.origin import is_library
from leakmagic.heap.reader import Family, reading
from leakmagic.measure import process
from leakmagic.measure.recorder import GARBAGE, ORPHANS, Recorder
from leakmagic.measure.scale import Scale
from leakmagic.run.subject import Subject
from leakmagic.units import spell_bytes

# Each one slows the traced run. Any more are counted, and left unexplained.
MOST_SUSPECTS = 24
_IN_PYTHON = (Place.HOLDER, Place.ORPHANS, Place.GARBAGE)
_DWARFS = 100


class Inquiry:
    def __init__(self, subject: Subject, recorder: Recorder) -> None:
        self._subject, self._recorder = subject, recorder
        self._suspects: list[Suspect] = []
        self._garbage: tuple[int, Exhibit] | None = None
        self._run_starts: list[int] = []
        self._nodes: NodeProbe | None = None
        self._recording_lines: set[int] = set()
        self._visits: list[Visit] = []

    @staticmethod
    def runs_needed(growths: Sequence[Growth]) -> int:
        in_python = [growth.period for growth in growths if growth.place in _IN_PYTHON]
        in_counters = [growth.period for growth in growths if growth.place not in _IN_PYTHON]
        return max(in_python, default=0) + max(in_counters, default=0) + any(map(_may_be_an_operators, growths))

    def note_run_start(self) -> None:
        if torch := pytorch.loaded():
            self._run_starts.append(torch.next_node_number())

    def examine_garbage(self, scale: Scale, size: int) -> None:
        """Garbage must be described before it is freed."""
        if self._garbage is None or size > 2 * self._garbage[0]:
            self._garbage = size, exhibit_unnamed(scale, self._subject, GARBAGE)

    def tracers(self, growths: Sequence[Growth]) -> Iterator[Tracer]:
        """One for each run to trace. Counters are traced apart, since tracing in depth would move them."""
        ranked = sorted(growths, key=lambda growth: (growth.place in _IN_PYTHON, -growth.bytes_per_run))
        self._suspects = [Suspect(growth) for growth in ranked[:MOST_SUSPECTS]]
        self._set_probes()
        objects = self._trace_lines(in_python=True)
        counters = chain(self._trace_lines(in_python=False), self._trace_operators())
        # The runs may not last for both.
        return chain(counters, objects) if _is_nearly_all_native(growths) else chain(objects, counters)

    def _trace_lines(self, in_python: bool) -> Iterator[Tracer]:
        suspects = [one for one in self._suspects if (one.growth.place in _IN_PYTHON) is in_python]
        for run in range(max((one.growth.period for one in suspects), default=0)):
            if probed := [one for one in suspects if one.site is None and run < one.growth.period]:
                yield from self._trace(probed, in_python)

    def _trace_operators(self) -> Iterator[Tracer]:
        for suspect in self._suspects:
            torch, site = pytorch.loaded(), suspect.site
            if site and site.top and site.top.line in self._recording_lines:
                continue
            if _may_be_an_operators(suspect.growth) and torch and site and site.top:
                tracer = OperatorTracer(self._subject.is_top, torch, site.top.line)
                yield tracer
                suspect.operator, suspect.site = tracer.blame(suspect.growth.bytes_per_run) or ("", site)

    def _set_probes(self) -> None:
        with reading() as reader:
            scale = self._recorder.weigh_holders(reader, 0)[0]
            for suspect in self._suspects:
                growth = suspect.growth
                if growth.place is Place.HOLDER:
                    suspect.route, suspect.manner = locate(scale, self._recorder.record.holders, growth)
                    suspect.probe = holder_probe(scale, suspect.route)
                elif growth.place is Place.NATIVE:
                    suspect.manner, suspect.probe = "native", native_probe(growth, self._recorder.gauges)
                elif growth.place is Place.RESOURCE:
                    suspect.manner = "resource"
                    suspect.probe = CounterProbe(process.RESOURCES[growth.resource], max(1, growth.count))

    def _trace(self, suspects: list[Suspect], in_python: bool) -> Iterator[Tracer]:
        probes = [suspect.probe for suspect in suspects if suspect.probe]
        if in_python:
            torch = pytorch.loaded()
            nodes = [NodeProbe(torch, self._run_starts)] if torch else []
            yield (tracer := Tracer(self._subject.is_top, probes, nodes, lists_visits=len(probes) < len(suspects)))
            self._nodes = nodes[0] if nodes else None
            self._visits += tracer.visits.values()
        else:
            yield (counting := CounterTracer(self._subject.is_top, probes))
            self._recording_lines |= counting.recording_lines
        for suspect in suspects:
            suspect.site = suspect.probe.blame() if suspect.probe else None

    def findings(self, warmups: int) -> tuple[list[Explained], Growth | None]:
        """Also gives the growth that had gone by the time that we came to explain it, if any."""
        orphans = next((one for one in self._suspects if one.growth.place is Place.ORPHANS), None)
        with reading() as reader:
            scale = (self._recorder.weigh_all if orphans else self._recorder.weigh_holders)(reader, 0)[0]
            refuted = self._examine_orphans(scale, orphans) if orphans else None
            suspects = [one for one in self._suspects if one.growth is not refuted]
            causes = [self._cause(scale, one) for one in join(suspects, self._recorder.record.holders, scale)]
        self._suspects = []
        found = [
            Explained(finding_of(one, self._subject, warmups), one.growths, one.exhibit.handles, _is_traced(one))
            for one in causes
        ]
        return sorted(found, key=lambda one: -one.finding.bytes_per_run), refuted

    def _examine_orphans(self, scale: Scale, suspect: Suspect) -> Growth | None:
        """Returns their growth if they have gone: another thread's backlog can climb for a while, but a leak stays."""
        kinds = suspect.growth.kinds
        if kinds <= self._recorder.record.fallen_orphans(scale.tallies[ORPHANS].counts, 1 / 2):
            return suspect.growth
        suspect.exhibit = exhibit_unnamed(scale, self._subject, ORPHANS, kinds, self._recorder.late_routes)
        return None

    def _cause(self, scale: Scale, suspect: Suspect) -> Cause:
        growth, site = suspect.growth, suspect.site
        if suspect.route:
            exhibit = exhibit_holder(scale, self._subject, suspect.route, suspect.manner, growth)
            if site and exhibit.families[:1] in ((Family.FUNCTION,), (Family.METHOD,)):
                site = clues.skip_registrars(site)
            if (spot := deeper_spot(site)) and is_library(spot.code.co_filename) and not clues.can_store(spot):
                site = Site(site.top) if site else None
        elif suspect.exhibit:
            exhibit = suspect.exhibit
        elif growth.place is Place.GARBAGE and self._garbage:
            exhibit = self._garbage[1]
        else:
            exhibit = Exhibit(suspect.manner, operator=suspect.operator)
            exhibit.gauge, exhibit.place = growth.gauge[:2] if growth.gauge else ("", "")
            if growth.place is Place.NATIVE and isinstance(suspect.probe, CounterProbe):
                exhibit.remarks += (
                    f"line {n} takes {spell_bytes(size)} of it" for n, size in suspect.probe.other_lines()
                )
        if suspect.probe is None:
            site = clues.blame(exhibit.clues, self._visits) or self._maker_of(exhibit.newest_node)
        if unseen := sum(one.growth.bytes_per_run for one in suspect.joined if not one.route):
            size = spell_bytes(unseen)
            exhibit.remarks.append(f"{size} per run is held from C or C++, likely by the objects that are kept here")
        others = [one.route.spell() for one in suspect.joined if one.route]
        growths = [growth, *(one.growth for one in suspect.joined)]
        return Cause(exhibit, growths, site, self._maker_of(exhibit.largest_node), others)

    def _maker_of(self, node: int | None) -> Site | None:
        return self._nodes.maker_of(node) if self._nodes else None


def _is_traced(cause: Cause) -> bool:
    return cause.site is not None and (bool(cause.exhibit.operator) or not _may_be_an_operators(cause.growths[0]))


def _is_nearly_all_native(growths: Sequence[Growth]) -> bool:
    """Not if a holder's objects may be what owns the native memory."""
    in_python = [growth for growth in growths if growth.place in _IN_PYTHON]
    native = sum(growth.bytes_per_run for growth in growths if growth.place is Place.NATIVE and growth.period == 1)
    may_own_it = any(growth.holder and growth.opaque > 0 for growth in in_python)
    return not may_own_it and native > _DWARFS * sum(growth.bytes_per_run for growth in in_python)


def _may_be_an_operators(growth: Growth) -> bool:
    torch = pytorch.loaded()
    grows_each_run = growth.place is Place.NATIVE and growth.trend is Trend.GROWING and growth.period == 1
    return grows_each_run and growth.gauge is None and torch is not None and torch.can_watch_operators()
