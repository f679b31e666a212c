"""Says what became of each finding between two checks, going by what still grows and by how much."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from leakmagic.detect.ignore import matches
from leakmagic.detect.thresholds import MINOR_BYTES
from leakmagic.explain.advice import PLAIN_NUMBERS
from leakmagic.render.wording import finding_amount, report_amount
from leakmagic.report import Finding, Report
from leakmagic.units import plural, run_noun

_BYTES, _GARBAGE = "bytes", "garbage"
_SAME = 0.8
"""Two measurements of one leak are at least this share of each other."""
_TRACE = 0.1
"""A smaller share of a leak is not that leak."""


@dataclass
class _Account:
    """All that grows under one name in one report."""

    finding: Finding
    """The largest finding under that name."""
    state: str
    """One of "growing", "limited", "doubtful" and "ignored"."""
    amounts: Counter[str] = field(default_factory=Counter)
    """The growth per run: bytes, and thousandths of each resource."""

    @property
    def units(self) -> list[str]:
        """The amounts by which it is compared. Descriptors and threads run out long before their bytes matter."""
        return [unit for unit in self.amounts if unit != _BYTES] or [_BYTES]

    @property
    def rate(self) -> str:
        return finding_amount(self.finding) + {"limited": " until then", "ignored": ", ignored"}.get(self.state, "")

    def spell(self, before: "_Account | None" = None) -> str:
        was = f", was {before.rate}" if before else ""
        return f"{self.finding.summary} ({self.rate}{was})"


class _Fate(NamedTuple):
    """One line of the comparison."""

    fate: str
    """Its label, such as "Fixed" or "Remains"."""
    text: str


def changes(before: Report, after: Report) -> tuple[str, ...]:
    """Return the lines that compare two reports, or none if the same cell gave the same answer."""
    found = list(_changes(before, after))
    is_same = before._source[1:] == after._source[1:] and before.verdict == after.verdict
    if is_same and all(change.fate == "Remains" for change in found):
        return ()
    lines = (f"{change.fate}: {change.text}" for change in found)
    return f"Was {_spell_verdict(before)}, now {_spell_verdict(after)}.", *lines


def _spell_verdict(report: Report) -> str:
    size = f"{report_amount(report)} per {run_noun(report._run_unit)}"
    return {"leak": size, "cycle": f"a cycle of {size}"}.get(report.verdict, report.verdict)


def _accounts(report: Report) -> dict[str, _Account]:
    """Return the report's growth by holder, and not by line, since a line may have moved."""
    accounts: dict[str, _Account] = {}

    def add(name: str, finding: Finding, state: str) -> None:
        amounts = accounts.setdefault(name, _Account(finding, state)).amounts
        amounts[_BYTES] += finding.bytes_per_run
        for resource in finding._resource_counts:
            amounts[resource.name] += round(1000 * resource.per_run)

    for finding in report.findings:
        name = _GARBAGE if report.verdict == "cycle" else _name(finding)
        add(name, finding, "limited" if report.verdict == "bounded" else "growing")
    for finding in report._ignored:
        add(_name(finding), finding, "ignored")
    for finding in report._unlisted:
        if finding.kind == _GARBAGE:
            add(_GARBAGE, finding, "growing")
        else:
            add(_name(finding), finding, finding.kind)
    return accounts


def _name(finding: Finding) -> str:
    return finding._holder or f"<{finding.kind}: {finding._subject}>"


def _changes(before: Report, after: Report) -> Iterator[_Fate]:
    old, new = _accounts(before), _accounts(after)
    gains = {name: now.amounts - _earlier_amounts(name, old) for name, now in new.items()}
    leaks = {name: was for name, was in old.items() if was.state == "growing" and was.finding in before.findings}
    told = set(leaks)
    for name, was in leaks.items():
        now = new.get(name)
        heirs = [] if now and _share(now, was) >= _SAME else _take_heirs(name, was, now, gains)
        told.update(heirs)
        yield _fate(was, now, [new[heir] for heir in heirs], after)
    for name, now in new.items():
        if name in told or now.state != "growing" or now.finding not in after.findings:
            continue
        if name in old and old[name].state != "limited":
            yield _Fate("Remains", f"{now.spell(old[name])}.")
        else:
            yield _Fate("New", f"{now.spell()}.")


def _earlier_amounts(name: str, old: dict[str, _Account]) -> Counter[str]:
    """Return what grew under this name before. Growth that was not listed is named only by the root of its path."""
    if name in old:
        return old[name].amounts
    related = (was for other, was in old.items() if matches([name], other) or matches([other], name))
    return sum((was.amounts for was in related if was.state in ("limited", "doubtful")), Counter())


def _share(now: _Account, was: _Account) -> float:
    return max(now.amounts[unit] / max(1, was.amounts[unit]) for unit in was.units)


def _take_heirs(own_name: str, was: _Account, now: _Account | None, gains: dict[str, Counter[str]]) -> list[str]:
    """Return the names that have gained what `was` has lost, the closest in size first, and take it off `gains`."""
    heirs = []
    for unit in was.units:
        lost = was.amounts[unit] - (now.amounts[unit] if now else 0)
        for _, name in sorted((abs(gain[unit] - lost), name) for name, gain in gains.items() if name != own_name):
            if (taken := min(lost, gains[name][unit])) > _TRACE * was.amounts[unit]:
                gains[name][unit] -= taken
                lost -= taken
                heirs.append(name)
    return list(dict.fromkeys(heirs))


def _fate(was: _Account, now: _Account | None, heirs: list[_Account], after: Report) -> _Fate:
    """Return what became of a leak, given what now grows under its name and under its heirs'."""
    rest = [now, *heirs] if now else heirs
    left = "; ".join(account.spell() for account in rest)
    runs, period = after.executions - after._warmups, was.finding._period or 1
    if not rest and runs < period:
        seen = plural(runs, run_noun(after._run_unit))
        return _Fate("Not seen", f"{was.spell()}. This check measured only {seen}: too few to call it fixed.")
    if all(_is_negligible(account, was) for account in rest):
        return _Fate("Fixed", f"{was.finding.summary}." + (f" What is left: {left}." if rest else ""))
    if all(account.state == "limited" for account in rest):
        return _Fate("Behind a limit", f"{was.spell()}. Now {left}.")
    if heirs or not now:
        return _Fate("Moved", f"{was.spell()}. Now {left}.")
    share, text = _share(now, was), f"{now.spell(was)}."
    if share < _SAME:
        return _Fate("Reduced", text)
    return _Fate("Grown" if share > 1 / _SAME else "Remains", text)


def _is_negligible(left: _Account, was: _Account) -> bool:
    """Return whether `left` is what a fix leaves, such as numbers in place of tensors, or files that are closed."""
    size, before = left.amounts[_BYTES], was.amounts[_BYTES]
    if left.units != [_BYTES]:
        return False
    if left.finding._rule == PLAIN_NUMBERS and was.finding._rule != PLAIN_NUMBERS:
        return size <= before / 2
    return size < MINOR_BYTES and (size <= _TRACE * before or was.units != [_BYTES])
