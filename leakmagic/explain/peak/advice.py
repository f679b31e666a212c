"""A peak's parts and lines, and what would lower it."""

from leakmagic.blame.source import Site, cell_line, place, source_line, users_spot
from leakmagic.explain.peak.parts import Alive
from leakmagic.report import Peak, PeakPart
from leakmagic.targets.target import Target


def explained(
    at_peak: Alive, at_start: Alive | None, height: dict[str, int] | None, site: Site | None, target: Target
) -> Peak:
    """`height` is by device, above the start of the run."""
    parts = [*at_peak.parts]
    for device, size in (height or {}).items() if at_start else ():
        assert at_start
        unseen = size - at_peak.bytes_by_device.get(device, 0) + at_start.bytes_by_device.get(device, 0)
        if unseen > 0:
            parts.append(PeakPart("temporary", "", unseen, "" if device == "cpu" else f"on {device}"))
    spot = users_spot(site) if site else None
    return Peak(
        sum(height.values()) if height is not None else None,
        dict(height or {}),
        cell_line(target, site),
        source_line(target, spot) if site and place(spot) != place(site.top) else None,
        tuple(sorted(parts, key=lambda part: -part.bytes)),
    )
