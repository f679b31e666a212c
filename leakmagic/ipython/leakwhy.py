"""`%leakwhy`: takes a snapshot from the kernel's names, and asks it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psutil
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from leakmagic import adapters
from leakmagic.counters import headroom
from leakmagic.explain import largest, why
from leakmagic.faults import Faults, pinning_nothing
from leakmagic.heap.classes import class_name
from leakmagic.heap.inspector import Inspector
from leakmagic.heap.names import Names
from leakmagic.heap.paths import excerpt
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Root, Tier
from leakmagic.heap.snapshot import Heap
from leakmagic.ipython.namespace import barriers, held_values
from leakmagic.render.drilldown import Look
from leakmagic.report import Inventory
from leakmagic.targets.cell import cell_names

# What a library or a running function reaches is its own, whoever else does: no `del` would free it.
_TIERS = (Tier.LIBRARY, Tier.FRAME, Tier.SHELL, Tier.USER)


def inspector(shell: InteractiveShell) -> Look:
    return Inspector(cell_names(shell), shell.user_ns, adapters.loaded, headroom.host_free).look


def largest_holders(shell: InteractiveShell) -> Inventory:
    resident = psutil.Process().memory_info().rss
    return _ask(shell, lambda names, releases: largest.inventory(names, releases, resident), None)


def why_alive(shell: InteractiveShell, expression: str) -> Inventory:
    def ask() -> Inventory:
        try:
            target = shell.ev(expression)
        except Exception as error:
            raise UsageError(f"cannot evaluate {expression}: {class_name(type(error))}: {error}") from None
        if target is None:
            raise UsageError(f"{expression} is None, so there is nothing to look for")
        return _ask(shell, lambda names, releases: why.inventory(names, releases, excerpt(expression), target), target)

    return pinning_nothing(ask)


def _ask(shell: InteractiveShell, question: Callable[[Names, Mapping[str, str]], Inventory], wanted: Any) -> Inventory:
    reader, releases = Reader(adapters.loaded, Faults()), dict[str, str]()

    def roots() -> Iterator[Root]:
        yield Root("get_ipython()", Tier.SHELL, shell, is_barrier=True)
        for name, value, releases[name] in held_values(shell, reader):
            yield Root(name, Tier.USER, value)

    try:
        return Heap(reader).look(
            roots,
            lambda snapshot: question(Names(snapshot, cell_names(shell)), releases),
            room=headroom.host_free(),
            tiers=_TIERS,
            barriers=barriers(shell),
            wanted=wanted,
        )
    except OverflowError:
        raise UsageError("looking at this heap would take more memory than is free") from None
