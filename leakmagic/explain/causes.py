"""Which growths have one cause."""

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
_THREAD_TABLES = ("threading", "concurrent.futures.thread")


@dataclass(eq=False)
class Cause:
    """A growth, with what we have learned of it, and those that follow from it."""

    growth: Growth
    blamed: Blamed
    region: Region | None = None
    holder: Holder | None = None
    facts: Facts | None = None
    """Of what has no name, which must be described before we can tell if it has a cause of its own."""
    joined: list["Cause"] = field(default_factory=list)
    suspects: list["Cause"] = field(default_factory=list)
    """Those whose objects may hold it, if there are several."""
    owns_threads: bool = False


def join(names: Names, causes: Sequence[Cause]) -> list[Cause]:
    """The leading one of each cause, with the others in its `joined`."""
    ranked = sorted(causes, key=lambda cause: -cause.growth.bytes_per_run)
    leader = {cause: cause for cause in ranked}

    def follow(first: Cause, second: Cause) -> None:
        if leader[second] is second:
            leader.update({one: leader[first] for one, top in leader.items() if top is second})

    strong, weak = _references(names, ranked)
    for first, second in combinations(ranked, 2):
        # Just one reference could be from the last run's objects, unless both are parts of one structure.
        links = strong[first, second] + strong[second, first]
        is_linked = links > 1 or (links == 1 and first.growth.manner == second.growth.manner == "structure")
        is_its_resource = first.growth.place is not Place.RESOURCE and second.growth.place is Place.RESOURCE
        are_counters = first.growth.place is second.growth.place is Place.NATIVE
        if weak[second, first] > 1:
            follow(first, second)
        elif weak[first, second] > 1:
            follow(second, first)
        elif _are_on_one_line(first, second):
            if (
                is_linked
                or is_its_resource
                or are_counters
                or _are_nested(first, second)
                or _share_a_store(first, second)
            ):
                follow(first, second)
        elif (
            is_linked and (first.growth.is_recursive and second.growth.is_recursive and first.holder and second.holder)
        ) or (is_linked and _has_no_line_of_its_own(second) and first.holder):
            follow(first, second)
        elif is_linked and _has_no_line_of_its_own(first) and first.holder and second.holder:
            follow(second, first)

    # If one cause alone keeps objects that may hold more than they show, it has that memory too.
    named = [one for one in ranked if one.holder and one.holder.route.is_users]
    for cause in ranked:
        keepers = {leader[one] for one in named if _may_hide(names, one, cause)}
        if len(keepers) == 1:
            follow(keepers.pop(), cause)
        else:
            cause.suspects = [one for one in ranked if one in keepers]

    for threads in (one for one in ranked if takes_threads(one.growth)):
        for cause in ranked:
            if _is_per_thread(cause) and (_are_on_one_line(threads, cause) or not cause.blamed.statement):
                follow(threads, cause)
        # Whoever keeps the threads' owners can stop them. Python's own tables of threads tell the user nothing.
        group = [one for one in ranked if leader[one] is leader[threads]]
        tables = list(filter(_is_per_thread, group))
        owners = [
            one for one in group if one not in tables and _has_threads(names, one, [strong[one, it] for it in tables])
        ]
        if owner := next((one for one in owners if one in named), next(iter(owners), None)):
            leader.update(dict.fromkeys(group, owner))
            owner.owns_threads = True

    for cause, top in leader.items():
        if top is not cause:
            top.joined.append(cause)
    return [cause for cause in ranked if leader[cause] is cause]


def _is_per_thread(cause: Cause) -> bool:
    """A table that Python keeps of its threads, or a local that each of them has."""
    root, holder = cause.growth.root, cause.holder
    if not (root and holder):
        return False
    return root.is_unnamed or root.name in _THREAD_TABLES or (root.is_local and holder.number > 1)


def _has_threads(names: Names, cause: Cause, links: Sequence[int]) -> bool:
    """`links` are its references into each table of threads."""
    if not (cause.holder and cause.region):
        return False
    _, examples = np.unique(cause.region.rows["kind"], return_index=True)
    return max(links, default=0) > 1 or "threading.Thread" in names.classes(cause.region.nodes[examples].tolist())


def _references(
    names: Names, causes: Sequence[Cause]
) -> tuple[Counter[tuple[Cause, Cause]], Counter[tuple[Cause, Cause]]]:
    """For each pair, how many of the second's objects the first refers to: strongly, and weakly."""
    strong, weak = Counter[tuple[Cause, Cause]](), Counter[tuple[Cause, Cause]]()
    regions = {cause: cause.region for cause in causes if cause.region}
    if len(regions) < 2:
        return strong, weak
    weak_targets = {
        one: names.weak_targets(region.nodes[region.are(Family.WEAKREF)][:_MOST_EXAMPLES])
        for one, region in regions.items()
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
    """As the locals of threads that multiply, and what C code holds for each."""
    return cause.blamed.site is None and (
        cause.facts.manner == "lost" if cause.facts else cause.growth.place is Place.NAMED
    )


def _are_on_one_line(first: Cause, second: Cause) -> bool:
    return bool(first.blamed.site and second.blamed.site and first.blamed.statement == second.blamed.statement)


def _are_nested(first: Cause, second: Cause) -> bool:
    """Or under one object that each run replaces."""
    if not (first.holder and second.holder) or first.holder.path.root != second.holder.path.root:
        return False
    if (
        first.blamed.replaced is not None
        and first.blamed.replaced == second.blamed.replaced
        and not first.blamed.is_in_place
    ):
        return first.blamed.site == second.blamed.site
    return all(one == other for one, other in zip(first.holder.path.steps, second.holder.path.steps, strict=False))


def are_siblings(first: Cause, second: Cause) -> bool:
    """Holders in one container that one statement fills."""
    if not (first.holder and second.holder) or first.holder.path.root != second.holder.path.root:
        return False
    pairs = zip(first.holder.path.steps, second.holder.path.steps, strict=False)
    is_alike = all(one == other or (one.via in ENTRY_VIAS and other.via in ENTRY_VIAS) for one, other in pairs)
    is_as_long = len(first.holder.path.steps) == len(second.holder.path.steps)
    return is_alike and is_as_long and deeper_spot(first.blamed.site) == deeper_spot(second.blamed.site)


def _share_a_store(first: Cause, second: Cause) -> bool:
    """One statement that fills the same attribute of several objects, or several entries of one."""
    if not (first.holder and second.holder) or deeper_spot(first.blamed.site) != deeper_spot(second.blamed.site):
        return False
    same_name = first.holder.path.steps[-1:] == second.holder.path.steps[-1:] and first.holder.path.steps
    return bool(same_name) or are_siblings(first, second)


def _may_hide(names: Names, named: Cause, cause: Cause) -> bool:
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
