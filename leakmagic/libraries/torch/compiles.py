"""Tells of `torch.compile`'s compilations. The hook is around the compiler, where that never traces it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import CodeType
from typing import Any

from leakmagic.heap.kinds import Compiled, CompileListener, Compiler
from leakmagic.libraries.imports import ImportWatch
from leakmagic.runtime.classes import attributes, class_name

# CPython's trie. Which of its parts grows depends on the variables' addresses.
_CONTEXT_TABLE = ("hamt", "hamt_array_node", "hamt_bitmap_node", "hamt_collision_node")
_DYNAMO = Compiler(
    "torch.compile",
    modules=("torch._dynamo", "torch._functorch", "torch._guards", "torch._inductor", "torch._subclasses", "torch.fx"),
    products=("GraphModule", "CompiledFxGraph"),
    advice="each new shape, Python value or function is compiled apart: pass a changing number as a tensor, use "
    "dynamic=True for changing shapes, and compile once; TORCH_LOGS=recompiles says what changed",
    borrowed=("linecache.", "sympy.", "weakref.", "ContextVar('torch.", "__compiled_fn_", "__resume_at_"),
    # A guard has its source, which can be empty, and its origin. Each patch of the configuration leaves a variable in
    # the context's table.
    held=("list of str", "empty list", "StackSummary", "function guard", *_CONTEXT_TABLE),
    leaves_garbage=True,
)


def watch(listener: CompileListener) -> Callable[[], None]:
    """Start telling `listener` of compilations, and return the function that stops that.

    `TorchSteps` wraps the same function of torch's, so it must be stopped first.
    """
    imports, undo = ImportWatch(), ExitStack()

    def hook() -> None:
        names = attributes(sys.modules.get("torch._dynamo.convert_frame"))
        if original := names.get("_compile"):
            names["_compile"] = ours = _with_listener(original, listener)

            @undo.callback
            def restore() -> None:
                if names.get("_compile") is ours:
                    names["_compile"] = original

    undo.callback(imports.close)
    imports.when_imported("torch._dynamo", hook)
    return undo.close


def _with_listener(original: Callable[..., Any], listener: CompileListener) -> Callable[..., Any]:
    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = None
        listener.begin()
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            listener.end(lambda: _compiled(result, [*args, *kwargs.values()]))

    return call


def _compiled(result: Any, arguments: list[Any]) -> Compiled | None:
    """Describe a compilation; None if the frame was skipped, or refused at the recompilation limit.

    The arguments are found by class, since their order differs by release.
    """
    if getattr(result, "guarded_code", result) is None:
        return None
    code = next(argument for argument in arguments if type(argument) is CodeType)
    by_class = {class_name(type(argument)): argument for argument in arguments}
    limit = _limit(by_class.get("CacheSizeRelevantForFrame"), by_class.get("CompileId"))
    return Compiled(_DYNAMO, code.co_name.removeprefix("torch_dynamo_resume_in_"), limit=limit)


def _limit(sizes: Any, compile_id: Any) -> int:
    """Return how often torch will recompile this code; 0 at its first compilation.

    The limit counts for each code object, so it never stops code that is new each time.
    """
    earlier = getattr(compile_id, "frame_compile_id", 0)
    if not earlier:
        return 0
    config = sys.modules["torch._dynamo.config"]
    alike, in_all = (
        getattr(config, f"{prefix}recompile_limit", 0) or getattr(config, f"{prefix}cache_size_limit", 0)
        for prefix in ("", "accumulated_")
    )
    # The lower limit counts only the versions that are alive, and that are for the same modules and objects.
    are_alike = getattr(sizes, "num_cache_entries_with_same_id_matched_objs", 0) == earlier
    return int(min(alike, in_all) if are_alike else in_all)
