"""Autograd nodes, read through their descriptors in C, whatever a custom Function overrides."""

from collections.abc import Callable
from types import GetSetDescriptorType, MethodDescriptorType
from typing import Any

from leakmagic.heap.kinds import Parts
from leakmagic.libraries.torch import unwind
from leakmagic.libraries.torch.tensors import REFUSALS
from leakmagic.runtime.classes import class_name, is_a, members, mro
from leakmagic.runtime.faults import Tolerating, pass_on_if_the_jobs

# malloc's growth per node, on torch 2.13 for x86-64.
NODE_BYTES = 600
_UNNUMBERED = 2**63
_RAW_SAVED = "_raw_saved_"
_INPUTS = [f"next_functions[{position}][0]" for position in range(4)]


def _descriptors(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in mro(cls)[::-1]
        for name, member in members(base).items()
        if type(member) is GetSetDescriptorType or type(member) is MethodDescriptorType
    }


class Nodes:
    """Reads a graph without unpacking what it saves: that would run hooks, or recompute."""

    def __init__(self, module: Any) -> None:
        self._module, self._core = module, module._C
        self.may_read_saved = False
        """No backward pass can free what nodes save. That is so only during a snapshot."""

    def is_node_class(self, cls: type) -> bool:
        """Return whether instances of `cls` are nodes. A Function has the same base as its nodes, but is none."""
        has_the_api = (
            type(members(base).get("next_functions")) is GetSetDescriptorType and "_register_hook_dict" in members(base)
            for base in mro(cls)
        )
        return any(has_the_api) and not type.__subclasscheck__(self._module.autograd.Function, cls)

    def is_built_in(self, cls: type) -> bool:
        return self.is_node_class(cls) and not type.__subclasscheck__(self._core._FunctionBase, cls)

    def reader(self, cls: type) -> Callable[[object], Parts]:
        """Return a function that lists what a node of this class saves, and the nodes that it sends gradients to."""
        api = _descriptors(cls)
        inputs_of, variable = api["next_functions"].__get__, api.get("variable")
        saved = [(name.removeprefix("_raw_"), api[name].__get__) for name in api if name.startswith(_RAW_SAVED)]
        # Releases with no sequence numbers drop a node's wrapper when we do, and need no protection.
        needs_protection = "_sequence_nr" in api

        def parts(node: object) -> Parts:
            found: Parts = [("variable", variable.__get__(node))] if variable else []
            for name, read in saved if self.may_read_saved else ():
                try:
                    raw = read(node)
                    if type(raw) is tuple:
                        found += [(f"{name}[{n}]", getattr(item, "data", None)) for n, item in enumerate(raw)]
                    else:
                        found.append((name, raw.data))
                except REFUSALS as error:
                    pass_on_if_the_jobs(error)
                    continue
            try:
                children = [child for child, _ in inputs_of(node)]
            except REFUSALS as error:
                pass_on_if_the_jobs(error)
                return found
            if needs_protection:
                unwind.protect(node, children)
            names = (
                _INPUTS if len(children) <= len(_INPUTS) else [f"next_functions[{n}][0]" for n in range(len(children))]
            )
            return [*found, *zip(names, children, strict=False)]

        return parts

    @property
    def shows_saved(self) -> bool:
        return hasattr(getattr(self._core._autograd, "SavedTensor", None), "data")

    def may_hide_saved(self, cls: type) -> bool:
        """Return whether such a node may save tensors that we cannot see.

        An in-place operation on a view keeps its real node in C++, and so does a function written in C++.
        """
        saves_unseen = not self.shows_saved and any(name.startswith(_RAW_SAVED) for name in _descriptors(cls))
        return saves_unseen or class_name(cls) in ("CopySlices", "CppFunction")

    def has_pack_hook(self, node: object) -> bool:
        """Return whether `saved_tensors_hooks` chose what the node saves."""
        for name, member in _descriptors(type(node)).items():
            with Tolerating(*REFUSALS):
                raw: Any = member.__get__(node) if name.startswith(_RAW_SAVED) else ()
                if any(item.unpack_hook is not None for item in (raw if type(raw) is tuple else [raw])):
                    return True
        return False

    def number(self, node: object) -> int | None:
        """Return the node's place in the order in which its thread made nodes; None for a leaf's accumulator."""
        try:
            # A ctx can outlive its node. This refuses then, where some releases crash below.
            if is_a(node, self._core._FunctionBase):
                members(self._core._FunctionBase)["name"](node)
            number: int = _descriptors(type(node))["_sequence_nr"](node)
        except (*REFUSALS, KeyError) as error:
            pass_on_if_the_jobs(error)
            return None
        return number if number < _UNNUMBERED else None

    def next_number(self) -> int | None:
        try:
            return int(self._core._autograd._get_sequence_nr())
        except REFUSALS as error:
            pass_on_if_the_jobs(error)
            return None
