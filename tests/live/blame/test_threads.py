"""Stores that other threads make, and threads that pile up."""

import pytest
from support import run_script

SETUP = """
import concurrent.futures, logging, logging.handlers, queue, threading
pool = concurrent.futures.ThreadPoolExecutor(1)
class Service:
    def __init__(self): self.seen, self.log = [], b""
    def handle(self):
        rows = self.seen
        size = len(rows)
        rows.append(bytes(9000))
    def note(self):
        self.log = self.log + bytes(9000)
service = Service()
"""


@pytest.mark.parametrize(
    ("cell", "store"),
    [
        pytest.param("pool.submit(service.handle).result()", "rows.append(bytes(9000))", marks=pytest.mark.mechanism),
        ("pool.submit(service.note).result()", "self.log = self.log + bytes(9000)"),
        ("thread = threading.Thread(target=service.handle); thread.start(); thread.join()", "rows.append(bytes(9000))"),
        pytest.param("service.seen.append(pool.submit(bytes, 9000).result())", None, marks=pytest.mark.mechanism),
    ],
)
def test_store_on_another_thread_gets_its_own_line(kernel, cell, store):
    kernel.ok(SETUP)

    (finding,) = kernel.check(f"x = 1\n{cell}", "-n 9").findings

    assert (finding.cell_line.line, finding.source_line and finding.source_line.code) == (3, store)
    left = "print(pool.submit(sys.gettrace).result(), sys.gettrace(), threading.gettrace())"
    assert kernel.ok(f"import sys; {left}").stdout == "None None None\n"


def test_thread_that_was_traced_keeps_nothing_alive(kernel):
    kernel.ok(
        SETUP
        + """
import weakref
orders, answers = queue.Queue(), queue.Queue()
def work():
    item = Service(); probe = weakref.ref(item)
    while orders.get():
        service.handle(); answers.put(True)
    del item
    answers.put(probe() is None)
threading.Thread(target=work).start()
"""
    )

    report = kernel.check("orders.put(True); answers.get();", "-n 9")

    assert report.findings[0].source_line.code == "rows.append(bytes(9000))"
    assert kernel.ok("orders.put(False); print(answers.get())").stdout == "True\n"


def test_threads_that_come_and_go_while_they_are_reached(tmp_path):
    source = """
        import sys, threading, leakmagic
        sys.setswitchinterval(1e-5)
        is_over, kept = threading.Event(), []
        def churn():
            while not is_over.is_set():
                thread = threading.Thread(target=sum, args=[range(200)]); thread.start(); thread.join()
        threads = [threading.Thread(target=churn) for _ in range(2)]
        for thread in threads: thread.start()
        from leakmagic.runtime.tracing import trace_all_threads
        def hook(frame, event, argument):
            sys.settrace(None)
            kept.append(threading.get_ident())
        while len(kept) < 500:
            trace_all_threads(hook); threading.Event().wait(1e-4); trace_all_threads(None)
        is_over.set()
        print(threading.get_ident() in kept)
    """

    assert run_script(tmp_path, source) == "False\n"


def test_thread_that_a_loggers_handler_owns_is_one_finding_at_the_logger(kernel):
    kernel.ok(
        SETUP
        + """
class Background(logging.handlers.QueueHandler):
    def __init__(self):
        super().__init__(queue.Queue())
        self.listener = logging.handlers.QueueListener(self.queue, logging.FileHandler("log.txt"))
        self.listener.start()
    def close(self):
        self.listener.stop(); self.listener.handlers[0].close(); super().close()
logger = logging.getLogger("app")
"""
    )

    healthy = kernel.check("logger.addHandler(handler := Background())\nlogger.removeHandler(handler); handler.close()")
    report = kernel.check("logger.addHandler(Background())", "-n 12")

    assert [one.summary for one in report.findings] == [
        "logger.handlers keeps one Background each run, with a thread that is still running"
    ], report
    assert "1 thread" in str(report).splitlines()[0]
    assert healthy.verdict == "clean", healthy
