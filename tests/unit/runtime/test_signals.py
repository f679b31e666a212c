"""The job's signal handlers wait for our code, and their exceptions are told from ours."""

import ctypes
import functools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from leakmagic.runtime.faults import Faults, Tolerating
from leakmagic.runtime.own_thread import in_own_thread
from leakmagic.runtime.pause import while_paused
from leakmagic.runtime.signals import signals_deferred

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGUSR1")


@pytest.fixture
def handle():
    usual = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, usual)


def fail(*arguments):
    raise OSError("the job's")


def fail_without_arguments(number, frame):
    del number, frame
    raise OSError("the job's")


class Failing:
    def __call__(self, number, frame):
        raise OSError("the job's")


def test_handler_runs_once_our_function_has_returned(handle):
    events = []
    handle(lambda *_: events.append("handler") or fail())

    @signals_deferred
    def ours():
        signal.raise_signal(signal.SIGUSR1)
        signals_deferred(events.append)("nested")
        events.append("ours")

    with pytest.raises(OSError, match="the job's"):
        ours()
    assert events == ["nested", "ours", "handler"]
    handle(signal.SIG_IGN)  # only the main thread may do this


def test_work_goes_on_after_a_signal_that_came_while_we_waited_for_our_thread(handle):
    has_run, events = threading.Event(), []
    handle(lambda *_: has_run.set() or fail())

    def work():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return has_run.wait()

    with pytest.raises(OSError, match="the job's"):
        signals_deferred(while_paused)(lambda: events.append(in_own_thread(work)))
    assert events == [True]


def test_stop_reaches_the_job_as_its_handler_raised_it(handle):
    preempted = type("Preempted", (KeyboardInterrupt,), {})

    def stop(*arguments):
        raise preempted("SIGTERM")

    def work():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        while True:
            pass

    handle(stop)
    with pytest.raises(preempted, match="SIGTERM"):
        in_own_thread(work)


@pytest.mark.parametrize("name", ["ITIMER_REAL", "ITIMER_VIRTUAL", "ITIMER_PROF"])
def test_timer_stands_still_during_a_pause_and_gains_nothing(name):
    timer = getattr(signal, name)
    signal.setitimer(timer, 55)
    try:
        during = [while_paused(lambda: signal.getitimer(timer)[0]) for _ in range(1000)]
    finally:
        left = signal.setitimer(timer, 0)[0]

    assert min(during) > 1000
    assert 0 < left < 55.1


@pytest.mark.parametrize("guard", [lambda: Faults().losing("a detail"), lambda: Tolerating(OSError)])
@pytest.mark.parametrize("handler", [fail, fail_without_arguments, functools.partial(fail, "more"), Failing()])
def test_handlers_exception_passes_where_the_same_error_of_ours_does_not(handle, handler, guard):
    handle(handler)

    with guard():
        os.close(-1)
    with pytest.raises(OSError, match="the job's"), guard():
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("error", [TimeoutError, type("TookTooLongError", (Exception,), {"__module__": "__main__"})])
def test_exception_that_another_thread_sends_passes_too(error):
    def send():
        with Faults().losing("a detail"):
            thread = ctypes.c_ulong(threading.get_ident())
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(error))
            for _ in range(10_000):
                pass

    # On a new thread. One that has failed to start another has a twin in Python 3.11's list, which would get it.
    with ThreadPoolExecutor(1) as pool:
        assert type(pool.submit(send).exception()) is error
