"""The names that compiled code uses, from which we guess what it reads and calls."""

import re
from collections.abc import Iterator
from types import CodeType

GRADIENT = re.compile(r"(.*_)?backward|grad|autograd|vjp|jacobian|hessian|minimize|fit")
"""Names of functions that may take a gradient."""
CALLED_UNNAMED = ("__call__", "forward")
"""Methods that a call can reach without naming them."""


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of all the functions, classes and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested_codes(constant)


def mentions(code: CodeType) -> set[str]:
    """Return the globals, attributes and closure variables that the code or its nested functions name."""
    return {name for nested in nested_codes(code) for name in (*nested.co_names, *nested.co_freevars)}
