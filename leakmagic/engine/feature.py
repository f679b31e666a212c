"""The points at which an optional feature takes part in a check. The frontends choose the features."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from leakmagic.blame.steps import Displaced
from leakmagic.blame.trace import Tracer
from leakmagic.engine.session import Session
from leakmagic.explain.explanation import Explanation
from leakmagic.explain.findings import RemedyPlanner
from leakmagic.heap.names import Names
from leakmagic.report import Report


class Feature:
    """Takes part in one session. Each method does nothing, so a feature overrides only those that it needs."""

    session: Session

    def start(self, session: Session) -> None:
        """Prepare, before the first run. `stop` is called afterwards, whatever happens."""
        self.session = session

    def restart(self) -> None:
        """Forget what was measured. A followed job has begun to count another kind of step."""

    def stop(self) -> None:
        """Undo all changes to the process. It may be called twice, on any thread, and in a forked child."""

    # Runs that a feature needs for itself, and that are not measured for growth

    fewest_runs = most_runs = 0
    stage = ""
    """What the progress line says during those runs."""

    @property
    def wants_run(self) -> bool:
        return False

    def own_run(self) -> AbstractContextManager[Tracer | None]:
        """Return a context for one such run of a check that repeats. It gives the tracer to run the code under."""
        return nullcontext()

    def at_warm_up_step(self, displaced: Displaced | None) -> None:
        """Work between two warm-up steps of a followed job. Raising `session.warmups` gives the feature more steps."""

    # The report

    def on_error(self, error: BaseException, is_reported: bool) -> None:
        """Look at the error that ended the user's code. `is_reported` says whether a report will be shown after it."""

    def remedy_planner(self, names: Names, gains: Any) -> RemedyPlanner | None:
        """Return a planner that improves the advice for this snapshot's findings. `gains` are by signature."""
        return None

    def amend_findings(self, report: Report, explanations: Sequence[Explanation]) -> Report:
        """Return the report with this feature's part added to its findings. `explanations` are theirs, in order."""
        return report

    def amend(self, report: Report) -> Report:
        """Return the report with this feature's part added."""
        return report
