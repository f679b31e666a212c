"""The places where a kernel keeps things, by the names that its user knows, and the statements that empty them."""

import gc
import keyword
import re
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType, TracebackType
from typing import Any, NamedTuple

from IPython.core.interactiveshell import InteractiveShell

from leakmagic.features.why.ownership import Statement, Statements
from leakmagic.heap.roots import RESULT_NAME, Root, Tier
from leakmagic.runtime.classes import attributes, is_a, members

_DUNDER = re.compile(r"__\w+__")
_LATEST = ("_", "__", "___")
"""Each result that a cell shows changes what these stand for, so no statement may use them."""
_ENDS_IN_LATEST = re.compile(r"\b_{1,3}\W*$")
_LAST_ERROR = ("last_type", "last_value", "last_traceback", "last_exc")
# Where IPython keeps the error that it showed, and the debugger that has looked at it.
_SHOWN_ERROR = (("InteractiveTB", "tb"), ("InteractiveTB", "pdb"), ("SyntaxTB", "last_syntax_error"))


class Namespace(NamedTuple):
    """What a snapshot of a kernel starts from."""

    roots: list[Root]
    barriers: list[Any]
    """Objects that only lead to what the roots have better names for."""
    statements: Statements


def read(shell: InteractiveShell) -> Namespace:
    """Return the roots of the shell's namespace, and the statements that let go of them."""
    named, of_error = list(_variables(shell)), list(_error_roots(shell))
    roots = [Root(name, Tier.USER, value) for name, value, _ in named] + of_error
    by_name = {name: statement for name, _, statement in named}
    by_name |= dict.fromkeys((root.name for root in of_error), Statement(_forgetting_the_error(shell)))
    imports, collector = _importing(shell, gc)
    owners = [sys, *(getattr(shell, owner) for owner, _ in _SHOWN_ERROR)]
    # Without its last semicolon, the collection's count would go into Out, and push the results in `_` along.
    statements = Statements(by_name, f"{imports}{collector}.collect();", list(map(id, _with_dicts(owners))))
    tables = [*shell.all_ns_refs, shell.user_ns.get("_oh"), sys.modules]
    results = _with_dicts([shell.last_execution_result])  # the next cell replaces it
    return Namespace([Root("get_ipython()", Tier.SHELL, shell, is_barrier=True), *roots], tables + results, statements)


def forget(shell: InteractiveShell, address: int) -> None:
    """Take the object at this address out of whichever of `_`, `__` and `___` has it by now."""
    for table in [*shell.all_ns_refs, shell.user_ns_hidden]:
        for name in _LATEST:
            if name in table and id(table[name]) == address:
                del table[name]
    for name in _LATEST:
        if id(getattr(shell.displayhook, name)) == address:
            setattr(shell.displayhook, name, None)


def _with_dicts(objects: list[Any]) -> list[Any]:
    return [*objects, *map(attributes, objects)]


def _variables(shell: InteractiveShell) -> Iterator[tuple[str, Any, Statement]]:
    """Yield each name, its value, and the statement that lets go of that value."""
    hidden, copies = shell.user_ns_hidden, dict[int, list[tuple[str, Any]]]()
    for source, value in _copies(shell):
        copies.setdefault(id(value), []).append((source, value))
    variables = [
        (name, value)
        for name, value in list(shell.user_ns.items())
        if type(name) is str and not is_a(value, ModuleType) and not _DUNDER.fullmatch(name)
    ]
    own = {name: value for name, value in variables if name not in hidden or hidden[name] is not value}
    # `%xdel` drops every name for a value, and IPython's copies.
    lasting = [(name, value) for name, value in variables if _is_plain(name) and name not in _LATEST]
    handles = {id(value): name for name, value in sorted(lasting, key=lambda variable: variable[0] not in own)[::-1]}
    latest = {id(value): name for name, value in variables if name in _LATEST}

    def everywhere(address: int) -> Statement:
        if address in handles:
            return Statement(f"%xdel {handles[address]}")
        sources = [source for source, _ in copies.get(address, ()) if not _ENDS_IN_LATEST.search(source)]
        sources += (
            f"globals()[{name!r}]" for name, value in own.items() if id(value) == address and not _is_plain(name)
        )
        source = next(iter(sources), None)
        return Statement(f"_held = {source}\n%xdel _held" if source else f"%leakwhy --forget {address:#x}")

    for name, value in own.items():
        source = name if _is_plain(name) else f"globals()[{name!r}]"
        is_shared = id(value) in copies or id(value) in latest
        yield source, value, everywhere(id(value)) if is_shared else Statement(source, is_deletion=True)
    users = set(map(id, own.values()))
    for address, ((source, value), *_) in copies.items():
        if source.startswith("_oh["):
            yield source.replace("_oh", "Out", 1), value, everywhere(address)
        elif address not in users:
            yield handles.get(address) or latest.get(address, source), value, everywhere(address)


def _copies(shell: InteractiveShell) -> Iterator[tuple[str, Any]]:
    """Yield the source and the value of each result that IPython keeps, and of each variable that `%run` left."""
    yield from ((f"_oh[{number}]", value) for number, value in list(shell.user_ns.get("_oh", {}).items()))
    for name, value in list(shell.user_ns_hidden.items()):
        if RESULT_NAME.fullmatch(name):
            yield f"get_ipython().user_ns_hidden[{name!r}]", value
    yield from ((f"get_ipython().displayhook.{name}", getattr(shell.displayhook, name)) for name in _LATEST)
    for at, table in enumerate(shell.all_ns_refs):
        for name, value in [] if table is shell.user_ns or table is shell.user_ns_hidden else list(table.items()):
            if type(name) is str and not _DUNDER.fullmatch(name) and not is_a(value, ModuleType):
                yield f"get_ipython().all_ns_refs[{at}][{name!r}]", value


def _is_plain(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def _importing(shell: InteractiveShell, module: ModuleType) -> tuple[str, str]:
    """Return the start of a line that imports the module, and the module's name on that line.

    No variable of the user's is overwritten.
    """
    name = module.__name__
    return (f"import {name}; ", name) if shell.user_ns.get(name, module) is module else ("", f"__import__({name!r})")


def _forgetting_the_error(shell: InteractiveShell) -> str:
    """Return the statements that drop the last error.

    Clearing its frames would not do: that leaves their functions' closures, and the error's own attributes.
    """
    imports, module = _importing(shell, sys)
    last = ", ".join(f"{module}.{name}" for name in _LAST_ERROR if name in vars(sys))
    shown = "".join(f"get_ipython().{source} = " for source, _ in _shown_errors(shell))
    lines = [f"{imports}del {last}"] if last else []
    if shown:
        lines.append(f"{shown}None")
    return "\n".join(lines)


def _shown_errors(shell: InteractiveShell) -> Iterator[tuple[str, Any]]:
    for owner, name in _SHOWN_ERROR:
        if (value := getattr(getattr(shell, owner), name, None)) is not None:
            yield f"{owner}.{name}", value


def _error_roots(shell: InteractiveShell) -> Iterator[Root]:
    """Return the last error, and its frames with those of the errors that led to it.

    They are barriers, so that no library's path claims them.
    """
    places = [(f"sys.{name}", vars(sys).get(name)) for name in _LAST_ERROR[1:]]
    places += ((f"get_ipython().{source}", value) for source, value in _shown_errors(shell))
    found = {id(value): (name, value) for name, value in places[::-1] if value is not None}
    chain = [value for _, value in found.values()]
    seen = set(found)
    for link in chain:
        if type(link) is TracebackType:
            frames = (frame for frame, _ in traceback.walk_tb(link))
            found |= {id(frame): (f"last traceback → {frame.f_code.co_name}()", frame) for frame in frames}
        elif is_a(link, BaseException):
            earlier = [
                members(BaseException)[name].__get__(link) for name in ("__traceback__", "__cause__", "__context__")
            ]
            chain += (linked for linked in earlier if id(linked) not in seen)
            seen.update(map(id, earlier))
    return (Root(name, Tier.USER, value, is_barrier=True) for name, value in found.values())
