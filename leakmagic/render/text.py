"""The report as plain text."""

from collections.abc import Iterator

from leakmagic.render import diff, peak, wording
from leakmagic.report import Finding, Inventory, Peak, Report
from leakmagic.units import spell_bytes

_WIDEST_REFERENCE = 40


def report_text(report: Report) -> str:
    blocks = [[f"{wording.verdict_label(report)}  {wording.headline(report)}", *wording.under_headline(report)]]
    for number, finding in enumerate(report.findings, 1):
        title = f"{number}. {finding.summary}    {wording.finding_amount(finding, report)}"
        blocks.append([title, *(f"   {line}" for line in _details(finding, report))])
    if report.peak:
        blocks.append(peak_lines(report.peak, report._run_unit))
    for watch in report._watches:
        rows = [f"   line {row.line}:  {row.code}    {wording.line_change(row)}" for row in watch.lines]
        blocks.append([f"watch {watch.expression}, {wording.watch_summary(watch)}", *rows])
    if len(blocks) > 1:
        blocks.append([])
    blocks[-1] += [*wording.ignored_lines(report), *report._notes]
    return _joined(blocks)


def inventory_text(inventory: Inventory) -> str:
    blocks = [[inventory.title]]
    for number, holding in enumerate(inventory.holdings, 1):
        release = [f"   to let go:  {statement}" for statement in holding.release.splitlines()]
        detail = [f"   {holding.detail}"] if holding.detail else []
        blocks.append([f"{number}. {holding.path}", *detail, *release])
    return _joined([*blocks, list(inventory.notes)])


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(map(wording.printable, block)) for block in blocks if block)


def chain_lines(finding: Finding) -> Iterator[str]:
    references = [
        ("  " * (depth - 1) + "└ " if depth else "") + row.reference for depth, row in enumerate(finding._chain)
    ]
    width = max((len(text) for text in references if len(text) <= _WIDEST_REFERENCE), default=0)
    marker = "closes the ring" if finding._graph.is_ring else "grows here"
    for reference, row in zip(references, finding._chain, strict=True):
        yield f"{reference:{width}}  {row.description}" + (f"    <- {marker}" if row.grows else "")


def _details(finding: Finding, report: Report) -> Iterator[str]:
    yield from chain_lines(finding)
    yield from finding._remarks
    yield from (f"{introduction}  {code}".rstrip() for introduction, code in wording.blamed_lines(finding))
    if stack := wording.stack_lines(finding):
        yield from ("allocated in:", *(f"  {line}" for line in stack))
    yield f"fix: {finding.advice}"
    is_first = finding is next((other for other in report.findings if other.fixed_cell), None)  # they share the cell
    if is_first and (changed := diff.changed_lines(finding, report)):
        yield from (f"{line.margin}{line.code.expandtabs(4)}".rstrip() for line in changed)
        yield f"  {diff.HOW_TO_APPLY}"


def peak_lines(top: Peak, unit: str) -> list[str]:
    parts, rest = peak.rows(top)
    rows = (f"  {spell_bytes(part.bytes):>7}  {peak.ROLES[part.role][0]:15}  {peak.holder(part)}" for part in parts)
    lines = [f"{introduction}  {code}" for introduction, code in peak.lines(top)]
    lines += filter(None, (peak.alive(top), *rows, rest and f"  {rest}"))
    lines += (*(f"to lower it: {advice}" for advice in top.advice), *top._notes)
    return [f"{peak.badge(top)}  {peak.headline(top, unit)}", *(f"   {line}".rstrip() for line in lines)]
