"""Limits that a container's own type enforces."""

import asyncio
import itertools
import queue
import weakref
from collections import deque
from collections.abc import Iterable
from types import CellType

import numpy as np

from leakmagic.detect.growth import Growth, Limit
from leakmagic.detect.thresholds import BLOCK_BYTES, CHAINED, FEWEST_LINKED, MOST_SEARCHED
from leakmagic.heap.graph import search
from leakmagic.heap.kinds import Family
from leakmagic.heap.reader import LRU_CACHE, is_lru_cache
from leakmagic.heap.region import Region
from leakmagic.heap.snapshot import Snapshot
from leakmagic.runtime.classes import is_a, members

_NUMBERS = frozenset(map(id, (int, float, bool, type(None))))
_SLOT_AND_OBJECT = 8 + 16  # the least that a new entry costs


def owners(snapshot: Snapshot, node: int) -> list[object]:
    """Return the object that holds this one and, if that is a dict, the object that holds the dict."""
    above = [snapshot.objects[ancestor] for ancestor in snapshot.lineage(node)[-2:-4:-1]]
    return above if above and type(above[0]) is dict else above[:1]


def limit_by_type(region: Region, growth: Growth) -> Limit | None:
    """Return the limit that the holders' own type puts on a growth, if there is one."""
    snapshot, holders = region.snapshot, region.members.tolist()
    if growth.manner != "entries":
        return _of_a_full_container(region, holders, growth) or _slots(region, holders, growth)
    if all(_is_weak_table(snapshot, node) for node in holders[:FEWEST_LINKED]):
        return Limit("weak")
    if (most := _most_in_all(snapshot, holders)) is not None:
        return Limit("entries", most) if entries_stand_alone(region) else None
    container, above = snapshot.objects[holders[0]], owners(snapshot, holders[0])
    if type(container) is not list or not above or type(above[-1]) is dict:
        return None
    # It saves what its source yields. If none of that is new, the source is older than the check, and has an end.
    if type(above[0]) is itertools.cycle and growth.bytes_per_run < _SLOT_AND_OBJECT * growth.count:
        return Limit("moved")
    # pandas and sqlite3, for two, track objects in such lists, and sweep them only every few hundred entries.
    dead = sum(type(entry) is weakref.ref and entry() is None for entry in snapshot.reader.entries(container))
    is_kept_by_c = len(above) == 1 and _is_in_c(type(above[0])) and not snapshot.reader.is_container(above[0])
    return Limit("swept") if is_kept_by_c and dead > len(container) / 2 else None


def _is_weak_table(snapshot: Snapshot, node: int) -> bool:
    """Return whether the node has only live weak references, as a class's table of subclasses has.

    Such a table grows only as long as something else keeps what it refers to.
    """
    container = snapshot.objects[node]
    entries = snapshot.reader.entries(container) if snapshot.family(node) in (Family.DICT, Family.SET) else []
    return bool(entries) and all(
        is_a(entry, weakref.ref) and weakref.ref.__call__(entry) is not None for entry in entries
    )


def _is_in_c(cls: type) -> bool:
    own = members(cls)
    return "__slots__" not in own and "__dict__" not in own and cls is not CellType


def _most_in_all(snapshot: Snapshot, containers: Iterable[int]) -> int | None:
    """Return the sum of the containers' limits, or None if any has no limit."""
    total = 0
    for node in containers:
        if node < 0 or (most := _most_entries(snapshot, node)) is None:
            return None
        total += most
    return total


def _most_entries(snapshot: Snapshot, node: int) -> int | None:
    container = snapshot.objects[node]
    if is_lru_cache(container):
        return LRU_CACHE.cache_info(container).maxsize  # type: ignore[no-any-return]
    if is_a(container, deque) and (maxlen := members(deque)["maxlen"].__get__(container)) is not None:
        return int(maxlen)
    for owner in owners(snapshot, node):
        for cls, name in ((queue.Queue, "maxsize"), (asyncio.Queue, "_maxsize")):
            if is_a(owner, cls) and type(most := object.__getattribute__(owner, name)) is int and most > 0:
                return most
    return None


def _of_a_full_container(region: Region, holders: list[int], growth: Growth) -> Limit | None:
    """Return the limit of a full container, which still grows while heavier entries replace lighter ones.

    The holders may be those entries.
    """
    snapshot = region.snapshot
    if growth.gained is None or growth.is_recursive or len(holders) > MOST_SEARCHED:
        return None
    containers = set(holders)
    if all(type(snapshot.objects[node]) is tuple for node in holders):  # these cannot grow, only be replaced
        containers = set(snapshot.nodes["parent"][holders].tolist())
    most = _most_in_all(snapshot, containers)
    return Limit("entries", most) if most is not None and entries_stand_alone(region) else None


def _slots(region: Region, holders: list[int], growth: Growth) -> Limit | None:
    """Return the limit of a container of fixed length whose placeholders are being replaced."""
    snapshot = region.snapshot
    family = snapshot.family(holders[0])
    if growth.is_recursive or len(holders) != 1 or family not in (Family.LIST, Family.ARRAY, Family.DICT):
        return None
    if growth.figures and (np.diff(growth.figures.entries[-3:]) > 0).all():  # it gets longer, if unevenly
        return None
    entries = snapshot.reader.entries(snapshot.objects[holders[0]])
    if entries and len(region.nodes) == 1 and all(id(type(entry)) in _NUMBERS for entry in entries):
        return Limit("slots", len(entries), BLOCK_BYTES * len(entries))
    filled = len(set(map(id, entries)))
    is_filling = (
        family is not Family.DICT and FEWEST_LINKED // 2 < filled < len(entries) and entries_stand_alone(region)
    )
    return Limit("slots", len(entries), int(region.weights.max()) * len(entries) // filled) if is_filling else None


def entries_stand_alone(region: Region) -> bool:
    """Return whether dropping an entry frees it. It does not if each leads to the one before, as hidden states do."""
    entries = np.flatnonzero(np.append(region.is_member, False)[region.parents] & ~region.is_member)
    if len(entries) < FEWEST_LINKED or len(region.nodes) > MOST_SEARCHED:
        return True
    holders, total = set(np.flatnonzero(region.is_member).tolist()), len(region.nodes)
    heavy = entries[region.objects[entries] >= np.median(region.objects[entries])]
    reached = (len(search(region.edges, [int(entry)], holders)) for entry in (heavy[0], heavy[-1]))
    return max(reached) < CHAINED * total
