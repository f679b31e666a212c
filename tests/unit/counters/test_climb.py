"""Which samples of a call's memory are a climb."""

import pytest

from leakmagic.counters.climb import steady_climb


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
