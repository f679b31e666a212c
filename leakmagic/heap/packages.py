"""Which installed library some code belongs to, as its tracker would want it named."""

import re
import sys
from contextlib import suppress
from importlib import metadata
from types import BuiltinFunctionType, FunctionType, ModuleType

from leakmagic.runtime.classes import attributes, class_module, is_a, mro

_PACKAGE = re.compile(r".*[/\\](?:site|dist)-packages[/\\](\w+)")


def package_of_file(filename: str) -> str:
    """Return the installed package that a file is in, or "" for the user's own files and for Python's."""
    found = _PACKAGE.match(filename)
    return found[1] if found else ""


def package_of(obj: object) -> str:
    """Return the installed package of a module, a function or a class, or of any other object's class."""
    if type(obj) is FunctionType:
        return package_of_file(obj.__code__.co_filename)
    if type(obj) is BuiltinFunctionType:
        homes = [obj.__self__, sys.modules.get(obj.__module__) if type(obj.__module__) is str else None]
        return next(filter(None, map(package_of, filter(lambda home: home is not None, homes))), "")
    classes = mro(obj if is_a(obj, type) else type(obj))  # type: ignore[arg-type]
    modules = [obj] if is_a(obj, ModuleType) else [sys.modules.get(class_module(cls)) for cls in classes]
    files = (attributes(module).get("__file__") for module in modules)
    return next(filter(None, (package_of_file(file) for file in files if type(file) is str)), "")


def with_version(package: str) -> str:
    version = attributes(sys.modules.get(package)).get("__version__")
    if is_a(version, str):
        return f"{package} {str.__str__(version)}"
    with suppress(metadata.PackageNotFoundError):
        return f"{package} {metadata.version(package)}"
    return package
