"""torch's global hooks, set so that its compiler never sees them: it would trace them, and guard on their number."""

import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from functools import wraps
from threading import get_ident
from types import FrameType
from typing import Any

from leakmagic.heap.kinds import OnModuleCall, OnOptimizerStep, StepHooks
from leakmagic.libraries.imports import ImportWatch
from leakmagic.runtime.classes import attributes, class_name
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.frames import local_variables

Function = Callable[..., Any]
_STEPS, _CALLS = "the optimizer's steps", "the calls of modules"
_EXPORT = "torch.export._trace"


def _names_in(module: str) -> dict[str, Any]:
    return attributes(sys.modules.get(module))


class TorchSteps(StepHooks):
    """Tells of each outermost optimizer step and module call."""

    def __init__(
        self,
        torch: Any,
        hide: Callable[[Function], Function],
        on_step: OnOptimizerStep,
        on_call: OnModuleCall | None,
        faults: Faults,
    ) -> None:
        self._torch, self._hide, self._on_step, self._on_call, self._faults = torch, hide, on_step, on_call, faults
        self._undo, self._imports = ExitStack(), ImportWatch()
        self._is_open = self._wants_calls = True
        self._step_table: dict[str, Any] = {}
        """The attributes of the optimizers' table of hooks."""
        self._module_hooks: dict[int, Any] = {}
        self._compiled: dict[int, int] = {}
        """By thread, the address of the frame that entered compiled code."""
        self._tracing: list[None] = []
        self._graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)

    def open(self) -> None:
        self._hook_optimizers()
        if self._on_call:
            self._hook_modules()
        self._imports.when_imported("torch._dynamo", self._hook_compiler)
        self._imports.when_imported(_EXPORT, self._hook_export)
        self._settle()

    def watch_modules(self, on: bool) -> None:
        self._wants_calls = on
        self._settle()

    def close(self) -> None:
        self._is_open = False
        self._settle()
        self._imports.close()
        self._undo.pop_all().close()

    def _replace(self, names: dict[str, Any], name: str, ours: Function) -> None:
        former = {name: names[name]} if name in names else {}

        def restore() -> None:
            if names.get(name) is not ours:
                return  # its successor still calls it, and it does nothing
            if former:
                names.update(former)
            else:
                del names[name]

        self._undo.callback(restore)
        names[name] = ours

    def _hook_optimizers(self) -> None:
        """Add our hook to what the table of optimizer hooks returns from `values`, and not to the table.

        Running code calls `values`. The compiler's guards count the entries, and find none of ours.
        """
        names = _names_in("torch.optim.optimizer")
        table = names.get("_global_optimizer_post_hooks")
        if table is None:  # before torch 2.0
            return

        def after_step(optimizer: Any, args: object, kwargs: object) -> None:
            try:
                if _steps_under_way(names) <= 1 and self._is_open:  # an optimizer may step another
                    self._on_step(optimizer, _work_of(optimizer), self._graph_task() != -1)
            except Exception as error:
                self._faults.note(_STEPS, error)

        def values() -> Iterable[Function]:
            return [*others(), hook]

        others, hook, self._step_table = table.values, self._hide(after_step), vars(table)
        self._replace(self._step_table, "values", self._hide(values))

    def _hook_modules(self) -> None:
        module = self._torch.nn.modules.module
        self._in_module, self._in_autograd = vars(module), vars(self._torch.autograd)
        self._module_hooks = module._global_forward_pre_hooks

        # A compiled module warns if there is any global hook.
        if has_any := vars(module).get("_has_any_global_hook"):
            tables = [
                table for name, table in vars(module).items() if name.startswith(("_global_forw", "_global_backw"))
            ]

            def has_any_other() -> bool:
                own_hooks = 1 if id(self) in self._module_hooks else 0
                return bool(has_any()) and sum(map(len, tables)) > own_hooks

            self._replace(vars(module), "_has_any_global_hook", has_any_other)

    def _settle(self) -> None:
        """Add or remove the module hook, according to whether it is wanted now.

        There is no lock, which a fork could leave held: whichever thread comes last puts the hook right.
        """
        while (id(self) in self._module_hooks) != (
            is_wanted := self._is_open and self._wants_calls and not (self._compiled or self._tracing)
        ):
            if is_wanted:
                self._module_hooks[id(self)] = self._before_forward
            else:
                self._module_hooks.pop(id(self), None)

    def _before_forward(self, module: Any, args: object) -> None:
        try:
            frame: Any = sys._getframe(1)
            while frame and frame.f_globals is self._in_module:  # this call's own
                frame = frame.f_back
            if self._is_outermost(frame):
                is_compiled = class_name(type(module)) == "OptimizedModule"
                self._tell(module, class_name(type(module._orig_mod if is_compiled else module)))
        except Exception as error:
            self._faults.note(_CALLS, error)

    def _is_outermost(self, frame: Any) -> bool:
        """Return whether a call from `frame` is inside no other module, backward pass or trace.

        Checkpointing calls modules again in the backward pass. Asking a frame for its code would run audit hooks.
        """
        in_module, in_autograd = self._in_module, self._in_autograd
        while frame:
            if frame.f_globals is in_module or frame.f_globals is in_autograd:
                return False
            frame = frame.f_back
        is_traced = _names_in("torch.fx._symbolic_trace").get("_is_fx_tracing_flag")
        return not (is_traced or self._torch._C._get_tracing_state() or self._graph_task() != -1)

    def _tell(self, callee: object, name: str) -> None:
        if self._on_call and self._is_open and self._wants_calls:
            self._on_call(callee, name)

    def _hook_compiler(self) -> None:
        try:
            names = _names_in("torch._dynamo.convert_frame")
            self._replace(names, "_compile", self._without_hooks(names["_compile"]))
            if self._on_call:
                self._hook_compiled_calls(_names_in("torch._dynamo.eval_frame"))
        except Exception as error:  # better no steps than a changed program
            self._faults.note(_STEPS, error)
            self.close()

    def _hook_export(self) -> None:
        """Take our hooks away during a strict export, which enters no compiled code, and fails on any global hook."""
        names = _names_in(_EXPORT)
        if trace := names.get("_export_to_torch_ir"):
            self._replace(names, "_export_to_torch_ir", self._without_hooks(trace))

    def _without_hooks(self, trace: Function) -> Function:
        @wraps(trace)
        def call(*args: object, **kwargs: object) -> Any:
            values = self._step_table.pop("values", None) if self._is_open else None
            self._tracing.append(None)
            try:
                self._settle()
                return trace(*args, **kwargs)
            finally:
                self._tracing.pop()
                self._settle()
                if values and self._is_open:
                    self._step_table["values"] = values

        return call

    def _hook_compiled_calls(self, names: dict[str, Any]) -> None:
        """Take the module hook away while compiled code runs, and count a call of that code in its place."""
        name = "_maybe_set_eval_frame" if "_maybe_set_eval_frame" in names else "set_eval_frame"
        original, set_callback, ours = names[name], self._torch._C._dynamo.eval_frame.set_eval_frame, globals()

        def switch(callback: object) -> object:
            prior = set_callback(None)  # or the compiler would take any Python function that we call
            frame: Any = sys._getframe(1)
            while frame.f_globals is ours:
                frame = frame.f_back
            entered = self._compiled.get(get_ident())
            if entered is None and callback is not None and self._is_open:
                self._enter_compiled(frame)
            elif entered is not None and entered == id(frame):
                del self._compiled[get_ident()]
                self._settle()
            original(callback)
            return prior

        names["skip_code"](switch.__code__)
        self._replace(names, name, switch)

    def _enter_compiled(self, frame: Any) -> None:
        try:
            caller = frame.f_back
            is_in_place = caller and caller.f_code.co_name == "_wrapped_call_impl"  # after `Module.compile()`
            if self._wants_calls and self._is_outermost(caller.f_back if is_in_place else caller):
                function = local_variables(frame).get("fn")
                function = getattr(function, "__wrapped__", function)
                if (owner := getattr(function, "__self__", None)) is not None:
                    self._tell(owner, class_name(type(owner)))
                else:
                    self._tell(getattr(function, "__code__", frame.f_code), getattr(function, "__name__", "compiled"))
        except Exception as error:
            self._faults.note(_CALLS, error)
        self._compiled[get_ident()] = id(frame)
        self._settle()


def _steps_under_way(optimizer_globals: dict[str, Any]) -> int:
    steps = 0
    frame: FrameType | None = sys._getframe(1)
    while frame:
        steps += frame.f_globals is optimizer_globals and frame.f_code.co_name == "wrapper"
        frame = frame.f_back
    return steps


def _work_of(optimizer: Any) -> Hashable:
    """Return a key for what the optimizer trains, which is the same for an optimizer that replaces it."""
    groups = attributes(optimizer).get("param_groups")
    tensors = groups[0].get("params") if type(groups) is list and groups and type(groups[0]) is dict else None
    return (id(type(optimizer)), id(tensors[0]), len(tensors)) if type(tensors) is list and tensors else id(optimizer)
