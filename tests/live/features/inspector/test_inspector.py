"""The look at the live heap, and its widgets, without a browser."""

import ctypes
import gc
import re
import weakref

import ipywidgets as widgets
import numpy as np
import pytest
from support import needs_torch

from leakmagic import libraries
from leakmagic.features.inspector.drilldown import DrillDown
from leakmagic.features.inspector.pages import PAGE, Order, Query
from leakmagic.features.inspector.views import Inspector
from leakmagic.heap.handle import Handle, handles_along
from leakmagic.heap.reader import Reader
from leakmagic.runtime.faults import Faults


class Thing:
    pass


class Space(dict):
    """A namespace, and a look at it."""

    def look(self, handle, **query):
        return Inspector(lambda filename: None, self, libraries.loaded, lambda: 2**40).look(handle, Query(**query))

    def handle(self, name, *references):
        sources = ["".join((name, *references[:count])) for count in range(len(references) + 1)]
        stops = [(text, eval(source, {}, self)) for text, source in zip((name, *references), sources, strict=True)]
        return handles_along(Reader(libraries.loaded, Faults()), stops)[-1]


def references(page):
    return [row.reference for row in page.rows]


@pytest.mark.mechanism
def test_walks_both_ways_and_keeps_nothing_alive():
    space = Space(kept=[Thing()], other=Thing())
    space["other"].favourite = space["alias"] = space["kept"][0]
    space["alias"].payload = bytes(5000)
    probe = weakref.ref(space["alias"])

    view = space.look(space.handle("kept", "[-1]"))

    assert sorted(references(view.referrers)) == ["alias", "kept[0]", "other.favourite"]
    assert [space.look(row.handle).name for row in view.referrers.rows] == ["alias", "kept", "other"]
    assert space.look(view.contents.rows[0].handle)[:2] == ("kept[-1].payload", "bytes, 5.04 kB")
    space.clear()
    assert probe() is None


@pytest.mark.parametrize("make", [Thing, lambda: bytearray(5000)])
@pytest.mark.mechanism
def test_object_at_a_reused_address_is_not_taken_for_the_freed_one(make):
    space = Space(rows=[make() for _ in range(1000)])
    old = {id(row): at for at, row in enumerate(space["rows"])}
    handles = [space.handle("rows", f"[{at}]") for at in range(1000)]
    space["rows"].clear()
    space["others"] = [make() for _ in range(1000)]
    reused = next(old[id(other)] for other in space["others"] if id(other) in old)

    view = space.look(handles[reused])

    assert (view.description, view.referrers.total) == ("", 0)
    assert ("has been freed" if make is Thing else "that object, or a new one") in " ".join(view.notes)


def test_object_that_moved_is_found_with_what_it_holds():
    space = Space(rows=[Thing()])
    space["rows"][0].items = [1]
    thing, items = space.handle("rows", "[0]"), space.handle("rows", "[0]", ".items")
    space["elsewhere"] = {"key": space["rows"].pop()}

    assert space.look(thing)[:2] == ("elsewhere['key']", "Thing")
    assert space.look(thing).notes[0] == "It is no longer at rows[0]."
    assert space.look(items)[:2] == ("elsewhere['key'].items", "list, 1 item")


def test_list_that_moved_and_what_replaced_it_are_both_offered():
    space = Space(rows=[1, 2])
    handle = space.handle("rows")
    space["old"], space["rows"] = space["rows"], [3]

    view = space.look(handle)

    assert "freed" not in " ".join(view.notes)
    assert [space.look(row.handle)[:2] for row in view.contents.rows] == [
        ("rows", "list, 1 item"),
        ("old", "list, 2 items"),
    ]


def test_every_entry_of_a_dict_is_listed_and_held_by_it():
    space = Space(table={"a": float("1.5"), "b": "x" * len("text"), "c": 7, "d": 7, (1, 2): b"x" * 999})
    gc.collect()  # which stops tracking such a dict

    rows = space.look(space.handle("table"), order=Order.POSITION).contents.rows

    assert [row.reference for row in rows] == ["['a']", "['b']", "['c']", "['d']", "[…]", "[…]"]
    for row in rows[::2]:
        assert space.look(row.handle).referrers.rows[0].handle.name == "table"


def test_contents_are_sorted_by_what_only_they_keep():
    shared = bytes(900_000)
    space = Space(box={"small": [bytes(10_000)], "sharing": (shared,), "many": [bytes(9000) for _ in range(50)]})
    space["box"]["bytes"], space["shared"] = bytes(100_000), shared
    handle = space.handle("box")

    rows = space.look(handle).contents.rows

    assert {row.reference: row.retained // 10_000 for row in rows} == {
        "['many']": 45,
        "['bytes']": 10,
        "['small']": 1,
        "['sharing']": 0,
    }
    assert [row.retained for row in rows] == sorted((row.retained for row in rows), reverse=True)
    assert references(space.look(handle, order=Order.TYPE).contents) == [
        "['bytes']",
        "['many']",
        "['small']",
        "['sharing']",
    ]
    assert references(space.look(Handle()).contents) == ["shared", "box"]


def test_every_one_of_many_neighbours_can_be_reached():
    space = Space(thing=Thing())
    space["table"] = {f"key{n}": [space["thing"]] for n in range(300)}
    table = space.handle("table")

    last = space.look(table, order=Order.POSITION, contents=10**6).contents

    assert (last.total, references(last)[-1]) == (300, "['key299']")
    assert references(space.look(table, text="KEY257").contents) == ["['key257']"]
    referrers = space.look(space.handle("thing"), referrers=300).referrers
    assert (referrers.total, references(referrers)) == (301, ["table['key299'][0]"])


def test_list_that_only_c_code_holds_is_found_again():
    lost = [bytes(5000)]
    handle, address = handles_along(Reader(libraries.loaded, Faults()), [("(unnamed list)", lost)])[0], id(lost)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(lost))
    del lost

    view = Space().look(handle)
    ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))

    assert (view.name, references(view.contents)) == ("(unnamed list)", ["[0]"])


def test_array_can_still_be_resized():
    space = Space(values=np.ones(5))
    handle = space.handle("values")

    assert space.look(handle).description == "ndarray float64[5]"
    assert weakref.getweakrefcount(space["values"]) == 0


@needs_torch
def test_layers_and_every_step_of_a_graph_are_alive():
    import torch

    space = Space(model=torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.Tanh()))
    space["out"] = space["model"](torch.ones(50, 100))

    layer = space.look(space.handle("model")).contents.rows[0]
    node = space.look(space.handle("out")).contents.rows[0]
    views = [space.look(row.handle) for row in space.look(node.handle).contents.rows]

    assert (layer.reference, space.look(layer.handle).contents.rows[0].reference) == ("[0]", ".weight")
    assert views
    assert all(view.description and view.referrers.rows[0].handle.name == "out.grad_fn" for view in views)
    assert weakref.getweakrefcount(space["out"]) == 0


def parts(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from parts(child)


@pytest.mark.mechanism
def test_widgets_page_go_back_and_refresh():
    space = Space(rows=[[n] for n in range(PAGE + 3)])
    drill = DrillDown(lambda handle, query: space.look(handle, **query._asdict()))
    drill.start_from([space.handle("rows")])
    drill.widget.selected_index = 0

    def press(text):
        next(one for one in parts(drill.widget) if isinstance(one, widgets.Button) and text in one.description).click()
        return re.sub("<.*?>", "", " ".join(one.value for one in parts(drill.widget) if isinstance(one, widgets.HTML)))

    assert "13 to 15 of 15" in press("Next")
    assert "rows[13]: list, 1 item" in press("[13]")
    assert "13 to 15 of 15" in press("Back")
    del space["rows"][2:]
    assert "rows: list, 2 items" in press("Refresh")
