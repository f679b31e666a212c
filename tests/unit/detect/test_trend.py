"""Series of plain numbers, and what they are doing."""

import math
import random

import pytest

from leakmagic.detect.noise import Noise, counter_rate, counter_trend
from leakmagic.detect.notable import may_be_random
from leakmagic.detect.trend import Shape, count_trend, growth_rate, steady_end

MALLOC = Noise(total=64_000, per_run=100, drift=3000, step=1_000_000)
RESIDENT = Noise(total=32_000_000, per_run=500_000, drift=500_000, step=32_000_000)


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
    assert count_trend(series(value, runs))[:2] == (shape, is_settled)


@pytest.mark.parametrize("period", [2, 3, 7, 50])
@pytest.mark.parametrize("phase", [0, 0.5, 0.99])
def test_growth_at_a_period_is_found_in_any_phase_with_its_average(period, phase):
    points = series(lambda run: 5000 * ((run + int(phase * period)) // period), 4 * period)

    found = count_trend(points)

    assert (found.shape, found.period) == (Shape.GROWING, period)
    assert growth_rate(points, found) == 5000 / period


@pytest.mark.parametrize("phase", range(0, 50, 7))
def test_two_stores_fifty_runs_apart_are_never_flat_or_a_plateau(phase):
    assert count_trend(series(lambda run: (run + phase) // 50, 120)).shape >= Shape.DOUBTFUL


@pytest.mark.parametrize("slows_at", [0.4, 0.55, 0.7])
@pytest.mark.parametrize(("runs", "is_followed"), [(58, False), (900, True)])
def test_leak_that_goes_on_at_a_slower_pace_is_growth_at_that_pace(runs, is_followed, slows_at):
    """As when a cache fills beside it, or training gives way to evaluation."""
    points = series(lambda run: 20_000 * run + 1_000_000 * min(run, round(slows_at * runs)), runs)

    exact, counted = count_trend(points, is_followed), counter_trend(points, MALLOC, is_followed)

    assert (exact.shape, growth_rate(points, exact)) == (Shape.GROWING, 20_000)
    assert (counted.shape, counter_rate(points, MALLOC, counted, is_followed)) == (Shape.GROWING, 20_000)


@pytest.mark.parametrize(("runs", "keys", "per_run"), [(58, 300, 20), (58, 5000, 300), (900, 250, 1), (900, 2000, 8)])
def test_cache_of_random_keys_that_is_nearly_full_has_no_steady_end(runs, keys, per_run):
    rng = random.Random(0)

    def sizes():
        cache = set()
        return series(lambda run: cache.update(rng.choices(range(keys), k=per_run)) or len(cache), runs)

    assert not any(steady_end(sizes()) for _ in range(50))


def test_sawtooth_has_its_period():
    assert count_trend(series(lambda run: run % 20, 58)).period == 20


def test_step_does_not_distort_the_rate():
    points = series(lambda run: 100 * run + 10**6 * (run > 9), 30)

    assert growth_rate(points, count_trend(points)) == 100


def test_random_values_seldom_pass_for_growth():
    rng = random.Random(0)

    shapes = [count_trend(series(lambda run: rng.randrange(10**6), 20)).shape for _ in range(1000)]

    assert shapes.count(Shape.GROWING) == 0
    assert shapes.count(Shape.DOUBTFUL) < 10


@pytest.mark.parametrize("runs", [[0, 2, 5, 8, 9, 10, 12, 16], [0, 2, 3, 4, 5, 6, 8, 12, 15, 16], 12])
def test_few_random_values_seldom_pass_for_growth_unlike_a_leak_among_them(runs):
    rng = random.Random(0)

    def growing(slope):
        drawn = (series(lambda run: slope * run + round(rng.gauss(0, 100)), runs) for _ in range(1000))
        return sum(count_trend(points).shape is Shape.GROWING for points in drawn)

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
        (lambda run: 900_000 * (run > 20), Shape.FLAT, True),
        (lambda run: 10**6 * (run > 20), Shape.PLATEAU, True),
        (lambda run: 200_000 * min(run, 25), Shape.PLATEAU, True),
    ],
)
def test_counter(value, shape, is_settled):
    assert counter_trend(series(value, 45), MALLOC)[:2] == (shape, is_settled)


def test_ten_rises_and_then_four_flat_points_are_not_called_growth_by_either_test():
    points = series(lambda run: 1_000_000 * min(run, 10), 14)

    assert count_trend(points).shape is Shape.PLATEAU
    assert counter_trend(points, MALLOC).shape is Shape.DOUBTFUL  # a counter must rest for longer


@pytest.mark.parametrize("runs", [5, 8, 12, 20, 58])
def test_resident_set_that_wanders_is_quiet_unlike_a_leak_under_it(runs):
    """Allocators such as Arrow's and polars' keep freed pages for a while, and then give them back."""
    rng = random.Random(0)

    def shapes(slope):
        drawn = (series(lambda run: slope * run + rng.randrange(60_000_000), runs) for _ in range(300))
        return [counter_trend(points, RESIDENT).shape for points in drawn]

    assert shapes(0).count(Shape.GROWING) == 0
    assert runs < 20 or shapes(0).count(Shape.FLAT) >= 294
    assert runs < 20 or sum(shape >= Shape.DOUBTFUL for shape in shapes(10_000_000)) >= 285
    assert runs < 58 or shapes(10_000_000).count(Shape.GROWING) >= 297


@pytest.mark.parametrize("is_followed", [False, True])
@pytest.mark.parametrize("step_at", [10, 35, 60, 100])
def test_one_large_step_does_not_make_a_leak_that_goes_on_look_bounded(step_at, is_followed):
    runs = [0, 5, 7, 13, 31, 40, 85, 120] if is_followed else 120
    points = series(lambda run: 100_000 * run + 200_000_000 * (run > step_at), runs)

    assert counter_trend(points, MALLOC, is_followed).shape >= Shape.DOUBTFUL


@pytest.mark.parametrize(
    ("blocks", "shape"), [(lambda run: 5 * math.log(1 + run), Shape.PLATEAU), (lambda run: run / 40, Shape.GROWING)]
)
def test_jobs_cache_by_input_shape_takes_ever_less_unlike_a_leak(blocks, shape):
    points = series(
        lambda run: 500_000 * int(blocks(run)), [0, 3, 5, 11, 18, 25, 31, 45, 58, 200, 235, 483, 668, 983, 1288]
    )

    assert counter_trend(points, MALLOC, is_followed=True).shape is shape


@pytest.mark.parametrize(
    "megabytes",
    [
        "9 98 48 46 46 140 18 12 38 28 129 38 104 204 129 139 92",
        "214 158 201 217 158 262 230 342 456 434 328",
        "15 5 3 10 31 19 43 24 56 51 52 46 46 59 66 66 67 67 92 97 104 103 103 96 103 96 111 90 65 84 90 109 106 113 "
        "97 96 102 99 99 95 95 126 123 130 130 135 135 136 134 121 119 118 105 109 127 133 133 133",
    ],
)
def test_resident_sets_of_a_healthy_parquet_job_are_quiet_unlike_a_leak_under_them(megabytes):
    sizes = [int(size) * 10**6 for size in megabytes.split()]
    leaking = [(run, size + run * 50 * 10**6) for run, size in enumerate(sizes)]

    assert counter_trend(list(enumerate(sizes)), RESIDENT).shape <= Shape.PLATEAU
    assert counter_trend(leaking, RESIDENT).shape >= Shape.DOUBTFUL


@pytest.mark.parametrize("runs", [30, 41, 58])
@pytest.mark.parametrize(("creep", "is_leak"), [(400, False), (5000, True)])
def test_caches_that_fill_and_then_creep_are_no_leak(runs, creep, is_leak):
    points = series(lambda run: 5000 * min(run, 14) + creep * max(0, run - 14), runs)

    assert (counter_trend(points, MALLOC).shape >= Shape.DOUBTFUL) is is_leak
