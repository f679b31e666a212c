"""From the evidence to a list of all that is not plainly flat, each with its trend."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from leakmagic.detect import thresholds as limits
from leakmagic.detect.evidence import Evidence
from leakmagic.detect.gauge import with_lengths
from leakmagic.detect.growth import Growth, GrowthKey, Limit, Place, Source
from leakmagic.detect.ledger import BLOCKS
from leakmagic.detect.notable import matters_in_a_job
from leakmagic.detect.trend import Shape, Trend, count_trend
from leakmagic.report import Verdict


@dataclass(frozen=True)
class Assessment:
    """All that is not plainly flat."""

    growths: Sequence[Growth] = ()
    ignored: Sequence[Growth] = ()
    has_vanished: bool = False
    """What grew in the measured runs went away in the traced ones."""

    def ignoring(self, keys: Sequence[GrowthKey]) -> "Assessment":
        """Return the assessment without these. Those of them that grow are listed as ignored."""
        left_out = [growth for growth in self.growths if any(map(growth.key.matches, keys))]
        listed = [replace(growth, is_ignored=True) for growth in left_out if growth.shape is Shape.GROWING]
        kept = [growth for growth in self.growths if growth not in left_out]
        return replace(self, growths=kept, ignored=[*self.ignored, *listed])

    def having(self, *shapes: Shape) -> list[Growth]:
        return [growth for growth in self.growths if growth.shape in shapes and growth.place is not Place.GARBAGE]

    @property
    def rising(self) -> list[Growth]:
        return self.having(Shape.GROWING, Shape.DOUBTFUL)

    @property
    def cycle(self) -> Growth | None:
        return next((growth for growth in self.growths if growth.place is Place.GARBAGE), None)

    @property
    def is_settled(self) -> bool:
        return all(growth.trend.is_settled for growth in self.growths)

    @property
    def verdict(self) -> Verdict:
        """What the trends alone say. `verdict.decide` also asks whether enough was seen."""
        if self.having(Shape.GROWING):
            return "leak"
        if self.having(Shape.DOUBTFUL):
            return "inconclusive"
        if self.cycle:
            return "cycle"
        return "bounded" if self.having(Shape.PLATEAU, Shape.SAWTOOTH) else "clean"

    @property
    def deciding(self) -> list[Growth]:
        """The growths that `verdict` rests on."""
        cycle = [self.cycle] if self.cycle else []
        limited = self.having(Shape.PLATEAU, Shape.SAWTOOTH)
        return self.having(Shape.GROWING) or self.having(Shape.DOUBTFUL) or cycle or limited

    @property
    def to_explain(self) -> list[Growth]:
        return [*self.deciding, *self.ignored]


def assess(evidence: Evidence) -> Assessment:
    """Return what grows, with the limits applied and the ignored holders set apart."""
    if not (observations := evidence.observations):
        return Assessment()
    growths = [*measured_growths(evidence), *(refined(evidence, growth) for growth in observations.returned)]
    assessment = _assessed(evidence, growths)
    if observations.traced_after is None:
        return assessment
    return _doubting_what_vanished(assessment, _assessed(evidence, observations.untraced_holders))


def measured_growths(evidence: Evidence) -> list[Growth]:
    """Return what the latest snapshot and the counters show, before any limit is applied."""
    if not (observations := evidence.observations):
        return []
    holders = observations.holders
    if observations.traced_after is not None:
        earlier = observations.untraced_holders
        holders = [growth for growth in holders if _is_beyond_tracing(growth) or any(map(growth.is_like, earlier))]
    unheld: list[Growth] = []
    for growth in observations.unheld:
        unheld += split(growth, evidence.claimed.get(growth.source, 0) if growth.source else 0)
    return [refined(evidence, growth) for growth in (*holders, *unheld)]


def refined(evidence: Evidence, growth: Growth) -> Growth:
    """Return the growth with what was read of it between the snapshots, or learned by tracing."""
    if growth.source == BLOCKS and evidence.block_bytes:
        return _scaled(growth, evidence.block_bytes / limits.BLOCK_BYTES, BLOCKS)
    if len(growth.anchors) == 1 and (lengths := evidence.lengths.get(growth.anchors[0])):
        return with_lengths(growth, lengths)
    if growth.shape is Shape.SAWTOOTH and growth.anchors and (levels := evidence.levels.get(growth.anchors[0])):
        teeth = count_trend(levels, is_followed=True)
        if teeth.shape is Shape.SAWTOOTH:
            return replace(growth, trend=growth.trend._replace(period=teeth.period))
    return growth


def with_limit(evidence: Evidence, growth: Growth) -> Growth:
    """Return the growth as a plateau if it is known to have a limit."""
    if growth.limit or growth.shape < Shape.DOUBTFUL:
        return growth
    limit = next((limit for key, limit in evidence.limits if key.matches(growth.key)), None)
    if limit is None:
        return growth
    device = max(growth.by_device, key=growth.by_device.__getitem__, default="cpu")
    return limited(growth, limit, evidence.free_bytes.get(device, evidence.free_bytes["cpu"]))


def limited(growth: Growth, limit: Limit, free: int) -> Growth:
    """Return the growth under a limit that is enforced. A limit that the free memory will not last for is none."""
    if limit.reason == "weak":  # if what it refers to grows, that is the finding
        return replace(growth, trend=Trend(), limit=limit)
    if limit.reason == "entries" and growth.count > 0:
        runs_per_entry = 1 / growth.count if growth.manner == "entries" else growth.trend.period or growth.trend.wait
        limit = limit._replace(size=round(growth.bytes_per_run * runs_per_entry * limit.entries))
    if limit.size - growth.points[-1][1] > free:
        return replace(growth, limit=limit._replace(is_beyond_memory=True))
    return replace(growth.with_shape(Shape.PLATEAU, True), limit=limit)


def _assessed(evidence: Evidence, growths: Iterable[Growth]) -> Assessment:
    kept = [with_limit(evidence, growth) for growth in growths]
    if evidence.is_followed:
        kept = list(filter(matters_in_a_job, kept))
    return Assessment(kept).ignoring(evidence.ignored)


def _is_beyond_tracing(growth: Growth) -> bool:
    """Return whether it grows by more than the libraries' caches do when we trace."""
    return growth.shape is Shape.GROWING and (growth.is_users or growth.trend.rises >= limits.FEWEST_RUNS)


def _doubting_what_vanished(now: Assessment, before: Assessment) -> Assessment:
    """Keep a holder in doubt if it gave its memory back while we traced, since tracing may have caused that."""
    if now.having(Shape.GROWING):
        return now
    kept = [*now.having(Shape.PLATEAU, Shape.DOUBTFUL), *now.ignored]
    # What only C code holds may be a backlog, such as the kernel's messages, which drains by itself.
    named = (growth for growth in before.having(Shape.GROWING) if growth.place is Place.NAMED)
    gone = [growth.with_shape(Shape.DOUBTFUL, False) for growth in named if not any(map(growth.is_like, kept))]
    others = [growth for growth in now.growths if not any(map(growth.is_like, gone))]
    return Assessment([*gone, *others], now.ignored, has_vanished=bool(gone))


def split(growth: Growth, share: float) -> list[Growth]:
    """Return the share of a counter's growth that a feature has claimed, and the rest."""
    if not share:
        return [growth]
    claimed = replace(_scaled(growth, share, None), count=share * growth.count)
    rest = replace(_scaled(growth, 1 - share, growth.source), count=(1 - share) * growth.count)
    return [claimed, rest] if share < 1 else [claimed]


def _scaled(growth: Growth, factor: float, source: Source | None) -> Growth:
    points = [(run, round(factor * size)) for run, size in growth.points]
    by_device = {device: factor * size for device, size in growth.by_device.items()}
    return replace(growth, source=source, points=points, by_device=by_device)
