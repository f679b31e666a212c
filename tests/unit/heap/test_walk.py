"""The walk in C against the one in Python, and both against the collector and objgraph."""

import collections
import contextvars
import functools
import gc
import io
import os
import random
import sys
import types

import numpy as np
import objgraph
import pytest

from leakmagic import libraries
from leakmagic.heap import walk
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Root, Tier
from leakmagic.heap.snapshot import Heap
from leakmagic.runtime.faults import Faults

needs_c = pytest.mark.skipif(walk.Walker is walk.PythonWalker and not os.environ.get("CI"), reason="needs the C walk")
ARRAYS = (walk.NODES, walk.SOURCES, walk.TARGETS, walk.TOTALS, walk.KINDS, walk.OBJECTS, walk.SIGNATURES)


class Plain:
    pass


class Slotted:
    __slots__ = ("first", "second")


class Listed(list):
    pass


class Text(str):
    pass


def random_heap(rng):
    def instance(cls, parts):
        obj = cls()
        for name, part in zip(("first", "second"), parts, strict=False):
            setattr(obj, name, part)
        return obj

    def array(parts):
        values = np.empty(len(parts), object)
        for at, part in enumerate(parts):
            values[at] = part
        return values

    atoms = [
        *(lambda n=n: n + rng.randrange(9) for n in (-9, 250, 10**9, 2**63 - 4, 10**900)),
        *(lambda n=n: "é日x"[rng.randrange(3)] * n for n in (0, 5, 200, 256, 300)),
        *(lambda n=n: bytes(n) for n in (3, 223, 224, 5000)),
        *(rng.random, object, lambda: None, lambda: True, lambda: 1j, lambda: np.ones(99)[::2], lambda: Text("x")),
        *(lambda: bytearray(70), lambda: io.BytesIO(bytes(70)), lambda: Plain, lambda: contextvars.ContextVar("v")),
    ]
    makers = [
        *(list, tuple, Listed, collections.deque, array, lambda parts: tuple(parts * 5)),
        lambda parts: {f"key {rng.randrange(300)}": part for part in parts * rng.choice([1, 90])},
        lambda parts: collections.OrderedDict(enumerate(parts)),
        lambda parts: {instance(Plain, parts), *range(len(parts))},
        lambda parts: frozenset([instance(Slotted, parts)]),
        lambda parts: types.SimpleNamespace(parts=parts),
        lambda parts: functools.partial(int, *parts),
        lambda parts: types.CellType(parts),
        lambda parts: functools.reduce(lambda inner, n: {f"level {n}": inner}, range(70), parts),
    ]
    pool = [rng.choice(atoms)() for _ in range(30)]
    for _ in range(40):
        pool.append(
            rng.choice(makers)([rng.choice([rng.choice(pool), rng.choice(atoms)()]) for _ in range(rng.randrange(4))])
        )
    for holder in [one for one in pool if type(one) is list]:
        holder.append(rng.choice(pool))  # so that there are rings
    return pool


def walked(walker, reader, starts, wanted=None, limit=10**6):
    objects = walker.begin(reader.rule, wanted, limit)
    try:
        roots = [(obj, -1, walker.add_root(0, walk.KEY_ROOM)) for obj in starts if not walker.mark(obj, True)]
        deferred = walker.spread(roots, 0)
        arrays = [bytes(content[:used]) for content, used in map(walker.array, ARRAYS)]
        return arrays, [(id(obj), *rest) for obj, *rest in deferred], list(map(id, objects))
    finally:
        walker.end()


@pytest.fixture
def reader():
    return Reader(libraries.loaded, Faults())


@needs_c
@pytest.mark.parametrize("seed", range(60))
def test_both_walks_give_the_same_arrays(reader, seed):
    rng, walkers = random.Random(seed), (walk.Walker(), walk.PythonWalker())
    assert type(walkers[0]) is not walk.PythonWalker
    for _ in range(2):  # signatures last from one walk to the next
        pool = random_heap(rng)
        starts, wanted = pool[-rng.randrange(1, 9) :], rng.choice(pool)
        del pool

        in_c, in_python = (walked(walker, reader, starts, wanted) for walker in walkers)

        assert [one == other for one, other in zip(in_c[0], in_python[0], strict=True)] == [True] * len(ARRAYS)
        assert in_c[1:] == in_python[1:]


@pytest.mark.parametrize("make", [walk.Walker, walk.PythonWalker])
def test_chain_folds_to_a_few_signatures_and_counts_agree_with_objgraph(reader, make):
    gc.collect()
    head = None
    for _ in range(1000):
        link = Slotted()
        link.first, link.second, head = head, [0.5], link

    arrays, _, _ = walked(make(), reader, [head])

    kinds = np.frombuffer(arrays[ARRAYS.index(walk.KINDS)], walk.DTYPES[walk.KINDS])
    counts = {info.name: count for info, (count, _, _) in zip(reader.types, kinds, strict=False) if count}
    assert counts == {"Slotted": objgraph.count("Slotted"), "list": 1000, "float": 1}
    assert len(arrays[-1]) // walk.DTYPES[walk.SIGNATURES].itemsize < 10


@pytest.mark.parametrize("make", [walk.Walker, walk.PythonWalker])
@pytest.mark.parametrize("cls", [Plain, types.SimpleNamespace])
def test_entries_of_their_holders_own_class_stay_under_it_and_a_chain_of_dicts_still_folds(reader, make, cls):
    def instance(**attributes):
        obj = cls()
        vars(obj).update(attributes)
        return obj

    def signatures(start):
        arrays, _, addresses = walked(make(), reader, [start])
        return dict(zip(addresses, np.frombuffer(arrays[0], walk.DTYPES[walk.NODES])["signature"], strict=True))

    entry = instance(data=[])
    holder = instance(data=[], rows=[entry])
    head = functools.reduce(lambda link, _: instance(next=link), range(50), None)

    found = signatures(holder)
    assert found[id(entry.data)] != found[id(holder.data)]
    chain = signatures(head)
    objects_per_link = 1 + (id(vars(head)) in chain)  # Python 3.13 may show the attributes in place of the dict
    assert len(set(chain.values())) == 2 * objects_per_link


@pytest.mark.parametrize("make", [walk.Walker, walk.PythonWalker])
@pytest.mark.parametrize("failing", ["nothing", "limit", "classify", "measure", "hidden"])
def test_walk_leaves_every_reference_count_as_it_was_however_it_ends(reader, make, failing):
    def fail(obj):
        raise ZeroDivisionError

    def rule(cls):
        found = fail(cls) if failing == "classify" and cls is bytearray else reader.rule(cls)
        return found._replace(**{failing: fail}) if failing in found._fields and cls is bytearray else found

    gc.collect()
    pool = [*random_heap(random.Random(1))[30:], bytearray(9), [[] for _ in range(300)]]
    before = list(map(sys.getrefcount, pool))
    try:
        walked(make(), types.SimpleNamespace(rule=rule), [pool], limit=99 if failing == "limit" else 10**6)
        error = None
    except (ZeroDivisionError, OverflowError) as caught:
        error = type(caught)

    assert error is {"nothing": None, "limit": OverflowError}.get(failing, ZeroDivisionError)
    assert list(map(sys.getrefcount, pool)) == before


@needs_c
def test_whole_process_can_be_walked_twice_with_the_same_signatures(reader):
    heap, rows = Heap(reader), [[] for _ in range(9)]

    def count(snapshot):
        signature = snapshot.nodes["signature"][snapshot.find(id(rows[0]))]
        return signature, snapshot.totals.by_signature[signature, 0]

    gc.collect()
    first = heap.look(lambda: [Root("rows", Tier.USER, rows)], count, room=2**40)
    rows.append([])

    assert heap.look(lambda: [Root("rows", Tier.USER, rows)], count, room=2**40) == (first[0], 10)
