"""Who had each of the user's containers before the first run.

A run can use up a way to the holder, as by popping it from a list. No snapshot shows that way, yet it is there again
when the notebook is run from the top.
"""

import sys
from collections import defaultdict
from typing import Any, NamedTuple

from leakmagic.features.fixes.plain import is_plain_container, is_plain_data, is_plain_owner
from leakmagic.heap.roots import RESULT_NAME
from leakmagic.runtime.interpreter import referents

_DEEPEST, _LONGEST, _MOST_OBJECTS = 4, 64, 5000
"""Only short containers near the variables are opened, since this comes before every check."""
Whereabouts = str | tuple[int, int]
"""A variable's name, or the addresses of an owner and of an object in it. An address alone may soon be another's."""


class EarlierWays(NamedTuple):
    """The ways that led to one object."""

    variables: list[str]
    has_others: bool
    """Whether it had references besides those of its variables, and that of the owner in which it was found."""


Outset = dict[Whereabouts, EarlierWays]


def ways_at_outset(namespace: dict[str, Any]) -> Outset:
    """Return the ways to the objects near the variables. The result holds none of the objects."""
    places, objects = _near(namespace)
    names = defaultdict(list)
    for place, address in places.items():
        if isinstance(place, str):
            names[address].append(place)
    objects[0] = []  # for its count, which has our own references alone
    counts = dict(zip(objects, map(sys.getrefcount, objects.values()), strict=True))
    ways = {}
    for place, address in places.items():
        is_shown = any(map(RESULT_NAME.fullmatch, names[address]))  # the shell then has references of its own
        known = counts[0] + len(names[address]) + (0 if isinstance(place, str) else 1)
        ways[place] = EarlierWays(names[address], counts[address] > known and not is_shown)
    return ways


def _near(namespace: dict[str, Any]) -> tuple[dict[Whereabouts, int], dict[int, Any]]:
    """Return the address of the object at each place, and the objects by their addresses."""
    places, objects = dict[Whereabouts, int](), dict[int, Any]()
    level: list[tuple[Whereabouts, Any]] = [pair for pair in list(dict.items(namespace)) if type(pair[0]) is str]
    for _ in range(_DEEPEST):
        level = [(place, obj) for place, obj in level[:_MOST_OBJECTS] if _may_lead_to_holder(obj)]
        places |= {place: id(obj) for place, obj in level}
        new = {id(obj): obj for _, obj in level if id(obj) not in objects}
        objects |= new
        level = [((id(owner), id(obj)), obj) for owner in filter(_is_opened, new.values()) for obj in referents(owner)]
    return places, objects


def _may_lead_to_holder(obj: Any) -> bool:
    if type(obj) is tuple:
        return len(obj) > 0  # all empty ones are the same object
    return is_plain_container(obj) or is_plain_owner(obj) or is_plain_data(obj)


def _is_opened(obj: Any) -> bool:
    return len(obj) <= _LONGEST if is_plain_container(obj) else not is_plain_data(obj)
