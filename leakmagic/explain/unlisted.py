"""A short finding for growth that a report measured and does not list, so that the next check can compare."""

from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape
from leakmagic.explain.explanation import bytes_by_device, resource_counts, spell_filling, spell_resources
from leakmagic.report import Finding, RunUnit
from leakmagic.units import run_noun, spell_bytes


def unlisted_finding(growth: Growth, unit: RunUnit) -> Finding:
    """Return a finding with a size and little else. Its kind is "garbage", "growing", "doubtful" or "limited"."""
    origin = growth.root or growth.source
    name = origin.name if origin else ""
    kind, summary = _describe(growth, name, unit)
    by_device, resources = bytes_by_device([growth]), resource_counts([growth])
    return Finding(
        kind=kind,
        summary=summary,
        path="",
        bytes_per_run=sum(by_device.values()),
        bytes_by_device=by_device,
        advice="",
        cell_line=None,
        source_line=None,
        _holder=name,
        _resources=spell_resources(resources),
        _resource_counts=resources,
        _run_unit=unit,
    )


def _describe(growth: Growth, name: str, unit: RunUnit) -> tuple[str, str]:
    """Return the kind and the summary."""
    subject = f"the number of {name}s" if growth.place is Place.RESOURCE else name
    if growth.place is Place.GARBAGE:
        return "garbage", f"each {run_noun(unit)} leaves garbage that only the cyclic collector frees"
    if growth.shape is Shape.GROWING:
        return "growing", f"{subject} grows"
    if growth.shape is Shape.DOUBTFUL:
        return "doubtful", f"{subject} rises, though not steadily"
    if (limit := growth.limit) and limit.entries:
        return "limited", f"{subject} {spell_filling(limit.entries, limit.size)}"
    height = f"{growth.height:,}" if growth.place is Place.RESOURCE else spell_bytes(growth.height)
    return "limited", f"{subject} climbs by {height}, and no further"
