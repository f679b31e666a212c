"""Find what leaks in a notebook cell: `%load_ext leakmagic`, then put `%%leakcheck` on the cell."""

from typing import TYPE_CHECKING

from leakmagic.api import LeakError, assert_no_leaks, check
from leakmagic.render import Rendering
from leakmagic.report import Finding, Report, load, use_renderer

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__all__ = ["Finding", "LeakError", "Report", "assert_no_leaks", "check", "load"]

use_renderer(Rendering())


def load_ipython_extension(shell: "InteractiveShell") -> None:
    from leakmagic.ipython.magic import install

    install(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    from leakmagic.ipython.magic import uninstall

    uninstall(shell)
