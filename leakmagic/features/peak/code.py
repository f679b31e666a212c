"""What the code of a run does with gradients and with its variables, as far as its names show."""

import re
from functools import cache
from pathlib import PurePath
from typing import NamedTuple

from leakmagic.blame.source import Site, Spot
from leakmagic.explain.mentions import CALLED_UNNAMED, GRADIENT, mentions
from leakmagic.features.peak.liveness import Liveness, is_word_in
from leakmagic.features.peak.parts import Alive
from leakmagic.features.peak.variables import Variable
from leakmagic.runtime.origin import is_library
from leakmagic.steps.target import Target

# A library's function of such a name may call backward for the user.
_TRAINS = re.compile(r"(.*_)?(train|training|fit|learn|step)(_.*)?")


class Drop(NamedTuple):
    """Where a variable can let go of its value."""

    spot: Spot | None
    """Before this line; None if the run has no use for it at all."""
    is_last_runs: bool = False


class RunCode:
    """The functions on the peak's stack, and the user's others, which are followed by their names."""

    def __init__(self, site: Site | None, target: Target, alive: Alive) -> None:
        self._top, self._target = site.top if site else None, target
        self._stack = [spot for spot in (site.top, *site.calls) if spot] if site else []
        self._own = [spot for spot in self._stack if not is_library(spot.code.co_filename)]
        self._functions = [(code, mentions(code)) for code in alive.functions]
        self._offsets = alive.offsets
        self._liveness = cache(Liveness)
        self._cell_words = set(re.findall(r"\w+", "\n".join(line.partition("#")[0] for line in target.lines[1:])))

    def _may_derive(self, words: set[str]) -> bool:
        """Return whether code that uses these names may call backward, itself or through the user's functions."""
        words = {*words, *CALLED_UNNAMED}
        while more := {word for code, names in self._functions if code.co_name in words for word in names} - words:
            words |= more
        unknown = words - {code.co_name for code, _ in self._functions}
        return any(map(GRADIENT.fullmatch, words)) or any(map(_TRAINS.fullmatch, unknown))

    def words(self) -> set[str]:
        """Return the names that the cell and the user's functions on the stack use."""
        return {*(name for spot in self._own for name in mentions(spot.code)), *self._cell_words}

    def library_modules(self) -> set[str]:
        """Return the last names of the library modules on the peak's stack."""
        return {PurePath(spot.code.co_filename).stem for spot in self._stack if spot not in self._own}

    def may_call_backward(self) -> bool:
        return not self._own or self._may_derive(self.words())

    def may_call_backward_here(self) -> bool:
        """Return whether the innermost function that is no module's own may call backward."""
        callers = [spot.code for spot in self._own if spot.code.co_name not in CALLED_UNNAMED]
        is_cell = bool(callers and self._top and callers[-1] is self._top.code)
        return not callers or self._may_derive(mentions(callers[-1]) | (self._cell_words if is_cell else set()))

    def drop(self, variable: Variable) -> Drop | None:
        """Return where a variable can let go of its value, or None if the value is still needed."""
        name, top = variable.name, self._top
        if variable.code:
            spots = [spot for spot in self._own if spot.code is variable.code]
        else:
            users = [code for code, names in self._functions if name in names and not (top and code is top.code)]
            if users or not top:
                return None
            if name not in mentions(top.code) | self._cell_words:
                return Drop(None)
            spots = [top]
        if len(spots) != 1:
            return None
        spot, liveness = spots[0], self._liveness(spots[0].code)
        stores = liveness.lines(name, "STORE")
        # What the run does not assign, the next run needs.
        if liveness.is_read(name, spot.line) or not (stores or variable.is_rebound):
            return None
        if spot.code in self._offsets and liveness.may_be_new(name, spot.line, self._offsets[spot.code]):
            return None
        if not variable.code and (self._is_shown_later(name, spot) or self._is_carried(variable, liveness)):
            return None
        return Drop(spot, bool(stores) and stores[0] >= spot.line)

    def _is_shown_later(self, name: str, top: Spot) -> bool:
        """Return whether the cell's last expression, which is compiled apart, uses the name."""
        last = max(line or 0 for _, _, line in top.code.co_lines())
        return is_word_in(name, "\n".join(self._target.lines[last:]))

    def _is_carried(self, variable: Variable, liveness: Liveness) -> bool:
        """Return whether the next run starts by reading the variable."""
        loads, stores = liveness.lines(variable.name, "LOAD"), liveness.lines(variable.name, "STORE")
        return not variable.is_rebound and bool(loads) and loads[0] <= stores[0]
