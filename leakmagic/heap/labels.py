"""What an object is, in a few words. Never its value, and never by its own `repr`."""

from collections.abc import Callable
from contextvars import ContextVar
from pathlib import PurePath
from types import AsyncGeneratorType, CodeType, CoroutineType, FunctionType, GeneratorType
from typing import Any

from leakmagic.heap.kinds import Family
from leakmagic.heap.paths import excerpt
from leakmagic.heap.reader import Reader, is_lru_cache
from leakmagic.report import Box
from leakmagic.runtime.classes import class_name, is_a
from leakmagic.runtime.origin import within_library
from leakmagic.units import plural, spell_bytes

SHOWN_BYTES = 1000
_SUSPENDED = {id(GeneratorType): "gi_code", id(CoroutineType): "cr_code", id(AsyncGeneratorType): "ag_code"}
_MOST_CAPTURES = 4

CellNames = Callable[[str], str | None]
"""The user's name for the notebook cell that was compiled under a file name."""


def file_name(cell_names: CellNames, code: CodeType) -> str:
    """Return a cell's name, a library file's path within its package, or any other file's whole path."""
    return cell_names(code.co_filename) or within_library(code.co_filename)


def short_name(reader: Reader, obj: Any) -> str:
    """Return a function's own name, or the class's name of anything else."""
    match reader.family(obj):
        case Family.FUNCTION:
            return excerpt(obj.__code__.co_name)
        case Family.METHOD:
            owner = obj.__self__ if is_a(obj.__self__, type) else type(obj.__self__)
            name = obj.__func__.__code__.co_name if type(obj.__func__) is FunctionType else "method"
            return excerpt(f"{class_name(owner)}.{name}")
        case Family.FRAME:
            return excerpt(f"frame of {obj.f_code.co_name}")
        case Family.CLASS:
            return excerpt(f"class {class_name(obj)}")
    return excerpt(reader.kind(obj).name)


def entry_noun(reader: Reader, container: object) -> str:
    if reader.family(container) is Family.DICT or is_lru_cache(container):
        return "entry"
    return "reference" if reader.family(container) is Family.C_CONTAINER else "item"


def describe(reader: Reader, cell_names: CellNames, obj: Any, size: int = 0) -> Box:
    """Return a diagram's box for the object. It shows `size` if that is large enough."""
    name, family = short_name(reader, obj), reader.family(obj)
    sized = (spell_bytes(size),) if size >= SHOWN_BYTES else ()
    if family in (Family.TENSOR, Family.ARRAY) and (adapter := reader.kind(obj).adapter):
        return Box("tensor", name, (adapter.spell(obj), *sized))
    if type(obj) is ContextVar:
        return Box("object", f"{name} {excerpt(obj.name)!r}")
    if family is Family.NODE:
        return Box("node", name)
    if family is Family.FUNCTION:
        names = obj.__code__.co_freevars
        listed = ", ".join(names[:_MOST_CAPTURES]) + (", …" if len(names) > _MOST_CAPTURES else "")
        captures = (f"captures {listed}",) if names else ()
        title = f"{'closure' if names else 'function'} {name}"
        return Box("closure", title, (_place(cell_names, obj.__code__, obj.__code__.co_firstlineno), *captures))
    if family is Family.METHOD:
        return Box("closure", f"method {name}")
    if family is Family.FRAME:
        return Box("closure", name, (_place(cell_names, obj.f_code, obj.f_lineno),))
    if field := _SUSPENDED.get(id(type(obj))):
        return Box("closure", f"{name} {excerpt(getattr(obj, field).co_name)}")
    if is_lru_cache(obj):
        name = "functools cache"
    if reader.is_container(obj):
        return Box("container", name, (plural(reader.length(obj), entry_noun(reader, obj)), *sized))
    return Box("object", name, sized)


def one_line(box: Box) -> str:
    """Return a box as one line of text."""
    return f"{box.title}{' ' if box.kind == 'tensor' else ', '}{', '.join(box.details)}" if box.details else box.title


def _place(cell_names: CellNames, code: CodeType, line: int | None) -> str:
    return f"{excerpt(PurePath(file_name(cell_names, code)).name)}, line {line}"
