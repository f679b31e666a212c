"""A peak's parts and lines, and what would lower it."""

from collections.abc import Sequence

from leakmagic.blame.source import Site, cell_line, place, source_line, users_spot
from leakmagic.features.peak.levels import leading_device
from leakmagic.features.peak.parts import Alive
from leakmagic.features.peak.savings import Savings
from leakmagic.heap.kinds import FailedAllocation
from leakmagic.report import Peak, PeakPart, PeakStage
from leakmagic.steps.target import Target


def explained(
    at_peak: Alive,
    at_start: Alive | None,
    height: dict[str, int] | None,
    site: Site | None,
    target: Target,
    *,
    stages: Sequence[PeakStage] = (),
    failed: FailedAllocation | None = None,
) -> Peak:
    """Return a peak with its parts, its lines and its advice.

    `height` is by device, above the start of the run. No advice promises to go below one of the other `stages`.
    """
    temporaries = unseen(at_peak, at_start, height) if at_start and height else {}
    parts = [PeakPart("temporary", "", size, _where(device)) for device, size in temporaries.items()]
    sizes = height or at_peak.bytes_by_device
    device = leading_device(sizes) if sizes else "cpu"
    if failed:
        # The error may give no index.
        device = next((name for name in (device, *sizes) if name.startswith(failed.device)), failed.device)
        temporaries = {device: failed.bytes or 0}
    savings = Savings(at_peak, device, temporaries.get(device, 0), (height or {}).get(device), stages, site, target)
    spot = users_spot(site) if site else None
    return Peak(
        None if height is None else sum(height.values()),
        dict(height or {}),
        cell_line(target, site),
        source_line(target, spot) if site and place(spot) != place(site.top) else None,
        tuple(sorted([*at_peak.parts, *parts], key=lambda part: -part.bytes)),
        savings.advice(),
        failed.bytes if failed else None,
    )


def unseen(at_peak: Alive, at_start: Alive, height: dict[str, int]) -> dict[str, int]:
    """Return the part of the height that the snapshots do not account for, by device."""
    now, then = at_peak.bytes_by_device, at_start.bytes_by_device
    missing = {device: size - now.get(device, 0) + then.get(device, 0) for device, size in height.items()}
    return {device: size for device, size in missing.items() if size > 0}


def _where(device: str) -> str:
    return "" if device == "cpu" else f"on {device}"
