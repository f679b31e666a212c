"""No snapshot reads a graph that another thread's backward pass may be freeing, or holds what that thread is using."""

import sys
import threading
from contextlib import contextmanager

import pytest
from support import needs_torch, wait_until

import leakmagic
from leakmagic import libraries
from leakmagic.features.inspector.views import Inspector
from leakmagic.heap import stillness
from leakmagic.heap.handle import Handle
from leakmagic.heap.reader import Reader
from leakmagic.heap.snapshot import Heap
from leakmagic.runtime import other_threads
from leakmagic.runtime.faults import Faults


def during_a_snapshot(use):
    return Heap(Reader(libraries.loaded, Faults())).look(list, lambda snapshot: use(), room=2**40)


def inspect_variables():
    return Inspector(lambda filename: None, {"kept": []}, libraries.loaded, lambda: 2**40).look(Handle())


@contextmanager
def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield thread
    finally:
        thread.join()


def names_running_on(thread):
    frame, names = sys._current_frames().get(thread.ident), []
    while frame:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return names


@contextmanager
def backward_under_way():
    import torch

    has_begun, may_end, weight = threading.Event(), threading.Event(), torch.ones(3, requires_grad=True)
    weight.register_hook(lambda gradient: has_begun.set() or (may_end.wait() and None))
    with in_a_thread(weight.exp().sum().backward):
        has_begun.wait()
        try:
            yield
        finally:
            may_end.set()


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr(stillness, "_PATIENCE_SECONDS", 0)


@pytest.fixture
def _patient(monkeypatch):
    monkeypatch.setattr(other_threads, "_LONGEST_WAIT_SECONDS", 10_000)


@needs_torch
def test_panel_says_that_the_kernel_is_busy_during_a_backward_pass():
    with backward_under_way():
        busy = inspect_variables()

    assert "the kernel is busy: another thread is running backward()" in busy.notes[0]
    assert [row.reference for row in inspect_variables().contents.rows] == ["kept"]


def test_panel_says_so_while_a_cell_runs(shell):
    views = []
    shell.user_ns["click"] = lambda: views.append(inspect_variables())

    shell.run_cell("import threading\nthread = threading.Thread(target=click); thread.start(); thread.join()")
    shell.run_cell("click()")

    assert "the kernel is busy: a cell is running" in views[0].notes[0]
    assert (views[1].notes, views[1].contents.total) == ([], 1)


@needs_torch
@pytest.mark.usefixtures("_impatient")
def test_leakwhy_and_a_check_name_a_backward_pass_that_does_not_end(shell, capsys):
    with backward_under_way():
        shell.run_cell("%leakwhy")
        report = leakmagic.check(lambda: None)

    assert "the kernel is busy: another thread is running backward()" in capsys.readouterr().err
    assert report.verdict == "inconclusive"
    assert "another thread is running backward()" in str(report)
    assert "itself failed" not in str(report)


@needs_torch
def test_backward_pass_that_starts_during_a_snapshot_waits_for_its_end(monkeypatch):
    import torch

    monkeypatch.setattr(other_threads, "_LONGEST_WAIT_SECONDS", 0)  # as for a thread that we could not stop
    weight, engine = torch.ones(3, requires_grad=True), torch.autograd.Variable._execution_engine
    thread = threading.Thread(target=weight.exp().sum().backward)

    def start_a_pass():
        thread.start()
        wait_until(lambda: "__get__" in names_running_on(thread) or not thread.is_alive())
        return weight.grad

    assert during_a_snapshot(start_a_pass) is None
    thread.join()
    assert weight.grad is not None
    assert vars(torch.autograd.Variable)["_execution_engine"] is engine


def test_second_snapshot_at_the_same_time_is_refused():
    with pytest.raises(stillness.BusyError, match="taking a snapshot"):
        during_a_snapshot(lambda: during_a_snapshot(list))

    assert during_a_snapshot(list) == []


@pytest.mark.versions
@pytest.mark.usefixtures("_patient")
@pytest.mark.parametrize("is_traced", [False, True])
def test_thread_that_wakes_during_a_snapshot_waits_and_keeps_its_tools(is_traced):
    asleep, events, lines = threading.Lock(), [], []

    def tracer(frame, event, argument):
        lines.extend([frame.f_lineno] * (event == "line" and frame.f_code is sleeper.__code__))
        return tracer

    def sleeper():
        asleep.acquire()
        events.append("went on")
        events.append((sys.gettrace(), sys.getprofile()))

    def work():
        sys.settrace(tracer if is_traced else None)
        sleeper()

    def wake():
        asleep.release()
        wait_until(lambda: "_wait" in names_running_on(thread) or not thread.is_alive())
        events.append("snapshot ends")

    asleep.acquire()
    with in_a_thread(work) as thread:
        wait_until(lambda: names_running_on(thread)[:1] == ["sleeper"] and len(lines) == is_traced)
        during_a_snapshot(wake)

    assert events == ["snapshot ends", "went on", (tracer if is_traced else None, None)]
    assert len(lines) == 3 * is_traced
