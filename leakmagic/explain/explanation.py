"""A finding together with the facts behind it, so that it can be worded again as its figures change."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import fsum
from typing import NamedTuple

from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape
from leakmagic.explain.sentence import Sentence
from leakmagic.heap.handle import Handle
from leakmagic.report import Finding, ResourceCount, Series
from leakmagic.units import plural, run_noun, spell_bytes

THREAD_BYTES = 12_000
"""An idle thread makes 15 kB resident on Linux. This is the part that is no Python object: its stacks and its state."""
BOUNDED = "bounded"
"""The rule id of a finding whose growth has a limit."""


@dataclass(frozen=True)
class Remedy:
    """What the user can do about a finding. A feature's subclass may also say what that frees."""

    text: str

    def spell(self, bytes_per_run: int) -> str:
        """Return the advice for a finding that grows by `bytes_per_run`."""
        return self.text


class Diagnosis(NamedTuple):
    """What a finding says: the id of its rule, its summary and its advice."""

    rule: str
    summary: Sentence
    remedy: Remedy


class Explanation(NamedTuple):
    """A finding, and what the engine needs to know of it."""

    finding: Finding
    growths: Sequence[Growth]
    """The growths that it explains, the leading one first."""
    handles: Sequence[Handle]
    """Handles to the objects on its path."""
    is_traced: bool
    """Whether its line was found."""
    as_leak: Diagnosis
    """What it says while its growth has no limit."""
    name: str
    """The name of what grows, for its chart and for the standard sentences about a limit."""
    as_bounded: Diagnosis | None = None
    """What it says in place of those standard sentences."""


def takes_threads(growth: Growth) -> bool:
    """Return whether the growth is in the number of threads."""
    return growth.source == ("resource", "thread", "cpu")


def bytes_by_device(growths: Iterable[Growth]) -> dict[str, int]:
    """Return the bytes per run that the growths add up to on each device.

    The sum is exact, so that a finding and its report round alike whatever their order.
    """
    parts: dict[str, list[float]] = defaultdict(list)
    for growth in growths:
        sizes = {"cpu": THREAD_BYTES * growth.count} if takes_threads(growth) else growth.by_device
        for device, size in sizes.items():
            parts[device].append(size)
    totals = {device: fsum(sizes) for device, sizes in parts.items()}
    # Any growth at all shows as at least one byte.
    return {device: max(round(size), 1) if size > 0 else 0 for device, size in totals.items()} or {"cpu": 0}


def resource_counts(growths: Iterable[Growth]) -> tuple[ResourceCount, ...]:
    """Return the descriptors and threads per run that are among the growths."""
    counts = {
        growth.source.name: growth.count for growth in growths if growth.source and growth.place is Place.RESOURCE
    }
    return tuple(ResourceCount(name, count) for name, count in counts.items())


def spell_resources(counts: Iterable[ResourceCount]) -> str:
    """Return text such as "2 descriptors, 1 thread"."""
    return ", ".join(plural(count.per_run, count.name) for count in counts)


def period_of(growth: Growth) -> int | None:
    """Return the runs from one store to the next, or None unless the growth is steady and that was measured."""
    if growth.shape is not Shape.GROWING:
        return None
    return growth.trend.period or None


def series_of(growth: Growth, holder: str, warmups: int) -> Series:
    """Return the growth as a line of a chart."""
    runs, values = zip(*growth.points, strict=True)
    executions = tuple(warmups + run for run in runs)
    if growth.source and growth.place is Place.RESOURCE:
        return Series(f"{growth.source.name}s", "resources", executions, values)
    if growth.source:
        name = growth.source.name
    elif growth.place is Place.GARBAGE:
        name = "garbage"
    else:
        name = holder
    return Series(name or "objects with no name", "bytes", executions, values)


def restated(explanation: Explanation, growths: Sequence[Growth], warmups: int) -> Explanation:
    """Return the explanation with newer measurements of its growths. This takes no snapshot."""
    lead, by_device = growths[0], bytes_by_device(growths)
    size, finding = sum(by_device.values()), explanation.finding
    bounded = diagnose_limit(explanation.name, lead)
    diagnosis = (explanation.as_bounded or bounded) if bounded else explanation.as_leak
    advice = diagnosis.remedy.spell(size)
    if lead.shape is Shape.SAWTOOTH:  # over an epoch, that can be all the memory there is
        advice += f"; if it is, {explanation.as_leak.remedy.spell(size)}"
    finding = replace(
        finding,
        summary=diagnosis.summary.spell(run_noun(finding._run_unit), period_of(lead) or 1),
        advice=advice,
        bytes_per_run=size,
        bytes_by_device=by_device,
        _rule=diagnosis.rule,
        _series=(series_of(lead, explanation.name, warmups), *finding._series[1:]),
        _period=period_of(lead),
    )
    return explanation._replace(finding=finding, growths=growths)


def diagnose_limit(name: str, growth: Growth) -> Diagnosis | None:
    """Return what to say of a growth that has a limit, or None if it has none. `name` is that of what grows."""
    limit = growth.limit
    if growth.shape not in (Shape.PLATEAU, Shape.SAWTOOTH) or growth.place is Place.GARBAGE:
        return None
    if limit and limit.reason == "copied":  # it has a fix of its own
        return None
    if growth.source and growth.place is Place.RESOURCE:
        name, height = name or f"the number of {growth.source.name}s", f"{growth.height:,}"
    else:
        name, height = name or "native memory", spell_bytes(growth.height)

    advice = "nothing, unless that level is too high"
    if limit and limit.reason == "swept":
        predicate, advice = "gathers dead weak references", "nothing: extension libraries sweep such lists in batches"
    elif limit and limit.reason == "moved":
        predicate, advice = "takes over objects that were there before, so the heap is no larger", "nothing"
    elif limit:
        predicate, advice = spell_filling(limit.entries, limit.size), "nothing, unless that is too much"
    elif growth.shape is Shape.SAWTOOTH:
        predicate = _sawtooth_template(growth, height)
    else:
        predicate = f"grew by {height}, then stopped"
    return Diagnosis(BOUNDED, Sentence("{name} " + predicate, {"name": name}), Remedy(advice))


def spell_filling(entries: int, size: int) -> str:
    """Return what a container does that has a limit of so many entries. `size` is 0 if it is not known."""
    about = f", about {spell_bytes(size)}" if size else ""
    return f"fills up to its limit of {plural(entries, 'entry')}{about}"


def _sawtooth_template(growth: Growth, height: str) -> str:
    is_uncounted = growth.figures and growth.figures.is_followed and not growth.trend.rises
    if growth.trend.period:
        rhythm = f"every {growth.trend.period} {{run}}s"
    elif is_uncounted:
        rhythm = "at a period that was not measured"
    else:
        rhythm = "once so far"
    return f"climbs by {height}{' or more' if is_uncounted else ''} and falls back, {rhythm}"
