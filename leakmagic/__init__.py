"""Find what leaks in a notebook cell: `%load_ext leakmagic`, then put `%%leakcheck` on the cell.

PYTEST_DONT_REWRITE, or pytest warns of a plugin that was imported before it started.
"""

import sys

if "free-threading" in sys.version:
    raise ImportError(
        "leakmagic does not work on a free-threaded Python: it reads other threads' objects, which is safe only under "
        "the GIL. Use a regular build of Python."
    )

# `python -m leakmagic` puts the working folder on the path, and a user's `json.py` there is not the one that we mean.
_path = sys.path
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__:
    sys.path = _path[1:]
try:
    from importlib import import_module
    from typing import TYPE_CHECKING, Any, cast

    from leakmagic.report import Finding, Renderer, Report, load, use_renderer
finally:
    sys.path = _path

__all__ = ["Finding", "LeakError", "Report", "assert_no_leaks", "check", "follow", "load"]

# Every pytest session imports this package, so what needs numpy or graphviz waits until it is asked for.
_LAZY = {
    "LeakError": "api",
    "assert_no_leaks": "api",
    "check": "api",
    "follow": "following",
}

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from leakmagic.frontends.api import LeakError, assert_no_leaks, check
    from leakmagic.frontends.following import follow
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module("leakmagic.render")  # now, and not while memory is measured or has run out
        return getattr(import_module(f"leakmagic.frontends.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


class _LazyRendering:
    """A report that was only loaded or unpickled can show itself too."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("leakmagic.render").Rendering, name)


use_renderer(cast(Renderer, _LazyRendering()))


def load_ipython_extension(shell: "InteractiveShell") -> None:
    from leakmagic.frontends.ipython.magic import install

    install(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    from leakmagic.frontends.ipython.magic import uninstall

    uninstall(shell)
