"""Finds the torch operator that loses native memory, by weighing the heap around each one on the blamed line.

A dispatch mode can change what torch computes, so this runs once, and only for a confirmed leak.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from leakmagic.explain.source import Site
from leakmagic.explain.trace import Probe, Tracer
from leakmagic.heap.classes import is_a
from leakmagic.heap.pytorch import Torch
from leakmagic.measure import process

# These record the operators that they see, and must not see ours.
_RECORDERS = re.compile(r"[/\\]torch[/\\](?:_export|_functorch|export|fx|jit|onnx)[/\\]")


class CounterTracer(Tracer):
    """Reads counters on the cell's own lines, and notes the lines on which it would not be safe to watch operators."""

    def __init__(self, is_top: Callable[[FrameType], bool], probes: Sequence[Probe]) -> None:
        super().__init__(is_top, probes, top_only=True)
        self.recording_lines: set[int] = set()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        # Libraries often ask `is_tracing()` and the like, which starts nothing.
        if self._top and _RECORDERS.search(code.co_filename) and not code.co_name.lstrip("_").startswith("is_"):
            self.recording_lines.add(self._top.line)
        return super()._on_call(frame, event, argument)


class OperatorTracer(Tracer):
    def __init__(self, is_top: Callable[[FrameType], bool], torch: Torch, line: int) -> None:
        super().__init__(is_top, top_only=True)
        self._torch, self._line = torch, line
        self._is_watching = False
        self._lost: Counter[str] = Counter()
        self._sites: dict[str, Counter[Site]] = {}

    def __exit__(self, *error: object) -> None:
        self._watch(False)
        super().__exit__(*error)

    def _watch(self, wanted: bool) -> None:
        """Only between the cell's lines: torch fails if a mode goes while an operator is on its way to it."""
        if wanted and not self._is_watching:
            self._is_watching = self._torch.push_mode(self)
        elif not wanted and self._is_watching:
            self._torch.remove_mode(self)
            self._is_watching = False

    def _on_top_event(self, frame: FrameType, event: str, argument: object) -> None:
        super()._on_top_event(frame, event, argument)
        self._watch(event != "return" and frame.f_lineno == self._line)

    def __torch_dispatch__(self, operator: Any, classes: object, args: Any = (), kwargs: Any = None) -> Any:
        operands = list(self._tensors([args, kwargs]))
        with self._torch.undispatched():
            hides_its_data = any(map(self._torch.is_python_wrapper, operands))
        if hides_its_data:
            return operator(*args, **(kwargs or {}))
        before = self._data_bytes(operands) - process.rough_native_bytes()
        result = operator(*args, **(kwargs or {}))
        lost = before + process.rough_native_bytes() - self._data_bytes([*operands, *self._tensors([result])])
        with self._torch.undispatched():
            name = f"{str(operator).rpartition('.')[0]}({', '.join(map(self._torch.layout, operands[:4]))})"
        self._lost[name] += lost
        self._sites.setdefault(name, Counter())[self._site(sys._getframe(), 0)] += lost
        return result

    def _tensors(self, values: Any) -> Iterator[Any]:
        for value in values:
            if is_a(value, self._torch.tensor_class):
                yield value
            elif type(value) is dict or is_a(value, list) or is_a(value, tuple):
                yield from self._tensors(value.values() if type(value) is dict else value)

    def _data_bytes(self, tensors: list[Any]) -> int:
        with self._torch.undispatched():
            facts = {self._torch.storage_facts(one) for tensor in tensors for one in self._torch.storages(tensor)}
        return sum(size for device, _, size in facts if device == "cpu")

    def blame(self, per_run: float) -> tuple[str, Site] | None:
        """The operator, with its operands' layouts, if one accounts for the growth."""
        for name, lost in self._lost.most_common(1):
            if 0.5 * per_run <= lost <= 1.5 * per_run:
                return name, self._sites[name].most_common(1)[0][0]
        return None
