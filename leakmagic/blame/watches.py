"""Values that the user asked to see: after each run, and line by line."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

from leakmagic.blame.listeners import ProbeListener
from leakmagic.blame.source import Site, cell_line, place
from leakmagic.blame.trace import TOP_FRAME, Tracer
from leakmagic.heap.paths import excerpt
from leakmagic.report import Watch, WatchLine
from leakmagic.runtime.classes import class_name
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import Faults
from leakmagic.steps.target import Target

_MOST_KEYS = 100_000
_KEYS_SHOWN = 3
_Change = tuple[float, Counter[Any], Counter[Any]]
"""The change in the value, the keys that were added, and those that were removed."""


class _Reading(NamedTuple):
    """A watched value at one moment."""

    value: float
    keys: Counter[tuple[str, Any]] | None = None
    """Plain keys by value, and others by class name and address: we may not hold them."""


def _key(key: object) -> tuple[str, Any]:
    return ("", key) if type(key) is int or type(key) is str else (class_name(type(key)), id(key))


def _spell(keys: Counter[tuple[str, Any]]) -> tuple[str, ...]:
    return tuple(name or excerpt(repr(key)) for name, key in islice(keys, _KEYS_SHOWN))


class WatchProbe:
    """Reads a watched value. The user asked for it, so here alone we do call an object's `len` and `iter`."""

    def __init__(self, expression: str, evaluate: Callable[[], Any]) -> None:
        self._expression, self._evaluate = expression, evaluate
        self._values: list[float | None] = []
        self._problem = ""
        self._changes: dict[Site, _Change] = {}
        self._latest: dict[tuple[str, int] | None, tuple[int, Site, _Change]] = {}
        """By line: the execution in which it last changed the value, and how."""
        self._last_watched = 0

    def read(self) -> _Reading:
        value = self._evaluate()
        if isinstance(value, Real) or getattr(value, "shape", None) == ():
            number = value.item() if hasattr(value, "item") else value
            if not abs(number) < 2**63:
                raise ValueError(f"its value is {number}")
            return _Reading(int(number) if isinstance(number, int) else float(number))
        if not hasattr(value, "__len__"):
            raise TypeError(f"a {class_name(type(value))} is neither a number nor a container")
        has_keys = len(value) <= _MOST_KEYS and (hasattr(value, "keys") or hasattr(value, "pop"))
        return _Reading(len(value), Counter(map(_key, value)) if has_keys and not hasattr(value, "shape") else None)

    def note(self, site: Site, before: _Reading, after: _Reading) -> None:
        change, added, removed = self._changes.get(site) or (0, Counter(), Counter())
        if before.keys is not None and after.keys is not None:
            added.update(after.keys - before.keys)
            removed.update(before.keys - after.keys)
        self._changes[site] = change + after.value - before.value, added, removed

    def end_run(self, tracer: Tracer | None) -> None:
        """Record the value after a run. `tracer` has watched its lines, unless the run was traced otherwise."""
        if tracer and not tracer.has_given_up:
            self._last_watched = len(self._values) + 1
            for site, change in self._changes.items():
                self._latest[place(site.top)] = self._last_watched, site, change
        elif tracer:
            self._problem = "the cell ran too many lines to watch each of them"
        self._changes = {}
        try:
            self._values.append(self.read().value)
        except Exception as error:
            self._values.append(None)
            self._problem = f"{class_name(type(error))}: {str(error)[:200]}"

    def result(self, target: Target) -> Watch:
        rows = []
        for execution, site, (change, added, removed) in self._latest.values():
            if line := cell_line(target, site):
                keys = added.total(), removed.total(), _spell(added), _spell(removed)
                earlier = execution if execution < self._last_watched else 0
                rows.append(WatchLine(line.line, line.code, change, *keys, earlier))
        return Watch(
            self._expression, tuple(self._values), tuple(sorted(rows, key=lambda row: row.line)), self._problem
        )


def watch_tracer(target: Target, faults: Faults, clock: Clock, watches: Sequence[WatchProbe]) -> Tracer:
    """Return a tracer that reads the watches after each line of the cell or the step."""
    return Tracer(target.is_top, faults, clock, [ProbeListener(watches)], level=TOP_FRAME)
