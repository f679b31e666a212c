"""Strongly connected components, without recursion."""

from collections.abc import Sequence


def components(edges: Sequence[Sequence[int]]) -> list[int]:
    """For each vertex, a number that it shares with just those on a ring with it (Tarjan's algorithm)."""
    order, low, component = [-1] * len(edges), [0] * len(edges), [-1] * len(edges)
    unassigned: list[int] = []
    clock = 0
    for start in range(len(edges)):
        path = [(start, iter(edges[start]))] if order[start] < 0 else []
        while path:
            vertex, children = path[-1]
            if order[vertex] < 0:
                order[vertex] = low[vertex] = clock = clock + 1
                unassigned.append(vertex)
            for child in children:
                if order[child] < 0:
                    path.append((child, iter(edges[child])))
                    break
                if component[child] < 0:
                    low[vertex] = min(low[vertex], order[child])
            else:
                path.pop()
                if path:
                    low[path[-1][0]] = min(low[path[-1][0]], low[vertex])
                while low[vertex] == order[vertex] and component[vertex] < 0:
                    component[unassigned.pop()] = vertex
    return component
