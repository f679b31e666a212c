"""Numbers as the reports spell them."""

import math
import re
from collections.abc import Mapping

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(size: float | str) -> int:
    """Return the bytes in a number, or in text such as "2kB" or "1.5 MiB". Raises ValueError."""
    if not (found := _SIZE.fullmatch(size.strip() if isinstance(size, str) else str(size))):
        raise ValueError(f"a size is a number of bytes, or text such as 2kB or 1.5MiB, not {size!r}")
    power = " kmgt".index((found[2] or " ").lower())
    return round(float(found[1]) * math.pow(1024 if found[3] else 1000, power))


def spell_bytes(size: float) -> str:
    """Return the size to three significant digits, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(size) < 999.5:
            return f"{size:.0f} B" if unit == "B" else f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def spell_by_device(sizes: Mapping[str, int]) -> str:
    """Return the total, and the part of it on each device other than the host."""
    parts = [f"{spell_bytes(size)} on {device}" for device, size in sizes.items() if device != "cpu" and size]
    return spell_bytes(sum(sizes.values())) + (f" ({', '.join(parts)})" if parts else "")


def spell_seconds(seconds: float) -> str:
    for unit, size in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * size:
            return plural(round(seconds / size), unit)
    return plural(max(1, round(seconds)), "second")


def plural(count: float, noun: str) -> str:
    """Return the count with its noun, such as "1 entry" or "3 entries"."""
    number = f"{count:,.0f}" if count >= 10 else f"{count:.2g}"
    if number == "1":
        return f"1 {noun}"
    return f"{number} {noun[:-1]}ies" if noun.endswith("ry") else f"{number} {noun}s"


def run_noun(unit: str) -> str:
    """Return what a report with this `run_unit` calls a run."""
    return unit if unit in ("step", "second") else "run"


def spell_rate(per_run: float, noun: str, run: str, period: int = 1) -> str:
    """Return text such as "2 more items each run" or "1 more item every 3 runs". `run` is what a run is called."""
    if period > 1 and per_run * period >= 1.5:
        return f"{plural(round(per_run * period), f'more {noun}')} every {period:,} {run}s"
    if 0 < per_run < 0.67:
        return f"1 more {noun} every {1 / per_run:.0f} {run}s"
    return f"{plural(per_run, f'more {noun}')} each {run}"
