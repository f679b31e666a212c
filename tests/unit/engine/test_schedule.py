"""How long a check runs, and how many snapshots it takes."""

import pytest

from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape, Trend
from leakmagic.detect.verdict import Assessment
from leakmagic.engine.schedule import Schedule

pytestmark = pytest.mark.fast
STEADY, DOUBTFUL, BURSTS = (
    Trend(Shape.GROWING, False),
    Trend(Shape.DOUBTFUL, False),
    Trend(Shape.GROWING, False, 138, 138),
)


def follow(found, fixed=None, is_loop=False, seconds_per_run=0, events=False):
    """The measured runs, and those with a snapshot."""
    assessment, run, snapshots = Assessment([Growth(Place.NAMED, found, [], {"cpu": 1e6})] if found else []), 0, []
    schedule = Schedule(fixed, is_loop, clock=lambda: run * seconds_per_run)
    while schedule.wants_measuring(run, assessment, traces=found.wait if found else 0):
        run += 1
        schedule.note_run(seconds_per_run)
        if schedule.takes_snapshot(run, assessment, events):
            schedule.note_snapshot(run)
            snapshots.append(run)
    return run, snapshots


@pytest.mark.parametrize(
    ("found", "options", "runs"),
    [
        (None, {}, 5),
        (STEADY, {}, 57),
        (STEADY, {"seconds_per_run": 3}, 5),
        (DOUBTFUL, {"seconds_per_run": 3}, 16),
        (STEADY, {"fixed": 200}, 199),
        (BURSTS, {"fixed": 201}, 134),
        (None, {"is_loop": True}, 400),
        (None, {"is_loop": True, "seconds_per_run": 0.5}, 5),
        (STEADY, {"is_loop": True}, 57),
        (BURSTS, {"is_loop": True}, 690),
    ],
)
def test_measured_runs(found, options, runs):
    assert follow(found, **options)[0] == runs


@pytest.mark.parametrize(("fixed", "is_loop", "last"), [(None, False, 58), (20, False, 20), (20, True, 20)])
def test_tracing_stays_within_the_runs_allowed(fixed, is_loop, last):
    schedule = Schedule(fixed, is_loop)

    assert (schedule.may_trace(last - 1), schedule.may_trace(last)) == (True, False)


def test_loop_is_traced_however_long_it_was_measured():
    assert Schedule(None, is_loop=True).may_trace(10_000)


def test_snapshots_of_steady_growth_cost_time_linear_in_the_runs():
    for runs in (10, 100, 10_000):
        assert sum(follow(STEADY, runs)[1]) < 3 * runs


def test_doubt_and_events_earn_snapshots_but_not_for_ever():
    assert follow(DOUBTFUL, 20)[1] == [2, *range(5, 20)]
    assert len(follow(DOUBTFUL, 10_000, events=True)[1]) < 250
