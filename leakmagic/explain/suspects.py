"""Things that grow, and which of them have one cause."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

from leakmagic.diff.growth import Growth, Place
from leakmagic.explain.exhibit import Exhibit, Manner
from leakmagic.explain.probes import BindingProbe, ContainerProbe, CounterProbe
from leakmagic.explain.source import Site, deeper_spot
from leakmagic.heap.links import ENTRY_VIAS, Step, Via
from leakmagic.heap.route import Route, Tier
from leakmagic.measure.holders import Holder
from leakmagic.measure.recorder import ORPHANS
from leakmagic.measure.scale import Scale


@dataclass(eq=False)
class Suspect:
    growth: Growth
    manner: Manner = "unknown"
    route: Route | None = None
    probe: ContainerProbe | BindingProbe | CounterProbe | None = None
    site: Site | None = None
    operator: str = ""
    exhibit: Exhibit | None = None
    """For orphans, which must be described before we can tell if they have a cause of their own."""
    joined: list["Suspect"] = field(default_factory=list)


def join(suspects: Sequence[Suspect], holders: list[Holder], scale: Scale) -> list[Suspect]:
    """The leading suspect of each cause, with the others in its `joined`. `scale` has just weighed `holders`."""
    ranked = sorted(suspects, key=lambda suspect: -suspect.growth.bytes_per_run)
    leader = {suspect: suspect for suspect in ranked}

    def follow(first: Suspect, second: Suspect) -> None:
        if leader[second] is second:
            leader.update({one: leader[first] for one, top in leader.items() if top is second})

    owners = {one: holders.index(one.growth.holder) for one in ranked if one.growth.holder}
    owners |= {one: ORPHANS for one in ranked if one.growth.place is Place.ORPHANS}
    strong, weak = (_reaching(scale, met, owners) for met in (scale.met, scale.weakly_met))
    for first, second in combinations(ranked, 2):
        is_linked = (first, second) in strong or (second, first) in strong
        is_its_resource = first.growth.place is not Place.RESOURCE and second.growth.place is Place.RESOURCE
        if (second, first) in weak:
            follow(first, second)
        elif (first, second) in weak:
            follow(second, first)
        elif _are_on_one_line(first, second) and (
            is_linked or is_its_resource or _are_nested(first, second) or _share_a_store(first, second)
        ):
            follow(first, second)

    # If one cause alone keeps objects that may hold more than they show, it has that memory too.
    named = [one for one in ranked if one.route and one.route.root.tier is Tier.USER]
    for suspect in ranked:
        keepers = {leader[one] for one in named if _may_hide(one, scale.shared_storages[owners[one]], suspect)}
        if len(keepers) == 1:
            follow(keepers.pop(), suspect)

    for suspect, top in leader.items():
        if top is not suspect:
            top.joined.append(suspect)
    return [suspect for suspect in ranked if leader[suspect] is suspect]


def _reaching(scale: Scale, met: dict[int, set[int]], owners: dict[Suspect, int]) -> set[tuple[Suspect, Suspect]]:
    """Pairs of which the first refers to the second's objects. Just one could be the last run's variable."""
    counts = {one: Counter(map(scale.owners.get, met.get(owner, ()))) for one, owner in owners.items()}
    return {(one, other) for one in owners for other, owner in owners.items() if counts[one][owner] > 1}


def _are_on_one_line(first: Suspect, second: Suspect) -> bool:
    return bool(first.site and second.site and first.site.top == second.site.top)


def _are_nested(first: Suspect, second: Suspect) -> bool:
    if not (first.route and second.route) or first.route.root is not second.route.root:
        return False
    pairs = zip(first.route.steps, second.route.steps, strict=False)
    return all(_covers(one, other) or _covers(other, one) for one, other in pairs)


def _covers(step: Step, other: Step) -> bool:
    return step == other or (step.via is Via.EACH and other.via in ENTRY_VIAS)


def _share_a_store(first: Suspect, second: Suspect) -> bool:
    """One statement that fills the same attribute of several objects."""
    same_name = first.route and second.route and first.route.steps[-1:] == second.route.steps[-1:]
    return bool(same_name) and deeper_spot(first.site) == deeper_spot(second.site)


def _may_hide(named: Suspect, shared_storages: int, suspect: Suspect) -> bool:
    keeper, growth = named.growth, suspect.growth
    if growth.resource == "descriptor":
        return shared_storages >= 2 * growth.count
    if growth.place is Place.ORPHANS:  # any node can have hooks; a ring or an unnamed container is its own cause
        has_hooks = keeper.nodes > 0 and any(kind.startswith("function ") for kind in growth.kinds)
        return bool(suspect.exhibit and suspect.exhibit.manner == "lost") and (keeper.opaque > 0 or has_hooks)
    # A table that is larger each run needs no more objects for that, so the line must speak for it.
    has_opaque = keeper.holder is not None and keeper.holder.samples[-1].opaque > 0
    is_enlarged_there = named.manner == "larger" and has_opaque and _are_on_one_line(named, suspect)
    if growth.place is not Place.NATIVE or suspect.operator or not (keeper.opaque > 0 or is_enlarged_there):
        return False
    if growth.gauge and growth.gauge.kind == "device":
        return keeper.nodes > 0 or growth.gauge.device in keeper.by_device
    return growth.gauge is None or growth.gauge.kind == "resident"
