"""The state of a check, from which a report can be built at any time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from leakmagic.blame.watches import WatchProbe
from leakmagic.counters.headroom import Shortage
from leakmagic.detect.history import History
from leakmagic.detect.ignore import matches
from leakmagic.detect.ledger import Balance
from leakmagic.detect.verdict import Assessment
from leakmagic.engine.feature import Feature
from leakmagic.engine.session import Session
from leakmagic.explain.explanation import Explanation
from leakmagic.features.recompiles.listener import Compilations


@dataclass
class Outcome(Session):
    """All that a check has learned so far."""

    features: Sequence[Feature] = ()
    """Weak proxies: each feature holds its session, and a cycle would keep the code under test alive."""
    ignore: Sequence[str] = ()
    watches: Sequence[WatchProbe] = ()
    compilations: Compilations = field(default_factory=Compilations)
    history: History | None = None
    balance: Balance = field(default_factory=lambda: Balance([], {}, {}, {}))
    assessment: Assessment = field(default_factory=Assessment)
    explained: list[Explanation] = field(default_factory=list)
    shortage: Shortage | None = None
    ran_out_of_runs: bool = False
    """While tracing."""
    stopped_by_choice: bool = False
    """It would have run on, had there been any sign of growth."""
    cut_short: str = ""
    """Why the check did not finish, if it did not."""
    preface: str = ""
    hint: str = ""
    """For a clean verdict."""
    untraced: str = ""
    """What kept us from tracing allocations."""
    ignored_paths: set[str] = field(default_factory=set)
    """Of the holders that were left out before they became findings."""
    vanished: bool = False
    """What grew in the measured runs went away in the traced ones."""

    @property
    def measured_runs(self) -> int:
        return self.history.runs[-1] if self.history else 0

    def is_ignored(self, one: Explanation) -> bool:
        is_known = any(one.growths[0].is_like(growth) for growth in self.assessment.ignored)
        return is_known or matches(self.ignore, one.finding.path)

    def heeded(self) -> Assessment:
        """Without what is ignored, or has one cause with it."""
        ignored = [growth for one in self.explained if self.is_ignored(one) for growth in one.growths]
        return self.assessment.ignoring(lambda growth: any(map(growth.is_like, ignored)))

    def listed(self) -> list[Explanation]:
        return [one for one in self.explained if not self.is_ignored(one)]

    def unmatched(self) -> list[str]:
        """The patterns that left nothing out."""
        paths = [*self.ignored_paths, *(one.finding.path for one in self.explained)]
        return [pattern for pattern in self.ignore if not any(matches([pattern], path) for path in paths)]
