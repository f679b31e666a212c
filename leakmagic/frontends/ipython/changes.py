"""What became of each finding between two checks, going by what still grows and by how much."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from leakmagic.detect.ignore import matches
from leakmagic.detect.thresholds import MINOR_BYTES
from leakmagic.render.wording import finding_amount, report_amount
from leakmagic.report import Finding, Report
from leakmagic.units import plural, run_noun

_BYTES, _GARBAGE = "bytes", "garbage"
_SAME = 0.8
"""Two measurements of one leak are at least this share of each other."""
_TRACE = 0.1
"""A smaller share of a leak is not that leak."""
_RESOURCE = re.compile(r"([\d.,]*\d) (\w+?)s?\b")
_INTENDED = "plain numbers"


@dataclass
class _Cause:
    """All that grows under one name."""

    finding: Finding
    """The largest."""
    state: str
    """"growing", "limited", "doubtful" or "ignored"."""
    amounts: Counter[str] = field(default_factory=Counter)
    """Per run: bytes, and thousandths of each resource."""

    @property
    def units(self) -> list[str]:
        """Descriptors and threads run out long before their bytes matter."""
        return [unit for unit in self.amounts if unit != _BYTES] or [_BYTES]

    def spell(self, was: str = "") -> str:
        return f"{self.finding.summary} ({self.amount}{was and f', was {was}'})"

    @property
    def amount(self) -> str:
        return finding_amount(self.finding) + {"limited": " until then", "ignored": ", ignored"}.get(self.state, "")


def _causes(report: Report) -> dict[str, _Cause]:
    """By holder, since the line may have moved. Where there is none, figures such as a pid may differ."""
    listed = "limited" if report.verdict == "bounded" else "growing"
    causes: dict[str, _Cause] = {}
    for finding, state, is_garbage in (
        *((one, listed, report.verdict == "cycle") for one in report.findings),
        *((one, "ignored", False) for one in report._ignored),
        *((one, "growing" if one.kind == _GARBAGE else one.kind, one.kind == _GARBAGE) for one in report._unlisted),
    ):
        name = _GARBAGE if is_garbage else finding._holder or re.sub(r"\d[\d.,]*", "", finding.summary)
        amounts = causes.setdefault(name, _Cause(finding, state)).amounts
        amounts[_BYTES] += finding.bytes_per_run
        for count, resource in _RESOURCE.findall(finding._resources):
            amounts[resource] += round(1000 * float(count.replace(",", "")))
    return causes


def changes(before: Report, after: Report) -> tuple[str, ...]:
    """Nothing if the same cell gave the same answer."""
    lines = list(_lines(before, after))
    is_same = before._source[1:] == after._source[1:] and before.verdict == after.verdict
    if is_same and all(line.startswith("Remains") for line in lines):
        return ()
    return f"Was {_state(before)}, now {_state(after)}.", *lines


def _state(report: Report) -> str:
    size = f"{report_amount(report)} per {run_noun(report._run_unit)}"
    return {"leak": size, "cycle": f"a cycle of {size}"}.get(report.verdict, report.verdict)


def _lines(before: Report, after: Report) -> Iterator[str]:
    old, new = _causes(before), _causes(after)
    gains = {name: one.amounts - _earlier(name, old) for name, one in new.items()}
    gone = {name: one for name, one in old.items() if one.state == "growing" and one.finding in before.findings}
    told = set(gone)
    for name, was in gone.items():
        now = new.get(name)
        heirs = [] if now and _share(now, was) >= _SAME else _heirs(was, now, gains, name)
        told.update(heirs)
        yield _fate(was, now, [new[heir] for heir in heirs], after)
    for name, now in new.items():
        if name not in told and now.state == "growing" and now.finding in after.findings:
            is_known = name in old and old[name].state != "limited"
            yield f"Remains: {now.spell(old[name].amount)}." if is_known else f"New: {now.spell()}."


def _earlier(name: str, old: dict[str, _Cause]) -> Counter[str]:
    """What a report does not list is named only by the root of its path."""
    if name in old:
        return old[name].amounts
    related = (one for other, one in old.items() if matches([name], other) or matches([other], name))
    return sum((one.amounts for one in related if one.state in ("limited", "doubtful")), Counter())


def _share(now: _Cause, was: _Cause) -> float:
    return max(now.amounts[unit] / max(1, was.amounts[unit]) for unit in was.units)


def _heirs(was: _Cause, now: _Cause | None, gains: dict[str, Counter[str]], own: str) -> list[str]:
    """The names that have gained what `was` has lost, the closest in size first. It is taken off their gains."""
    heirs = []
    for unit in was.units:
        lost = was.amounts[unit] - (now.amounts[unit] if now else 0)
        for _, name in sorted((abs(gain[unit] - lost), name) for name, gain in gains.items() if name != own):
            if (taken := min(lost, gains[name][unit])) > _TRACE * was.amounts[unit]:
                gains[name][unit] -= taken
                lost -= taken
                heirs.append(name)
    return list(dict.fromkeys(heirs))


def _fate(was: _Cause, now: _Cause | None, heirs: list[_Cause], after: Report) -> str:
    rest = [one for one in (now, *heirs) if one]
    left = "; ".join(one.spell() for one in rest)
    runs, period = after.executions - after._warmups, was.finding._period or 1
    if not rest and runs < period:
        seen = plural(runs, run_noun(after._run_unit))
        return f"Not seen: {was.spell()}. This check measured only {seen}: too few to call it fixed."
    if all(_is_negligible(one, was) for one in rest):
        return f"Fixed: {was.finding.summary}." + (f" What is left: {left}." if rest else "")
    if all(one.state == "limited" for one in rest):
        return f"Behind a limit: {was.spell()}. Now {left}."
    if heirs or not now:
        return f"Moved: {was.spell()}. Now {left}."
    share = _share(now, was)
    return f"{'Reduced' if share < _SAME else 'Grown' if share > 1 / _SAME else 'Remains'}: {now.spell(was.amount)}."


def _is_negligible(left: _Cause, was: _Cause) -> bool:
    """Such as the numbers that are stored in place of tensors, or files that are kept but closed."""
    size, before = left.amounts[_BYTES], was.amounts[_BYTES]
    if left.units != [_BYTES]:
        return False
    if _INTENDED in left.finding.summary and _INTENDED not in was.finding.summary:
        return size <= before / 2
    return size < MINOR_BYTES and (size <= _TRACE * before or was.units != [_BYTES])
