"""Puts the simulated clock and the report invariants into leakmagic, if and when this process imports it.

Every process of a test runs this, so it and the two instruments import only modules that are built into Python.
PYTEST_DONT_REWRITE, or pytest warns of a plugin that was imported before it started.
"""

import sys

import report_invariants
import simulated_clock
from disguise import as_library_code

_waiting = {
    "leakmagic.runtime.clock": simulated_clock.install,
    "leakmagic.heap.snapshot": simulated_clock.charge_for_snapshots,
    "leakmagic.report": report_invariants.install,
}


class _Finder:
    """Lets the other finders find a module that we wait for, and instruments it once it has been executed."""

    @staticmethod
    @as_library_code
    def find_spec(name, path=None, target=None):
        if name not in _waiting:
            return None
        others = [finder for finder in sys.meta_path if finder is not _Finder and hasattr(finder, "find_spec")]
        for finder in others:
            if spec := finder.find_spec(name, path, target):
                spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader:
    def __init__(self, loader):
        self._loader = loader

    def create_module(self, spec):
        return self._loader.create_module(spec)

    def exec_module(self, module):
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _instrument(module)


def _instrument(module):
    _waiting.pop(module.__name__)(module)
    if not _waiting and _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)


def install():
    """Instrument the modules that are imported already, and wait for the others. A second call does no harm."""
    for name in _waiting.keys() & sys.modules.keys():
        _instrument(sys.modules[name])
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)
    if _waiting:
        sys.meta_path.insert(0, _Finder)


def pytest_configure():
    """pytest puts a finder of its own before ours, so a pytest that a test starts loads this module as a plugin."""
    install()
