"""A function's variables are read as `locals()` would give them, without a copy."""

import inspect
import sys
import weakref

from leakmagic.runtime.frames import local_variables


class Thing:
    pass


def test_each_kind_of_variable_is_read():
    free = 1

    def function(argument, shared, *rest):
        cell, deleted, deleted_cell = 2, 3, 4
        closure = lambda: (shared, cell, free, deleted_cell)  # noqa: E731, F821
        a_cell = closure.__closure__[0]
        del deleted, deleted_cell
        return local_variables(sys._getframe()), dict(locals())

    found, expected = function(None, 5, 6)

    assert found == expected
    assert set(found) == {"argument", "shared", "rest", "cell", "free", "closure", "a_cell"}


def test_frame_is_read_before_it_starts_after_it_returns_and_once_cleared():
    def function(argument):
        local = 2
        return inspect.currentframe(), lambda: (argument, local)

    def generator(argument):
        yield lambda: argument

    frame, unstarted = function(1)[0], generator(1)

    assert local_variables(unstarted.gi_frame) == {"argument": 1}
    assert local_variables(frame) == {"argument": 1, "local": 2}
    frame.clear()
    assert local_variables(frame) == {}


def test_reading_keeps_nothing_and_leaves_locals_alone():
    def function():
        config = locals()
        thing = Thing()
        probe = weakref.ref(thing)
        local_variables(sys._getframe())
        del thing
        return config, probe()

    assert function() == ({}, None)
