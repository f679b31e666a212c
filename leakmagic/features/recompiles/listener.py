"""Notes each compilation that a library makes, with its line and what it takes of the native heap."""

import threading
from collections.abc import Callable, Collection, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FrameType

from leakmagic import libraries
from leakmagic.blame.source import Site, Spot, place, users_spot
from leakmagic.counters import malloc
from leakmagic.detect import thresholds as limits
from leakmagic.features.recompiles.tally import Tally
from leakmagic.heap.kinds import Compiled, CompileListener, Compiler
from leakmagic.libraries.imports import ImportWatch
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.frames import own_stack
from leakmagic.runtime.origin import is_library

_DETAIL = "what is compiled again"
_MOST_LINES, _MOST_FUNCTIONS = 256, 16


@dataclass(eq=False)
class CompilingLine:
    """A line of the user's that makes a library compile."""

    compiler: Compiler
    site: Site
    tally: Tally

    @property
    def is_weighed(self) -> bool:
        """Whether its sizes are of what stays. If not, they are the most that can."""
        return bool(self.tally.sizes) and not self.compiler.leaves_garbage


class Compilations(CompileListener):
    """It hears of them on any thread, from `start` to `stop`, and costs nothing in between them."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, CompilingLine] = {}
        self._levels: dict[int, list[int]] = {}
        self._taken: dict[int, int] = {}
        """By thread: the heap where each unfinished stage began, and what the finished stages took."""
        self._undo = ExitStack()
        self._run: Callable[[], int] = int

    def start(self, is_top: Callable[[FrameType], bool], run: Callable[[], int], faults: Faults) -> None:
        """`run` gives the number of the run under way, counted from the end of the warm-up."""
        self._is_top, self._run, self._faults = is_top, run, faults
        imports = ImportWatch()
        self._undo.callback(imports.close)
        for library in libraries.COMPILERS:
            imports.when_imported(library, partial(self._attach, library))

    def _attach(self, library: str) -> None:
        with self._faults.losing(_DETAIL):
            for adapter in libraries.loaded(library):
                self._undo.callback(adapter.watch_compiler(self))

    def stop(self) -> None:
        self._run = int  # it holds our owner
        self._undo.pop_all().close()

    def forget(self) -> None:
        self._lines, self._levels, self._taken = {}, {}, {}

    def begin(self) -> None:
        if self._run() > 0:
            with self._faults.losing(_DETAIL):
                self._levels.setdefault(threading.get_ident(), []).append(malloc.rough_bytes())

    def end(self, describe: Callable[[], Compiled | None]) -> None:
        if (run := self._run()) <= 0:
            return
        with self._faults.losing(_DETAIL):
            thread = threading.get_ident()
            levels = self._levels.pop(thread, [])
            if levels[1:]:  # the outer stage counts it
                self._levels[thread] = levels[:-1]
                return
            if levels:
                self._taken[thread] = self._taken.get(thread, 0) + malloc.rough_bytes() - levels[0]
            if compiled := describe():
                self._note(compiled, run, self._taken.pop(thread, None))

    def _note(self, compiled: Compiled, run: int, size: int | None) -> None:
        site = self._site()
        key = compiled.compiler.name, place(site.top), place(users_spot(site))
        if key not in self._lines and len(self._lines) >= _MOST_LINES:
            del self._lines[min(self._lines, key=lambda known: self._lines[known].tally.last)]
        tally = self._lines.setdefault(key, CompilingLine(compiled.compiler, site, Tally(run))).tally
        tally.add(run, size, compiled.limit)
        tally.programs.append(compiled.programs)
        function = compiled.is_operation, compiled.function
        if function in tally.functions or len(tally.functions) < _MOST_FUNCTIONS:
            tally.functions[function] += 1

    def _site(self) -> Site:
        """Return where the user's own code is. On another thread it has no top."""
        calls: list[Spot] = []
        for frame in own_stack():
            spot = Spot(frame.f_code, frame.f_lineno or 0)
            if self._is_top(frame):
                return Site(spot, tuple(reversed(calls)))
            calls += [] if is_library(spot.code.co_filename) else [spot]
        return Site(None, tuple(reversed(calls)))

    def recurring(self) -> tuple[list[CompilingLine], bool]:
        """Return the lines that keep compiling, and whether their programs are kept. If some are, only those."""
        lines = [line for line in list(self._lines.values()) if line.tally.runs >= limits.FEWEST_RUNS]
        kept = []
        for compiler in dict.fromkeys(line.compiler for line in lines):
            with self._faults.losing(_DETAIL):
                alive = set(compiler.programs()) if compiler.programs else None
                kept += [
                    line for line in lines if line.compiler is compiler and (alive is None or line.tally.is_kept(alive))
                ]
        return kept or lines, bool(kept)

    def may_leave(self, modules: Collection[str]) -> bool:
        """Return whether garbage whose cycle these modules define is a compiler's, and will end at its limit."""
        lines = self.recurring()[0]
        own = tuple(f"{name}." for line in lines if line.compiler.leaves_garbage for name in line.compiler.modules)
        return all(line.tally.limit for line in lines) and any(f"{name}.".startswith(own) for name in modules)
