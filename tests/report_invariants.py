"""What must be true of every report, checked whenever leakmagic's own code constructs one, in any process of a test.

leakmagic survives its own exceptions, so a violation is not raised. It is appended to a file, which conftest.py reads
after each test. Reports that are loaded from a file, or that a test builds by hand, are not checked.
"""

import os
import sys

from disguise import as_library_code

LOG_VARIABLE = "LEAKMAGIC_TEST_VIOLATIONS"
_report_module = None


def violations(report):
    """Yield a sentence for each invariant that `report` breaks."""
    sizes = [finding.bytes_per_run for finding in report.findings]
    if sizes != sorted(sizes, reverse=True):
        yield f"the findings are not sorted by size: {sizes}"
    if report.verdict in ("leak", "cycle") and not report.findings:
        yield f"the verdict is {report.verdict}, with no finding"
    if report.verdict == "clean" and report.findings:
        yield "the verdict is clean, with a finding"
    if (report.verdict == "inconclusive") != bool(report._reason):
        yield f"the verdict is {report.verdict}, with the reason {report._reason!r}"
    if report.bytes_per_run is None and report.verdict != "inconclusive":
        yield f"the verdict is {report.verdict}, with no size"
    if not 0 <= report._warmups <= report.executions:
        yield f"{report._warmups} of {report.executions} executions were warm-ups"
    yield from _size_violations("the report", report.bytes_per_run or 0, report.bytes_by_device)
    for finding in (*report.findings, *report._ignored):
        yield from _size_violations(f"the finding {finding.path!r}", finding.bytes_per_run, finding.bytes_by_device)
        if not (finding.kind and finding.summary and finding.advice):
            yield f"the finding {finding.path!r} lacks a kind, a summary or advice"
    if report.peak:
        yield from _peak_violations(report.peak)
    yield from _saving_violations(report)


def _peak_violations(peak):
    yield from _size_violations("the peak", peak.bytes or 0, peak.bytes_by_device)
    sizes = [part.bytes for part in peak.parts]
    if sizes != sorted(sizes, reverse=True):
        yield f"the peak's parts are not sorted by size: {sizes}"
    if any(size < 0 for size in sizes):
        yield f"a part of the peak has a negative size: {sizes}"


def _size_violations(subject, size, by_device):
    if size != sum(by_device.values()):
        yield f"{subject} has {size} bytes, which is not the sum of {by_device}"
    if min([size, *by_device.values()]) < 0:
        yield f"{subject} has a negative size: {by_device}"


def _saving_violations(report):
    # An import here could find a script's own json.py.
    json, decode = _report_module.json, _report_module.decode
    try:
        if decode(type(report), json.loads(json.dumps(report.to_dict(), allow_nan=False))) != report:
            yield "the report is not the same after it is saved as JSON and loaded"
    except (TypeError, ValueError) as error:
        yield f"the report cannot be saved as JSON and loaded: {error}"


def install(report_module):
    global _report_module
    _report_module = report_module
    initialise = report_module.Report.__init__

    @as_library_code
    def initialise_and_check(report, *arguments, **fields):
        initialise(report, *arguments, **fields)
        maker = _maker()
        if maker.startswith("leakmagic.") and maker != "leakmagic.schema":
            _log([f"{violation} (made in {maker})\n" for violation in violations(report)])

    initialise_and_check.__wrapped__ = initialise
    report_module.Report.__init__ = initialise_and_check


def _maker():
    """Return the name of the module that is constructing a report, directly or with `dataclasses.replace`."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__") == "dataclasses":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def _log(lines):
    if lines:
        with open(os.environ[LOG_VARIABLE], "a", encoding="utf-8", errors="backslashreplace") as log:
            log.writelines(lines)


def take_logged():
    """Return the distinct violations that any process has logged since the last call."""
    with open(os.environ[LOG_VARIABLE], "r+", encoding="utf-8") as log:
        lines = log.read().splitlines()
        log.truncate(0)
    return list(dict.fromkeys(lines))


# A job may still be followed while a report is made.
for _function in (violations, _peak_violations, _size_violations, _saving_violations, _maker, _log):
    as_library_code(_function)
