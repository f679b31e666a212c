"""The analysis of a followed job, on plain values."""

import random

import numpy as np
import pytest

from leakmagic.detect import thresholds as limits
from leakmagic.detect.course import Course, Envelope
from leakmagic.detect.growth import Figures, measured
from leakmagic.detect.history import History, Totals
from leakmagic.detect.sparse import sparse_rate, sparse_trend
from leakmagic.detect.trend import Shape
from leakmagic.engine.follow.expectation import Expectation
from leakmagic.engine.follow.pace import Pace
from leakmagic.units import parse_bytes, spell_seconds

pytestmark = pytest.mark.fast
RUNS = (0, 5, 7, 13, 52, 208, 210, 216, 832, 3328)


@pytest.mark.parametrize(
    ("level", "shape", "rate"),
    [
        (lambda run: 100 * run, Shape.GROWING, 100),
        (lambda run: 100 * max(0, run - 150), Shape.GROWING, 100),
        (lambda run: 5000 * (run // 50), Shape.GROWING, 100),
        (lambda run: 100 * min(run, 52), Shape.PLATEAU, 100),
        (lambda run: 100 * (run % 100), Shape.SAWTOOTH, 100),
        (lambda run: 100 * min(run, 1000), Shape.DOUBTFUL, None),
        (lambda run: 10**6 * (run > 100), Shape.PLATEAU, None),
        (lambda run: 7, Shape.FLAT, 0),
    ],
    ids=["steady", "late", "periodic", "cache", "sawtooth", "nearly full", "one step", "flat"],
)
def test_trend_of_points_that_lie_far_apart(level, shape, rate):
    points = [(run, level(run)) for run in RUNS]

    found = sparse_trend(points)

    assert found.shape is shape
    assert rate is None or sparse_rate(points, found) == pytest.approx(rate, rel=0.05)


def test_random_sizes_are_not_taken_for_growth():
    rng = random.Random(0)

    shapes = [sparse_trend([(run, rng.randrange(10**6)) for run in RUNS]).shape for _ in range(2000)]

    assert shapes.count(Shape.GROWING) <= 2


@pytest.mark.parametrize(
    ("length", "shape", "period", "pace"),
    [
        (lambda run: run, Shape.GROWING, 1, 1),
        (lambda run: 3 * (run // 400), Shape.GROWING, 400, 3 / 400),
        (lambda run: run % 300, Shape.SAWTOOTH, 300, 1),
        (lambda run: run % 100 + 60 * (run // 100), Shape.GROWING, 1, 0.6),
        (lambda run: run % 100 + 10 * (run // 100), Shape.GROWING, 0, 0.1),
        (lambda run: min(run, 1500), Shape.PLATEAU, 1, 1),
        (lambda run: run % 50 if run < 200 else run - 200, Shape.GROWING, 1, 1),
        (lambda run: run * 7 % 3 * 5, Shape.FLAT, 1, 0),
    ],
    ids=["steady", "periodic", "sawtooth", "trimmed", "mostly emptied", "cache", "no longer emptied", "jitter"],
)
def test_course_of_a_container(length, shape, period, pace):
    course = Course(5, length(5))
    for run in range(6, 3000):
        course.add(run, length(run))

    found, entries = course.trend()

    assert (found.shape, entries) == (shape, pytest.approx(pace, rel=0.05))
    assert found.period == pytest.approx(period, abs=1 if period == 1 else 0)


def test_envelope_is_small_and_keeps_the_extremes():
    envelope = Envelope()
    for run in range(50_000):
        envelope.add(run, {31_337: 900, 40_001: -900}.get(run, run % 7))

    assert len(envelope.points()) <= 2 * limits.CHART_POINTS
    assert {(31_337, 900), (40_001, -900)} <= set(envelope.points())


def test_thinned_history_is_small_and_still_exact():
    def totals(run):
        rows = np.array([[1, 8 * run, run], [run % 2, 0, 0]])
        return Totals(rows, None, {}, [], rows, run)

    history = History(totals(0), is_sparse=True)
    for run in range(1, 500):
        history.add(run, totals(run))
        history.thin(20)

    sums = np.zeros((len(history.runs), 2, 3), np.int64)
    for at, ids, deltas in history.changes:
        sums[at, ids] += deltas
    assert (len(history.runs), history.runs[-3:], list(history.by_type)) == (20, [497, 498, 499], history.runs)
    assert max(np.diff(history.runs)) < 100
    assert (sums.cumsum(axis=0) == [totals(run).by_signature - totals(0).by_signature for run in history.runs]).all()


@pytest.mark.parametrize(
    ("cost", "is_called_for", "share"),
    [(lambda run: 0.25, False, 0.01), (lambda run: 0.25, True, 0.025), (lambda run: 0.25 + run / 500, False, 0.07)],
    ids=["healthy", "restless", "ever heavier"],
)
def test_snapshots_take_a_small_share_of_an_hour(cost, is_called_for, share):
    pace, spent = Pace(0), 0
    for run in range(36_000):
        if pace.is_due(run, run / 10 + spent, is_called_for):
            spent += cost(run)
            pace.note_snapshot(run, run / 10 + spent, cost(run), is_rising=False, is_in_doubt=False)

    assert 0.002 < spent / 3600 < share


def test_routine_snapshots_pause_while_a_leak_lasts():
    pace, taken = Pace(0), []
    for run in range(5000):
        pace.is_leaking = 5 < run < 4000
        if pace.is_due(run, run / 100, is_called_for=False):
            taken.append(run)
            pace.note_snapshot(run, run / 100, 0.3, is_rising=False, is_in_doubt=False)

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


@pytest.mark.parametrize(
    ("size", "expected"), [("2kB", 2000), (" 1.5 MiB", 1_572_864), ("2K", 2000), (300, 300), (2e3, 2000), ("0", 0)]
)
def test_size(size, expected):
    assert parse_bytes(size) == expected


@pytest.mark.parametrize("size", ["", "kB", "-1", -1, "2 kilos", None, True, float("nan")])
def test_bad_size(size):
    with pytest.raises(ValueError, match="such as 2kB"):
        parse_bytes(size)


def test_words():
    assert [spell_seconds(one) for one in (0.2, 100, 5400, 10**6)] == [
        "1 second",
        "100 seconds",
        "90 minutes",
        "12 days",
    ]


def test_one_step_in_a_length_does_not_hide_objects_that_keep_coming():
    runs, objects = (0, 5, 7, 13, 32, 68), np.array([0, 0, 0, 16, 40, 82])
    figures = Figures(runs, 4 * (objects > 0), objects, 0 * objects, {"cpu": 1400 * objects}, is_sparse=True)

    assert measured(figures)["trend"].shape is Shape.DOUBTFUL
    assert measured(figures._replace(objects=16 * (objects > 0), by_device={"cpu": 0 * objects}))["manner"] == "entries"
