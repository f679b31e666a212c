"""Whether code is the user's own, a library's, or ours."""

import os
import re
import sys
import sysconfig
from functools import lru_cache
from types import CodeType

from leakmagic.runtime.classes import attributes, class_module, mro

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_GENERATED = ("<frozen", "<string>", "<eval_with_key>", "<decorator-gen", "<__array_function__", "<attrs generated")
# The kernel's messaging and history, and the test runner's: what they keep is never the user's leak.
_PLUMBING = (
    "ipykernel.",
    "jupyter_client.",
    "IPython.core.history",
    "IPython.core.displayhook",
    "prompt_toolkit.",
    "_pytest.",
    "coverage.",
)
_USERS_WIDGETS = "ipykernel.comm"
MIRRORS = ("google.colab._variable_inspector",)
"""Modules whose globals a thread replaces with the user's, five times a second. They keep nothing for longer."""


def is_plumbing_module(name: str) -> bool:
    return name.startswith(_PLUMBING) and not name.startswith(_USERS_WIDGETS)


def is_plumbing(cls: type) -> bool:
    return any(map(is_plumbing_module, map(class_module, mro(cls))))


def is_our_module(name: str) -> bool:
    return name.partition(".")[0] == "leakmagic"


def is_our_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_OUR_FOLDER)


def is_our_file(filename: str) -> bool:
    return filename.startswith(_OUR_FOLDER)


@lru_cache(maxsize=4096)
def is_library(filename: str) -> bool:
    return filename.startswith((_STANDARD_LIBRARY, *_GENERATED)) or _INSTALLED.match(filename) is not None


def is_users_class(cls: type) -> bool:
    return is_users_module(class_module(cls))


def is_users_module(module: str) -> bool:
    filename = attributes(sys.modules.get(module)).get("__file__")
    return module == "__main__" or (type(filename) is str and not is_library(filename))


def within_library(filename: str) -> str:
    """Such as `torch/_tensor.py`. Any other file keeps its whole path."""
    name = _INSTALLED.sub("", filename)
    return name.removeprefix(_STANDARD_LIBRARY).lstrip("/\\") if name.startswith(_STANDARD_LIBRARY) else name
