"""The points at which an optional feature takes part in a check. The frontends choose the features."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from leakmagic.blame.lines import Lines
from leakmagic.blame.steps import Displaced
from leakmagic.blame.trace import Tracer
from leakmagic.detect.growth import Growth, Limit, Source
from leakmagic.engine.session import Session
from leakmagic.explain.explanation import Explanation
from leakmagic.explain.findings import RemedyPlanner
from leakmagic.heap.names import Names
from leakmagic.heap.snapshot import Snapshot
from leakmagic.report import Report

Explain = Callable[[Sequence[Growth]], list[Explanation]]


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

    def close(self) -> None:
        """As `stop`, but last, once the driver's own hooks are off."""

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

    # Around each run of a check that repeats the code as often as it sees fit

    def before_run(self) -> None:
        """Prepare for a run. No tracer is on yet."""

    def after_run(self) -> None:
        """Look at what a run has left. It is not called if the run raised."""

    def on_optimizer_step(self, optimizer: object) -> None:
        """Called from within the user's code."""

    @property
    def objection(self) -> str:
        """Why another run would do harm, and what to do instead; empty if it would not."""
        return ""

    @property
    def reserves_last_run(self) -> bool:
        """Whether it may come to ask for a last run, which the measuring must then leave room for."""
        return False

    def asks_for_last_run(self) -> bool:
        """Return whether to run the code once more, after all other runs and unmeasured."""
        return False

    # Evidence. A method that is given a snapshot or its names runs on our own thread, while the job's thread waits.

    def read_counters(self, run: int, is_at_snapshot: bool) -> None:
        """Take this feature's own readings. They are due if a snapshot follows; else it decides for itself."""

    @property
    def wants_snapshot(self) -> bool:
        """Whether its readings of a followed job call for a snapshot."""
        return False

    def observe(self, snapshot: Snapshot, run: int) -> Sequence[Growth]:
        """Return the growth that this feature measures outside the process."""
        return ()

    def open_dicts(self, names: Names, suspects: Sequence[Growth]) -> bool:
        """Call `names.open_dicts` on all that `explain` may come to name, and return whether that changed any."""
        return False

    def claim(self, growth: Growth) -> float:
        """Return the share of a counter's growth that this feature knows the cause of."""
        return 0

    def excuses_garbage(self, modules: Collection[str]) -> bool:
        """Return whether garbage whose cycle these modules define is known to end."""
        return False

    def limits(self, names: Names, lines: Lines, rising: Sequence[Growth]) -> Sequence[tuple[Growth, Limit]]:
        """Return the growths that this feature knows a limit for."""
        return ()

    def least_shown(self) -> Mapping[Source, float]:
        """Return the least growth per run that would have shown in each of this feature's own counters."""
        return {}

    # The report

    def explain(self, names: Names, lines: Lines, growths: Sequence[Growth], otherwise: Explain) -> list[Explanation]:
        """Explain the growths that are this feature's to explain, and leave the rest to `otherwise`."""
        return otherwise(growths)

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
