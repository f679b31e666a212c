"""The parts of what is kept that have a lighter form: a number, a detached tensor, a copy, a text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from leakmagic.explain.facts import PINNING
from leakmagic.explain.tree import Branch
from leakmagic.features.fixes.whatif import Replacement
from leakmagic.heap.kinds import Family, Trait
from leakmagic.heap.links import Step
from leakmagic.heap.names import Names
from leakmagic.heap.region import Region

DEEPEST_PART, _MOST_PARTS = 3, 16
"""An entry is searched to this depth, for at most so many parts."""
_MOST_EXAMPLES = 200
"""A part's lighter forms are judged on this many of its instances, spread over the runs."""
_FLOAT_BYTES, _TEXT_BYTES, _STORAGE_BYTES = 32, 112, 176
"""What the lighter forms take: a float, an error's text, and an empty storage."""
ITEM, TEXT, DETACH = "{}.item()", "str({})", "{}.detach()"
DETACH_EACH = "tuple(part.detach() for part in {})"
_PLAIN = (Family.LIST, Family.TUPLE, Family.DICT, Family.OTHER)


class Form(NamedTuple):
    """A lighter form of an object."""

    template: str
    """The source that makes it, such as `{}.detach()`."""
    replacement: Replacement


class Part(NamedTuple):
    """An object in an entry, and the lighter forms that it has."""

    steps: tuple[Step, ...]
    """The references from the entry to the object."""
    forms: tuple[Form, ...]
    """The lightest first."""


def lighter_parts(names: Names, region: Region, entry: Branch) -> list[Part]:
    """Return the parts of the entry that have a lighter form, one for each signature."""
    found: dict[int, Part] = {}
    for branch, steps in _parts(names, entry, ()):
        signature = int(names.snapshot.nodes["signature"][branch.node])
        if signature not in found and (forms := tuple(_forms(names, region, branch, signature))):
            found[signature] = Part(steps, forms)
        if len(found) == _MOST_PARTS:
            break
    return list(found.values())


def _is_error(names: Names, branch: Branch) -> bool:
    return "builtins.BaseException" in names.classes([branch.node])


def _parts(names: Names, branch: Branch, steps: tuple[Step, ...]) -> Iterator[tuple[Branch, tuple[Step, ...]]]:
    """Yield the tensors, arrays and exceptions in a branch, each with the steps to it."""
    if branch.family in (Family.TENSOR, Family.ARRAY) or _is_error(names, branch):
        yield branch, steps
    elif branch.family in _PLAIN and len(steps) < DEEPEST_PART:
        for child in branch.children[:_MOST_PARTS]:
            if child.step:
                yield from _parts(names, child, (*steps, child.step))


def _forms(names: Names, region: Region, branch: Branch, signature: int) -> Iterator[Form]:
    """Yield the forms that suit all the objects of this signature, the lightest first."""
    if _is_error(names, branch):
        yield Form(TEXT, Replacement(signature, _TEXT_BYTES))
        return
    is_alike = region.rows["signature"] == signature
    alike = region.nodes[is_alike]
    examples: Sequence[int] = alike[
        np.linspace(0, len(alike) - 1, min(len(alike), _MOST_EXAMPLES)).astype(int)
    ].tolist()
    traits, own = list(map(names.traits, examples)), int(names.snapshot.nodes["size"][branch.node])
    elements = float(np.mean(list(map(names.element_bytes, examples))))
    if branch.family is Family.ARRAY:
        if 0 < elements * PINNING < region.weights[is_alike].mean() - own:
            yield Form("{}.copy()", Replacement(signature, own + elements))
        return
    if all(Trait.SCALAR in found for found in traits):
        yield Form(ITEM, Replacement(signature, _FLOAT_BYTES))
    detached = DETACH if any(Trait.NEEDS_GRAD in found for found in traits) else "{}"
    # Many views may share one storage, and then pin little each.
    data = region.weights[region.are(Family.STORAGE) & np.append(is_alike, False)[region.parents]].sum() / len(alike)
    if 0 < elements * PINNING < data - _STORAGE_BYTES:
        yield Form(f"{detached}.clone()", Replacement(signature, own + _STORAGE_BYTES + elements))
    elif detached != "{}":
        yield Form(detached, Replacement(signature, own, keeps_data=True))
