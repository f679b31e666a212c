"""The algorithms on arrays, against their definitions."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from leakmagic.heap.graph import components, dominators, nearest, owners, search, totals_below
from leakmagic.heap.reach import on_cycles, reachable, reached_by

seeded = settings(max_examples=200, derandomize=True, deadline=None)
FORESTS = st.integers(1, 12).flatmap(lambda count: st.tuples(*(st.integers(-1, at - 1) for at in range(count))))


def lineage(parents, vertex):
    return [] if vertex < 0 else [vertex, *lineage(parents, parents[vertex])]


@seeded
@given(FORESTS, st.sets(st.integers(0, 11)))
def test_nearest_marked_ancestor_and_totals(parents, marked):
    vertices, array = range(len(parents)), np.array(parents)
    marked = sorted(marked & set(vertices))
    expected = [next((one for one in lineage(parents, vertex) if one in marked), -1) for vertex in vertices]

    assert nearest(array, np.isin(vertices, marked)).tolist() == expected
    assert [[*marked, -1][number] for number in owners(array, [[one] for one in marked])] == expected
    assert totals_below(array, np.array(vertices)).tolist() == [
        sum(one for one in vertices if vertex in lineage(parents, one)) for vertex in vertices
    ]


@seeded
@given(FORESTS, st.lists(st.tuples(st.integers(-1, 11), st.integers(0, 11)), max_size=8))
def test_dominator_is_the_nearest_vertex_whose_removal_cuts_off(parents, others):
    others = [edge for edge in others if max(edge) < len(parents)]
    edges = [*((parent, child) for child, parent in enumerate(parents)), *others]

    def reached_without(cut):
        reached = {-1}
        for _ in parents:
            reached |= {target for source, target in edges if source in reached and target != cut}
        return reached

    found = dominators(np.array(parents), *np.array(edges).T)

    assert found.tolist() == [
        next((one for one in lineage(parents, parents[vertex]) if vertex not in reached_without(one)), -1)
        for vertex in range(len(parents))
    ]


def test_deep_chain_with_a_shared_leaf_needs_no_recursion():
    count = 50_000
    parents = np.append(np.arange(-1, count - 1), 0)

    assert dominators(parents, np.arange(count), np.full(count, count)).tolist() == parents.tolist()


@seeded
@given(
    st.integers(1, 7).flatmap(lambda n: st.lists(st.lists(st.integers(0, n - 1), max_size=3), min_size=n, max_size=n))
)
def test_components_are_the_sets_that_reach_each_other(edges):
    reach = [{vertex} for vertex in range(len(edges))]
    for _ in edges:
        reach = [reached.union(*(edges[vertex] for vertex in reached)) for reached in reach]

    found = components(edges)

    pairs = [(a, b) for a in range(len(edges)) for b in range(len(edges))]
    assert [found[a] == found[b] for a, b in pairs] == [a in reach[b] and b in reach[a] for a, b in pairs]


def random_graph(parents, others):
    """The forest's edges and the others, as two arrays and as lists."""
    pairs = [(parent, child) for child, parent in enumerate(parents) if parent >= 0]
    pairs += [(source % len(parents), target % len(parents)) for source, target in others]
    edges = [[target for source, target in pairs if source == vertex] for vertex in range(len(parents))]
    return np.array(parents), *np.array(pairs, np.int64).reshape(-1, 2).T, edges


PAIRS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=12)


@seeded
@given(FORESTS, PAIRS, st.lists(st.integers(0, 99), max_size=5))
def test_each_vertex_has_the_bits_of_the_starts_that_reach_it(parents, others, picked):
    *arrays, edges = random_graph(parents, others)
    starts = {vertex % len(parents): 1 << bit for bit, vertex in enumerate(picked)}

    groups, masks = reached_by(*arrays, starts)

    vertices = range(len(parents))
    expected = [sum(bit for start, bit in starts.items() if one in search(edges, [start])) for one in vertices]
    assert [masks[group] for group in groups] == expected
    assert reachable(*arrays, list(starts)).tolist() == list(map(bool, expected))


@seeded
@given(FORESTS, PAIRS, st.sets(st.integers(0, 20)))
def test_every_cycle_is_found_and_those_through_a_marked_vertex_are_told_apart(parents, others, marked):
    *arrays, edges = random_graph(parents, others)
    component = components(edges)
    cyclic = [one for one in range(len(parents)) if one in search(edges, edges[one])]

    found, found_marked = on_cycles(*arrays, np.isin(np.arange(len(parents)), list(marked)))

    assert {component[one] for one in found} == {component[one] for one in cyclic}
    assert {component[one] for one in found_marked} == {component[one] for one in cyclic if one in marked}
