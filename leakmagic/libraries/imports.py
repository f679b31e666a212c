"""Tells when a module's import has finished, without importing it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatch:
    """Calls back when a module has been imported. It sits in `sys.meta_path`, and lets the other finders find."""

    def __init__(self) -> None:
        self._awaited: dict[str, Callable[[], None]] = {}
        self._asking: set[str] = set()

    def when_imported(self, name: str, then: Callable[[], None]) -> None:
        """Call `then` after the module is imported, or now if it already is. `then` must not raise."""
        if sys.modules.get(name) is not None:
            then()
            return
        self._awaited[name] = then
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def close(self) -> None:
        self._awaited.clear()
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._awaited or name in self._asking:
            return None
        self._asking.add(name)  # another finder may ask all the others too
        try:
            finders = [finder for finder in sys.meta_path[:] if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._asking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self._note)  # type: ignore[assignment]
        return spec

    def _note(self, name: str) -> None:
        if then := self._awaited.pop(name, None):
            then()


class _Loader:
    """Stands in for a spec's loader until the module's code is about to run."""

    def __init__(self, spec: ModuleSpec, note: Callable[[str], None]) -> None:
        self._name, self._note = spec.name, note
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        if module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._note(self._name)
