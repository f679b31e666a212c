"""Tells of JAX's compilations, through the events that `jax.monitoring` publishes."""

from collections.abc import Callable
from contextlib import suppress

from leakmagic.heap.kinds import Compiled, CompileListener, Compiler
from leakmagic.libraries.jax.backends import names_in, programs

# Tracing has an event too, but that comes even if its result is cached.
_LOWERING, _COMPILING = "/jax/core/compile/jaxpr_to_mlir_module_duration", "/jax/core/compile/backend_compile_duration"
_OPERATIONS = ("jax.numpy", "jax.lax", "jax.nn", "jax.random")
_JAX = Compiler(
    "JAX",
    modules=("jax", "jaxlib"),
    products=("PjitFunction", "PmapFunction", "LoadedExecutable", "MeshExecutable"),
    advice="each new shape, static argument or function object is compiled apart: pass a changing value as an "
    "ordinary argument, pad inputs to a few shapes, and define and jit functions once; "
    'jax.config.update("jax_explain_cache_misses", True) says what changed',
    programs=programs,
)


def watch(listener: CompileListener) -> Callable[[], None]:
    """Start telling `listener` of compilations, and return the function that stops that."""

    def on_start(event: str, value: object, **details: object) -> None:
        if event in (_LOWERING, _COMPILING):
            listener.begin()

    def on_end(event: str, value: object, **details: object) -> None:
        if event in (_LOWERING, _COMPILING):
            listener.end(lambda: _compiled(details.get("fun_name")) if event == _COMPILING else None)

    # Older releases tell of no start, and have no public way to remove a listener.
    ours = {"_scalar_listeners": on_start, "_event_duration_secs_listeners": on_end}
    tables = names_in("jax._src.monitoring")

    def stop() -> None:
        for name, function in ours.items():
            with suppress(ValueError):  # the user may have cleared them
                tables.get(name, []).remove(function)

    for name, function in ours.items():
        tables.get(name, []).append(function)
    return stop


def _compiled(label: object) -> Compiled:
    """Describe the compilation with a label such as `jit(update)`. Outside `jit`, each operation is compiled alone."""
    name = label if type(label) is str else "a jitted function"
    name = name.partition("(")[2][:-1] if name.endswith(")") else name
    is_operation = any(name.lstrip("_") in names_in(module) for module in _OPERATIONS)
    return Compiled(_JAX, name, is_operation, programs=tuple(programs(most=1)))
