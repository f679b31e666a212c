"""All that is known of other libraries, one file or folder each. None is imported unless the process has done so."""

import sys
from collections.abc import Callable, Collection
from functools import cache
from typing import Any, cast

from leakmagic.heap.kinds import Adapter
from leakmagic.libraries.arrow import PyArrow
from leakmagic.libraries.jax import Jax
from leakmagic.libraries.numpy import Numpy
from leakmagic.libraries.torch import Torch
from leakmagic.runtime.classes import attributes

# A module, a name that it has once its import is far enough on, and its adapter.
_KNOWN: tuple[tuple[str, str, Callable[[Any], Adapter]], ...] = (
    ("numpy", "ndarray", Numpy),
    ("torch", "autograd", Torch),
    ("pyarrow", "default_memory_pool", PyArrow),
    ("jax", "numpy", lambda module: Jax(module, cast(Numpy, loaded("numpy")[0]))),
)
TRAINERS = ("torch",)
"""The modules whose adapters have `step_hooks`."""
COMPILERS = ("jax", "torch")
"""The modules whose adapters have `watch_compiler`."""


@cache
def _adapter(make: Callable[[Any], Adapter], module: Any) -> Adapter:
    return make(module)


def loaded(only: str = "") -> list[Adapter]:
    """Return an adapter for each known library that is imported, or for the one named `only`."""
    found = ((make, sys.modules.get(name), sign) for name, sign, make in _KNOWN if only in ("", name))
    return [_adapter(make, module) for make, module, sign in found if sign in attributes(module)]


def allocated(in_use: Collection[str]) -> dict[str, int]:
    """Return the bytes allocated on each device. `in_use` are the devices known to hold tensors."""
    return {device: used for adapter in loaded() for device, used in adapter.allocated(in_use).items()}


def hidden_from_compilers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` in a form that no loaded compiler will trace."""
    for adapter in loaded():
        function = adapter.hidden_from_compiler(function)
    return function


def versions() -> dict[str, str]:
    return {name: version for adapter in loaded() for name, version in adapter.versions().items()}
