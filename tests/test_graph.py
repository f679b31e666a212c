"""The algorithms on arrays, against their definitions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakmagic.analysis.graph import components, dominators, nearest, owners, totals_below

pytestmark = pytest.mark.fast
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
