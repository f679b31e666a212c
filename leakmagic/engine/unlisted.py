"""Growth that a report measured and does not list. A leak may have moved there since the last check."""

from collections.abc import Iterator

from leakmagic.blame.lines import MOST_TRACED
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape
from leakmagic.engine.outcome import Outcome
from leakmagic.explain.findings import bytes_by_device
from leakmagic.report import Finding
from leakmagic.units import plural, spell_bytes


def unlisted_findings(outcome: Outcome) -> Iterator[Finding]:
    """The largest. Their kind is "garbage", "growing", "doubtful" or "limited"."""
    listed = [growth for one in outcome.explained for growth in one.growths]
    rest = [one for one in outcome.assessment.growths if one.shape and not any(map(one.is_like, listed))]
    for growth in sorted(rest, key=lambda one: -one.bytes_per_run)[:MOST_TRACED]:
        name = growth.root.name if growth.root else growth.source.name if growth.source else ""
        kind, summary = _describe(growth, name)
        by_device = bytes_by_device([growth])
        taken = plural(growth.count, name) if growth.place is Place.RESOURCE else ""
        yield Finding(kind, summary, "", sum(by_device.values()), by_device, "", None, None, name, taken)


def _describe(growth: Growth, name: str) -> tuple[str, str]:
    subject = f"the number of {name}s" if growth.place is Place.RESOURCE else name
    if growth.place is Place.GARBAGE:
        return "garbage", "each run leaves garbage that only the cyclic collector frees"
    if growth.shape is Shape.GROWING:
        return "growing", f"{subject} grows"
    if growth.shape is Shape.DOUBTFUL:
        return "doubtful", f"{subject} rises, though not steadily"
    if (limit := growth.limit) and limit.entries:
        size = f", about {spell_bytes(limit.size)}" if limit.size else ""
        return "limited", f"{subject} fills up to its limit of {plural(limit.entries, 'entry')}{size}"
    height = f"{growth.height:,}" if growth.place is Place.RESOURCE else spell_bytes(growth.height)
    return "limited", f"{subject} climbs by {height}, and no further"
