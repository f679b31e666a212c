"""Where a run is highest, from plain numbers."""

import pytest

from leakmagic.features.peak.levels import summit, turning_points

MB = 1_000_000


@pytest.mark.parametrize(
    ("highs", "expected", "top"),
    [
        ([0, 50, 100, 100.1, 20], [], 2),
        ([0, 100, 20, 99], [3], 3),
        ([0, 100, 20, 50], [3], 1),
        ([0, -50, -50, 0, 0], [], 3),
    ],
)
def test_summit(highs, expected, top):
    assert summit([high * MB for high in highs], expected) == top


def test_lines_that_are_shown_are_the_turning_points():
    assert sorted(turning_points([0, 1, 2, 3, 9, 6, 3, 0, 7, 7], peak=4, most=5)) == [0, 3, 4, 7, 9]
