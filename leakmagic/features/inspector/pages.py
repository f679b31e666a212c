"""What the inspector's widgets ask about an object, and the answer. These values keep no object alive."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from leakmagic.heap.handle import Handle

PAGE = 12
"""The number of rows on a page."""


class Order(enum.Enum):
    """The order in which an object's contents are listed."""

    RETAINED = "Retained size"
    POSITION = "Position"
    TYPE = "Type"


class Query(NamedTuple):
    """Which of an object's neighbours to show."""

    order: Order = Order.RETAINED
    text: str = ""
    """Only contents that have this text in their reference or their type are listed."""
    referrers: int = 0
    contents: int = 0
    """The position at which the page of contents starts. `referrers` is the same for the other list."""


class Neighbour(NamedTuple):
    """An object next to the one that is shown."""

    reference: str
    description: str
    handle: Handle
    retained: int | None = None
    """The bytes that would be freed with it, if they were measured."""


class Page(NamedTuple):
    """A stretch of a list."""

    rows: Sequence[Neighbour] = ()
    start: int = 0
    total: int = 0


class View(NamedTuple):
    """One level around an object."""

    name: str
    description: str
    """Empty if the object was not found."""
    notes: Sequence[str]
    referrers: Page = Page()
    contents: Page = Page()
    """For an object that was not found, those that the user may want instead."""
