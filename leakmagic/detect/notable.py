"""Which changes are large or regular enough to matter. Libraries and the kernel make small ones all the time."""

from dataclasses import replace

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.series import Points, deepest_fall, highs, span_of
from leakmagic.detect.trend import Shape, Trend


def discard_small_changes(growth: Growth) -> Growth:
    """Return a holder's growth as flat if it is small and not steady. It stays unsettled if it could yet go on."""
    if growth.manner == "structure" and not growth.height:  # such as small integers, which are never allocated
        return replace(growth, trend=Trend())
    is_notable = growth.height > limits.NOTABLE_BYTES
    is_users_container = growth.is_users and growth.manner == "entries"
    if growth.shape is Shape.GROWING:
        if is_notable or growth.manner != "larger" or not may_be_random(growth.points):
            return growth
        growth = growth.with_shape(Shape.DOUBTFUL, False)  # such as the last message of a queue
    if is_notable or (is_users_container and growth.shape is Shape.DOUBTFUL):
        is_made_afresh = growth.root is not None and growth.root.is_rebound
        return growth.with_shape(Shape.FLAT, False) if is_made_afresh and growth.shape is Shape.DOUBTFUL else growth
    if not growth.trend.is_settled and (is_users_container or _could_go_on(growth)):
        return growth.with_shape(Shape.FLAT, False)
    return replace(growth, trend=Trend())


def may_be_random(points: Points) -> bool:
    """Return whether the series has fallen, and has set only a few records since its lowest point."""
    lowest = min(range(len(points)), key=lambda index: points[index][1])
    return deepest_fall(points) > 0 and len(highs(points[lowest:])) <= limits.SURE_RISES


def _could_go_on(growth: Growth) -> bool:
    """Return whether a small change is worth more runs. One step is not, once a flat stretch has been seen."""
    points = growth.points
    # The usual runs have three snapshots. There, a flat stretch before the step will do.
    has_just_risen = points[-1][1] > points[-2][1] and (len(points) > 3 or (len(points) == 2 and growth.count >= 1))
    if growth.trend.rises < 2 and not has_just_risen:
        return False
    return growth.shape is Shape.DOUBTFUL or (growth.shape is not Shape.PLATEAU and growth.manner != "larger")


def matters_in_a_job(growth: Growth) -> bool:
    """Return whether to report this of a followed job, in which much else happens now and then."""
    if growth.is_in_children:  # workers start anew all the time
        is_large = growth.shape is not Shape.FLAT and growth.height >= limits.LARGE_BYTES
        is_lasting = span_of(growth.points) >= limits.COARSE_RUNS
        return growth.limit is not None or (is_lasting and (is_large or growth.shape is Shape.GROWING))
    if growth.shape is Shape.GROWING:
        return growth.is_users or growth.place is Place.RESOURCE or growth.height > limits.NOTABLE_BYTES
    if growth.shape is Shape.FLAT:
        return False
    if growth.place is Place.RESOURCE:  # pools start, and logs are opened
        return growth.height > limits.MOST_APART
    is_repeated = growth.trend.rises > 1 or growth.shape is Shape.SAWTOOTH
    if growth.source and growth.source.kind == "resident" and not is_repeated:
        return False  # pages become resident when they are first used
    if growth.place is Place.GARBAGE or (growth.is_users and growth.limit):
        return True
    return growth.height > (limits.NOTABLE_BYTES if growth.is_users and is_repeated else limits.STEP_BYTES)


def may_come_to_matter(growth: Growth) -> bool:
    """Return whether to name this holder of a followed job now, since it may be reported before the next snapshot."""
    is_large = growth.height >= limits.NATIVE_TOTAL and growth.shape is not Shape.FLAT
    is_container = growth.manner == "entries" and growth.root is not None
    return matters_in_a_job(growth) or (is_container and (growth.is_users or is_large))
