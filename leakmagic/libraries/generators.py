"""The random number generators of Python, numpy and torch, read and set through their base classes in C."""

import _random
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from leakmagic.runtime.classes import attributes, class_module, class_name, is_a, members, mro


class Access(NamedTuple):
    """How to get and set the state of a class's generators."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def access(cls: type) -> Access | None:
    """Return None unless the class is a generator's."""
    for base in mro(cls):
        own, package = members(base), class_module(base).partition(".")[0]
        if base is _random.Random:
            return Access(own["getstate"], own["setstate"])
        if package == "torch" and class_name(base) == "Generator":
            return Access(own["get_state"], own["set_state"])
        if package == "numpy" and class_name(base) == "RandomState":
            return Access(lambda generator: base.get_state(generator, legacy=False), own["set_state"])  # type: ignore[attr-defined]  # noqa: B023
        if package == "numpy" and "state" in own and class_name(mro(base)[1]) == "BitGenerator":
            return Access(own["state"].__get__, own["state"].__set__)
    return None


def default_generators(torch: Any) -> list[object]:
    """Return those that the libraries' functions draw from. A device that is not in use has none yet."""
    found = [vars(random).get("_inst"), attributes(sys.modules.get("numpy.random.mtrand")).get("_rand")]
    for kind in ("cuda", "xpu"):
        found += attributes(vars(torch).get(kind)).get("default_generators", ())
    found += [torch.default_generator, attributes(vars(torch).get("mps")).get("_default_mps_generator")]
    return [generator for generator in found if access(type(generator)) and not is_a(generator, random.SystemRandom)]
