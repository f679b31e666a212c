"""The analysis of a followed job, on plain values."""

import random

import numpy as np
import pytest

from leakmagic.detect.gauge import Gauge
from leakmagic.detect.growth import Figures, Growth, Place, with_figures
from leakmagic.detect.history import History, Totals
from leakmagic.detect.trend import Shape, count_trend, growth_rate
from leakmagic.units import parse_bytes, spell_seconds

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

    found = count_trend(points, is_followed=True)

    assert found.shape is shape
    assert rate is None or growth_rate(points, found) == pytest.approx(rate, rel=0.05)


def test_random_sizes_are_not_taken_for_growth():
    rng = random.Random(0)

    shapes = [count_trend([(run, rng.randrange(10**6)) for run in RUNS], is_followed=True).shape for _ in range(2000)]

    assert shapes.count(Shape.GROWING) <= 2


@pytest.mark.parametrize(
    ("length", "shape", "period", "pace"),
    [
        (lambda run: run, Shape.GROWING, 1, 1),
        (lambda run: 3 * (run // 400), Shape.GROWING, 400, 3 / 400),
        (lambda run: run % 300, Shape.SAWTOOTH, 300, 1),
        (lambda run: run % 100 + 60 * (run // 100), Shape.GROWING, 1, 0.6),
        (lambda run: run % 100 + 10 * (run // 100), Shape.GROWING, 1, 0.1),
        (lambda run: min(run, 1500), Shape.PLATEAU, 1, 1),
        (lambda run: run % 50 if run < 200 else run - 200, Shape.GROWING, 1, 1),
        (lambda run: run * 7 % 3 * 5, Shape.FLAT, 1, 0),
    ],
    ids=["steady", "periodic", "sawtooth", "trimmed", "mostly emptied", "cache", "no longer emptied", "jitter"],
)
def test_length_of_a_container(length, shape, period, pace):
    gauge = Gauge(5, length(5))
    for run in range(6, 3000):
        gauge.add(run, length(run))

    found = count_trend(gauge.points, is_followed=True)
    entries = growth_rate(gauge.points, found) if found.shape else 0

    assert (found.shape, entries) == (shape, pytest.approx(pace, rel=0.05))
    assert found.period == pytest.approx(period, abs=1 if period == 1 else 0)


def test_gauge_is_small_and_keeps_the_extremes():
    gauge = Gauge(0, 0)
    for run in range(1, 50_000):
        gauge.add(run, {31_337: 900, 40_001: -900}.get(run, run % 7))

    assert len(gauge.points) <= 256
    assert {(31_337, 900), (40_001, -900)} <= set(gauge.points)


def test_thinned_history_is_small_and_still_exact():
    def totals(run):
        rows = np.array([[1, 8 * run, run], [run % 2, 0, 0]])
        return Totals(rows, None, {}, [], rows, run)

    history = History(totals(0))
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
    figures = Figures(runs, 4 * (objects > 0), objects, 0 * objects, {"cpu": 1400 * objects}, is_followed=True)

    assert with_figures(Growth(Place.NAMED), figures).shape is Shape.DOUBTFUL
    one_step = figures._replace(objects=16 * (objects > 0), by_device={"cpu": 0 * objects})
    assert with_figures(Growth(Place.NAMED), one_step).manner == "entries"


@pytest.mark.parametrize(("full", "evicted", "steps"), [(1000, 300, 1250), (1000, 300, 2000), (200, 100, 250)])
@pytest.mark.parametrize("leak", [0, 0.5])
def test_buffer_that_is_filled_and_then_trimmed_grows_only_if_its_limit_does(full, evicted, steps, leak):
    gauge, length = Gauge(0, 0), 0
    for run in range(1, steps * (4 if leak else 1)):
        length += 1 - (evicted if length >= full + leak * max(0, run - full) else 0)
        gauge.add(run, length)

    assert count_trend(gauge.points, is_followed=True).shape is (Shape.GROWING if leak else Shape.SAWTOOTH)
