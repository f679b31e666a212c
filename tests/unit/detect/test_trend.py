"""Series of plain numbers, and what they are doing."""

import random

import pytest

from leakmagic.detect.trend import Shape, counter_trend, may_be_random, rate, trend

pytestmark = pytest.mark.fast


def series(value, runs):
    return [(run, value(run)) for run in (range(runs + 1) if isinstance(runs, int) else runs)]


@pytest.mark.parametrize(
    ("value", "runs", "shape", "is_settled"),
    [
        (lambda run: 7, 5, Shape.FLAT, True),
        (lambda run: -run, 5, Shape.FLAT, True),
        (lambda run: 100 * run, [0, 4, 5], Shape.GROWING, False),
        (lambda run: 100 * run, [0, 2, 5, 8, 12, 18, 27], Shape.GROWING, False),
        (lambda run: 100 * run, [0, 5], Shape.DOUBTFUL, False),
        (lambda run: [0, 10, 90][run], 2, Shape.DOUBTFUL, False),
        (lambda run: min(run, 10), 12, Shape.DOUBTFUL, False),
        (lambda run: min(run, 10), 14, Shape.PLATEAU, False),
        (lambda run: min(run, 10), 16, Shape.PLATEAU, True),
        (lambda run: run > 0, 10, Shape.PLATEAU, False),
        (lambda run: run > 0, 30, Shape.PLATEAU, True),
        (lambda run: run > 47, 60, Shape.DOUBTFUL, False),
        (lambda run: round(1e6 * (1 - 0.9**run)), 40, Shape.DOUBTFUL, False),
        (lambda run: run % 8, 10, Shape.FLAT, False),
        (lambda run: run % 8, 14, Shape.SAWTOOTH, False),
        (lambda run: run % 8, 17, Shape.SAWTOOTH, True),
        (lambda run: run % 8 + run // 2, 40, Shape.GROWING, False),
        (lambda run: run if run else 500, 20, Shape.GROWING, False),
        (lambda run: run if run < 30 else run - 30, 40, Shape.SAWTOOTH, False),
    ],
)
def test_shape(value, runs, shape, is_settled):
    assert trend(series(value, runs))[:2] == (shape, is_settled)


@pytest.mark.parametrize("period", [2, 3, 7, 50])
@pytest.mark.parametrize("phase", [0, 0.5, 0.99])
def test_growth_at_a_period_is_found_in_any_phase_with_its_average(period, phase):
    points = series(lambda run: 5000 * ((run + int(phase * period)) // period), 4 * period)

    found = trend(points)

    assert (found.shape, found.period) == (Shape.GROWING, period)
    assert rate(points, found) == 5000 / period


@pytest.mark.parametrize("phase", range(0, 50, 7))
def test_two_stores_fifty_runs_apart_are_never_flat_or_a_plateau(phase):
    assert trend(series(lambda run: (run + phase) // 50, 120)).shape >= Shape.DOUBTFUL


def test_sawtooth_has_its_period():
    assert trend(series(lambda run: run % 20, 58)).period == 20


def test_step_does_not_distort_the_rate():
    points = series(lambda run: 100 * run + 10**6 * (run > 9), 30)

    assert rate(points, trend(points)) == 100


def test_random_values_seldom_pass_for_growth():
    rng = random.Random(0)

    shapes = [trend(series(lambda run: rng.randrange(10**6), 20)).shape for _ in range(1000)]

    assert shapes.count(Shape.GROWING) == 0
    assert shapes.count(Shape.DOUBTFUL) < 10


@pytest.mark.parametrize("runs", [[0, 2, 5, 8, 9, 10, 12, 16], [0, 2, 3, 4, 5, 6, 8, 12, 15, 16], 12])
def test_few_random_values_seldom_pass_for_growth_unlike_a_leak_among_them(runs):
    rng = random.Random(0)

    def growing(slope):
        drawn = (series(lambda run: slope * run + round(rng.gauss(0, 100)), runs) for _ in range(1000))
        return sum(trend(points).shape is Shape.GROWING for points in drawn)

    assert growing(0) < 15
    assert growing(100) > 970


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 19, 16, 23, 27, 18, 31, 29], True),
        ([0, -5, 23, 7, 41, 69], True),
        ([0, 5, 10], False),
        ([500, 1, 2, 3, 4, 5, 6], False),
        ([0, 10, 9, 19, 18, 28, 27, 37, 36, 46], False),
    ],
)
def test_what_may_be_random(values, expected):
    assert may_be_random(list(enumerate(values))) is expected


@pytest.mark.parametrize(
    ("value", "shape", "is_settled"),
    [
        (lambda run: 5000 * run, Shape.GROWING, False),
        (lambda run: 500 * run, Shape.FLAT, True),
        (lambda run: 10**6 * (run > 20), Shape.FLAT, True),
        (lambda run: 200_000 * min(run, 25), Shape.PLATEAU, True),
    ],
)
def test_counter(value, shape, is_settled):
    assert counter_trend(series(value, 45), floor=1500, drift=3000)[:2] == (shape, is_settled)
