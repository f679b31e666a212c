"""Puts the job's signal handlers off while the job's thread runs our code, as a call of a C function does.

A handler's exception could otherwise come at any of our instructions, and be swallowed there or leave our work half
done. Python runs handlers only on the thread that it has noted as the main one, so for that time we blank the note.
"""

import ctypes
from collections.abc import Callable
from functools import wraps
from threading import get_ident
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_SEARCHED_WORDS = 256
_run_pending = ctypes.PYFUNCTYPE(ctypes.c_int)(("Py_MakePendingCalls", ctypes.pythonapi))


def _find_note() -> ctypes.c_ulong:
    """Return `_PyRuntime.main_thread`. If it is not found, as when another thread imports us, return a stand-in."""
    if not hasattr(ctypes.pythonapi, "_PyRuntime") or not hasattr(ctypes.pythonapi, "_PyOS_IsMainThread"):
        return ctypes.c_ulong(1)
    words, thread = (ctypes.c_ulong * _SEARCHED_WORDS).in_dll(ctypes.pythonapi, "_PyRuntime"), get_ident()
    is_main = ctypes.pythonapi._PyOS_IsMainThread
    if is_main() and thread in words[:]:
        note = ctypes.c_ulong.from_buffer(words, words[:].index(thread) * ctypes.sizeof(ctypes.c_ulong))
        try:
            note.value = 0
            if not is_main():
                return note
        finally:
            note.value = thread
    return ctypes.c_ulong(1)


_main_thread = _find_note()
_deferring = 0
"""The main thread, while its handlers are put off."""


def signals_deferred(function: F) -> F:
    """Decorate a function that the job's code calls. Handlers run when it returns, and their exceptions pass out."""

    @wraps(function)
    def call(*arguments: object) -> Any:
        global _deferring
        if (thread := get_ident()) != _main_thread.value:
            return function(*arguments)
        try:
            _deferring, _main_thread.value = thread, 0
            return function(*arguments)
        finally:
            _deferring, _main_thread.value = 0, thread
            _run_pending()

    return cast(F, call)


def run_deferred_handlers() -> None:
    """Let the handlers run now, at a point that is prepared for their exceptions."""
    global _deferring
    if (thread := get_ident()) == _deferring:
        try:
            _deferring, _main_thread.value = 0, thread
            ctypes.pythonapi.PyErr_CheckSignals()
        finally:
            _deferring, _main_thread.value = thread, 0
