"""A script or a module as the code under test, run as `python` would run it."""

import builtins
import os
import pkgutil
import runpy
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder, SourceFileLoader, SourcelessFileLoader
from itertools import takewhile
from types import CodeType, ModuleType, TracebackType
from typing import Any

from leakmagic.heap.roots import variables
from leakmagic.runtime.origin import is_our_code
from leakmagic.runtime.thread_state import execute_as_outermost
from leakmagic.steps.target import Target


class MissingScriptError(Exception):
    """There is nothing to run by that name."""


class Script:
    """Becomes this process's `__main__`, for good."""

    def __init__(self, command: Sequence[str], is_module: bool) -> None:
        self._command, self._is_module = command, is_module
        self._module = ModuleType("__main__")
        self._code: CodeType | None = None
        namespace = vars(self._module)
        namespace.update(__builtins__=builtins, __cached__=None)
        if sys.version_info < (3, 14):
            namespace["__annotations__"] = {}
        self.target = Target(
            "script", lambda: variables(namespace), [namespace], lambda frame: frame.f_code is self._code
        )

    def load(self) -> None:
        """Finds and compiles it. For a module that imports the packages above it, whose errors pass through."""
        name, *arguments = self._command
        path = os.path.join(os.getcwd(), name)
        sys.modules["__main__"] = self._module
        sys.argv = ["-m" if self._is_module else name, *arguments]
        # pdb and trace rely on these two functions of runpy, whose public ones give up `__main__` when they return.
        if self._is_module:
            _search_first(os.getcwd())
            self._adopt(*runpy._get_module_details(name, MissingScriptError))  # type: ignore[attr-defined]
            sys.argv[0] = self._module.__file__ or name
        elif pkgutil.get_importer(path):  # a folder or a zip
            _search_first(path, is_required=True)
            self._adopt(*runpy._get_main_module_details(MissingScriptError))  # type: ignore[attr-defined]
        else:
            _search_first(os.path.dirname(os.path.realpath(path)))
            self._load_file(path)

    def _adopt(self, name: str, spec: Any, code: CodeType) -> None:
        vars(self._module).update(
            __file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader, __package__=spec.parent, __spec__=spec
        )
        self._code = code

    def _load_file(self, path: str) -> None:
        loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
        vars(self._module).update(__file__=path, __loader__=loader)
        try:
            if isinstance(loader, SourcelessFileLoader):
                self._code = loader.get_code("__main__")
            else:
                self._code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
        except OSError as error:
            raise MissingScriptError(f"cannot open {path!r}: {error.strerror}") from None

    def run(self, prepared: Callable[[CodeType], CodeType]) -> None:
        """To the end of its last thread. The exception that ends it is shown at once, and raised then."""
        assert self._code
        self._code = prepared(self._code)
        try:
            execute_as_outermost(self._code, vars(self._module))
        except BaseException as error:
            show_ending(error)
            raise
        finally:
            # As multiprocessing does. Joining them ourselves would wait for ever on an executor that was left open.
            threading._shutdown()  # type: ignore[attr-defined]


def _search_first(folder: str, is_required: bool = False) -> None:
    """A module there goes before one of the same name that is imported only because we are."""
    if not is_required and (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        return
    sys.path.insert(0, folder)
    ours = list(takewhile(lambda name: name not in ("site", "__main__"), reversed(sys.modules.copy())))
    hidden = {name for name in ours if "." not in name and name != "leakmagic" and _is_found_in(folder, name)}
    for name in ours:
        if name.partition(".")[0] in hidden:
            del sys.modules[name]


def _is_found_in(folder: str, name: str) -> bool:
    spec = PathFinder.find_spec(name, [folder])
    is_another = spec and spec.origin and spec.origin != getattr(sys.modules[name], "__file__", None)
    return bool(is_another) and not (BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name))


def show_ending(error: BaseException) -> None:
    """Prints what Python would for an exception that nothing caught, less our frames. Python will not repeat it."""
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            with suppress(Exception):  # the script may have closed it
                print(error.code, file=sys.stderr or sys.__stderr__)
            error.code = 1
        return
    error.__traceback__ = _without_our_frames(error.__traceback__)
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except Exception as failure:
        sys.__excepthook__(type(failure), failure, _without_our_frames(failure.__traceback__))
    hook = sys.excepthook

    def unless_shown(cls: type[BaseException], last: BaseException, traceback: TracebackType | None) -> None:
        sys.excepthook = hook
        if last is not error:
            hook(cls, last, traceback)

    sys.excepthook = unless_shown


def _without_our_frames(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry:
        if not is_our_code(entry.tb_frame.f_code):
            entries.append(entry)
        entry = entry.tb_next
    for kept in reversed(entries):
        kept.tb_next, entry = entry, kept
    return entry
