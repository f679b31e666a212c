"""Counters and explained bytes as plain numbers."""

from types import SimpleNamespace

import numpy as np
import pytest

from leakmagic.counters import sources
from leakmagic.counters.sources import Counters
from leakmagic.detect.assessment import Assessment, limited
from leakmagic.detect.garbage import Garbage, garbage_growths
from leakmagic.detect.growth import Growth, Limit, Place, Source
from leakmagic.detect.ledger import BLOCKS, GROSS, MALLOC, RESIDENT, Accounted, Ledger, Quality, balance
from leakmagic.detect.trend import Shape, Trend

DEVICE = Source("device", "cuda:0 allocator", "cuda:0")
MB = 10**6


def nothing(run):
    return 0


def balanced(counters, runs=40, data=nothing, objects=nothing, tensors=nothing, **facts):
    snapshots = sorted({0, 2, 5, runs // 2, runs})
    data, objects, tensors, zeros = (np.array(list(map(one, snapshots))) for one in (data, objects, tensors, nothing))
    explained = Accounted(snapshots, data, zeros, objects, {"cuda:0": (tensors, zeros)})
    readings = {source: [(run, 9 * MB + read(run)) for run in range(runs + 1)] for source, read in counters.items()}
    return balance(Ledger(readings, **facts), explained)


def rates(result):
    return [(one.shape, round(one.bytes_per_run)) for one in result.growths if one.shape]


def remainder(source, counted, **facts):
    return rates(balanced({source: counted}, **facts))


def coarse(counted, ours=nothing, quality=Quality.RESIDENT, **facts):
    return balanced({MALLOC: lambda run: counted(run) - ours(run), GROSS: counted}, quality=quality, **facts)


@pytest.mark.parametrize(
    ("source", "counted", "explained", "expected"),
    [
        (MALLOC, lambda run: 50_000 * run, {}, [(Shape.GROWING, 50_000)]),
        (MALLOC, lambda run: 50_000 * run, {"data": lambda run: 48_000 * run}, []),
        (MALLOC, lambda run: 150_000 * run, {"data": lambda run: 100_000 * run}, [(Shape.GROWING, 50_000)]),
        (MALLOC, nothing, {"data": lambda run: -50_000 * run}, []),
        (MALLOC, lambda run: 1000 * run, {}, []),
        (MALLOC, lambda run: 300_000 * (run > 9), {}, []),
        (MALLOC, lambda run: 200_000 * min(run, 20), {}, [(Shape.PLATEAU, 200_000)]),
        (BLOCKS, lambda run: 2000 * run, {}, [(Shape.GROWING, 64_000)]),
        (BLOCKS, lambda run: 2000 * run, {"objects": lambda run: 900 * run}, []),
        (DEVICE, lambda run: 2**20 * run, {}, [(Shape.GROWING, 2**20)]),
        (DEVICE, lambda run: 2**20 * run, {"tensors": lambda run: (2**20 - 100) * run}, []),
        (RESIDENT, lambda run: 2 * MB * run, {}, [(Shape.GROWING, 2 * MB)]),
        (RESIDENT, lambda run: 8 * MB * (run > 9), {}, []),
    ],
)
def test_remainder_is_what_the_snapshots_do_not_explain(source, counted, explained, expected):
    assert remainder(source, counted, **explained) == expected


def test_resident_memory_that_grew_and_stopped_is_a_plateau():
    assert remainder(RESIDENT, lambda run: 4 * MB * min(run, 100), runs=300) == [(Shape.PLATEAU, 4 * MB)]


def test_creeping_after_a_plateau_does_not_lower_the_pace_of_its_climb():
    found = remainder(RESIDENT, lambda run: 4 * MB * min(run, 100) + 4096 * (run // 50), runs=300)

    assert found == [(Shape.PLATEAU, pytest.approx(4 * MB, rel=0.01))]


@pytest.mark.parametrize(
    ("quality", "counted", "expected"),
    [
        (Quality.ROUNDED, 125_000, []),
        (Quality.EXACT, 125_000, [(Shape.GROWING, 25_000)]),
        (Quality.ROUNDED, 200_000, [(Shape.GROWING, 100_000)]),
    ],
)
def test_size_classes_are_allowed_for(quality, counted, expected):
    assert remainder(MALLOC, lambda run: counted * run, data=lambda run: 100_000 * run, quality=quality) == expected


@pytest.mark.parametrize("quality", [Quality.RESIDENT, Quality.COMMITTED])
@pytest.mark.parametrize(
    ("counted", "facts", "expected"),
    [
        (lambda run: 2 * MB * run, {}, [(Shape.GROWING, 2 * MB)]),
        (lambda run: 2 * MB * run, {"runs": 12}, [(Shape.DOUBTFUL, 2 * MB)]),
        (lambda run: 2 * MB * run, {"runs": 5}, [(Shape.DOUBTFUL, 2 * MB)]),
        (lambda run: 2 * MB * run, {"ours": lambda run: 10 * MB * (run // 5)}, [(Shape.GROWING, 2 * MB)]),
        (lambda run: 2 * MB * run, {"data": lambda run: 1_500_000 * run}, []),
        (lambda run: 40_960 * run, {}, []),
        (lambda run: 8 * MB * (run > 5), {"runs": 12}, []),
        (lambda run: 90 * MB * (run > 2), {"ours": lambda run: 90 * MB * (run > 2)}, []),
    ],
)
def test_pages_support_only_a_large_leak_and_no_clean_verdict_while_they_rise(quality, counted, facts, expected):
    assert rates(coarse(counted, quality=quality, **facts)) == expected


@pytest.mark.parametrize(
    ("quality", "runs", "is_settled"),
    [(Quality.RESIDENT, 5, False), (Quality.RESIDENT, 16, True), (Quality.COMMITTED, 5, True)],
)
def test_quiet_resident_set_settles_a_check_only_after_many_runs(quality, runs, is_settled):
    assert Assessment(coarse(nothing, quality=quality, runs=runs).growths).is_settled is is_settled


@pytest.mark.parametrize(("swing", "claim"), [(0, 1.5 * MB), (8 * MB, 24 * MB / 23 * 3)])
def test_quiet_check_claims_less_of_pages_that_wander(swing, claim):
    remainder = coarse(lambda run: run % 2 * swing, runs=24).remainders[MALLOC]

    assert remainder.least_shown() == pytest.approx(claim)


@pytest.mark.parametrize("runs", [5, 8, 12, 20, 58])
def test_pages_that_rise_as_fast_as_a_quiet_check_claims_are_not_clean(runs):
    claim = round(coarse(nothing, runs=runs).remainders[MALLOC].least_shown())

    assert claim < 2 * MB
    assert Assessment(coarse(lambda run: claim * run, runs=runs).growths).verdict in ("leak", "inconclusive")


@pytest.mark.parametrize(
    "megabytes",
    [  # mimalloc on a busy machine, under a leak of 2 MB in each run
        [0, 0, 6, 9, 8, 13, 14, 16, 11, 18, 20, 18],
        [2, 2, 9, 13, 17, 16, 21, 23, 25, 28, 24, 23],
        [0, 1, 6, 9, 15, 17, 17, 21, 21, 22, 22, 21],
        [0, 0, 6, 6, 2, 10, 14, 14, 20, 12, 13, 22],
        [1, 2, 12, 14, 19, 17, 14, 22],
    ],
)
def test_dips_do_not_hide_that_pages_rise(megabytes):
    result = coarse(lambda run: [0, *megabytes][run] * MB, runs=len(megabytes))

    assert rates(result) == [(Shape.DOUBTFUL, pytest.approx(2 * MB, rel=0.5))]


@pytest.mark.parametrize("runs", [5, 8, 9, 12, 24])
def test_one_step_or_dip_in_the_pages_leaves_no_doubt(runs):
    for when in range(1, runs):
        assert rates(coarse(lambda run, when=when: 8 * MB * (run > when), runs=runs)) == []
        assert rates(coarse(lambda run, when=when: -8 * MB * (run == when), runs=runs)) == []


def test_count_that_includes_mapped_files_supports_nothing():
    result = coarse(lambda run: 8 * MB * run, quality=Quality.NONE)

    assert (result.growths, result.remainders) == ([], {})


def test_device_memory_that_is_charged_to_the_process_counts_once():
    def rising(run):
        return 4 * MB * run

    committed = balanced({MALLOC: rising, GROSS: rising, DEVICE: rising}, quality=Quality.COMMITTED)
    unified = balanced({MALLOC: nothing, RESIDENT: rising, DEVICE: rising})

    assert [one.source for result in (committed, unified) for one in result.growths if one.shape] == [DEVICE, DEVICE]


@pytest.mark.parametrize("phase", [0, 20, 45])
def test_native_growth_at_a_period_is_found(phase):
    assert remainder(MALLOC, lambda run: 500_000 * ((run + phase) // 50), runs=200) == [(Shape.GROWING, 10_000)]


@pytest.mark.parametrize(("step_at", "shape"), [(10, Shape.PLATEAU), (38, Shape.DOUBTFUL)])
def test_large_step_is_bounded_only_once_a_plateau_has_followed(step_at, shape):
    assert [found for found, _ in remainder(MALLOC, lambda run: 50 * MB * (run >= step_at))] == [shape]


@pytest.mark.parametrize(("released", "expected"), [(2 * MB, []), (100_000, [(Shape.GROWING, 50_000)])])
def test_growth_that_goes_with_the_frozen_garbage_is_none(released, expected):
    assert remainder(MALLOC, lambda run: 50_000 * run, released={MALLOC: released}) == expected


@pytest.mark.parametrize(("falls", "shape"), [(1_500_000, Shape.DOUBTFUL), (100_000, Shape.GROWING)])
def test_growth_is_in_doubt_if_most_of_it_went_during_our_own_work(falls, shape):
    assert remainder(MALLOC, lambda run: 50_000 * run, unseen_falls={MALLOC: falls}) == [(shape, 50_000)]


def test_pages_are_judged_with_our_own_work_so_no_fall_is_unseen():
    assert rates(coarse(lambda run: 2 * MB * run, unseen_falls={MALLOC: 70 * MB})) == [(Shape.GROWING, 2 * MB)]


@pytest.mark.parametrize(("is_drained", "shape"), [(True, Shape.DOUBTFUL), (False, Shape.GROWING)])
def test_backlog_that_another_thread_drains_during_each_snapshot_is_not_called_a_leak(is_drained, shape):
    counters, backlog = Counters(), []
    for run in range(15):
        backlog += map(float, range(20_000))
        counters.record_memory(run)
        counters.exclude_since_last_reading(symmetric=False)
        if is_drained:
            backlog.clear()
        counters.exclude_since_last_reading(symmetric=True)
    ledger = Ledger({BLOCKS: counters.readings()[BLOCKS]}, unseen_falls=counters.unseen_falls)

    (growth,) = balance(ledger, Accounted([0, 14], *np.zeros((3, 2)), {})).growths

    assert (growth.shape, growth.count) == (shape, pytest.approx(20_000, rel=0.05))


def test_pages_that_an_allocator_purges_during_our_work_are_not_put_down_to_us(monkeypatch):
    """polars and Arrow give back a run's pages a moment later, which is often while we take a snapshot."""
    level = SimpleNamespace(pages=500 * MB)
    monkeypatch.setattr(sources, "Resident", lambda: SimpleNamespace(is_available=True, read=lambda: level.pages))
    counters = Counters()

    for run in range(12):
        level.pages += 30 * MB
        counters.record_memory(run)
        with counters.excluded():
            level.pages -= 30 * MB

    assert {pages for _, pages in counters.readings()[RESIDENT]} == {530 * MB}


def test_flight_recorder_is_allowed_for():
    assert remainder(MALLOC, lambda run: 2000 * run, runs=200, is_distributed=True) == []
    assert remainder(MALLOC, lambda run: 2000 * run, runs=200) == [(Shape.GROWING, 2000)]


def growth(shape, place=Place.NAMED):
    return Growth(place, Trend(shape), [(0, 0), (5, 4_500_000)], {"cpu": 900_000}, count=1)


@pytest.mark.parametrize(
    ("growths", "verdict"),
    [
        ([], "clean"),
        ([growth(Shape.FLAT)], "clean"),
        ([growth(Shape.SAWTOOTH)], "bounded"),
        ([growth(Shape.PLATEAU), growth(Shape.PLATEAU, Place.GARBAGE)], "cycle"),
        ([growth(Shape.DOUBTFUL), growth(Shape.PLATEAU, Place.GARBAGE)], "inconclusive"),
        ([growth(Shape.DOUBTFUL), growth(Shape.GROWING, Place.NATIVE)], "leak"),
    ],
)
def test_verdict(growths, verdict):
    assert Assessment(growths).verdict == verdict


@pytest.mark.parametrize(("entries", "shape"), [(1000, Shape.PLATEAU), (10**9, Shape.GROWING)])
def test_limit_counts_only_if_the_memory_lasts_for_it(entries, shape):
    found = limited(growth(Shape.GROWING), Limit("entries", entries), free=16 * 10**9)

    assert (found.shape, found.limit.size) == (shape, 900_000 * entries)


@pytest.mark.parametrize(
    ("freed", "expected"), [([0, 1, 1, 1, 1], [90_000]), ([1, 0, 0, 1, 0], [45_000]), ([0, 1, 0, 0, 0], [])]
)
def test_garbage_counts_by_its_average_and_not_if_it_came_once(freed, expected):
    found = garbage_growths(
        Garbage([(run, 95_000 * much) for run, much in enumerate(freed, 1)], {"cpu": 90_000}, 3), is_followed=False
    )

    assert [one.bytes_per_run for one in found] == expected


def test_limit_of_a_full_container_needs_no_known_period():
    heavier = Growth(
        Place.NAMED, Trend(Shape.DOUBTFUL, period=0), [(0, 0), (5, 9000)], {"cpu": 500}, 0.1, manner="structure"
    )

    assert limited(heavier, Limit("entries", 5000), free=10**9).shape is Shape.PLATEAU


@pytest.mark.parametrize(("leak", "expected"), [(500_000, [(Shape.GROWING, 500_000)]), (0, [])])
def test_object_of_varying_size_hides_no_native_leak(leak, expected):
    data, nothing = MB * np.array([0, -8, 4, -4, 12, 0]), np.zeros(6)
    readings = {MALLOC: [(run, int(size) + leak * run) for run, size in enumerate(data)]}

    assert rates(balance(Ledger(readings), Accounted(range(6), data, nothing, nothing, {}))) == expected


def test_job_whose_counter_has_leapt_by_its_second_snapshot_is_in_doubt():
    found = balance(
        Ledger({MALLOC: [(0, 0), (5, 500 * MB)]}), Accounted([0, 5], *np.zeros((3, 2)), {}), is_followed=True
    )

    assert rates(found) == [(Shape.DOUBTFUL, 100 * MB)]


def test_readings_of_snapshots_that_a_long_job_has_forgotten_are_left_out():
    readings, kept = {MALLOC: [(run, MB * run) for run in range(0, 100, 5)]}, [0, 20, 50, 80, 90, 95]

    found = balance(Ledger(readings), Accounted(kept, *np.zeros((3, 6)), {}), is_followed=True)

    assert rates(found) == [(Shape.GROWING, MB)]
