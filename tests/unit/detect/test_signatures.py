"""Growth by signature, on tables that are written by hand."""

import numpy as np
import pytest

from leakmagic.detect.census import RootInfo, TypeInfo
from leakmagic.detect.history import History, Totals
from leakmagic.detect.signatures import Changes
from leakmagic.detect.trend import Shape
from leakmagic.heap.walk import DTYPES, KEY_BIT, SIGNATURES

TYPES = {"list": True, "dict": True, "bytes": False, "Node": False}
INFOS = [TypeInfo(name, is_container=is_container) for name, is_container in TYPES.items()]


def growths(paths, runs=12, recursive=(), **root):
    """`paths` maps such as "rows:list/:bytes" to a function from the run to its count, bytes and length."""
    names = list(paths)
    table = np.zeros(len(names), DTYPES[SIGNATURES])
    for number, name in enumerate(names):
        above, _, step = name.rpartition("/")
        key, kind = step.split(":")
        label = KEY_BIT | ord(key[0]) if key else 0
        table[number] = names.index(above) if above else -1, label, list(TYPES).index(kind), number, 0, name.count("/")
    folds = table[[names.index(name) for name in recursive]]
    folds["parent"], folds["depth"] = folds["target"], folds["depth"] + 1
    table = np.concatenate([table, folds])
    roots = {number: RootInfo(name, **root) for number, name in enumerate(names) if "/" not in name}

    def totals(run):
        rows = [*(paths[name](run) for name in names), *[(0, 0, 0)] * len(folds)]
        return Totals(np.array(rows), table, roots, INFOS, np.zeros((4, 3), int), 0)

    history = History(totals(0))
    for run in range(1, runs + 1):
        history.add(run, totals(run))
    return [
        (sorted(names[anchor] for anchor in one.anchors), one.shape, one.manner, round(one.bytes_per_run))
        for one in Changes(history.census()).growths()
        if one.shape
    ]


def container(entries):
    return lambda run: (1, 56 + 8 * entries(run), entries(run))


def items(count, size=4000):
    return lambda run: (count(run), size * count(run), 0)


def each(run):
    return run


def test_list_answers_for_its_entries():
    found = growths({"rows:list": container(each), "rows:list/:bytes": items(each)})

    assert found == [(["rows:list"], Shape.GROWING, "entries", 4008)]


def test_more_objects_that_weigh_nothing_are_no_growth():
    """Each thread of a server that is at work has its request's number, and small integers are never allocated."""

    def under_one_node(size):
        return growths({"app:Node": lambda run: (1, 56, 0), "app:Node/number:bytes": items(each, size)})

    assert under_one_node(0) == []
    assert under_one_node(32) == [(["app:Node"], Shape.GROWING, "structure", 32)]


def test_holder_is_the_lowest_fixed_signature():
    paths = {"app:dict": container(lambda run: 2), "app:dict/log:list": container(each)}

    assert growths(paths) == [(["app:dict/log:list"], Shape.GROWING, "entries", 8)]


def test_noise_beside_a_leak_does_not_hide_it():
    paths = {
        "app:dict": container(lambda run: 2),
        "app:dict/log:list": container(each),
        "app:dict/batch:bytes": lambda run: (1, 10**6 * (run * 7 % 5), 0),
    }

    assert growths(paths) == [(["app:dict/log:list"], Shape.GROWING, "entries", 8)]


def test_tree_is_one_holder_though_its_branches_take_turns():
    paths = {
        "top:Node": items(lambda run: 1),
        "top:Node/left:Node": items(lambda run: 50 + run // 2),
        "top:Node/right:Node": items(lambda run: 50 + (run + 1) // 2),
    }

    assert growths(paths) == [(["top:Node"], Shape.GROWING, "structure", 4000)]


def test_tree_is_one_holder_though_each_of_its_signatures_changes_only_once():
    steps = ["left:Node", "right:Node", "left:Node/right:Node", "right:Node/left:Node"]
    paths = {f"top:Node/{step}": items(lambda run, at=at: 50 + (run > 3 * at)) for at, step in enumerate(steps)}

    found = growths({"top:Node": items(lambda run: 1), **paths}, recursive=paths)

    assert found == [(["top:Node"], Shape.GROWING, "structure", 1333)]


def test_rebound_value_that_is_larger_each_run():
    assert growths({"text:bytes": lambda run: (1, 3000 * run, 0)}) == [(["text:bytes"], Shape.GROWING, "larger", 3000)]


def test_stores_that_go_to_one_key_or_another_are_pooled():
    picks = "abacbbcaacba"
    paths = {"groups:dict": container(lambda run: 3)}
    for key in "abc":
        paths[f"groups:dict/{key}:list"] = container(lambda run, key=key: picks[:run].count(key))

    assert growths(paths) == [(list(paths)[1:], Shape.GROWING, "entries", 8)]


def test_two_steady_holders_in_one_dict_stay_apart():
    paths = {
        "log:dict": container(lambda run: 2),
        "log:dict/a:list": container(each),
        "log:dict/b:list": container(each),
    }

    assert [anchors for anchors, *_ in growths(paths)] == [["log:dict/a:list"], ["log:dict/b:list"]]


@pytest.mark.parametrize(("left", "shape"), [(lambda run: 99 - run, Shape.PLATEAU), (lambda run: 99, Shape.GROWING)])
def test_objects_that_only_move_are_no_growth(left, shape):
    paths = {
        "done:list": container(each),
        "done:list/:bytes": items(each),
        "todo:list": container(left),
        "todo:list/:bytes": items(left),
    }

    assert growths(paths) == [(["done:list"], shape, "entries", 4008)]


def test_one_large_fall_elsewhere_does_not_cancel_a_leak():
    paths = {
        "rows:list": container(each),
        "rows:list/:bytes": items(each),
        "old:list": container(lambda run: 1),
        "old:list/:bytes": items(lambda run: 1000 * (run < 6)),
    }

    assert growths(paths) == [(["rows:list"], Shape.GROWING, "entries", 4008)]


def test_plumbing_is_never_the_users_leak():
    assert growths({"kernel:list": container(each)}, is_users=False, is_plumbing=True) == []


@pytest.mark.parametrize(("is_users", "shapes"), [(True, [Shape.DOUBTFUL]), (False, [])])
def test_one_small_late_step_leaves_doubt_only_in_the_users_container(is_users, shapes):
    assert [
        shape for _, shape, *_ in growths({"cache:dict": container(lambda run: run > 9)}, is_users=is_users)
    ] == shapes
