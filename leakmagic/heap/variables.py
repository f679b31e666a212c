"""What the user's variables are in a snapshot, and which functions they wrote, for those who edit their code."""

import sys
from functools import cached_property
from types import CodeType, FunctionType
from typing import NamedTuple

import numpy as np

from leakmagic.heap.kinds import Family
from leakmagic.heap.names import Names
from leakmagic.heap.roots import Root, Tier
from leakmagic.runtime.classes import members, mro
from leakmagic.runtime.origin import is_library, is_our_code


class UserFunction(NamedTuple):
    """A function that the user wrote."""

    code: CodeType
    shares_globals: bool


class Variables:
    """The user's global variables in one snapshot."""

    def __init__(self, names: Names) -> None:
        self._names, self._snapshot = names, names.snapshot

    @cached_property
    def _roots(self) -> dict[str, Root]:
        roots = (*self._snapshot.roots.values(), *self._snapshot.aliases)
        return {root.name: root for root in roots if root.tier in (Tier.USER, Tier.REBOUND) and not root.code}

    def __contains__(self, name: str) -> bool:
        return name in self._roots

    def node(self, name: str) -> int | None:
        return self._snapshot.find(id(self._roots[name].value)) if name in self._roots else None

    def fresh(self) -> list[str]:
        """Return the variables that each run assigns before it reads them."""
        return [name for name, root in self._roots.items() if root.tier is Tier.REBOUND]

    def name_of_module(self, module: str) -> str | None:
        wanted = sys.modules.get(module)
        return next((name for name, root in self._roots.items() if wanted and root.value is wanted), None)

    def method(self, node: int, name: str) -> CodeType | None:
        """Return the code of an object's method, if that is written in Python."""
        found = (members(cls)[name] for cls in mro(type(self._snapshot.objects[node])) if name in members(cls))
        return function.__code__ if type(function := next(found, None)) is FunctionType else None

    def functions(self, namespace: object) -> list[UserFunction]:
        """Return the user's functions. `namespace` has the globals of the code under test."""
        nodes = np.flatnonzero(self._snapshot.are(slice(None), Family.FUNCTION)).tolist()
        found = {id(function.__code__): function for function in map(self._snapshot.objects.__getitem__, nodes)}
        return [
            UserFunction(code, function.__globals__ is namespace)
            for function in found.values()
            if not (is_library((code := function.__code__).co_filename) or is_our_code(code))
        ]
