"""The line tracer, on plain functions and with a clock that the test moves."""

import json
import sys
import threading
from types import SimpleNamespace

import pytest

from leakmagic.blame.listeners import ProbeListener, VisitListener
from leakmagic.blame.steps import DisplacedListener
from leakmagic.blame.trace import Listener, Tracer
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import Faults

STILL = Clock(float, float)


def store(kept):
    kept.append(json.dumps(None))


def step(kept):
    store(kept)
    store(kept)


def is_step(frame):
    return frame.f_code is step.__code__


class Costly(Listener):
    """Takes more than a level's budget at each line of the function that it is given next."""

    def __init__(self, *names):
        self.names, self.seconds, self.seen = list(names), 0.0, []
        self.clock = Clock(float, lambda: self.seconds)

    def on_event(self, tracer, frame, event, argument, level):
        if event == "line":
            self.seen.append(frame.f_code.co_name)
            if self.names[:1] == self.seen[-1:]:
                self.names.pop(0)
                self.seconds += 100


def test_probe_is_told_the_stack_of_each_change():
    kept, sites, before = [], [], sys.gettrace()
    probe = SimpleNamespace(read=kept.__len__, note=lambda site, before, after: sites.append(site))

    with Tracer(is_step, Faults(), STILL, [ProbeListener([probe])]):
        store(kept)  # outside the top frame
        step(kept)

    assert [site.top.line - step.__code__.co_firstlineno for site in sites] == [1, 2]
    assert [[spot.code for spot in site.calls] for site in sites] == [[store.__code__]] * 2
    assert sys.gettrace() is before


@pytest.mark.parametrize(
    ("costly", "seen", "has_given_up"),
    [
        (["dumps"], ["step", "store", "dumps", "step", "store"], False),
        (["step", "store"], ["step", "store", "step"], False),
        (["step", "store", "step"], ["step", "store", "step"], True),
    ],
)
def test_it_drops_libraries_and_then_the_users_functions_as_its_time_runs_out(costly, seen, has_given_up):
    listener = Costly(*costly)
    tracer = Tracer(is_step, Faults(), listener.clock, [listener])

    with tracer:
        step([])

    assert (listener.seen, tracer.has_given_up) == (seen, has_given_up)


def test_in_mid_run_it_leaves_by_itself_and_resumes_what_it_displaced():
    events, resumed, before = [], [], sys.gettrace()
    displaced = SimpleNamespace(on_traced=lambda frame, event: events.append(event), resume=lambda: resumed.append(1))
    listener = Costly("step", "store")
    tracer = Tracer(is_step, Faults(), listener.clock, [listener, DisplacedListener(displaced)], is_mid_run=True)

    tracer.__enter__()
    step([])

    assert (sys.gettrace(), tracer.has_given_up, resumed) == (before, True, [1])
    assert {"call", "line"} <= set(events)


def test_it_can_be_made_and_stopped_on_another_thread():
    made, visits, before = [], VisitListener(), sys.gettrace()

    def elsewhere(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    elsewhere(lambda: made.append(Tracer(is_step, Faults(), STILL, [visits], is_mid_run=True)))
    made[0].__enter__()
    step([])
    elsewhere(made[0].stop)
    step([])

    assert sys.gettrace() is before
    assert [
        visit.count for visit in visits.visits if visit.site.calls and visit.site.calls[-1].code is store.__code__
    ] == [1, 1]


def test_listener_that_fails_costs_only_the_detail():
    kept, faults, listener = [], Faults(), Listener()
    listener.on_line_end = lambda *arguments: 1 / 0

    with Tracer(is_step, faults, STILL, [listener], detail="the detail"):
        step(kept)

    assert (len(kept), list(faults.causes)) == (2, ["the detail"])
