"""What a capture's records add up to."""

from types import SimpleNamespace

import pytest

from leakmagic.features.peak import marks

KINDS = SimpleNamespace(
    PYMALLOC_FREE=1, PYMALLOC_MALLOC=2, PYMALLOC_CALLOC=3, PYMALLOC_REALLOC=4, FREE=5, MALLOC=6, MMAP=14, MUNMAP=15
)
MiB, USUAL_SIZE = 1 << 20, 48


@pytest.mark.parametrize(
    ("records", "rise", "objects"),
    [
        pytest.param([("MALLOC", 8, 9000), ("FREE", 8, 0), ("MALLOC", 8, 100)], 9000, 0, id="a block, briefly"),
        pytest.param([("FREE", 8, 0), ("MALLOC", 16, 100)], 100, 0, id="an old block"),
        pytest.param([("PYMALLOC_MALLOC", 64, 56), ("PYMALLOC_CALLOC", 8192, 28)], 96, 96, id="objects, rounded up"),
        pytest.param([("PYMALLOC_MALLOC", 8, 9000), ("PYMALLOC_FREE", 8, 0)], 9000, 0, id="an object that malloc has"),
        pytest.param([("PYMALLOC_MALLOC", 0, 400), ("PYMALLOC_FREE", 400, 0)], 400, 0, id="an old object beside it"),
        pytest.param([("PYMALLOC_FREE", 64, 0)], 0, -USUAL_SIZE, id="an old object"),
        pytest.param([("MMAP", 0, 50 * MiB)], 0, 0, id="a mapped file"),
        pytest.param([("MMAP", n * MiB, MiB) for n in range(3)], 2 * MiB, 0, id="arenas, but for one"),
    ],
)
def test_interval_of_a_capture(records, rise, objects):
    records = [("PYMALLOC_MALLOC", 1 << 30, 32), ("MMAP", 1, marks._BEGIN), *records, ("MMAP", 1, marks._END)]
    capture = (SimpleNamespace(allocator=getattr(KINDS, kind), address=at, size=size) for kind, at, size in records)

    assert list(marks._replay(capture, KINDS, USUAL_SIZE)) == [marks.Seen(rise, objects, objects_before=32)]
