"""One execution of the code under test, with its watches and the memory guard."""

from collections.abc import Iterator
from contextlib import nullcontext

from leakmagic.blame.trace import Tracer
from leakmagic.blame.watches import watch_tracer
from leakmagic.counters.headroom import Headroom
from leakmagic.engine.outcome import Outcome


class Runner:
    """Counts the executions in `outcome`."""

    def __init__(self, outcome: Outcome, is_executing: bool) -> None:
        self.outcome, self.headroom = outcome, Headroom()
        self.stage = "warming up"
        self.is_executing = is_executing
        """If so, an error is the user's code's."""
        self.optimizer_steps = 0

    @property
    def run(self) -> int:
        """The last, counted from the end of the warm-up."""
        return self.outcome.executions - self.outcome.warmups

    def has_room(self, runs: int = 1) -> bool:
        shortage = self.headroom.shortage(runs)
        self.outcome.shortage = shortage or self.outcome.shortage
        return shortage is None

    def execute(self, tracer: Tracer | None = None) -> Iterator[None]:
        """Yields once, for the driver to run the code."""
        outcome = self.outcome
        watching = None
        if outcome.watches and not tracer:
            watching = watch_tracer(outcome.target, outcome.faults, outcome.clock, outcome.watches)
        self.headroom.before_run()
        outcome.executions += 1
        with tracer or watching or nullcontext():
            self.is_executing = True
            yield
            self.is_executing = False
        for watch in outcome.watches:
            watch.end_run(watching)
        self.headroom.after_run()
