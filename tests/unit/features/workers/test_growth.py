"""The memory of child processes, as plain numbers."""

import random
from collections import namedtuple

import psutil
import pytest

from leakmagic.detect.growth import Source
from leakmagic.detect.trend import Shape
from leakmagic.features.workers import pages
from leakmagic.features.workers.growth import Readings, Team, growth_of, kept_growth

MB = 1_000_000
FOUR = Team(size=4, is_loader=True)
SPARSE = (0, 4, 8, 12, 18, 27, 40, 62, 78, 97, 120, 150, 187)
WORKERS = Source("child", "workers")


def series(size, runs=40):
    return [(run, round(size(run))) for run in range(runs)]


@pytest.mark.parametrize(
    ("points", "shape"),
    [
        pytest.param(series(lambda run: run * MB), Shape.GROWING, id="steady"),
        pytest.param(series(lambda run: run // 4 * 4 * MB, 22), Shape.GROWING, id="one worker of four"),
        pytest.param(series(lambda run: run * MB + run % 3 * 20 * MB), Shape.GROWING, id="under batches"),
        pytest.param(series(lambda run: (run + 200 * min(run, 4)) * MB), Shape.GROWING, id="after a start"),
        pytest.param([(run**3, run**3 * 20_000) for run in range(12)], Shape.GROWING, id="read ever more rarely"),
        pytest.param([(run, (run + 50 * (run == 150)) * MB) for run in SPARSE], Shape.GROWING, id="one high reading"),
        pytest.param([(run, (run - 40 * (run == 187)) * MB) for run in SPARSE], Shape.GROWING, id="a low last reading"),
        pytest.param(series(lambda run: (run - 30 * (run > 5)) * MB, 34), Shape.GROWING, id="after an early drop"),
        pytest.param(series(lambda run: run * MB, 6), Shape.DOUBTFUL, id="too little so far"),
        pytest.param(series(lambda run: min(run, 50) * MB, 64), Shape.PLATEAU, id="a cache"),
        pytest.param(series(lambda run: 200 * min(run, 4) * MB), Shape.FLAT, id="a start"),
        pytest.param(series(lambda run: 100 * MB * (run > 30)), Shape.FLAT, id="a step"),
    ],
)
def test_the_shape_of_workers_memory(points, shape):
    assert growth_of(WORKERS, points, FOUR).trend.shape is shape


def test_batches_of_random_size_are_no_leak():
    generator = random.Random(0)

    shapes = {growth_of(WORKERS, series(lambda _: generator.uniform(0, 50 * MB)), FOUR).trend.shape for _ in range(200)}

    assert Shape.GROWING not in shapes


@pytest.mark.parametrize(
    ("mapped", "own", "copied", "error", "shape"),
    [
        pytest.param(0, 0, 0, 0, Shape.GROWING, id="a leak into the free heap that was inherited"),
        pytest.param(0, 0, 1, 0, Shape.FLAT, id="copies"),
        pytest.param(0, 1, 0, 0, Shape.FLAT, id="pages that the parent leaves to it"),
        pytest.param(0.5, 0, 0.5, 0, Shape.GROWING, id="a leak beside copies"),
        pytest.param(0, 0, 0, 30 * MB, Shape.DOUBTFUL, id="too coarse a sample"),
    ],
)
def test_what_a_forked_child_keeps(mapped, own, copied, error, shape):
    runs = range(40)
    readings = Readings(runs, *([round(run * MB * rate) for run in runs] for rate in (own, 1, mapped)))

    found = kept_growth(WORKERS, readings, Team(size=1, is_loader=True), series(lambda run: run * MB * copied), error)

    assert found.trend.shape is shape
    assert shape is not Shape.GROWING or found.bytes_per_run == pytest.approx(MB * (mapped or 1))


def test_without_linux_a_child_is_read_with_no_privilege(monkeypatch):
    class Process:
        def __init__(self, pid):
            self.memory_info = lambda: namedtuple("info", "rss vms")(3, 7)

    monkeypatch.setattr(pages, "Process", Process)
    monkeypatch.setattr(psutil, "MACOS", False)
    monkeypatch.setattr(psutil, "WINDOWS", True)

    assert pages.child_memory(-1) == (7, 7)
