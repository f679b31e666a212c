"""Finds the line on which an object's reference count rises by more than its referrers explain."""

import sys
import tracemalloc
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from leakmagic.blame import bytecode
from leakmagic.blame.allocations import places
from leakmagic.blame.source import Site, Spot, Stack, place
from leakmagic.blame.trace import Listener, Tracer
from leakmagic.heap.kinds import Family, Mode
from leakmagic.heap.packages import package_of, package_of_file
from leakmagic.heap.reader import Reader
from leakmagic.runtime.classes import class_name, is_a
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.frames import is_function, local_variables
from leakmagic.runtime.interpreter import referents

_MOST_OBJECTS, _DEEPEST, _LONGEST, _ENDS = 400, 3, 20_000, 8
_VISITS, _LOOP_SECONDS = 2, 1.0
"""Once we have spent so long, a line in a loop is measured only so often."""
_UNWATCHED = (Family.CLASS, Family.MODULE, Family.FRAME, Family.NODE, Family.STORAGE)
_CALLED = (Family.CLASS, Family.MODULE, Family.FUNCTION)


class UnseenReference(NamedTuple):
    """A reference to an object that we could not see, and that was still there when we last looked."""

    site: Site
    address: int
    name: str
    """Of the object's class."""
    origin: Stack
    """Where the object was allocated, if tracemalloc saw that."""
    is_new: bool
    """The line that made the object left it so."""


class ReferenceListener(Listener):
    """Watches what the variables of the user's code lead to within a few steps. Between lines it holds none of it."""

    def __init__(self, reader: Reader, clock: Clock) -> None:
        self._reader, self._clock = reader, clock
        self._before: dict[int, tuple[int, dict[int, int]]] = {}  # by frame address, its line and the counts
        self._visits, self._seconds = Counter[Spot](), 0.0
        self._unseen: dict[tuple[int, str], list[UnseenReference]] = defaultdict(list)  # by address and class name
        self._result: list[object] = []  # what the frame is returning, if it is
        self._called: dict[Spot, set[str]] = defaultdict(set)  # the packages that each line calls
        self._named: dict[Spot, set[str]] = defaultdict(set)  # and those whose objects it uses

    @property
    def unseen(self) -> list[UnseenReference]:
        """The references that nothing explains. An object's earliest, and so its innermost, comes first."""
        return [reference for references in self._unseen.values() for reference in references]

    def packages(self, line: Spot) -> list[str]:
        """Return the libraries that a line calls or, if we saw none, those whose objects it uses."""
        for table in (self._called, self._named):
            found = (packages for spot, packages in table.items() if place(spot) == place(line))
            if packages := sorted(set().union(*found) - {""}):
                return packages
        return []

    def on_call(self, tracer: Tracer, frame: FrameType) -> bool:
        if (caller := frame.f_back) is not None and id(caller) in self._before:
            self._called[Spot(caller.f_code, caller.f_lineno)].add(package_of_file(frame.f_code.co_filename))
        return True

    def on_event(self, tracer: Tracer, frame: FrameType, event: str, argument: object, level: int) -> None:
        if event == "exception":  # the operands of the call that raised are still on the stack
            return
        started, coming = self._clock.busy(), None
        if event == "line":
            spot = Spot(frame.f_code, frame.f_lineno or 0)
            self._visits[spot] += 1
            if self._visits[spot] <= _VISITS or self._seconds < _LOOP_SECONDS:
                coming = spot
        if coming or id(frame) in self._before:
            try:
                self._result = [argument] if event == "return" else []
                with self._reader.reading():
                    self._measure(tracer, frame, coming)
            finally:
                self._result = []
        self._seconds += self._clock.busy() - started

    def _measure(self, tracer: Tracer, frame: FrameType, coming: Spot | None) -> None:
        """Compare the counts with those before the line that has ended, and keep them if `coming` is to be measured."""
        objects, counts = self._unexplained(frame)
        if id(frame) in self._before:
            line, before = self._before.pop(id(frame))
            for obj in objects:
                if change := counts[id(obj)] - before.get(id(obj), 0):
                    self._note(tracer, frame, line, obj, change, is_new=id(obj) not in before)
        if coming:
            self._before[id(frame)] = coming.line, counts
            if self._visits[coming] == 1:
                self._note_libraries(frame, coming)

    def _note(self, tracer: Tracer, frame: FrameType, line: int, obj: object, change: int, is_new: bool) -> None:
        """Record a change of an object's count.

        A fall undoes the latest rise, as when a call over several lines takes its arguments off the stack.
        """
        if any(obj is result for result in self._result):
            return
        references = self._unseen[id(obj), name := class_name(type(obj))]
        if change < 0 and not is_new:
            del references[change:]
        elif change > 0 and ((origin := places(tracemalloc.get_object_traceback(obj))) or not is_new):
            line = bytecode.line_of_call(frame.f_code, line)
            site = Site(Spot(frame.f_code, line)) if tracer.is_top(frame) else tracer.site(frame, line)
            references += [UnseenReference(site, id(obj), name, origin, is_new)] * min(change, _ENDS)

    def _note_libraries(self, frame: FrameType, spot: Spot) -> None:
        names = bytecode.loaded_names(spot)
        for name, value in _variables(frame):
            if name in names:
                is_called = self._reader.family(value) in _CALLED or callable(value)
                (self._called if is_called else self._named)[spot].add(package_of(value))

    def _unexplained(self, frame: FrameType) -> tuple[list[object], dict[int, int]]:
        """Return the objects near a frame, and by address the references to each that we cannot see."""
        objects, known = self._near(frame)
        objects.append([])  # for its count, which has our own references alone
        counts = list(map(sys.getrefcount, objects))
        pairs = zip(map(id, objects), counts, strict=True)
        return objects[:-1], {address: count - counts[-1] - known[address] for address, count in pairs}

    def _near(self, frame: FrameType) -> tuple[list[object], Counter[int]]:
        """Return the objects near a frame's variables, and by address the references to each that lie among them."""
        known, found, level = Counter[int](), dict[int, object](), self._result[:]
        for _, value in _variables(frame):
            known[id(value)] += 1
            level.append(value)
        for depth in range(_DEEPEST + 1):
            below: list[object] = []
            for obj in level:
                kind = self._reader.kind(obj)
                is_watched = kind.layout.family not in _UNWATCHED and kind.rule.mode > Mode.INT and obj is not None
                if is_watched and id(obj) not in found and len(found) < _MOST_OBJECTS:
                    found[id(obj)] = obj
                    children = self._children(obj) if depth < _DEEPEST else []
                    known.update(map(id, children))
                    below += children if len(children) <= 8 * _ENDS else children[:_ENDS] + children[-_ENDS:]
            level = below
        return list(found.values()), known

    def _children(self, obj: object) -> list[object]:
        kind = self._reader.kind(obj)
        if kind.layout.family is Family.FUNCTION:  # its globals would crowd out all else
            return [obj.__closure__]  # type: ignore[attr-defined]
        is_walked = kind.rule.mode > Mode.LEAF
        if kind.layout.family is Family.TENSOR or self._reader.length(obj) > (_LONGEST if is_walked else 0):
            return []
        children = referents(obj) if is_walked else []
        return children + kind.rule.hidden(obj) if kind.rule.hidden else children


def _variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    """Yield the name and the value of each variable that a frame's code names."""
    yield from local_variables(frame).items()
    own = frame.f_globals if is_function(frame) else frame.f_locals
    names = frame.f_code.co_names
    for scope in [own] if own is frame.f_globals else [frame.f_globals, own]:
        if is_a(scope, dict):
            yield from ((name, dict.get(scope, name)) for name in names if dict.__contains__(scope, name))
