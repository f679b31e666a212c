"""The objects that start child processes, as a snapshot has them."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from leakmagic.heap.snapshot import Snapshot
from leakmagic.runtime.classes import attributes, class_module, class_name, is_a, members, mro

# Each with its module, and for a pool the attribute that has its processes.
_POOLS = (
    ("multiprocessing.pool", "Pool", "_pool"),
    ("concurrent.futures.process", "ProcessPoolExecutor", "_processes"),
)
_SINGLES = (("multiprocessing.process", "BaseProcess"), ("subprocess", "Popen"))


class Loading(NamedTuple):
    """What a DataLoader's workers do. The texts are Python, in which `{0}` stands for the owner."""

    dataset: int
    """Its node."""
    twin: str
    """Statements that make `its_batches` an iterator which does the same in this process."""
    without_workers: str
    """Statements after which the owner does; empty if it is an iterator."""
    has_setup: bool
    """It has a `worker_init_fn`."""


class Owner(NamedTuple):
    """An object and its processes."""

    node: int
    pids: tuple[int, ...]
    is_forked: bool
    is_pool: bool = False
    loading: Loading | None = None


def own_field(obj: object, name: str) -> Any:
    """Return an instance's own attribute, without making its `__dict__`. None if its class could answer."""
    if any(name in members(cls) for cls in mro(type(obj))):
        return None
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return None


def pid_of(process: object) -> int | None:
    """Return the pid of a `multiprocessing.Process` or a `subprocess.Popen`."""
    popen = own_field(process, "_popen")
    pid = own_field(process if popen is None else popen, "pid")
    return pid if type(pid) is int else None


def instances(snapshot: Snapshot, module: str, name: str) -> list[int]:
    """The nodes of a class and its subclasses. None if the module is not imported."""
    base = attributes(sys.modules.get(module)).get(name)
    if not is_a(base, type):
        return []
    classes: list[Any] = [base]
    for cls in classes:
        classes += type.__subclasses__(cls)
    names = set(map(class_name, classes))
    is_named_so = np.array([info.name in names for info in snapshot.reader.types])
    nodes = np.flatnonzero(is_named_so[snapshot.nodes["kind"]]).tolist()
    return [node for node in nodes if is_a(snapshot.objects[node], classes[0])]


def owner(node: int, processes: Any) -> Owner:
    """`processes` is a list or a dict of them."""
    found = list(processes.values()) if type(processes) is dict else processes[:] if type(processes) is list else []
    is_forked = any(class_module(type(own_field(child, "_popen"))) == "multiprocessing.popen_fork" for child in found)
    return Owner(node, tuple(filter(None, map(pid_of, found))), is_forked)


def standard_owners(snapshot: Snapshot) -> Iterator[Owner]:
    """Pools come before their processes."""
    for module, name, field in _POOLS:
        for node in instances(snapshot, module, name):
            yield owner(node, own_field(snapshot.objects[node], field))._replace(is_pool=True)
    for module, name in _SINGLES:
        yield from (owner(node, [snapshot.objects[node]]) for node in instances(snapshot, module, name))
