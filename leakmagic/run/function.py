"""A function as the code under test."""

import functools
from collections.abc import Callable
from types import CoroutineType, FrameType, FunctionType, MethodType
from typing import Any

from leakmagic.heap.route import Root, Tier
from leakmagic.run.subject import Subject


def run_function(step: Callable[[], object]) -> None:
    result = step()
    if type(result) is CoroutineType:
        result.close()
        raise TypeError("step is an async function, so calling it ran nothing: pass lambda: asyncio.run(step())")


def function_subject(step: Callable[[], object]) -> Subject:
    if not callable(step):
        raise TypeError(f"step must be a function of no arguments, not {type(step).__name__}: pass step, not step()")
    return Subject("step", _roots(step), _is_step)


def named_watches(watches: Any) -> list[tuple[str, Callable[[], object]]]:
    watches = [watches] if callable(watches) else list(watches)
    if not all(map(callable, watches)):
        raise TypeError("watch takes functions of no arguments, such as lambda: len(cache)")
    names = (getattr(watch, "__name__", "<lambda>") for watch in watches)
    return [(f"watch {n}" if name == "<lambda>" else name, watches[n - 1]) for n, name in enumerate(names, 1)]


def _is_step(frame: FrameType) -> bool:
    return frame.f_back is not None and frame.f_back.f_code is run_function.__code__


def _roots(step: Any) -> list[Root]:
    if type(step) is functools.partial:
        return [*_roots(step.func), Root("step", step, Tier.USER)]
    if type(step) is MethodType:
        return [Root("self", step.__self__, Tier.USER), *_roots(step.__func__)]
    if type(step) is FunctionType:
        return [Root("", step, Tier.USER), Root("", step.__globals__, Tier.USER)]
    return [Root("step", step, Tier.USER)]
