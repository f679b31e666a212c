"""Keeps a check from setting off the weak spots of libraries, for as long as it runs."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial, update_wrapper
from types import SimpleNamespace
from typing import Any

import psutil
from numpy import ndarray

from leakmagic.libraries.imports import ImportWatch
from leakmagic.runtime.classes import attributes, members
from leakmagic.runtime.faults import Tolerating
from leakmagic.runtime.interpreter import replace_member

_OPEN, _OS = io.open, SimpleNamespace(**vars(os))
_PSUTIL = [attributes(module) for name, module in sys.modules.copy().items() if name.split(".")[0] == psutil.__name__]


class _BoundAtLookUp:
    """Stands for `ndarray.resize`, which refuses an array that has one reference too many.

    Before Python 3.12, a trace or profile function makes each call of a C method bind its object first, which is that
    reference. Any other kind of descriptor binds the object in place of the call's own reference.
    """

    def __init__(self, method: Any) -> None:
        self._method, self._unbound = method, update_wrapper(partial(method), method)

    def __get__(self, instance: object, cls: type | None = None) -> Any:
        if instance is not None:
            return self._method.__get__(instance)
        return self._unbound if sys.gettrace() or sys.getprofile() else self._method


@contextmanager
def _arrays_resizable() -> Iterator[None]:
    method = members(ndarray)["resize"]
    if sys.version_info >= (3, 12):
        yield
        return
    try:
        replace_member(ndarray, "resize", _BoundAtLookUp(method))
        yield
    finally:
        replace_member(ndarray, "resize", method)


@contextmanager
def _psutil_unmocked() -> Iterator[None]:
    """Give psutil its own `open` and `os`, or the job's mocks of those would get our readings of /proc."""
    with ExitStack() as stack:
        for names in _PSUTIL:
            stack.callback(names.pop, "open", None)
            names["open"] = _OPEN
            if names.get("os") is os:
                stack.callback(names.update, os=os)
                names["os"] = _OS
        yield


def _import_what_torch_defers() -> None:
    """torch's profiler keeps a pointer to the freed name of a module that is imported while it records stacks.

    torch 2.13 imports one at its first optimizer step. Our work reuses that memory, and the profile is then unreadable.
    """
    with Tolerating(Exception):
        attributes(sys.modules.get("torch.autograd.profiler"))["_maybe_cupti_monitor"]()


@contextmanager
def safeguards() -> Iterator[None]:
    with _arrays_resizable(), _psutil_unmocked(), closing(ImportWatch()) as imports:
        imports.when_imported("torch", _import_what_torch_defers)
        yield
