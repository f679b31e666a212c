"""`%leakfix`: the edited cell of the last report."""

from IPython.core.error import UsageError

from leakmagic.report import Report


def edited_cell(report: Report | None) -> str:
    """Return the fixed cell under the same flags, so that running it checks the fix."""
    if report is None:
        raise UsageError("there is no report yet: run a cell under %%leakcheck first")
    if not report.findings:
        raise UsageError(f"the last check was {report.verdict}, with no finding to fix")
    if not (body := next((finding.fixed_cell for finding in report.findings if finding.fixed_cell), None)):
        raise UsageError(
            "no edit of the cell is sure to end this leak, and to leave what the cell computes as it is. "
            f"The fix: {report.findings[0].advice}"
        )
    return f"{report._source[0]}\n{body}".removesuffix("\n")
