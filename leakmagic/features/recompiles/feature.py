"""Connects the compilations that a library makes to a check."""

from collections.abc import Collection, Sequence

from leakmagic.blame.lines import Lines
from leakmagic.detect.growth import Growth, Limit
from leakmagic.detect.ledger import MALLOC
from leakmagic.engine.feature import Explain, Feature
from leakmagic.engine.session import Session
from leakmagic.explain.explanation import Explanation
from leakmagic.features.recompiles.findings import Recompilation
from leakmagic.features.recompiles.listener import Compilations
from leakmagic.features.recompiles.tally import share_of
from leakmagic.heap.names import Names


class RecompilesFeature(Feature):
    """Counts compilations by line, and makes one finding of all that grows because a line keeps compiling."""

    def start(self, session: Session) -> None:
        super().start(session)
        self._compilations = Compilations()
        self._compilations.start(session.target.is_top, lambda: session.run_under_way, session.faults)

    def restart(self) -> None:
        self._compilations.forget()

    def close(self) -> None:
        """This comes after the driver's hooks are off, since both wrap dynamo's `_compile`, and ours is the inner."""
        self._compilations.stop()

    def claim(self, growth: Growth) -> float:
        if growth.source != MALLOC:
            return 0
        lines, are_kept = self._compilations.recurring()
        return share_of(growth, [line.tally for line in lines if are_kept and line.is_weighed])

    def excuses_garbage(self, modules: Collection[str]) -> bool:
        return self._compilations.may_leave(modules)

    def limits(self, names: Names, lines: Lines, rising: Sequence[Growth]) -> Sequence[tuple[Growth, Limit]]:
        return self._in(names, lines).limits(rising)

    def explain(self, names: Names, lines: Lines, growths: Sequence[Growth], otherwise: Explain) -> list[Explanation]:
        return self._in(names, lines).explain(growths, otherwise)

    def _in(self, names: Names, lines: Lines) -> Recompilation:
        session = self.session
        return Recompilation(names, self._compilations, lines, session.target, session.unit, session.warmups)
