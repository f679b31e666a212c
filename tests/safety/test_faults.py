"""A failure in our own code costs one detail, is never the cell's error, and leaves nothing behind."""

import gc
import sys

import pytest
from support import run_script

import leakmagic


def fail(*args, **kwargs):
    raise ZeroDivisionError("planted")


@pytest.mark.parametrize(
    ("broken", "verdict", "path", "has_line", "lost"),
    [
        ("blame.trace.Tracer._on_line", "leak", "kept[-1]", False, "the storing line"),
        ("blame.trace.Tracer._start_frame", "leak", "kept[-1]", False, "the storing line"),
        ("blame.lines._holder_probes", "leak", "kept[-1]", False, "the storing line"),
        ("explain.findings.describe_holder", "leak", "", True, "what holds some of the growth"),
        ("explain.findings.join", "leak", "kept[-1]", True, "which findings have one cause"),
        ("engine.holders.limit_by_type", "leak", "kept[-1]", True, "the limits of containers"),
        ("detect.evidence.balance", "inconclusive", None, None, "the rest of the check"),
        ("heap.snapshot.frame_roots", "inconclusive", None, None, "the rest of the check"),
    ],
)
def test_failure_of_ours_loses_only_its_detail(monkeypatch, broken, verdict, path, has_line, lost):
    monkeypatch.setattr(f"leakmagic.{broken}", fail)
    kept, before = [], (sys.gettrace(), gc.callbacks[:], gc.get_debug(), gc.isenabled())

    report = leakmagic.check(lambda: kept.append(bytes(4000)), runs=5)

    assert (report.verdict, len(kept)) == (verdict, 7)
    assert [(one.path, bool(one.cell_line)) for one in report.findings] == [(path, has_line)] * (path is not None)
    assert f"Not measured, since leakmagic itself failed, with ZeroDivisionError: planted: {lost}." in str(report)
    assert (sys.gettrace(), gc.callbacks, gc.get_debug(), gc.isenabled()) == before


@pytest.mark.parametrize(
    "where", ["heap.snapshot._count_shared_buffers_once", "explain.named._draw", "heap.snapshot.referents"]
)
def test_interrupt_during_a_look_pins_nothing(tmp_path, where):
    module, name = where.rsplit(".", 1)
    source = f"""
        import ctypes, gc, importlib, weakref, leakmagic
        class Item: pass
        def interrupt(*held): raise KeyboardInterrupt
        setattr(importlib.import_module("leakmagic.{module}"), {name!r}, interrupt)
        items = [Item() for _ in range(1000)]
        lost = Item(); ctypes.pythonapi.Py_IncRef(ctypes.py_object(lost))
        probes, address = list(map(weakref.ref, [*items, lost])), id(lost)
        del lost
        gc.disable()
        try:
            leakmagic.check(lambda: items.append(Item()), runs=5)
        except KeyboardInterrupt as error:
            saved = error
        del items; ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))
        print(type(saved).__name__, sum(probe() is not None for probe in probes))
    """

    assert run_script(tmp_path, source) == "KeyboardInterrupt 0\n"


def test_reading_another_threads_locals_neither_keeps_nor_clears_them(tmp_path):
    source = """
        import queue, threading, weakref, leakmagic
        class Item: pass
        orders, answers = queue.Queue(), queue.Queue()
        def plain():
            item = Item(); probe = weakref.ref(item)
            orders.get()
            del item
            answers.put(probe() is None)
        def with_locals():
            number = 7; mine = locals()
            orders.get()
            answers.put(mine["number"] == 7)
        def traced():
            def hook(frame, event, argument):
                if frame.f_code.co_name == "inner" and event == "return": orders.get()
            def inner(): nonlocal number; number = 7
            number = 0
            __import__("sys").setprofile(hook); inner()
            answers.put(number == 7)
        for work in (plain, with_locals, traced): threading.Thread(target=work).start()
        leakmagic.check(lambda: None, runs=3)
        for _ in range(3): orders.put(None)
        print([answers.get(timeout=60) for _ in range(3)])
    """

    assert run_script(tmp_path, source) == "[True, True, True]\n"


def test_list_with_empty_slots_can_be_looked_at(tmp_path):
    """C code makes them so, and the XML parser keeps one. Reading such a slot from Python crashes."""
    source = """
        import ctypes, leakmagic
        ctypes.pythonapi.PyList_New.restype = ctypes.py_object
        named, lost, keeper = (ctypes.pythonapi.PyList_New(ctypes.c_ssize_t(5)) for _ in range(3))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(lost)); del lost
        keeper.append([])
        def step(): named.append(bytes(4000)), keeper[5].append(bytes(2000))
        print([finding.path[:5] for finding in leakmagic.check(step, runs=6).findings])
    """

    assert run_script(tmp_path, source) == "['named', 'keepe']\n"
