"""Growth that a report measured and does not list. A leak may have moved there since the last check."""

from collections.abc import Iterator

from leakmagic.blame.lines import MOST_TRACED
from leakmagic.engine.outcome import Outcome
from leakmagic.explain.unlisted import unlisted_finding
from leakmagic.report import Finding


def unlisted_findings(outcome: Outcome) -> Iterator[Finding]:
    """The largest. Their kind is "garbage", "growing", "doubtful" or "limited"."""
    listed = [growth for one in outcome.explained for growth in one.growths]
    rest = [one for one in outcome.assessment.growths if one.shape and not any(map(one.is_like, listed))]
    for growth in sorted(rest, key=lambda one: -one.bytes_per_run)[:MOST_TRACED]:
        yield unlisted_finding(growth, outcome.unit)
