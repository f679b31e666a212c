"""Our work runs on another thread, while the caller's waits."""

import _thread
import contextvars
import gc
import os
import sys
import threading

import psutil
import pytest
from support import run_script

from leakmagic.runtime.frames import Locals, own_stack
from leakmagic.runtime.own_thread import in_own_thread, job_thread

needs_signals = pytest.mark.skipif(os.name != "posix", reason="needs pthread_kill")


def test_work_is_on_another_thread_and_sees_the_callers_frames_and_context():
    variable, local = contextvars.ContextVar("variable"), ["mine"]
    variable.set(7)
    code = sys._getframe().f_code

    def work():
        codes = [frame.f_code for frame in own_stack()]
        return (
            threading.get_ident(),
            job_thread(),
            variable.get(),
            code in codes,
            Locals(code, job_thread()).get("local"),
        )

    thread, *seen = in_own_thread(work)

    assert thread != threading.get_ident()
    assert seen == [threading.get_ident(), 7, True, local]


def test_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        in_own_thread(lambda: 1 / 0)


def test_no_finalizer_and_no_trace_function_runs_there():
    def collections():
        return sum(generation["collections"] for generation in gc.get_stats())

    def work():
        before, many = collections(), [[] for _ in range(20_000)]
        return collections() - before, len(many), sys.gettrace()

    previous, threshold = sys.gettrace(), gc.get_threshold()
    sys.settrace(lambda *event: None)
    try:
        assert in_own_thread(work) == (0, 20_000, None)
    finally:
        sys.settrace(previous)
    assert (gc.get_threshold(), work()[0] > 0) == (threshold, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells when a thread has ended")
def test_thread_is_gone_afterwards():
    for _ in range(50):
        thread, native = in_own_thread(lambda: (threading.current_thread().ident, threading.get_native_id()))

        assert native not in [running.id for running in psutil.Process().threads()]
        assert thread not in [running.ident for running in threading.enumerate()]


def test_with_no_thread_to_be_had_the_caller_does_the_work():
    usual = _thread.stack_size(1 << 50)
    try:
        assert in_own_thread(threading.get_ident) == threading.get_ident()
    finally:
        _thread.stack_size(usual)


def test_with_green_threads_the_caller_does_the_work(monkeypatch):
    monkeypatch.setattr(_thread, "start_new_thread", lambda *arguments: pytest.fail("as gevent's, it starts no thread"))

    assert in_own_thread(threading.get_ident) == threading.get_ident()


@needs_signals
@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ("TimeoutError,", "TimeoutError finished ended"),
        ("TimeoutError, TimeoutError", "TimeoutError finished ended"),
        ("KeyboardInterrupt,", "KeyboardInterrupt ended"),
        ("TimeoutError, KeyboardInterrupt", "KeyboardInterrupt ended"),
    ],
)
def test_signal_reaches_the_caller_only_once_the_work_has_ended(tmp_path, errors, expected):
    """Stop ends the work too. What another handler raises does not, so that following can go on."""
    source = f"""
        import signal, sys, threading, time
        from leakmagic.runtime.own_thread import in_own_thread
        errors, events, main = [{errors}], [], threading.get_ident()
        finishes = KeyboardInterrupt not in errors

        def handler(*arguments):
            raise errors.pop(0)

        def wait_for_the_caller_to_wait():
            while sys._current_frames()[main].f_code.co_name != "_wait_briefly":
                time.sleep(0.001)

        def work():
            try:
                while left := len(errors):
                    wait_for_the_caller_to_wait()
                    signal.pthread_kill(main, signal.SIGUSR1)
                    while len(errors) == left:
                        time.sleep(0.001)
                while not finishes:
                    pass
                events.append("finished")
            finally:
                events.append("ended")

        signal.signal(signal.SIGUSR1, handler)
        try:
            in_own_thread(work)
        except BaseException as error:
            print(type(error).__name__, *events)
    """

    assert run_script(tmp_path, source) == expected + "\n"
