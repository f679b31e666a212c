"""Connects the rewinding to a check that repeats, and says what became of the model."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from leakmagic import libraries
from leakmagic.counters.arena import in_own_arena
from leakmagic.engine.feature import Feature
from leakmagic.engine.session import Session
from leakmagic.features.rewind.copies import CopyFile
from leakmagic.features.rewind.entries import NO_COPY, Stake
from leakmagic.features.rewind.rewinder import MADE_LATE, Rewinder, reason_for
from leakmagic.features.rewind.stepped import SteppedOptimizers
from leakmagic.report import Report
from leakmagic.runtime.collector import collector_paused
from leakmagic.runtime.faults import is_the_jobs, pinning_nothing
from leakmagic.units import plural

_DETAIL = "the model's state, so the runs may have trained the model on"
_NO_ROOM = "there is no room for a copy of it, in memory or in the temporary folder"
_UNEXPECTED = "its weights are large and were not expected to change, so they had not been copied"
_MOST_NAMES = 3


class RewindFeature(Feature):
    """Starts each run from the model that the first one started from, and ends with the one that the first left.

    The random numbers are not rewound, or a leak that depends on them would be hidden. So if the runs end with
    different models, one more repeats the first exactly. The files that the code saves then match the model too.
    """

    def start(self, session: Session) -> None:
        super().start(session)
        self._file = CopyFile()
        self._rewinder: Rewinder | None = None
        self._stepped = SteppedOptimizers()
        self._is_trained_elsewhere = False
        self._has_failed = self._is_last_run = self._is_between_runs = self._has_ended_otherwise = False
        self._notes: list[str] = []

    def on_optimizer_step(self, optimizer: object) -> None:
        if self.session.executions == 1:
            self._stepped.note(optimizer)

    def before_run(self) -> None:
        self._is_between_runs = False
        if not self.session.executions:
            self._work(Rewinder.save_start)
        elif self._rewinder and self._rewinder.stake and not self.objection:
            self._work(lambda rewinder: rewinder.rewind(self._is_last_run))

    def after_run(self) -> None:
        if self.session.executions == 1:
            self._work(self._after_first_run)
        elif self._rewinder and not self.objection:
            self._work(Rewinder.look_for_changes)
        self._is_between_runs = True

    def _after_first_run(self, rewinder: Rewinder) -> None:
        optimizers, is_another_training = self._stepped.sort_out()
        self._is_trained_elsewhere = is_another_training and rewinder.has_model_changed()
        if not self._is_trained_elsewhere:
            rewinder.save_result(optimizers)

    @property
    def objection(self) -> str:
        if self._has_failed and (self._stepped.has_any or self.reserves_last_run):
            why = "leakmagic failed to put it back"
        elif self._is_trained_elsewhere:
            why = "another thread is training it too"
        elif not (self._rewinder and self._rewinder.uncopied):
            return ""
        elif reason_for(entry := self._rewinder.uncopied[0]) == NO_COPY:
            why = _NO_ROOM if self._file.has_refused else _UNEXPECTED
        else:
            why = f"`{entry.slot.name}` cannot be copied"
        noun, is_cell = self.session.target.noun, self.session.target.noun == "cell"
        runs = "once" if self.session.executions == 1 else f"only {self.session.executions} times"
        follow, repeat = ("%%leakcheck --follow", "-n 5") if is_cell else ("leakmagic.follow()", "runs=5")
        return (
            f"the {noun} changes a model, and ran {runs} because {why}; "
            f"use {follow} to watch one run, or {repeat} to repeat it and let the model train on"
        )

    @property
    def reserves_last_run(self) -> bool:
        return bool(self._rewinder and self._rewinder.stake is Stake.MODEL)

    def asks_for_last_run(self) -> bool:
        def compare(rewinder: Rewinder) -> None:
            self._is_last_run = MADE_LATE not in rewinder.left.values() and rewinder.differs_from_result()

        if self.reserves_last_run:
            self._work(compare)
        return self._is_last_run

    def close(self) -> None:
        """Leave the model as the first run left it. An interrupt waits for that, or the model would be a mixture."""
        interrupt: BaseException | None = None
        while self._rewinder:
            try:
                self._in_own_arena(self._finish)
            except BaseException as error:
                if isinstance(error, Exception) and not is_the_jobs(error):
                    self.session.faults.note(_DETAIL, error)
                    self._rewinder = None
                else:
                    interrupt = error
        self._file.close()
        if interrupt:
            raise interrupt

    def _finish(self, rewinder: Rewinder) -> None:
        if self._is_between_runs and self.reserves_last_run and self.session.executions > 1 and not self.objection:
            self._has_ended_otherwise = rewinder.differs_from_result()
        self._is_between_runs = False
        rewinder.put_back_result()
        self._notes = list(self._what_became_of_the_model(rewinder))
        self._rewinder = None

    def amend(self, report: Report) -> Report:
        return replace(report, _notes=(*self._notes, *report._notes))

    def _what_became_of_the_model(self, rewinder: Rewinder) -> Iterator[str]:
        noun, runs = self.session.target.noun, self.session.executions
        if runs < 2 or not self.reserves_last_run or self._has_failed:
            return
        if self.objection:
            yield f"The model was trained up to {plural(runs, 'time')}, since it could not be put back."
            return
        fixed = "-n" if noun == "cell" else "runs="
        if not rewinder.left:
            yield f"The model was reset before each run, and is left as after one run. With {fixed}, the runs train on."
        else:
            yield f"The model was reset before each run. These parts could not be put back: {_listing(rewinder)}."
        if self._has_ended_otherwise or MADE_LATE in rewinder.left.values():
            yield (
                f"The last run did not end with the same weights as the first. The model has the first run's, but a "
                f"checkpoint that the {noun} saves may have a later run's."
            )

    def _work(self, work: Callable[[Rewinder], None]) -> None:
        try:
            if not self._rewinder and self.session.executions <= 1 and libraries.loaded("torch"):
                self._rewinder = Rewinder(self.session.target, sys.modules["torch"], self._file)
            if self._rewinder and not self._has_failed:
                self._in_own_arena(work)
        except Exception as error:
            self.session.faults.note(_DETAIL, error)
            self._has_failed = True

    def _in_own_arena(self, work: Callable[[Rewinder], None]) -> None:
        def quietly() -> None:
            assert self._rewinder
            with collector_paused(), libraries.loaded("torch")[0].quiet():
                work(self._rewinder)

        in_own_arena(lambda: pinning_nothing(quietly))


def _listing(rewinder: Rewinder) -> str:
    """Such as "`Memory.bank` (changed in size)"."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for slot, why in rewinder.left.items():
        names[why][f"`{slot.name}`"] = None
    parts = []
    for why, found in names.items():
        more = f" and {len(found) - _MOST_NAMES} more" if len(found) > _MOST_NAMES else ""
        parts.append(f"{', '.join(list(found)[:_MOST_NAMES])}{more} ({why})")
    return "; ".join(parts)
