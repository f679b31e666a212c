"""The state of a check, from which a report can be built at any time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from leakmagic.diff.growth import Assessment
from leakmagic.diff.ignore import matches
from leakmagic.explain.findings import Explained
from leakmagic.explain.watches import WatchProbe
from leakmagic.measure.headroom import Shortage
from leakmagic.measure.recorder import Record
from leakmagic.run.subject import Subject


@dataclass
class Outcome:
    """All that a check has learned so far."""

    subject: Subject
    warmups: int
    ignore: Sequence[str]
    watches: Sequence[WatchProbe]
    executions: int = 0
    record: Record = field(default_factory=Record)
    assessment: Assessment = field(default_factory=lambda: Assessment([], None))
    explained: list[Explained] = field(default_factory=list)
    shortage: Shortage | None = None
    ran_out_of_runs: bool = False
    """While tracing."""
    cut_short: str = ""
    """Why the check did not finish, if it did not."""
    preface: str = ""
    hint: str = ""
    """For a clean verdict."""

    def is_ignored(self, one: Explained) -> bool:
        lead = one.growths[0].holder
        return matches(self.ignore, one.finding.path) or bool(lead and matches(self.ignore, lead.route.spell()))

    def heeded(self) -> Assessment:
        """Without what is ignored, or has one cause with it."""
        ignored = {id(growth) for one in self.explained if self.is_ignored(one) for growth in one.growths}
        return self.assessment.ignoring(lambda growth: id(growth) in ignored)

    def listed(self) -> list[Explained]:
        return [one for one in self.explained if not self.is_ignored(one)]
