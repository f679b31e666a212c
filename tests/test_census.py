"""The packed tables, against plain Python."""

import gc

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import leakmagic
from leakmagic.heap.batch import CHUNK, KeySet, distinct, key_at, referents_of
from leakmagic.heap.reader import reading
from leakmagic.measure.census import Census

ADDRESSES = st.lists(st.one_of(st.integers(0, 40), st.integers(2**45 - 40, 2**45 - 1)).map(lambda n: 8 * n))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(ADDRESSES))
def test_key_set_tells_what_is_new(rounds):
    members, plain = KeySet(), set()
    for addresses in rounds:
        keys, places = distinct(key_at(np.array(addresses, np.int64)))

        assert places.tolist() == [addresses.index(address) for address in sorted(set(addresses))]
        assert members.add(keys).tolist() == [addresses[place] not in plain for place in places]
        plain.update(addresses)


def test_referents_keep_their_holders_across_chunks():
    holders = [[number] * length for number, length in enumerate([0, 3, CHUNK - 5, 0, 0, 2 * CHUNK, 1, 0])]

    chunks = list(referents_of(holders))

    assert sum(len(children) for children, _ in chunks) == sum(map(len, holders))
    assert all(children.tolist() == numbers.tolist() for children, numbers in chunks)


def test_census_has_each_old_object_with_its_length():
    sizes = [2, 62, 63, 64, 200_000]
    old = [(make(size), size) for size in sizes for make in (bytes, np.zeros, lambda n: (1.5,) * n, lambda n: [0] * n)]
    loop = np.empty(1, object)
    loop[0] = (loop, old)  # a ring that the collector does not list
    gc.collect()
    with reading() as reader:
        census = Census(reader)
    loop[0] = None
    new = bytes(300_000)

    assert [census.length_of(obj) for obj, _ in old] == [size for _, size in old]
    assert census.lacks([new, *old]).tolist() == [True] + [False] * len(old)
    census.retire([id(old[0])])
    assert (census.length_of(old[0]), census.length_of(old[1])) == (None, 2)


def test_holder_is_found_among_more_objects_than_one_chunk_takes():
    rows = [np.full(1, None) for _ in range(CHUNK + 500)]
    rows[-7][0] = []

    report = leakmagic.check(lambda: rows[-7][0].append(bytes(3000)), runs=5)

    assert report.findings[0].path == f"rows[{CHUNK + 493}][0][-1]"
