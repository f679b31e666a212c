"""One execution of the code under test, with its watches and the memory guard."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from leakmagic.blame.trace import Tracer
from leakmagic.blame.watches import WatchProbe, watch_tracer
from leakmagic.counters.headroom import Headroom, Shortage
from leakmagic.engine.feature import Feature
from leakmagic.engine.session import Session


class Runner:
    """Counts the executions in its session."""

    def __init__(self, session: Session, watches: Sequence[WatchProbe], is_executing: bool) -> None:
        self.session, self.watches, self.headroom = session, watches, Headroom()
        self.stage = "warming up"
        self.is_executing = is_executing
        """The user's code is running, so an error is its own."""
        self.features: Sequence[Feature] = ()
        """Those that are told of each run."""
        self.may_stop = True
        """False where other processes count on every run."""
        self._is_prepared = False
        self.objection = ""
        """Why a feature has kept a run from starting, if one has."""
        self.shortage: Shortage | None = None
        """What has kept a run from starting, if anything has."""

    def has_room(self, runs: int = 1) -> bool:
        """Return whether the memory will last for so many more runs, and no feature objects to them."""
        if self.may_stop:
            self.objection = next(filter(None, (feature.objection for feature in self.features)), "")
        shortage = self.headroom.shortage(runs)
        self.shortage = shortage or self.shortage
        return shortage is None and not self.objection

    def prepare(self) -> None:
        """Do what must come before the next run, unless that is done. `execute` does it at the latest."""
        if not self._is_prepared:
            self._is_prepared = True
            self.headroom.before_run()  # first, since the run makes again what a feature frees
            for feature in self.features:
                feature.before_run()

    def execute(self, tracer: Tracer | None = None) -> Iterator[None]:
        """Yield once, for the frontend to run the code."""
        session, watching = self.session, None
        if self.watches and not tracer:
            watching = watch_tracer(session.target, session.faults, session.clock, self.watches)
        self.prepare()
        self._is_prepared = False
        session.executions += 1
        with tracer or watching or nullcontext():
            self.is_executing = True
            yield
            self.is_executing = False
        for watch in self.watches:
            watch.end_run(watching)
        for feature in self.features:
            feature.after_run()
        self.headroom.after_run()
