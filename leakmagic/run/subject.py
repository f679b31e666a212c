"""What a check needs to know of the code under test, be it a cell or a function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType

from leakmagic.heap.route import Root


@dataclass(frozen=True)
class Subject:
    noun: str
    """"cell" or "step"."""
    roots: Sequence[Root]
    """The names that its author knows."""
    is_top: Callable[[FrameType], bool]
    """Whether a frame is the cell or the step itself, and not something that it calls."""
    lines: tuple[str, ...] = ()
    """A cell as the editor shows it."""
    filename: str = ""
    """What that cell was compiled under."""
    cell_name: Callable[[str], str | None] = lambda filename: None
    """The user's name for the notebook cell that was compiled under a file name."""
