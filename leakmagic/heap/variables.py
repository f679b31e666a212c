"""The functions in a snapshot that the user wrote."""

from types import CodeType
from typing import NamedTuple

import numpy as np

from leakmagic.heap.kinds import Family
from leakmagic.heap.names import Names
from leakmagic.runtime.origin import is_library, is_our_code


class UserFunction(NamedTuple):
    """A function that the user wrote."""

    code: CodeType
    shares_globals: bool


class Variables:
    """The user's code in one snapshot."""

    def __init__(self, names: Names) -> None:
        self._snapshot = names.snapshot

    def functions(self, namespace: object) -> list[UserFunction]:
        """Return the user's functions. `namespace` has the globals of the code under test."""
        nodes = np.flatnonzero(self._snapshot.are(slice(None), Family.FUNCTION)).tolist()
        found = {id(function.__code__): function for function in map(self._snapshot.objects.__getitem__, nodes)}
        return [
            UserFunction(code, function.__globals__ is namespace)
            for function in found.values()
            if not (is_library((code := function.__code__).co_filename) or is_our_code(code))
        ]
