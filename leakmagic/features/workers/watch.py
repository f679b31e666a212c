"""Child processes, grouped by the object that started them, and what grows in each group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

from leakmagic.counters import headroom
from leakmagic.detect import thresholds as limits
from leakmagic.detect.assessment import limited
from leakmagic.detect.growth import Growth, Limit, Place, Source
from leakmagic.detect.notable import matters_in_a_job
from leakmagic.detect.series import rate_between, span_of
from leakmagic.detect.trend import Shape, Trend
from leakmagic.engine.session import Session
from leakmagic.explain.explanation import Explanation
from leakmagic.features.workers import pages
from leakmagic.features.workers.findings import Crew, Naming, naming, rewritten
from leakmagic.features.workers.growth import Team, growth_of, kept_growth
from leakmagic.features.workers.lives import Children, Life, together
from leakmagic.features.workers.loaders import loader_owners
from leakmagic.features.workers.owners import Owner, standard_owners
from leakmagic.features.workers.sample import Sample, samples
from leakmagic.heap.names import Names
from leakmagic.heap.roots import Tier
from leakmagic.heap.snapshot import Snapshot

_DETAIL = "which object started a child process"
_MOST_COPY_READINGS = 40


@dataclass
class _Group:
    """The processes that one object had at one time."""

    lives: list[Life]
    owner: Owner | None = None
    """Its nodes are those of the last snapshot that had it."""
    samples: list[Sample] = field(default_factory=list)
    telling: list[Sample] = field(default_factory=list)
    """Those that can be blamed. Our snapshot leaves every page to a child that is alone, read by it or not."""
    copied: list[tuple[int, int]] = field(default_factory=list)
    """The bytes of those that the processes had copied, by run."""
    most_copied: Sample | None = None

    @property
    def is_loader(self) -> bool:
        return bool(self.owner and self.owner.loading)

    @property
    def is_over(self) -> bool:
        return any(life.is_over for life in self.lives)


class ChildWatch:
    """Call `look` with each snapshot, and `explain` while the same one lasts."""

    def __init__(self, session: Session, children: Children) -> None:
        self._session, self._children = session, children
        self._groups: dict[Source, _Group] = {}
        """As of the latest snapshot."""
        self._found: dict[Source, tuple[Growth, Crew]] = {}
        self._namings: dict[Source, Naming] = {}

    @property
    def loaders(self) -> list[Source]:
        return [source for source, group in self._groups.items() if group.is_loader]

    def look(self, snapshot: Snapshot, run: int) -> list[Growth]:
        earlier, self._groups = self._groups, {}
        if not (self._children.lives or earlier or self._found):
            return []
        with self._session.faults.losing(_DETAIL):
            self._gather(snapshot, run, earlier)
        for life in self._strangers():
            self._groups[_own_source(life)] = _Group([life])
        self._children.members = {source: group.lives for source, group in self._groups.items()}

        ended = {source: group for source, group in earlier.items() if group.is_loader and group.is_over}
        self._found = {
            source: (growth, crew._replace(is_over=True))
            for source, (growth, crew) in self._found.items()
            if crew.is_over or source._replace(kind="child") in ended
        }
        for groups in (ended, self._groups):
            self._found = {
                source: known for source, known in self._found.items() if _is_leak(known[0]) or known[0].limit
            }
            for source, group in groups.items():
                self._judge(source, group)
        return [growth for growth, _ in self._found.values()]

    def _judge(self, source: Source, group: _Group) -> None:
        """What a loader's last workers showed stands until others have been seen to live as long without it."""
        runs = together(group.lives).runs
        for key, judge in ((source, _kept), (source._replace(kind="copies"), _copies)):
            new, old = judge(key, group), self._found.get(key)
            is_quiet = len(runs) >= limits.ENOUGH_POINTS and (not new or new[0].trend.is_settled)
            if old and is_quiet and runs[-1] - runs[0] >= span_of(old[0].points):
                del self._found[key]
            if new and (key not in self._found or _is_leak(new[0]) or new[0].limit):
                self._found[key] = new[0], new[1]._replace(was_restarted=old is not None)

    def _strangers(self) -> list[Life]:
        known = {life for group in self._groups.values() for life in group.lives}
        return [life for life in self._children.lives.values() if life not in known]

    def _gather(self, snapshot: Snapshot, run: int, earlier: dict[Source, _Group]) -> None:
        free = dict(self._children.lives)
        for owner in (*loader_owners(snapshot), *standard_owners(snapshot)):
            if lives := [free.pop(pid) for pid in owner.pids if pid in free]:
                source = self._source(snapshot, owner) if owner.is_pool else _own_source(lives[0])
                group = earlier.get(source)
                if not group or group.lives != lives or not group.owner:
                    group = _Group(lives, owner, *_samples(snapshot, owner))
                group.owner, self._groups[source] = owner, group
                _note_copies(group, run)

    def _source(self, snapshot: Snapshot, owner: Owner) -> Source:
        """Return a key that survives a restart of the processes. Spelling their whole path would change signatures."""
        line = snapshot.lineage(owner.node)
        root = snapshot.roots[line[0]]
        place = (
            root.name if len(line) == 1 else f"{snapshot.reader.kind(snapshot.objects[owner.node]).name} in {root.name}"
        )
        name = "workers" if root.tier is Tier.UNNAMED else f"workers of {place}"
        sources = (Source("child", f"{name} ({n + 1})" if n else name) for n in range(len(self._groups) + 1))
        return next(source for source in sources if source not in self._groups)

    @property
    def is_known_to_grow(self) -> bool:
        return any(_is_leak(growth) for growth, _ in self._found.values())

    def has_news(self) -> bool:
        """Return, between snapshots, whether some processes have begun to grow, or have stopped."""
        for source, group in self._groups.items():
            known, crew = self._found.get(source, (None, None))
            shape = now[0].shape if (now := _kept(source, group)) else Shape.FLAT
            if known and crew and known.shape >= Shape.DOUBTFUL and matters_in_a_job(known):
                if shape not in (known.shape, Shape.DOUBTFUL) and not crew.is_over:
                    return True
            elif shape is Shape.GROWING:
                return True
        births = defaultdict(list)
        for life in self._strangers():
            births[int(life.rows[0, 0]) if len(life.rows) else 0].append(life)
        for lives in births.values():
            readings = together(lives)
            points = list(zip(readings.runs, readings.unique, strict=True))
            if growth_of(_own_source(lives[0]), points, Team(len(lives), is_loader=True)).shape is Shape.GROWING:
                return True
        return False

    def open_dicts(self, names: Names, growths: Sequence[Growth]) -> bool:
        """Call `Names.open_dicts` on all that `explain` may come to name."""
        nodes: list[int | None] = []
        growing = {growth.source for growth in growths}
        for source, group in self._groups.items():
            large = [sample for sample in group.samples if _most_copied(group, sample) >= limits.LARGE_BYTES]
            if group.owner and (large or source in growing):
                nodes += group.owner.node, *(names.snapshot.find(sample.container) for sample in large)
        return sum(names.open_dicts(node) for node in nodes if node is not None) > 0

    def explain(self, names: Names, found: Sequence[Explanation]) -> list[Explanation]:
        """Return the same findings, with those of child processes written up by their owners."""
        return [
            self._explain(names, explanation) if explanation.growths[0].source in self._found else explanation
            for explanation in found
        ]

    def _explain(self, names: Names, explanation: Explanation) -> Explanation:
        source = explanation.growths[0].source
        assert source
        with self._session.faults.losing(_DETAIL):
            if (group := self._groups.get(source._replace(kind="child"))) and group.owner:
                self._namings[source] = naming(names, group.owner, _container(names.snapshot, group, source))
            self._namings = {key: value for key, value in self._namings.items() if key in self._found}
            if source in self._namings:
                return rewritten(explanation, self._namings[source], self._found[source][1], self._session.target.noun)
        return explanation


def _is_leak(growth: Growth) -> bool:
    return growth.shape is Shape.GROWING and matters_in_a_job(growth)


def _own_source(life: Life) -> Source:
    return Source("child", f"child process {life.pid} ({life.name})")


def _container(snapshot: Snapshot, group: _Group, source: Source) -> int | None:
    return snapshot.find(group.most_copied.container) if source.kind == "copies" and group.most_copied else None


def _samples(snapshot: Snapshot, owner: Owner) -> tuple[list[Sample], list[Sample]]:
    """Return samples of the dataset and of what else the user has, and the telling ones among them."""
    if not owner.is_forked:
        return [], []
    seen: set[int] = set()
    read = samples(snapshot.reader, [snapshot.objects[owner.loading.dataset]] if owner.loading else [], seen)
    users = (root.value for root in snapshot.roots.values() if root.tier in (Tier.USER, Tier.FRAME, Tier.REBOUND))
    found = read + samples(snapshot.reader, users, seen)
    return found, found if len(owner.pids) > 1 else read


def _note_copies(group: _Group, run: int) -> None:
    def copied(sample: Sample) -> float:
        return sum(sum(compress(sample.weights, pages.are_copied(life.pid, sample.addresses))) for life in group.lives)

    sizes = list(map(copied, group.samples))
    if sizes:
        older = [point for point in group.copied if point[0] < run]
        group.copied = [*older[:1], *older[1:][-_MOST_COPY_READINGS:], (run, round(sum(sizes)))]
        group.most_copied = max(group.telling, key=lambda sample: sizes[group.samples.index(sample)], default=None)


def _crew(group: _Group, height: int, growing: Sequence[Life]) -> Crew:
    pids = group.owner.pids if group.owner else [life.pid for life in growing]
    workers = tuple((pids.index(life.pid), life.pid) for life in growing)
    return Crew(workers, len(group.lives), height, group.is_loader, group.is_over)


def _kept(source: Source, group: _Group) -> tuple[Growth, Crew] | None:
    lives = group.lives
    error = limits.SAMPLE_ERROR * sum(max(sample.weights, default=0) for sample in group.samples)
    if group.copied:  # what they have copied, they cannot copy again
        error = min(error, len(lives) * sum(sum(sample.weights) for sample in group.samples) - group.copied[-1][1])
    growth = kept_growth(source, together(lives), Team(len(lives), group.is_loader), group.copied, error)
    if growth.trend == Trend():
        return None
    gains = [life.gain_since(growth.points[0][0]) for life in lives]
    growing = [life for life, gain in zip(lives, gains, strict=True) if gain >= limits.SMALL_SHARE * max(gains)]
    return growth, _crew(group, growth.height, growing)


def _most_copied(group: _Group, sample: Sample) -> int:
    return round(len(group.lives) * sum(sample.weights)) if sample in group.telling else 0


def _copies(source: Source, group: _Group) -> tuple[Growth, Crew] | None:
    sample, points = group.most_copied, group.copied
    if not sample:
        return None
    most = _most_copied(group, sample)
    gained, size = points[-1][1] - points[0][1], points[-1][1]
    is_copying = gained >= limits.SAMPLE_ERROR * max(sample.weights, default=0) or size >= limits.SMALL_SHARE * most
    if not is_copying or most < limits.LARGE_BYTES:
        return None
    rate = max(0.0, rate_between(points[0], points[-1])) if len(points) > 1 else 0.0
    trend = Trend(Shape.GROWING, rises=len(points))
    growth = Growth(Place.NATIVE, trend, points, {"cpu": rate}, rate, source=source, is_out_of_step=True)
    limit = Limit("copied", len(group.lives) * sample.entries, most)
    return limited(growth, limit, headroom.host_free()), _crew(group, min(size, most), group.lives)
