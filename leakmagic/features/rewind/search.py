"""Finds the objects that the code under test can reach, so that a model which it never names costs nothing."""

import enum
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import compress
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from leakmagic.features.rewind.slots import Route, Special
from leakmagic.heap.rebound import rebound_names
from leakmagic.heap.roots import Root, Tier, modules
from leakmagic.libraries import generators
from leakmagic.libraries.torch.contents import Contents
from leakmagic.libraries.torch.trainers import Duty, Trainers
from leakmagic.runtime.classes import attributes, class_flags, class_module, is_a, members, mro
from leakmagic.runtime.interpreter import referents
from leakmagic.runtime.origin import is_library, is_our_module, is_plumbing, is_users_class, is_users_module
from leakmagic.steps.target import Target

_WORD, _COMMENT_LINE = re.compile(r"[^\W\d]\w*"), re.compile(r"\s*#")
_ANY_VARIABLE = re.compile(r"(?<![\w.])(?:globals|locals|vars|eval|exec)\(|%run\b|user_ns")
_HAS_GC = 1 << 14


class _Sort(enum.Enum):
    """What the search does with the instances of a class."""

    SKIPPED = enum.auto()
    ENTERED = enum.auto()
    TENSOR = enum.auto()
    GENERATOR = enum.auto()
    FUNCTION = enum.auto()
    CLASS = enum.auto()


class Binding(NamedTuple):
    """A name that the code uses, and where it is bound."""

    holder: object
    """A function, a module or a namespace; None for an argument that the frontend passes."""
    route: Route
    value: Any
    is_assigned_first: bool = False


class Search:
    """Follows all references from the names in the code, and the names in the user's functions that it meets.

    It holds the user's objects, so drop it before their code runs.
    """

    def __init__(self, target: Target, contents: Contents, trainers: Trainers, also: Iterable[object]) -> None:
        self._target, self._contents, self._trainers = target, contents, trainers
        self.words: set[str] = set()
        """The names in the user's code."""
        self.variables: list[Binding] = []
        self.tensors: list[Any] = []
        self.generators: list[Any] = []
        self.on_duty: list[tuple[Any, Duty]] = []
        self.levels: list[list[Any]] = []
        """All that was entered, by its distance from the code."""
        self._sorts: dict[int, _Sort | Duty] = {}
        self._modules = modules()
        self._seen = {id(table) for table in (*target.namespaces, *map(attributes, self._modules.values()))}
        reached = [*self._from_target(), *also]
        while reached:
            reached = self._advance(reached)

    def _from_target(self) -> list[Any]:
        target = self._target
        roots = list(target.roots())
        self._seen.update(id(root.value) for root in roots if root.is_barrier)
        if not target.lines:  # a function, whose own names are followed as any other's
            return self._note(Binding(None, (root.name,), root.value) for root in roots if root.scope is None)
        source = "\n".join(line for line in target.lines[1:] if not _COMMENT_LINE.match(line))
        words, takes_any = set(_WORD.findall(source)), _ANY_VARIABLE.search(source)
        self.words |= words

        def is_named(root: Root) -> bool:
            return root.name in words or (bool(takes_any) and root.tier <= Tier.REBOUND)

        named = [root for root in roots if root.scope is not None and is_named(root)]
        found = [Binding(root.scope, (root.name,), root.value, root.tier is Tier.REBOUND) for root in named]
        return self._note(self._with_modules(found, words))

    def _note(self, variables: Iterable[Binding]) -> list[Any]:
        found = list(variables)
        self.variables += found
        return [variable.value for variable in found]

    def _with_modules(self, variables: list[Binding], words: set[str]) -> Iterator[Binding]:
        """Yield the variables, and the attributes that these words name in the modules among them or imported."""
        yield from variables
        pending = [self._modules[word] for word in sorted(words & self._modules.keys()) if is_users_module(word)]
        pending += (variable.value for variable in variables)
        opened: set[int] = set()
        for module in pending:
            if is_a(module, ModuleType) and id(module) not in opened:
                opened.add(id(module))
                table = attributes(module)
                for word in sorted(word for word in words if word in table):
                    pending.append(table[word])
                    yield Binding(module, (word,), table[word])

    def _advance(self, reached: list[Any]) -> list[Any]:
        """Sort these objects, and return those that they lead to. A dataset may bring millions, most of them atoms."""
        classes = np.fromiter(map(id, map(type, reached)), np.uint64, len(reached))
        addresses = np.unique(classes)
        numbers = addresses.searchsorted(classes)
        examples = np.zeros(len(addresses), np.int64)
        examples[numbers] = np.arange(len(reached))
        sorts = [self._sort_of(type(reached[example])) for example in examples.tolist()]

        def unseen(is_wanted: list[bool]) -> list[Any]:
            found = list(compress(reached, np.array(is_wanted)[numbers].tobytes()))
            by_address = dict(zip(map(id, found), found, strict=True))
            for address in self._seen.intersection(by_address):
                del by_address[address]
            self._seen.update(by_address)
            return list(by_address.values())

        entered, named = unseen([sort is _Sort.ENTERED for sort in sorts]), []
        for obj in unseen([sort not in (_Sort.ENTERED, _Sort.SKIPPED) for sort in sorts]):
            sort = self._sorts[id(type(obj))]
            if sort is _Sort.TENSOR:
                self.tensors.append(obj)
            elif sort is _Sort.GENERATOR:
                self.generators.append(obj)
            elif sort is _Sort.FUNCTION:
                named += self._from_function(obj)
            elif sort is _Sort.CLASS:
                named += (value for base in mro(obj) if is_users_class(base) for value in members(base).values())
            elif type(sort) is Duty:
                self.on_duty.append((obj, sort))
                entered.append(obj)
        self.levels.append(entered)
        return named + referents(*entered)

    def _sort_of(self, cls: type) -> _Sort | Duty:
        if id(cls) not in self._sorts:
            self._sorts[id(cls)] = self._sort(cls)
        return self._sorts[id(cls)]

    def _sort(self, cls: type) -> _Sort | Duty:
        if type.__subclasscheck__(self._contents.base, cls):
            return _Sort.TENSOR
        if cls is FunctionType:
            return _Sort.FUNCTION
        if type.__subclasscheck__(type, cls):
            return _Sort.CLASS
        if generators.access(cls):
            return _Sort.GENERATOR
        is_opaque = not class_flags(cls) & _HAS_GC or type.__subclasscheck__(ModuleType, cls)
        if is_opaque or is_plumbing(cls) or is_our_module(class_module(cls)):
            return _Sort.SKIPPED
        return (cls is not BuiltinFunctionType and self._trainers.duty(cls)) or _Sort.ENTERED

    def _from_function(self, function: FunctionType) -> list[Any]:
        """Return what the function holds. Only for the user's own does that include the globals that it names."""
        code, table = function.__code__, function.__globals__
        held = [function.__defaults__, function.__kwdefaults__, *attributes(function).values()]
        is_in_namespace = any(table is namespace for namespace in self._target.namespaces)
        module = dict.get(table, "__name__")
        if not is_in_namespace and is_library(code.co_filename) and not (type(module) is str and _is_script(module)):
            return [*held, function.__closure__]
        words, rebound = set(_names_in(code)), rebound_names([code])
        self.words |= words
        found = [
            Binding(function, (Special.CLOSURE, position, Special.CONTENTS), value, name in rebound)
            for position, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True))
            for value in referents(cell)
        ]
        holder, route = (table, ()) if is_in_namespace else (function, (Special.GLOBALS,))
        names = [name for name in list(table) if type(name) is str] if "globals" in words else sorted(words)
        found += (Binding(holder, (*route, name), table[name], name in rebound) for name in names if name in table)
        return held + self._note(self._with_modules(found, words))


def _is_script(module: str) -> bool:
    """Return whether the module is the user's, though its code has no file, as under `python -c`."""
    return module == "__main__" and "__file__" not in attributes(sys.modules.get(module))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)
