"""Decides which growths have one cause, and so make one finding."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from leakmagic.blame.lines import Blamed
from leakmagic.blame.source import deeper_spot
from leakmagic.detect.growth import Growth, Place
from leakmagic.explain.explanation import takes_threads
from leakmagic.explain.facts import Facts
from leakmagic.explain.named import Holder
from leakmagic.heap.kinds import Family, Trait
from leakmagic.heap.links import ENTRY_VIAS
from leakmagic.heap.names import Names
from leakmagic.heap.region import Region

_MOST_EXAMPLES = 50
"""Reading an object is slow, so only this many of a cause's weak references or tensors are read."""
_THREAD_TABLES = ("threading", "concurrent.futures.thread")


@dataclass(eq=False)
class Cause:
    """A growth, what we have learned of it, and the growths that follow from it."""

    growth: Growth
    blamed: Blamed
    region: Region | None = None
    holder: Holder | None = None
    facts: Facts | None = None
    """Set early for memory with no name, since we need its description to tell if it has a cause of its own."""
    joined: list["Cause"] = field(default_factory=list)
    suspects: list["Cause"] = field(default_factory=list)
    """The causes whose objects may hold this memory, if there are several."""
    owns_threads: bool = False


_Links = Counter[tuple[Cause, Cause]]
"""For each pair of causes, how many of the second's objects the first refers to."""


class _Leaders(dict[Cause, Cause]):
    """For each cause, the cause that leads its group. At first each leads itself."""

    def follow(self, first: Cause, second: Cause) -> None:
        """Put `second` and its followers into the group of `first`, unless it follows another already."""
        if self[second] is second:
            self.update({cause: self[first] for cause, leader in self.items() if leader is second})


def join(names: Names, causes: Sequence[Cause]) -> list[Cause]:
    """Group the causes that are really one. Return each group's leader, with the others in its `joined`."""
    ranked = sorted(causes, key=lambda cause: -cause.growth.bytes_per_run)
    leaders = _Leaders({cause: cause for cause in ranked})
    strong, weak = _references(names, ranked)
    for larger, smaller in combinations(ranked, 2):
        if pair := _leader_and_follower(larger, smaller, strong, weak):
            leaders.follow(*pair)

    # If one cause alone keeps objects that may hold more than they show, it has that memory too.
    users = [cause for cause in ranked if cause.holder and cause.holder.route.is_users]
    for cause in ranked:
        keepers = {leaders[named] for named in users if _may_hide(names, named, cause)}
        if len(keepers) == 1:
            leaders.follow(keepers.pop(), cause)
        else:
            cause.suspects = [other for other in ranked if other in keepers]

    for cause in ranked:
        if takes_threads(cause.growth):
            _join_threads(names, cause, leaders, users, strong)

    for cause, leader in leaders.items():
        if leader is not cause:
            leader.joined.append(cause)
    return [cause for cause in ranked if leaders[cause] is cause]


def _leader_and_follower(larger: Cause, smaller: Cause, strong: _Links, weak: _Links) -> tuple[Cause, Cause] | None:
    """Return the two causes with the leading one first, or None if they are unrelated."""
    if weak[smaller, larger] > 1:
        return larger, smaller
    if weak[larger, smaller] > 1:
        return smaller, larger
    # Just one reference could be from the last run's objects, unless both are parts of one structure.
    links = strong[larger, smaller] + strong[smaller, larger]
    is_linked = links > 1 or (links == 1 and larger.growth.manner == smaller.growth.manner == "structure")
    if _are_on_one_line(larger, smaller):
        is_its_resource = larger.growth.place is not Place.RESOURCE and smaller.growth.place is Place.RESOURCE
        are_counters = larger.growth.place is smaller.growth.place is Place.NATIVE
        if (
            is_linked
            or is_its_resource
            or are_counters
            or _are_nested(larger, smaller)
            or _share_a_store(larger, smaller)
        ):
            return larger, smaller
    elif is_linked and larger.holder:
        are_recursive = smaller.holder and larger.growth.is_recursive and smaller.growth.is_recursive
        if are_recursive or _has_no_line_of_its_own(smaller):
            return larger, smaller
        if smaller.holder and _has_no_line_of_its_own(larger):
            return smaller, larger
    return None


def _join_threads(names: Names, threads: Cause, leaders: _Leaders, users: Sequence[Cause], strong: _Links) -> None:
    """Group a growing number of threads with what each has, under whatever keeps their owners.

    Whoever keeps the owners can stop the threads. Python's own tables of threads tell the user nothing.
    """
    for cause in leaders:
        if _is_per_thread(cause) and (_are_on_one_line(threads, cause) or not cause.blamed.statement):
            leaders.follow(threads, cause)
    group = [cause for cause in leaders if leaders[cause] is leaders[threads]]
    tables = list(filter(_is_per_thread, group))
    owners = [
        cause
        for cause in group
        if cause not in tables and _has_threads(names, cause, [strong[cause, table] for table in tables])
    ]
    if owners:
        owner = next((cause for cause in owners if cause in users), owners[0])
        leaders.update(dict.fromkeys(group, owner))
        owner.owns_threads = True


def _is_per_thread(cause: Cause) -> bool:
    """Return whether the holder is a table that Python keeps of its threads, or a local that each thread has."""
    root, holder = cause.growth.root, cause.holder
    if not (root and holder):
        return False
    return root.is_unnamed or root.name in _THREAD_TABLES or (root.is_local and holder.number > 1)


def _has_threads(names: Names, cause: Cause, links: Sequence[int]) -> bool:
    """Return whether the cause keeps threads. `links` counts its references into each table of threads."""
    if not (cause.holder and cause.region):
        return False
    _, examples = np.unique(cause.region.rows["kind"], return_index=True)
    return max(links, default=0) > 1 or "threading.Thread" in names.classes(cause.region.nodes[examples].tolist())


def _references(names: Names, causes: Sequence[Cause]) -> tuple[_Links, _Links]:
    """Return the strong and the weak references between each pair of causes."""
    strong, weak = _Links(), _Links()
    regions = {cause: cause.region for cause in causes if cause.region}
    if len(regions) < 2:
        return strong, weak
    weak_targets = {
        cause: names.weak_targets(region.nodes[region.are(Family.WEAKREF)][:_MOST_EXAMPLES])
        for cause, region in regions.items()
    }
    for cause, region in regions.items():
        sources, targets = region.incoming
        addresses = names.snapshot.addresses[region.nodes]
        for other, others in regions.items():
            if other is not cause:
                is_link = np.isin(sources, others.nodes) & (~region.is_member[targets] | (len(region.members) > 1))
                strong[other, cause] = len(np.unique(targets[is_link]))
                weak[other, cause] = int(np.isin(addresses, np.array(weak_targets[other], np.uint64)).sum())
    return strong, weak


def _has_no_line_of_its_own(cause: Cause) -> bool:
    """Return whether no line stores it, as with the locals of new threads and what C code holds for each."""
    if cause.blamed.site is not None:
        return False
    return cause.facts.manner == "lost" if cause.facts else cause.growth.place is Place.NAMED


def _are_on_one_line(first: Cause, second: Cause) -> bool:
    return bool(first.blamed.site and second.blamed.site and first.blamed.statement == second.blamed.statement)


def _are_nested(first: Cause, second: Cause) -> bool:
    """Return whether one holder is under the other, or both are under one object that each run replaces."""
    if not (first.holder and second.holder) or first.holder.path.root != second.holder.path.root:
        return False
    if (
        first.blamed.replaced is not None
        and first.blamed.replaced == second.blamed.replaced
        and not first.blamed.is_in_place
    ):
        return first.blamed.site == second.blamed.site
    return all(step == other for step, other in zip(first.holder.path.steps, second.holder.path.steps, strict=False))


def are_siblings(first: Cause, second: Cause) -> bool:
    """Return whether both holders are in one container, and one statement fills them."""
    if not (first.holder and second.holder) or first.holder.path.root != second.holder.path.root:
        return False
    pairs = zip(first.holder.path.steps, second.holder.path.steps, strict=False)
    is_alike = all(step == other or (step.via in ENTRY_VIAS and other.via in ENTRY_VIAS) for step, other in pairs)
    is_as_long = len(first.holder.path.steps) == len(second.holder.path.steps)
    return is_alike and is_as_long and deeper_spot(first.blamed.site) == deeper_spot(second.blamed.site)


def _share_a_store(first: Cause, second: Cause) -> bool:
    """Return whether one statement fills the same attribute of several objects, or several entries of one."""
    if not (first.holder and second.holder) or deeper_spot(first.blamed.site) != deeper_spot(second.blamed.site):
        return False
    same_name = first.holder.path.steps[-1:] == second.holder.path.steps[-1:] and first.holder.path.steps
    return bool(same_name) or are_siblings(first, second)


def _may_hide(names: Names, named: Cause, cause: Cause) -> bool:
    """Return whether the objects that `named` keeps may hold the memory of `cause`, where no walk can see it."""
    assert named.region
    keeper, growth, region = named.growth, cause.growth, named.region
    kept = region.nodes[~region.is_member] if keeper.manner == "entries" else region.nodes
    # What all entries share, such as their closures' code, does not grow with them.
    least = keeper.trend.rises if keeper.manner == "entries" else 1
    if growth.source and growth.source.name == "descriptor":
        tensors = kept[names.snapshot.are(kept, Family.TENSOR)][:_MOST_EXAMPLES].tolist()
        return sum(Trait.SHARED_MEMORY in names.traits(node) for node in tensors) >= 2
    if cause.facts and growth.place is Place.UNNAMED:  # any node can have hooks; a ring is its own cause
        has_hooks = keeper.nodes > 0 and Family.FUNCTION in cause.facts.families
        return cause.facts.manner == "lost" and (has_hooks or names.has_opaque(kept, least))
    if growth.place is not Place.NATIVE or not growth.source or growth.source.is_childs:
        return False
    if cause.blamed.traced.is_an_operators:
        return False
    if growth.source.kind == "device" and not (keeper.nodes > 0 or growth.source.device in keeper.by_device):
        return False
    # A table that is larger each run needs no more objects for that, so the line must speak for it.
    if keeper.manner == "larger":
        return _are_on_one_line(named, cause) and (named.blamed.replaced is not None or names.has_opaque(kept))
    return names.has_opaque(kept, least)
