"""Weighs the native heap around each of torch's operators, with a dispatch mode."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from leakmagic.adapters.torch.tensors import REFUSALS, Tensors
from leakmagic.faults import Faults
from leakmagic.heap.classes import attributes, is_a
from leakmagic.heap.kinds import OperatorWatch

_DETAIL = "the operator that takes native memory"


class ModeStack:
    """This thread's dispatch modes. Nothing is pushed until we have seen that we can pop."""

    def __init__(self, module: Any) -> None:
        self._core = module._C
        self._pop = self._find_pop()

    def _find_pop(self) -> Callable[[], object] | None:
        """Its arguments differ by release. With the right ones, it complains that the stack is empty."""
        try:
            if self._core._len_torch_dispatch_stack() or not callable(self._core._push_on_torch_dispatch_stack):
                return None
            candidates = [partial(self._core._pop_torch_dispatch_stack, *arguments) for arguments in ([None], [])]
        except REFUSALS:
            return None
        for pop in candidates:
            try:
                pop()
            except TypeError:
                continue
            except RuntimeError:
                return pop
        return None

    @property
    def works(self) -> bool:
        return self._pop is not None

    @property
    def is_safe(self) -> bool:
        """Under a dispatch mode, compiled functions raise or stay uncompiled for good."""
        counters = attributes(sys.modules.get("torch._dynamo.utils")).get("counters", {})
        return not (counters.get("frames") or counters.get("stats"))

    def push(self, mode: object) -> bool:
        """Any object with `__torch_dispatch__` will do. Subclassing torch's mode would import dynamo."""
        if is_alone := self._core._len_torch_dispatch_stack() == 0:
            self._core._push_on_torch_dispatch_stack(mode)
        return bool(is_alone)

    def remove(self, mode: object) -> None:
        """From under any that the cell has entered since."""
        assert self._pop
        popped = [self._pop() for _ in range(self._core._len_torch_dispatch_stack())]
        for other in reversed(popped):
            if other is not mode:
                self._core._push_on_torch_dispatch_stack(other)


class DispatchMode(OperatorWatch):
    """It can change what torch computes, so it is used once, on one line, and only for a confirmed leak."""

    def __init__(
        self,
        stack: ModeStack,
        tensors: Tensors,
        read: Callable[[], int],
        note: Callable[[str, int], None],
        faults: Faults,
    ) -> None:
        self._stack, self._tensors, self._read, self._note, self._faults = stack, tensors, read, note, faults
        self._is_on = False

    def switch(self, on: bool) -> None:
        with self._faults.losing(_DETAIL):
            if on and not self._is_on:
                self._is_on = self._stack.push(self)
            elif self._is_on and not on:
                self._stack.remove(self)
                self._is_on = False

    def __torch_dispatch__(self, operator: Any, classes: object, args: Any = (), kwargs: Any = None) -> Any:
        before = None
        with self._faults.losing(_DETAIL), self._tensors.undispatched():
            operands = list(self._among([args, kwargs]))
            if not any(map(self._tensors.is_python_wrapper, operands)):  # such a tensor hides its data
                before = self._data_bytes(operands) - self._read()
        result = operator(*args, **(kwargs or {}))
        if before is not None:
            with self._faults.losing(_DETAIL), self._tensors.undispatched():
                lost = before + self._read() - self._data_bytes([*operands, *self._among([result])])
                layouts = ", ".join(map(self._tensors.layout, operands[:4]))
                self._note(f"{str(operator).rpartition('.')[0]}({layouts})", lost)
        return result

    def _among(self, values: Any) -> Iterator[Any]:
        for value in values:
            if is_a(value, self._tensors.base):
                yield value
            elif type(value) is dict or is_a(value, list) or is_a(value, tuple):
                yield from self._among(value.values() if type(value) is dict else value)

    def _data_bytes(self, tensors: list[Any]) -> int:
        facts = {self._tensors.memory.facts(one) for tensor in tensors for one in self._tensors.storages(tensor)}
        return sum(size for device, _, size in facts if device == "cpu")
