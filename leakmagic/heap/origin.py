"""Whether code is the user's own, a library's, or ours."""

import os
import re
import sys
import sysconfig
from functools import lru_cache
from types import CodeType

from leakmagic.heap.classes import attributes, class_module

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_GENERATED = ("<frozen", "<string>", "<eval_with_key>", "<decorator-gen")


def is_our_module(name: str) -> bool:
    return name.partition(".")[0] == "leakmagic"


def is_our_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_OUR_FOLDER)


@lru_cache(maxsize=4096)
def is_library(filename: str) -> bool:
    return filename.startswith((_STANDARD_LIBRARY, *_GENERATED)) or _INSTALLED.match(filename) is not None


def is_users_class(cls: type) -> bool:
    module = class_module(cls)
    filename = attributes(sys.modules.get(module)).get("__file__")
    return module == "__main__" or (type(filename) is str and not is_library(filename))


def within_library(filename: str) -> str:
    """Such as `torch/_tensor.py`. Any other file keeps its whole path."""
    name = _INSTALLED.sub("", filename)
    return name.removeprefix(_STANDARD_LIBRARY).lstrip("/\\") if name.startswith(_STANDARD_LIBRARY) else name
