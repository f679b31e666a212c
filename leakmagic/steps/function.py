"""A function as the code under test."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, FunctionType, GeneratorType, MethodType
from typing import Any

from leakmagic.heap.rebound import rebound_names
from leakmagic.heap.roots import Root, Tier, variables
from leakmagic.runtime.classes import members
from leakmagic.runtime.interpreter import referents
from leakmagic.steps.target import Target


def run_function(step: Callable[[], object]) -> None:
    result = step()
    if type(result) is CoroutineType:
        result.close()
        raise TypeError("step is an async function, so calling it ran nothing: pass lambda: asyncio.run(step())")
    if type(result) is AsyncGeneratorType and _is_its_own(step, result.ag_code):
        raise TypeError(
            "step is an async generator function, so calling it ran nothing: pass one that iterates over it"
        )
    if type(result) is GeneratorType and _is_its_own(step, result.gi_code):
        raise TypeError("step is a generator function, so calling it ran nothing: pass lambda: list(step())")


def _is_its_own(step: Any, code: CodeType) -> bool:
    """A step that does its work and then returns some generator is in order."""
    function = _function(step) or _function(members(type(step)).get("__call__"))
    return function is not None and any(
        code is getattr(candidate, "__code__", None) for candidate in (function, inspect.unwrap(function))
    )


def function_target(step: Callable[[], object]) -> Target:
    if not callable(step):
        raise TypeError(f"step must be a function of no arguments, not {type(step).__name__}: pass step, not step()")
    function = _function(step)
    rebound = rebound_names([function.__code__] if function else [])
    return Target("step", lambda: _roots(step, rebound), [function.__globals__] if function else [], _is_step)


def body_target(test: Callable[..., object], names: Callable[[], dict[str, object]]) -> Target:
    """A test's own function, below any decorators. `names` gives its fixtures."""
    body = inspect.unwrap(test)
    target, code = function_target(body), getattr(_function(body), "__code__", None)

    def roots() -> Iterator[Root]:
        yield from (Root(name, Tier.USER, value) for name, value in names().items())
        yield from target.roots()

    return replace(target, roots=roots, is_top=lambda frame: frame.f_code is code)


def named_watches(watches: Any) -> list[tuple[str, Callable[[], object]]]:
    watches = [watches] if callable(watches) else list(watches)
    if not all(map(callable, watches)):
        raise TypeError("watch takes functions of no arguments, such as lambda: len(cache)")
    names = (getattr(watch, "__name__", "<lambda>") for watch in watches)
    return [(f"watch {n}" if name == "<lambda>" else name, watches[n - 1]) for n, name in enumerate(names, 1)]


def _is_step(frame: FrameType) -> bool:
    return frame.f_back is not None and frame.f_back.f_code is run_function.__code__


def _function(step: Any) -> Any:
    """The plain function behind a step; None if there is none."""
    while type(step) is functools.partial or type(step) is MethodType:
        step = step.__func__ if type(step) is MethodType else step.func
    return step if type(step) is FunctionType else None


def _roots(step: Any, rebound: frozenset[str]) -> Iterator[Root]:
    if type(step) is MethodType:
        yield Root("self", Tier.USER, step.__self__)
        yield from _roots(step.__func__, rebound)
        return
    if type(step) is functools.partial:
        yield from _roots(step.func, rebound)
    elif type(step) is FunctionType:
        for name, cell in zip(step.__code__.co_freevars, step.__closure__ or (), strict=True):
            yield from (
                Root(name, Tier.REBOUND if name in rebound else Tier.USER, value, cell) for value in referents(cell)
            )
        yield from variables(step.__globals__, rebound, in_shell="_oh" in step.__globals__)
    yield Root("step", Tier.USER, step)
