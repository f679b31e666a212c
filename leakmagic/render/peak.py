"""A peak in words, and the bars of its picture, for every format."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from leakmagic.report import THIS_CELL, Peak, PeakPart, PeakStage
from leakmagic.units import plural, run_noun, spell_by_device, spell_bytes

# From what lasts longest, so that the bars' left ends line up. Neighbours differ in lightness too.
ROLES = {
    "parameters": ("parameters", "#2f6fb5"),
    "optimizer": ("optimizer state", "#8fc1ea"),
    "other": ("other", "#858c96"),
    "gradients": ("gradients", "#5cc49a"),
    "activations": ("activations", "#8a55c8"),
    "temporary": ("temporaries", "#f0a13c"),
}
TITLE = "Memory alive at each line's highest point"
_MOST_ROWS = 10
_LEAST_SHARE = 0.005
_LONGEST_LABEL = 44


class Bar(NamedTuple):
    """One line of the run."""

    label: str
    segments: list[tuple[str, int, float]]
    """Each role with its bytes, and its width as a share of the longest bar."""
    total: int
    is_peak: bool

    @property
    def caption(self) -> str:
        """The text at the end of the bar."""
        return f"{spell_bytes(self.total)} peak" if self.is_peak else spell_bytes(self.total)


def badge(peak: Peak) -> str:
    return "OUT OF MEMORY" if peak._error else "PEAK"


def headline(peak: Peak, unit: str) -> str:
    height = f"{spell_by_device(peak.bytes_by_device)} above the start of the {run_noun(unit)}"
    if not peak._error:
        return height if peak.bytes is not None else "its height was not measured"
    asked = f"{spell_bytes(peak.requested)} more was asked for" if peak.requested else "an allocation failed"
    return f"{asked} ({peak._error})" + (f", at {height}" if peak.bytes is not None else "")


def lines(peak: Peak) -> Iterator[tuple[str, str]]:
    """Yield the introduction and the code of each line at the peak."""
    if peak.cell_line:
        yield f"at line {peak.cell_line.line}:", peak.cell_line.code
    if deeper := peak.source_line:
        yield f"in {deeper.file}, line {deeper.line}:", deeper.code
    if not (peak.cell_line or deeper):
        yield "line not found", ""


def alive(peak: Peak) -> str:
    """Return a sentence that sums up all the parts by role."""
    totals = Counter[str]()
    for part in peak.parts:
        totals[part.role] += part.bytes
    least = _LEAST_SHARE * totals.total()
    roles = ", ".join(f"{ROLES[role][0]} {spell_bytes(size)}" for role, size in totals.most_common() if size >= least)
    return f"{spell_bytes(totals.total())} is alive there, old and new: {roles}" if totals else ""


def rows(peak: Peak) -> tuple[list[PeakPart], str]:
    """Return the parts that are worth a row, and a sentence on the rest."""
    least = _LEAST_SHARE * sum(part.bytes for part in peak.parts)
    shown = [part for part in peak.parts[:_MOST_ROWS] if part.bytes >= least]
    rest = peak.parts[len(shown) :]
    size = spell_bytes(sum(part.bytes for part in rest))
    return shown, f"and {size} in {plural(len(rest), 'smaller part')}" if rest else ""


def holder(part: PeakPart) -> str:
    return f"{part.path} ({part._detail})" if part.path and part._detail else part.path or part._detail


def bars(peak: Peak) -> list[Bar]:
    longest = max((sum(stage.bytes_by_role.values()) for stage in peak._stages), default=0) or 1
    found = []
    for stage in peak._stages:
        sizes = {role: size for role in ROLES if (size := stage.bytes_by_role.get(role, 0)) > 0}
        segments = [(role, size, size / longest) for role, size in sizes.items()]
        found.append(Bar(_label(stage), segments, sum(sizes.values()), stage.is_peak))
    return found


def drawn_roles(found: Sequence[Bar]) -> list[str]:
    seen = {role for bar in found for role, _, share in bar.segments if share >= _LEAST_SHARE}
    return [role for role in ROLES if role in seen]


def _label(stage: PeakStage) -> str:
    """Return a bar's label. A line of a function is set off from the cell's own."""
    text = f"{stage.line.line:>3} {'' if stage.line.file == THIS_CELL else '↳ '}{stage.line.code}"
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
