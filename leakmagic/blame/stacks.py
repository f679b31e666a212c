"""Folds a native stack to the frames that tell a library's maintainer where to look."""

import re
from collections.abc import Sequence
from itertools import dropwhile, groupby
from pathlib import PurePath

from leakmagic.report import NativeFrame

UNKNOWN = "?"
_MOST_INNER, _MOST_OUTER, _LONGEST_NAME = 5, 3, 120
_BRACKETED = re.compile(r"<[^<>]*>|\([^()]*\)|\{[^{}]*\}|\[[^\[\]]*\]")
_DECORATION = re.compile(r"^__GI_+|::h[0-9a-f]{16}$|\.(?:isra|part|constprop|cold|lto_priv|llvm)\b.*")
_INTERPRETER = re.compile(r"(?:lib)?[Pp]ython[\d.]*t?(?:\.so[\d.]*|\.dylib)?$")
_RUNTIME = re.compile(r"lib(?:c|stdc\+\+|c\+\+(?:abi)?|gcc_s|pthread|system_\w+|tcmalloc\w*|jemalloc)[.-]|ld-")
_CALLING_FILE = re.compile(r"libffi|_ctypes\.|_cffi_backend\.|_memray\.")
_CALLING = re.compile(r"(?:std|__gnu_cxx|pybind11|nanobind|pyo3|core|alloc)::|__Pyx_|__rust_|__rdl_")
_ALLOCATING = re.compile(r"(?:^|_|::|Mem_|Raw)(?:[mc]|re|aligned_?)?alloc(?:ate)?(?:$|_)|operator new", re.IGNORECASE)


def plain_name(function: str) -> str:
    """Return a native function's name without its types."""
    if function.startswith(("<unknown>", "operator new")):
        return UNKNOWN if function[0] == "<" else "operator new"
    name, count = function.replace("(anonymous namespace)::", ""), 1
    while count and not name.startswith("<"):  # in Rust, what is in the first brackets is the type itself
        name, count = _BRACKETED.subn("", name)
    if not name.startswith("<"):
        name = (name.strip().removesuffix(" const").split() or [UNKNOWN])[-1].replace("::::", "::")
    return _DECORATION.sub("", name)[:_LONGEST_NAME]


def own_frames(frames: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return names and files, less the interpreter's frames, those that only pass a call on, and the allocator's."""
    named = ((plain_name(function), file, PurePath(file).name) for function, file in frames)
    kept = [
        (name, file)
        for name, file, base in named
        if not (_INTERPRETER.match(base) or _CALLING_FILE.match(base) or _CALLING.match(name))
    ]
    runtime = [frame for frame in kept if _RUNTIME.match(PurePath(frame[1]).name)]
    kept = [frame for frame in kept if frame not in runtime] or runtime
    return [frame for frame, _ in groupby(list(dropwhile(lambda frame: _ALLOCATING.search(frame[0]), kept)) or kept)]


def entry_point(frames: Sequence[tuple[str, str]]) -> str:
    """Return the function through which the innermost library was called, or else that library."""
    for file, inside in groupby(frames, lambda frame: frame[1]):
        return next((name for name, _ in reversed(list(inside)) if name != UNKNOWN), PurePath(file).name)
    return ""


def folded(frames: Sequence[tuple[str, str]], essential: Sequence[str]) -> tuple[NativeFrame, ...]:
    """Return both ends of a stack, and the `essential` functions. A frame with no library stands for each gap."""
    is_short = len(frames) <= _MOST_INNER + _MOST_OUTER + 1
    rows = (
        NativeFrame(name, PurePath(file).name)
        if is_short or not _MOST_INNER <= index < len(frames) - _MOST_OUTER or name in essential
        else NativeFrame("…", "")
        for index, (name, file) in enumerate(frames)
    )
    return tuple(row for row, _ in groupby(rows))
