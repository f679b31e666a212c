"""A check repeats no more than it must, and says what the repeats did."""

import os

import pytest
from support import MODEL, needs_torch, run_script, without_faults

import leakmagic
from leakmagic.counters.climb import steady_climb
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import UNSETTLED, Shape, Trend
from leakmagic.detect.verdict import Assessment
from leakmagic.engine.schedule import Schedule

has_step_hook = needs_torch("2.1")
TRAINING = MODEL + "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)\nkept = []\n"
STEP = "optimizer.zero_grad()\nloss = get_loss()\nloss.backward()\noptimizer.step()\n"


def growth(size, shape=Shape.GROWING, place=Place.NAMED, wait=1, rises=4):
    return Growth(place, Trend(shape, False, wait, wait, rises), [], {"cpu": size})


def executions(*growths, trains=False, fixed=None, is_loop=False, warmups=2):
    """With the runs that it would trace."""
    schedule, run, traces = Schedule(fixed, is_loop, clock=lambda: 0), 0, max(one.trend.wait for one in growths)
    if trains:
        schedule.note_training(warmups)
    while schedule.wants_measuring(run, Assessment(growths), traces):
        run += 1
    return warmups + run + sum(map(schedule.may_trace, range(run, run + traces)))


@pytest.mark.fast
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
        ([growth(10**6)], {"trains": True}, 12),
        ([growth(10**6, wait=3)], {"trains": True}, 12),
        ([growth(10**6, wait=8)], {"trains": True}, 12),
        ([growth(10**6), growth(10**6, Shape.DOUBTFUL)], {"trains": True}, 12),
        ([growth(10**6)], {"trains": True, "warmups": 10}, 16),
        ([growth(10**6, Shape.DOUBTFUL)], {"trains": True}, 60),
        ([growth(40), growth(10**6, Shape.DOUBTFUL)], {"trains": True}, 60),
        ([growth(10**6, place=Place.NATIVE)], {"trains": True}, 60),
        ([growth(40), Growth(Place.NATIVE, UNSETTLED, [])], {"trains": True}, 12),
        ([Growth(Place.NATIVE, UNSETTLED, [])], {"trains": True}, 60),
        ([growth(10**6)], {"trains": True, "fixed": 30}, 32),
        ([growth(10**6)], {"trains": True, "is_loop": True}, 60),
    ],
)
def test_what_earns_more_runs(growths, options, expected):
    assert executions(*growths, **options) == expected


def test_minor_growth_is_found_at_once_and_may_be_a_cache():
    kept = []

    report = without_faults(leakmagic.check(lambda: kept.append(len(kept) / 7)))

    assert (report.verdict, report.executions) == ("leak", 8)
    assert "kept.append" in report.findings[0].cell_line.code
    assert "since the growth is minor" in str(report)
    assert "runs=58" in str(report)
    assert "optimizer" not in str(report)


def test_descriptors_are_not_minor():
    opened = []
    try:
        report = leakmagic.check(lambda: opened.append(os.open(os.devnull, os.O_RDONLY)))
    finally:
        list(map(os.close, opened))

    assert report.verdict == "leak"
    assert "growth is minor" not in str(report)


@has_step_hook
@pytest.mark.parametrize(
    ("store", "verdict"), [("", "clean"), ("kept.append(loss.item())", "leak"), ("kept.append(get_loss())", "leak")]
)
def test_training_cell_stops_soon_and_counts_its_steps(check, store, verdict):
    report = check(TRAINING, STEP + store, "")

    assert report.verdict == verdict
    assert report.executions <= 12
    assert f"took {report.executions} real optimizer steps" in str(report)
    assert "--follow takes none" in str(report)
    assert [finding.cell_line.code for finding in report.findings] == [store] * bool(store)
    assert ("-n 58" in str(report)) == bool(store)


@has_step_hook
def test_counting_many_steps_is_no_growth_and_leaves_no_hook():
    import torch
    from torch.optim.optimizer import _global_optimizer_post_hooks

    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)

    def step():
        for _ in range(60):
            optimizer.step()

    report = without_faults(leakmagic.check(step, runs=14))

    assert report.verdict == "clean"
    assert "took 960 real optimizer steps" in str(report)
    assert "leakmagic.follow() takes none" in str(report)
    assert not vars(_global_optimizer_post_hooks)


@has_step_hook
def test_loop_takes_no_steps_of_its_own(check):
    report = check(TRAINING, "for _ in range(99):\n    optimizer.step()", "--loop -n 4")

    assert "optimizer step" not in str(report)


@has_step_hook
@pytest.mark.parametrize("keeps", [True, False])
def test_training_function_that_climbs_points_to_following(check, keeps):
    train = f"""
def train():
    outputs = []
    for _ in range(40):
        {STEP.strip().replace(chr(10), "; ")}
        outputs[{"len(outputs)" if keeps else "0"}:] = [torch.ones(100_000)]
"""

    report = check(TRAINING + train, "train()", "-n 3")

    assert report.verdict == "clean"
    assert ("inside the call, use %%leakcheck --follow" in str(report)) == keeps


@pytest.mark.parametrize("free_chunks", [0, 15_000])
@pytest.mark.parametrize("keeps", [True, False])
def test_any_function_that_climbs_points_to_following(tmp_path, keeps, free_chunks):
    """malloc visits each free chunk to count, so a fragmented heap allows fewer readings."""
    source = f"""
        import time
        import leakmagic

        fragments = [bytes(600 + at % 900) for at in range({2 * free_chunks})]
        del fragments[::2]

        def serve():
            seen = []
            for _ in range(150):
                seen[len(seen) * {keeps} :] = [bytearray(100_000)]
                time.sleep(0.002)

        print(leakmagic.check(serve, runs=3))
    """

    text = without_faults(run_script(tmp_path, source))

    assert text.startswith("CLEAN")
    assert ("inside the call, use leakmagic.follow()" in text) == keeps


@pytest.mark.fast
@pytest.mark.parametrize(
    ("megabytes", "is_climb"),
    [
        ([*range(60), 0], True),
        ([*[0] * 20, *range(40), *[0] * 20], True),
        ([step + 50 * (step % 2) for step in range(60)], True),
        ([*range(20), *range(40, 0, -1)], False),
        ([0, *[50] * 60], False),
        ([*[0] * 40, *[50] * 20, 51], False),
        ([*range(10)] * 6 + [11], False),
        ([step / 100 for step in range(60)], False),
        ([0, 9], False),
        ([], False),
    ],
)
def test_only_a_floor_that_rises_for_most_of_the_call_is_a_climb(megabytes, is_climb):
    assert bool(steady_climb([int(size * 1e6) for size in megabytes])) == is_climb
