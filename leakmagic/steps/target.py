"""What a check needs to know of the code under test, be it a cell or a function."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from leakmagic.heap.labels import CellNames
from leakmagic.heap.roots import Root


@dataclass(frozen=True)
class Target:
    """The code under test."""

    noun: str
    """"cell" or "step"."""
    roots: Callable[[], Iterable[Root]]
    """Gives the names that its author knows."""
    namespaces: Sequence[dict[str, Any]]
    """Those that the roots come from. The first has its globals."""
    is_top: Callable[[FrameType], bool]
    """Whether a frame is the cell or the step itself, and not something that it calls."""
    lines: tuple[str, ...] = ()
    """A cell as the editor shows it."""
    filename: str = ""
    """What that cell was compiled under."""
    cell_name: CellNames = lambda filename: None
    python: str = ""
    """The cell as IPython has rewritten it; empty unless that left each line in its place."""
    loop_line: int = 0
    """Where the loop starts whose iterations are the runs; 0 if the whole cell is a run."""
