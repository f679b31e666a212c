"""How much of the growth a line's compilations account for."""

from itertools import permutations

import pytest

from leakmagic.detect.assessment import split
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.ledger import MALLOC, RESIDENT
from leakmagic.detect.trend import Shape, Trend
from leakmagic.explain.explanation import bytes_by_device
from leakmagic.features.recompiles.tally import Tally, limit_of, may_explain, share_of

MB = 1_000_000


def compiling(runs, size=MB, limit=0):
    tally = Tally(runs[0])
    for run in runs:
        tally.add(run, size, limit)
    return tally


def native(per_run, runs=12, source=MALLOC):
    points = [(run, per_run * run) for run in range(runs + 1)]
    return Growth(Place.NATIVE, Trend(Shape.GROWING), points, {"cpu": per_run}, per_run, source=source)


def parts(growth, *tallies):
    share = share_of(growth, tallies) if growth.source == MALLOC else 0
    return [(part.is_claimed, round(part.bytes_per_run)) for part in split(growth, share)]


@pytest.mark.parametrize(
    ("growth", "tally", "expected"),
    [
        (native(1_030_000), compiling(range(1, 13)), [(True, 1_030_000)]),
        (native(1_400_000), compiling(range(1, 13)), [(True, MB), (False, 400_000)]),
        (native(370_000), compiling(range(1, 13, 3)), [(True, 370_000)]),
        (native(MB), compiling(range(1, 4)), [(False, MB)]),
        (native(MB), compiling(range(1, 13), size=0), [(False, MB)]),
        (native(MB, source=RESIDENT), compiling(range(1, 13)), [(False, MB)]),
    ],
    ids=["all", "beside a leak", "periodic", "stopped", "took nothing", "another counter"],
)
def test_compiling_is_charged_only_what_it_took(growth, tally, expected):
    assert parts(growth, tally) == expected


def test_a_collection_during_one_compilation_does_not_move_its_size():
    tally = compiling(range(1, 6))
    tally.add(6, -50 * MB, 0)
    assert tally.size == MB


def test_growth_that_outlasts_the_compiling_has_another_cause():
    stops = Growth(Place.NAMED, Trend(Shape.PLATEAU), [(run, 1000 * min(run, 6)) for run in range(20)])
    assert may_explain([compiling(range(1, 7))], stops)
    assert not may_explain([compiling(range(1, 7))], native(1000, runs=19))


def test_programs_that_take_one_another_s_place_are_not_kept():
    kept, dropped = Tally(1), Tally(1)
    kept.programs.extend((key,) for key in range(6))
    dropped.programs.extend([(7,)] * 6)
    assert kept.is_kept(range(8))
    assert not dropped.is_kept(range(8))


def test_growths_add_up_to_the_same_bytes_in_any_order():
    growths = [native(size) for size in (2_987_000.1, 12.2, 12.1, 0.1)]

    assert len({bytes_by_device(order)["cpu"] for order in permutations(growths)}) == 1


def test_there_is_a_limit_only_if_every_line_has_one():
    limited = compiling(range(1, 6), limit=8)
    assert limit_of([limited], native(1000))[1:3] == (8, 8000)
    assert limit_of([limited, compiling(range(1, 6))], native(1000)) is None
