"""How long a check runs, and how many snapshots it takes."""

import pytest

from leakmagic.detect.assessment import Assessment
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import UNSETTLED, Shape, Trend
from leakmagic.engine.policies.expectation import Expectation
from leakmagic.engine.policies.follow import FollowPolicy
from leakmagic.engine.policies.loop import LoopPolicy
from leakmagic.engine.policies.repeat import FixedRuns, RepeatPolicy
from leakmagic.runtime.clock import Clock

STEADY, DOUBTFUL, BURSTS = (
    Trend(Shape.GROWING, False),
    Trend(Shape.DOUBTFUL, False),
    Trend(Shape.GROWING, False, 138, 138),
)


def policy_for(fixed=None, is_loop=False, now=lambda: 0, warmups=2):
    clock = Clock(now, now)
    if fixed:
        return FixedRuns(clock, fixed)
    return LoopPolicy(clock) if is_loop else RepeatPolicy(clock, warmups)


def follow(found, fixed=None, is_loop=False, seconds_per_run=0, events=False):
    """The measured runs, and those with a snapshot."""
    assessment, run, snapshots = Assessment([Growth(Place.NAMED, found, [], {"cpu": 1e6})] if found else []), 0, []
    policy = policy_for(fixed, is_loop, now=lambda: run * seconds_per_run)
    while policy.wants_measuring(run, assessment, traces=found.wait if found else 0):
        run += 1
        policy.note_run(seconds_per_run)
        if policy.takes_snapshot(run, assessment, events):
            policy.note_snapshot(run)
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
    policy = policy_for(fixed, is_loop)

    assert (policy.runs_to_trace(last - 1), policy.runs_to_trace(last)) == (1, 0)


def test_loop_is_traced_however_long_it_was_measured():
    assert policy_for(is_loop=True).runs_to_trace(10_000) > 0


def test_snapshots_of_steady_growth_cost_time_linear_in_the_runs():
    for runs in (10, 100, 10_000):
        assert sum(follow(STEADY, runs)[1]) < 3 * runs


def test_doubt_and_events_earn_snapshots_but_not_for_ever():
    assert follow(DOUBTFUL, 20)[1] == [2, *range(5, 20)]
    assert len(follow(DOUBTFUL, 10_000, events=True)[1]) < 250


def growth(size, shape=Shape.GROWING, place=Place.NAMED, wait=1, rises=4):
    return Growth(place, Trend(shape, False, wait, wait, rises), [], {"cpu": size})


def executions(*growths, fixed=None, is_loop=False, warmups=2):
    """With the runs that it would trace."""
    policy, run, traces = policy_for(fixed, is_loop, warmups=warmups), 0, max(one.trend.wait for one in growths)
    while policy.wants_measuring(run, Assessment(growths), traces):
        run += 1
    return warmups + run + min(traces, policy.runs_to_trace(run))


@pytest.mark.parametrize(
    ("growths", "options", "expected"),
    [
        ([growth(999)], {}, 8),
        ([growth(999, Shape.PLATEAU)], {}, 8),
        ([growth(40), growth(40, Shape.DOUBTFUL)], {}, 8),
        ([growth(40, Shape.DOUBTFUL)], {}, 60),
        ([growth(40, wait=2, rises=2)], {}, 60),
        ([growth(600), growth(600)], {}, 60),
        ([growth(0, place=Place.RESOURCE)], {}, 60),
        ([growth(40)], {"fixed": 30}, 32),
        ([growth(40)], {"is_loop": True}, 60),
        ([growth(10**6)], {"warmups": 10}, 60),
        ([growth(10**6)], {"warmups": 0}, 60),
        ([growth(10**6, wait=3)], {}, 60),
        ([Growth(Place.NATIVE, UNSETTLED, [])], {}, 60),
    ],
)
def test_what_earns_more_runs(growths, options, expected):
    assert executions(*growths, **options) == expected


@pytest.mark.parametrize(
    ("cost", "is_called_for", "share"),
    [(lambda run: 0.25, False, 0.01), (lambda run: 0.25, True, 0.025), (lambda run: 0.25 + run / 500, False, 0.07)],
    ids=["healthy", "restless", "ever heavier"],
)
def test_snapshots_take_a_small_share_of_an_hour(cost, is_called_for, share):
    policy, spent = FollowPolicy(0), 0
    for run in range(36_000):
        if policy.takes_snapshot(run, run / 10 + spent, is_called_for):
            spent += cost(run)
            policy.note_snapshot(run, run / 10 + spent, cost(run))

    assert 0.002 < spent / 3600 < share


def test_routine_snapshots_pause_while_a_leak_lasts():
    policy, taken = FollowPolicy(0), []
    for run in range(5000):
        policy.is_leaking = 5 < run < 4000
        if policy.takes_snapshot(run, run / 100, is_called_for=False):
            taken.append(run)
            policy.note_snapshot(run, run / 100, 0.3)

    assert taken == [0, 5, 40, 320, 4000]


@pytest.mark.parametrize(
    ("level", "is_unmet"), [(lambda run: 10**7 * (run % 3), False), (lambda run: 1000 * run, True)]
)
def test_counters_call_for_a_snapshot_only_when_their_floor_rises(level, is_unmet):
    expectation = Expectation()
    expectation.reset(0, 0, [])
    for run in range(1, 100):
        expectation.note(run, level(run))

    assert expectation.is_unmet is is_unmet
